"""A real S3 server, SeaweedFS, and a relay that makes it fail. Both are on loopback."""

import contextlib
import http.client
import http.server
import json
import random
import socket
import subprocess
import threading

from pyarrow import fs

from tests.support.servers import own_port, wait_until

REFUSALS = {
    "throttle": (503, b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"),
    "refuse": (403, b"<Error><Code>AccessDenied</Code></Error>"),
    "unrouted": (404, b"404 page not found"),  # from a gateway whose store is restarting
}


@contextlib.contextmanager
def running_s3(folder, volume_megabytes=64):
    """Gives the variables that reach it."""
    keys = {"accessKey": "headrace", "secretKey": "only-for-tests"}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = [own_port() for _ in flags]
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.peers=none", f"-master.volumeSizeLimitMB={volume_megabytes}"]
    command += ["-volume.max=64", "-volume.minFreeSpace=0"]
    command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"]
    command += ["-filer.localSocket=filer.sock", *(f"-{flag}={port}" for flag, port in zip(flags, ports))]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports[0]), 1):
            return True
        return False

    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            wait_until(ready, 120, "the S3 server's start")
            yield variables
        finally:
            process.kill()


def file_system(variables):
    return fs.S3FileSystem(
        access_key=variables["AWS_ACCESS_KEY_ID"],
        secret_key=variables["AWS_SECRET_ACCESS_KEY"],
        endpoint_override=variables["AWS_ENDPOINT_URL"],
        region="us-east-1",
        allow_bucket_creation=True,
    )


class Relay(http.server.ThreadingHTTPServer):
    """Passes requests on to the S3 server and counts what is read. It also serves as an HTTP proxy.

    `fault` is called with each request's method and path. It may return "drop" to cut the connection, one of REFUSALS,
    "lose" to cut the connection after the request took effect, or "agree" to answer a failed condition with 200.
    """

    request_queue_size = 256

    def __init__(self, variables):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.target = variables["AWS_ENDPOINT_URL"].removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.variables = variables | {"AWS_ENDPOINT_URL": self.url}
        self.fault, self.regions = lambda method, path: None, {}
        self.reads = []  # the path and size of each
        self.signed = {}  # the last signature for each bucket
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed in the middle of a request."""

    def bytes_read(self, part=""):
        return sum(size for path, size in self.reads if part in path)


def sometimes(fault, share, seed=0):
    dice = random.Random(seed)
    return lambda method, path: fault if dice.random() < share else None


class _Relaying(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, upstream = "HTTP/1.1", True, None

    def relay(self):
        path = "/" + self.path.split("/", 3)[3] if "://" in self.path else self.path
        body, fault, bucket = self.body(), self.server.fault(self.command, path), path[1:].split("/")[0].split("?")[0]
        self.server.signed[bucket] = self.headers.get("Authorization")
        self.close_connection = fault in ("drop", "lose")
        if fault == "drop":
            return
        if fault in REFUSALS:
            self.answer(REFUSALS[fault][0], {}, REFUSALS[fault][1])
            return
        self.upstream = self.upstream or http.client.HTTPConnection(self.server.target, timeout=60)
        self.upstream.request(self.command, path, body or None, dict(self.headers))
        reply = self.upstream.getresponse()
        content, headers = reply.read(), {name.lower(): value for name, value in reply.getheaders()}
        if self.command == "GET":
            self.server.reads.append((path, len(content)))
        if bucket in self.server.regions:
            headers["x-amz-bucket-region"] = self.server.regions[bucket]
        if fault == "agree" and reply.status == 412:
            self.answer(200, {"etag": '"0"'}, b"")
        elif fault != "lose":
            self.answer(reply.status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in ({"content-length": len(content)} | headers).items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def finish(self):
        super().finish()
        if self.upstream:
            self.upstream.close()
