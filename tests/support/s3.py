"""A real S3 server: SeaweedFS, on loopback."""

import contextlib
import json
import socket
import subprocess

from tests.support.servers import own_port, wait_until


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
