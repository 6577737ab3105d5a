"""Three Ray nodes that each have a disk of their own, with the cache and the data in a real S3 server."""

import contextlib
from pathlib import Path

from tests.support.cluster import Cluster, as_seen_by, on_own_disk
from tests.support.servers import HEADRACE, Server

CACHE, DATA = "s3://cache/shared", "s3://data/job"


def upload(files, store):
    """Makes the two buckets, and copies these files to DATA."""
    for bucket in "cache", "data":
        store.create_dir(bucket)
    for path in map(Path, files):
        with store.open_output_stream(f"{DATA.removeprefix('s3://')}/{path.name}", compression=None) as stream:
            stream.write(path.read_bytes())


class SeparateDisks(contextlib.ExitStack):
    """A server's own process counts as one more machine."""

    def __init__(self, folder, variables, local_bytes):
        super().__init__()
        self.folder, self.local_bytes, self.servers = folder, local_bytes, []
        self.mount = folder / "disk"
        self.mount.mkdir()
        self.prefix = on_own_disk(self.mount, 2 * local_bytes)
        self.cluster = self.enter_context(Cluster(variables))

    def start(self, nodes=3):
        for _ in range(nodes):
            self.cluster.add_node(self.prefix)
        return self.add_server()

    def add_server(self, *flags):
        flags += "--ray-address", self.cluster.address, "--data-root", DATA, "--cache", CACHE
        flags += "--local-cache", self.mount / "local", "--local-cache-size", f"{self.local_bytes}B"
        folder, command = self.folder / f"server-{len(self.servers)}", [*self.prefix, *HEADRACE]
        self.servers.append(self.enter_context(Server(folder, *flags, env=self.cluster.env, command=command)))
        return self.servers[-1]

    def disks(self):
        """Of the machines that are running, as this process reaches them."""
        processes = [each.process for each in (*self.cluster.nodes, *self.servers)]
        disks = [as_seen_by(process, self.mount) for process in processes if process.poll() is None]
        own, mounted = self.mount.stat().st_dev, []
        for disk in disks:
            with contextlib.suppress(OSError):
                mounted += [disk] * (disk.stat().st_dev != own)  # one that is starting has not mounted it yet
        return mounted

    def local_sizes(self):
        sizes = []
        for disk in self.disks():
            with contextlib.suppress(OSError):
                sizes.append(sum(path.stat().st_size for path in (disk / "local").rglob("*")))
        return sizes
