"""A server with a token, mutual TLS, a data root and low limits, all set from the environment."""

import base64
import contextlib
import dataclasses
import http.client
import json
import pickle
import re
import ssl
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import headrace
from headrace._transport.channels import Endpoint
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from headrace_server.core.settings import Settings
from headrace_server.storage.cache import Cache
from tests.support.certificates import Authority
from tests.support.data import random_lengths, row_ids, write_tokens
from tests.support.faults import await_feeders
from tests.support.servers import Server

TOKEN, STATUS_TOKEN = "7f3a" * 8, "c01d" * 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trust")
    for name in "data/rows", "data-private/rows", "outside/rows":
        write_tokens(folder / f"{name}.parquet", random_lengths(50))
    (folder / "data/links").mkdir()
    (folder / "data/links/file.parquet").symlink_to(folder / "outside/rows.parquet")
    (folder / "data/folder").symlink_to(folder / "outside")
    return folder


@pytest.fixture(scope="module")
def authority(folder):
    return Authority(folder, "ours")


@pytest.fixture(scope="module")
def tls(authority):
    return headrace.Tls(authority.path, *authority.issue("trainer"), server_name="headrace.test")


@pytest.fixture(scope="module")
def guarded(folder, authority):
    (folder / "token").write_text(f"{TOKEN}\r\n")
    (folder / "status-token").write_text(STATUS_TOKEN)
    cert, key = authority.issue("headrace.test")
    flags = {"TOKEN_FILE": folder / "token", "STATUS_TOKEN_FILE": folder / "status-token", "DATA_ROOT": folder / "data"}
    flags |= {"TLS_CERT": cert, "TLS_KEY": key, "TLS_CLIENT_CA": authority.path, "LOG_FORMAT": "json"}
    flags |= {"MAX_JOBS": 2, "MAX_STREAMS": 4, "FEEDERS": 1}
    with Server(folder / "server", env={f"HEADRACE_{name}": str(value) for name, value in flags.items()}) as running:
        yield running


@pytest.fixture
def loader(guarded, tls):
    def make(path="rows.parquet", name="job", **options):
        job = {"name": name, "sources": str(path), "batch": {"max_tokens": 256}}
        return opened.enter_context(
            headrace.Loader(job, **{"server": guarded.address, "token": TOKEN, "tls": tls} | options)
        )

    with contextlib.ExitStack() as opened:
        yield make


def test_the_invited_read_straight_from_a_feeder(loader):
    invited = loader()
    assert sorted(row for step in invited for row in row_ids(step)) == list(range(50))
    assert invited.stats.reconnects == 0


def test_what_feeders_are_sent_through_ray_holds_neither_the_key_nor_the_token(guarded, authority, folder):
    cert, key = authority.issue("other.test")
    sent = pickle.dumps(Settings(token_file=folder / "token", tls_cert=cert, tls_key=key).listening())
    assert b"PRIVATE KEY" in Path(key).read_bytes() and b"PRIVATE KEY" not in sent and TOKEN.encode() not in sent


def test_the_client_takes_its_credentials_from_the_environment(loader, folder, tls, monkeypatch):
    names = "CA", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME", "TOKEN_FILE"
    for name, value in zip(names, (*dataclasses.astuple(tls), folder / "token")):
        monkeypatch.setenv(f"HEADRACE_{name}", str(value))
    assert len(loader(token=None, tls=None))


@pytest.mark.parametrize(
    ("token", "message"), [(None, "needs a token"), ("wrong", "is wrong"), (STATUS_TOKEN, "is wrong")]
)
def test_every_call_on_every_port_needs_the_token(guarded, loader, tls, token, message):
    with pytest.raises(headrace.AccessError, match=message):
        len(loader(token=token))
    endpoint = Endpoint(guarded.address, token, tls)
    for port in guarded.port, *await_feeders(guarded, 1).values():
        with endpoint.channel(f":{port}") as channel:
            services = pb.DESCRIPTOR.services_by_name.values()
            paths = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
            for path in *paths, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo":
                with pytest.raises(grpc.RpcError) as refusal:
                    list(channel.unary_stream(path)(b"", metadata=endpoint.metadata, timeout=20))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_health_is_open_and_reflection_lists_the_services(guarded, tls):
    endpoint = Endpoint(guarded.address, TOKEN, tls)
    with endpoint.channel() as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="headrace.v1.Feeder"))
        asked = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        (listed,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            asked, metadata=endpoint.metadata
        )
    assert health.status == health.SERVING
    assert {"headrace.v1.Feeder", "headrace.v1.Coordinator"} < {
        each.name for each in listed.list_services_response.service
    }


def test_a_server_with_the_wrong_certificate_is_refused(loader, tls, folder):
    for change in {"ca": Authority(folder, "theirs").path}, {"server_name": "other.test"}:
        with pytest.raises(headrace.AccessError, match=r"certificate .* is not trusted"):
            len(loader(tls=dataclasses.replace(tls, **change)))


def test_a_client_with_the_wrong_certificate_or_no_tls_is_refused(guarded, loader, tls, folder):
    cert, key = Authority(folder, "theirs").issue("trainer")
    for wrong in dataclasses.replace(tls, cert=cert, key=key), dataclasses.replace(tls, cert=None, key=None), None:
        with pytest.raises(headrace.HeadraceError, match="TLS"):
            len(loader(tls=wrong, timeout=0.7))
        (port,) = await_feeders(guarded, 1).values()
        endpoint = Endpoint(guarded.address, TOKEN, wrong)
        with endpoint.channel(f":{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            rpc.FeederStub(channel).Locate(pb.LocateRequest(), metadata=endpoint.metadata, timeout=20)
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    "path",
    [
        "../outside/rows.parquet",
        "../outside/absent.parquet",
        "{folder}/data-private/rows.parquet",
        "{folder}/*/rows.parquet",
        "links/file.parquet",
        "links",
        "folder/rows.parquet",
        "f*/absent*",
        "file://{folder}/outside/rows.parquet",
    ],
)
def test_no_path_leaves_the_root_or_tells_what_is_outside(loader, guarded, folder, path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(guarded.cache))
    assert len(loader(folder / "outside/rows.parquet", server=None))  # being in the cache must not help
    with pytest.raises(headrace.AccessError, match="outside the server's data roots"):
        len(loader(path.format(folder=folder)))


def test_a_pattern_cannot_climb_out_of_the_root(loader):
    with pytest.raises((headrace.AccessError, headrace.DataError)):
        len(loader("l*/../../outside/rows.parquet"))


def test_the_limits_on_jobs_and_streams(loader):
    first, second = loader(name="first"), loader(name="second")
    assert len(first) == len(second)
    with pytest.raises(headrace.LimitError, match=r"limit of 2 jobs.*--max-jobs"):
        len(loader(name="third"))
    second.close()
    assert all(len(loader(name="third")) for _ in range(3))
    with pytest.raises(headrace.LimitError, match=r"limit of 4 streams.*--max-streams"):
        len(loader(name="third"))
    assert len(list(first)) == len(first)


def test_pages_that_name_jobs_need_a_token_and_the_probes_do_not(guarded, authority):
    def status(route, authorization=None):
        context = ssl.create_default_context(cafile=authority.path)
        context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", guarded.http_port, context=context)) as link:
            link.request("GET", route, headers={"Authorization": authorization} if authorization else {})
            return link.getresponse().status

    assert status("/healthz") == status("/readyz") == 200
    browser = "Basic " + base64.b64encode(f"anyone:{STATUS_TOKEN}".encode()).decode()
    for route in "/", "/metrics":
        assert [status(route, each) for each in (None, "Bearer wrong", "Basic !")] == [401] * 3
        assert [status(route, each) for each in (f"Bearer {TOKEN}", f"Bearer {STATUS_TOKEN}", browser)] == [200] * 3


def test_the_log_is_json_and_holds_no_token(guarded, loader):
    len(loader(name='a "name"\nof two lines'))
    # gRPC's own library writes a line for each failed handshake.
    lines = [
        json.loads(line) for line in guarded.log.splitlines() if not re.match(r"[EWI]\d{4} |WARNING: All log", line)
    ]
    assert any("of two lines' is live" in line["message"] and line["level"] == "info" for line in lines)
    assert TOKEN not in guarded.log


def test_a_run_in_the_cache_is_not_served_from_outside_the_root(loader, guarded, folder, tls, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(guarded.cache))
    assert len(loader(folder / "outside/rows.parquet", server=None))
    fingerprint = Cache().pinned()[0]  # the newest; an earlier test's run may not be released yet
    endpoint, request = (
        Endpoint(guarded.address, TOKEN, tls),
        pb.ReadRequest(fingerprint=fingerprint, seat={"world_size": 1}),
    )
    for port in guarded.port, *await_feeders(guarded, 1).values():
        with (
            endpoint.channel(f":{port}") as channel,
            pytest.raises(grpc.RpcError, match="outside the server's data roots"),
        ):
            list(rpc.FeederStub(channel).Read(request, metadata=endpoint.metadata, timeout=20))
