"""Machines that share no disk, or only seem to."""

import itertools
import os
import shutil
import subprocess

import pytest

import headrace
from tests.support.cluster import Cluster, can_mount, on_own_disk
from tests.support.faults import digest_of, undisturbed, write_short_rows
from tests.support.no_shared_disk import CACHE, DATA, SeparateDisks, upload
from tests.support.s3 import Relay, file_system, running_s3, sometimes
from tests.support.servers import HEADRACE, wait_until


@pytest.fixture(autouse=True)
def mounts():
    if not can_mount():
        pytest.skip("needs `unshare -rm`, to give each node a disk")


@pytest.mark.timeout(900)
def test_three_nodes_and_two_servers_prepare_serve_resume_and_prune(tmp_path):
    if not shutil.which("weed"):
        pytest.skip("needs an S3 server: put SeaweedFS's `weed` on PATH")
    for name in "data", "s3":
        (tmp_path / name).mkdir()
    write_short_rows(tmp_path / "data", 120_000, 6)
    job = {"sources": DATA, "batch": {"max_tokens": 16_384}}
    expected = [undisturbed(job | {"sources": str(tmp_path / "data")}, rank) for rank in range(2)]
    with (
        running_s3(tmp_path / "s3") as variables,
        Relay(variables) as relay,
        SeparateDisks(tmp_path, relay.variables, 10**6) as machines,
    ):
        upload((tmp_path / "data").iterdir(), store := file_system(variables))
        servers = machines.start(), machines.add_server("--feeders", 1)

        def prune():
            command = [*HEADRACE, "cache", "prune", "--cache", CACHE]
            return subprocess.run(
                command, env=os.environ | variables, capture_output=True, text=True, check=True
            ).stdout

        def loader_of(rank, server, **options):
            return headrace.Loader(job, server=servers[server].address, rank=rank, world_size=2, **options)

        with loader_of(0, server=0) as first, loader_of(1, server=1) as second:
            begun, state = list(map(digest_of, itertools.islice(first, 10))), first.state_dict()
            store.copy_file("data/job/00.parquet", "data/job/99.parquet")  # the other server must not take this up
            assert "Removed 0 data sets" in prune()
            relay.fault = sometimes("throttle", 0.2)
            assert list(map(digest_of, second)) == expected[1]
        store.delete_file("data/job/99.parquet")
        wait_until(lambda: "; 0 B stay" in prune())
        with loader_of(0, server=1, state=state) as resumed:
            assert begun + list(map(digest_of, resumed)) == expected[0]
        sizes = machines.local_sizes()
        assert len(sizes) == 5 and max(sizes) <= 10**6 and sum(size > 500_000 for size in sizes) >= 2


def test_a_node_whose_locks_are_its_own_is_refused(tmp_path):
    (locks := tmp_path / "cache/v1/locks").mkdir(parents=True)
    with Cluster() as cluster:
        cluster.add_node(on_own_disk(locks, 10**6))  # as with NFS and `nolock`
        flags = ["--ray-address", cluster.address, "--cache", tmp_path / "cache", "--port", "0", "--http-port", "0"]
        command, env = [*HEADRACE, "serve", *flags], os.environ | cluster.env
        refused = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert refused.returncode == 1 and "does not see the server's locks" in refused.stderr
