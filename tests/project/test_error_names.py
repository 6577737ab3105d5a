"""Pins the names and codes of errors on the wire. A client of any release raises the class that a server names."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import headrace
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from tests.support.data import write_tokens

NAMES = [
    *("HeadraceError", "JobError", "DataError", "StateError", "UsageError", "AccessError", "LimitError"),
    *("CacheError", "UnavailableError", "VersionError"),
]
Code = grpc.StatusCode


def job_on(path):
    return {"sources": {"data": {"path": [str(path)]}}, "batch": {"max_rows": 2}}


@pytest.mark.slow
def test_the_server_names_its_refusals(server, tmp_path, tmp_path_factory):
    def refusal(replies):
        with pytest.raises(grpc.RpcError) as refused:
            next(reply for reply in replies if reply.HasField("opened"))
        trailers = dict(refused.value.trailing_metadata())
        assert trailers["headrace-message-bin"]
        return trailers["headrace-error"], refused.value.code()

    def opening(path=tmp_path / "rows.parquet", **changes):
        fields = {"protocol": 1, "job": json.dumps(job_on(path)), "seat": pb.Seat(world_size=1), "trainer": "names"}
        return refusal(rpc.CoordinatorStub(channel).Open(pb.OpenRequest(**fields | changes), timeout=60))

    write_tokens(tmp_path / "rows.parquet", [3, 4])
    outside = tmp_path_factory.getbasetemp().parent / "outside-the-data-root.parquet"
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert opening(job="{}") == ("JobError", Code.INVALID_ARGUMENT)
        assert opening(seat=pb.Seat(rank=1, world_size=1)) == ("UsageError", Code.INVALID_ARGUMENT)
        assert opening(tmp_path / "missing.parquet") == ("DataError", Code.FAILED_PRECONDITION)
        assert opening(state=pb.State(version=1, identity="?")) == ("StateError", Code.FAILED_PRECONDITION)
        assert opening(protocol=0) == ("VersionError", Code.FAILED_PRECONDITION)
        assert opening(outside) == ("AccessError", Code.PERMISSION_DENIED)
        assert opening(seat=pb.Seat(world_size=2**20)) == ("LimitError", Code.RESOURCE_EXHAUSTED)
        unknown = pb.ReadRequest(fingerprint="0" * 32, seat=pb.Seat(world_size=1), max_bytes=1)
        assert refusal(rpc.FeederStub(channel).Read(unknown, timeout=60)) == ("StaleRunError", Code.NOT_FOUND)


@pytest.mark.parametrize(("sent", "raised"), [*zip(NAMES, NAMES), ("ErrorOfALaterRelease", "HeadraceError")])
def test_the_client_raises_the_class_that_is_named(sent, raised):
    class Refusing(rpc.CoordinatorServicer):
        def Open(self, request, context):
            context.set_trailing_metadata([("headrace-error", sent), ("headrace-message-bin", b"the reason")])
            context.abort(Code.ABORTED, "cut short")

    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        rpc.add_CoordinatorServicer_to_server(Refusing(), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with (
                pytest.raises(headrace.HeadraceError, match="the reason") as refused,
                headrace.Loader(job_on("rows.parquet"), server=address, timeout=30) as loader,
            ):
                len(loader)
        finally:
            server.stop(None).wait()
    assert (refused.type, refused.type.__name__) == (getattr(headrace, raised), raised)
