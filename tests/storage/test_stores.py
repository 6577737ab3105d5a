"""How data in object storage is reached."""

import http.server
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from pyarrow import fs

from headrace.errors import DataError
from headrace_server.ingest import stores
from headrace_server.ingest.files import Roots, describe_file, explained
from headrace_server.ingest.globs import find_files
from headrace_server.storage.cache import Cache
from tests.support.s3 import file_system
from tests.support.servers import own_port

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(seaweed, relay):
    """The URL of an object, in a bucket of its own."""
    store, bucket = file_system(seaweed), uuid.uuid4().hex
    store.create_dir(bucket)
    with store.open_output_stream(f"{bucket}/a.txt"):
        pass
    return f"s3://{bucket}/a.txt"


def test_retries_never_run_out(stored, relay):
    describe_file(stored, stored)
    for _ in range(10):
        faults = iter(["throttle"] * 16)
        relay.fault = lambda method, path, faults=faults: next(faults, None)
        with ThreadPoolExecutor(16) as pool:
            assert len(set(pool.map(describe_file, [stored] * 16, [stored] * 16))) == 1


def test_throttling_is_not_blamed_on_the_credentials(stored, relay, monkeypatch):
    monkeypatch.setattr(stores, "S3_RETRIES", 2)
    for fault in "throttle", "drop":
        relay.fault = lambda method, path, fault=fault: fault
        with pytest.raises(DataError, match="down or throttling") as caught, explained(stored):
            stores.store_of(stored).open(stored)
        assert "credentials" not in str(caught.value)


def test_each_bucket_is_asked_for_in_its_own_region(stored, relay, url, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    relay.regions = {(bucket := stored.split("/")[2]): "ap-south-1", "cache": "us-west-2"}
    describe_file(stored, stored)
    Cache(url).check()
    assert "/ap-south-1/s3/" in relay.signed[bucket] and "/us-west-2/s3/" in relay.signed["cache"]
    relay.regions = {}
    Cache(f"{url}/other").check()
    assert "/eu-west-1/s3/" in relay.signed["cache"]


def test_a_region_that_was_guessed_in_an_outage_is_not_kept(stored, relay, monkeypatch):
    monkeypatch.setattr(stores, "S3_RETRIES", 1)
    relay.regions, relay.fault = {(bucket := stored.split("/")[2]): "ap-south-1"}, lambda method, path: "drop"
    with pytest.raises(DataError):
        describe_file(stored, stored)
    relay.fault = lambda method, path: None
    describe_file(stored, stored)
    assert "/ap-south-1/s3/" in relay.signed[bucket]


def test_a_proxy_is_used_unless_the_host_is_exempt(stored, relay, seaweed, url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweed["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("http_proxy", relay.url)
    describe_file(stored, stored)
    Cache(url).check()
    assert relay.signed[stored.split("/")[2]] and relay.signed["cache"]
    relay.signed.clear()
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    describe_file(stored, stored)
    Cache(url).check()
    assert not relay.signed


def test_https_goes_through_https_proxy(relay, monkeypatch):
    tunnels, endpoint = [], f"127.0.0.1:{own_port()}"

    def refuse(handler):
        tunnels.append((handler.path, handler.headers["User-Agent"] or ""))
        handler.send_error(403)

    monkeypatch.setattr(relay.RequestHandlerClass, "do_CONNECT", refuse, raising=False)
    monkeypatch.setattr(stores, "S3_RETRIES", 1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{endpoint}")
    monkeypatch.setenv("https_proxy", relay.url)
    with pytest.raises(DataError):
        describe_file("s3://data/a.txt", "s3://data/a.txt")
    assert [path for path, _ in tunnels].count(endpoint) > 1  # the first asks for the region


class Gcs(http.server.BaseHTTPRequestHandler):
    """The JSON API, for a bucket in which only `marked` was made as a folder."""

    NAMES = (
        "data/a.txt",
        "data/marked/",
        "data/marked/b.txt",
        "data/plain/c.txt",
        "data/plain/deep/d.txt",
        "data2/e.txt",
    )

    def do_GET(self):
        parts = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        prefix, name = query.get("prefix", ""), unquote(parts.path.partition("/o/")[2])
        if parts.path.endswith("/o"):
            items = [own for own in self.NAMES if own.startswith(prefix)]
            below = {own: own[len(prefix) :].partition("/") for own in items if query.get("delimiter")}
            prefixes = sorted({f"{prefix}{first}/" for first, slash, _ in below.values() if slash})
            kept = prefixes if query.get("includeTrailingDelimiter") == "true" else []
            items = [own for own in items if not below.get(own, "  ")[1].strip() or own in kept]
            found = {"items": list(map(self.described, items)), "prefixes": prefixes}
        else:
            found = self.described(name) if name in self.NAMES else None if name else {"name": "corpora"}
        content = json.dumps(found or {"error": {"code": 404, "message": "No such object"}}).encode()
        self.send_response_only(200 if found else 404)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def described(self, name):
        return {"name": name, "bucket": "corpora", "size": "0", "etag": "1", "updated": "2026-01-01T00:00:00Z"}


def test_folders_in_gcs_need_no_marker_objects(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gcs) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.05], daemon=True).start()
        system = fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=f"127.0.0.1:{mock.server_port}")
        monkeypatch.setattr(stores.STORES["gs"], "connect", lambda bucket: system)
        monkeypatch.setattr(stores.STORES["gs"], "describe", lambda location: (1, "1"))
        patterns = {"data": "abcd", "data/*/*.txt": "bc", "**/*.txt": "abcde", "data/plain": "cd", "*/plain/*.txt": "c"}
        for pattern, expected in patterns.items():
            assert "".join(file.name[-5] for file in find_files(Roots(), [f"gs://corpora/{pattern}"])) == expected
        mock.shutdown()
