"""On a real Ray cluster of three nodes, with two trainers reading: whatever dies, the batches stay the same."""

import dataclasses
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace._transport.retries import feeder_number
from headrace._transport.tuning import Tuning
from tests.support.cluster import Cluster
from tests.support.data import row_ids, write_tokens
from tests.support.faults import Forwarder, Gate, await_feeders, digest_of, feeders_of, undisturbed, write_heavy_job
from tests.support.servers import HEADRACE, Server, end_processes, survivors, wait_until

FAULT_STEP = 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("failover")


@pytest.fixture(scope="module")
def gate(folder):
    return Gate(folder / "gate")


@pytest.fixture(scope="module")
def cluster(gate):
    with Cluster(gate.env) as nodes:
        for _ in range(3):
            nodes.add_node()
        yield nodes


@pytest.fixture(scope="module")
def shared_service(cluster, folder):
    with Server(folder / "server", "--ray-address", cluster.address, "--data-root", folder, env=cluster.env) as running:
        yield running


@pytest.fixture
def service(shared_service):
    """A test that leaves it down fails no other."""
    return shared_service if shared_service.process.poll() is None else shared_service.start()


@dataclasses.dataclass(frozen=True)
class FixedReads(Tuning):
    """Reads that grow could fetch the whole run before the fault strikes."""

    usual_read_bytes: int = 2**22

    def next_read_bytes(self, *_):
        return self.usual_read_bytes


def loader_of(job, tuning=None, **options):
    return headrace.Loader(job, _tuning=tuning or FixedReads(), **options)


@pytest.fixture(scope="module")
def job(folder):
    return write_heavy_job(folder, epochs=5)


@pytest.fixture(scope="module")
def expected(job, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_CACHE", str(folder / "reference"))
        return [undisturbed(job, rank) for rank in range(2)]


def read_through(fault, job, address):
    """Both ranks read on threads, and the fault strikes when both are under way. Also returns their reconnects."""
    meeting = threading.Barrier(2, fault, timeout=120)

    def read(rank):
        with loader_of(job, server=address, rank=rank, world_size=2, timeout=120) as loader:
            digests = []
            for step in loader:
                digests.append(digest_of(step))
                if step.index == FAULT_STEP:
                    meeting.wait()
            return digests, loader.stats.reconnects

    with ThreadPoolExecutor(2) as threads:
        digests, reconnects = zip(*threads.map(read, range(2)))
    return list(digests), sum(reconnects)


def feeder_in_use(service, job):
    """The one that has the first stripe, in which the faults strike."""
    feeders = {f":{port}": feeder for feeder, port in await_feeders(service).items()}
    with loader_of(job, server=service.address, rank=0, world_size=2) as loader:
        session = loader._stream.open()
        assert session.opened.train.striping.steps > 2 * FAULT_STEP
        wait_until(lambda: set(session.backend._router.feeders) == set(feeders))
        number = feeder_number(session.opened.fingerprint, session.opened.train.striping, FAULT_STEP, 0)
        return feeders[session.backend._router.choose(number, 0)]


def test_each_worker_has_a_feeder_and_both_ranks_read_a_stripe_from_one(service, cluster, job, expected):
    feeders = await_feeders(service)
    assert [sum(node.runs(feeder.pid) for feeder in feeders) for node in cluster.nodes] == [0, 1, 1]
    in_use = feeder_in_use(service, job)

    def both_are_connected():
        assert sum(link.laddr.port == feeders[in_use] and bool(link.raddr) for link in in_use.net_connections()) == 2

    assert read_through(both_are_connected, job, service.address) == (expected, 0)


def test_a_killed_feeder(service, job, expected):
    victim = feeder_in_use(service, job)
    digests, reconnects = read_through(victim.kill, job, service.address)
    assert digests == expected and reconnects
    assert victim not in await_feeders(service)


def test_a_frozen_feeder(service, job, expected):
    victim = feeder_in_use(service, job)
    digests, reconnects = read_through(victim.suspend, job, service.address)
    assert digests == expected and reconnects
    wait_until(lambda: not survivors([victim]), what="the frozen feeder's end")
    assert victim not in await_feeders(service)


def test_a_cut_connection_through_a_single_published_address(service, job, expected):
    with Forwarder(service.port) as forwarder:

        def cut_soon():
            forwarder.cut_after = forwarder.carried + 2**19

        digests, reconnects = read_through(cut_soon, job, forwarder.address)
    assert digests == expected and reconnects and forwarder.cut_after is None
    assert forwarder.carried > 100e6


@pytest.mark.parametrize("end", [Server.kill, Server.stop])
def test_a_server_that_ends_and_comes_back_with_only_its_cache(service, job, expected, end, folder):
    starting = threading.Thread(target=service.start)

    def restart():
        feeders = feeders_of(service)
        end(service)
        wait_until(lambda: not survivors(feeders), what="the feeders' end")
        (folder / "heavy.parquet").rename(folder / "hidden")
        starting.start()

    try:
        digests, reconnects = read_through(restart, job, service.address)
    finally:
        (folder / "hidden").rename(folder / "heavy.parquet")
        if starting.is_alive():
            starting.join()
    assert digests == expected and reconnects


def test_a_killed_preparation_task_holds_up_no_other_job(service, gate, job, expected, folder):
    held = job | {"sources": {"train": {"path": job["sources"], "transform": "gate"}}}
    small = {"sources": write_tokens(folder / "small.parquet", [3, 4]), "batch": {"max_rows": 2}}
    with ThreadPoolExecutor(1) as thread, gate.shut():
        reading = thread.submit(read_through, lambda: None, held, service.address)
        preparing = gate.waiting_process()
        with pytest.raises(headrace.DataError):
            len(headrace.Loader(small | {"sources": str(folder / "absent.parquet")}, server=service.address))
        assert [sorted(row_ids(step)) for step in headrace.Loader(small, server=service.address)] == [[0, 1]]
        assert not reading.done()
        preparing.kill()
    assert reading.result()[0] == expected


KILLED_TRAINER = """
import json, os, sys, headrace
loader = headrace.Loader(json.loads(sys.argv[1]), server=sys.argv[2], rank=1, world_size=2)
for step in loader:
    if step.index == 30:
        print(json.dumps(loader.state_dict()), flush=True)
    if step.index == 60:
        os.kill(os.getpid(), 9)
"""


def test_a_killed_trainer_resumes_from_its_state_and_a_stalled_rank_holds_up_nobody(service, job, expected):
    with loader_of(job, server=service.address, rank=0, world_size=2) as stalled:
        steps = iter(stalled)
        first = [digest_of(next(steps))]
        killed = subprocess.run([sys.executable, "-c", KILLED_TRAINER, json.dumps(job), service.address], stdout=-1)
        assert killed.returncode == -9
        with loader_of(job, server=service.address, rank=1, world_size=2, state=json.loads(killed.stdout)) as back:
            assert list(map(digest_of, back)) == expected[1][31:]
        assert first + list(map(digest_of, steps)) == expected[0]


def test_a_node_that_does_not_see_the_cache_is_named(cluster, folder):
    # This path leads to another folder in each node, as when a volume is not mounted.
    flags = ["--ray-address", cluster.address, "--cache", "/proc/self/cwd/cache", "--port", "0", "--http-port", "0"]
    refused = subprocess.run([*HEADRACE, "serve", *flags], env=cluster.env, cwd=folder, capture_output=True, text=True)
    assert refused.returncode == 1
    assert "Ray node" in refused.stderr and "does not see the cache" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_a_killed_worker_node_and_a_restart_while_ray_still_lists_it(service, cluster, job, expected):
    in_use = feeder_in_use(service, job)
    other, worker = sorted(cluster.nodes[1:], key=lambda node: node.runs(in_use.pid))
    digests, reconnects = read_through(worker.kill, job, service.address)
    assert digests == expected and reconnects
    service.stop()
    service.start()
    assert all(other.runs(feeder.pid) for feeder in await_feeders(service))


def test_feeders_fall_back_on_the_head_and_leave_it_when_a_worker_joins(service, cluster):
    def all_run_on(node):
        return all(node.runs(feeder.pid) for feeder in await_feeders(service))

    for worker in cluster.nodes[1:]:
        worker.kill()
    wait_until(lambda: all_run_on(cluster.nodes[0]), 120)
    worker = cluster.add_node()
    wait_until(lambda: all_run_on(worker), 120)


def await_full_buffer(loader):
    wait_until(lambda: not loader._stream._cursor._frames._stripes[0]._has_room(), what="a full buffer")


def set_timeout(loader, seconds):
    """Once the run is under way, as a short one would also cover the opening."""
    loader._stream.session.backend.timeout = seconds


def test_an_outage_that_ends_before_the_prefetched_steps_do_is_no_error(service, job, expected):
    tuning = FixedReads(usual_read_bytes=2**20, min_frames=10)  # about 150 steps
    with loader_of(job, tuning, server=service.address, rank=0, world_size=2) as loader:
        digests = []
        for step in loader:
            digests.append(digest_of(step))
            if step.index == FAULT_STEP:
                await_full_buffer(loader)
                service.stop()
                set_timeout(loader, 1)
            if step.index == FAULT_STEP + 60:  # it has room again by now, and asks in vain
                time.sleep(3)
                set_timeout(loader, 120)
                service.start()
        assert digests == expected[0]


def test_past_the_timeout_the_error_says_what_failed_and_when(service, job):
    with loader_of(job, server=service.address) as loader:
        steps = iter(loader)
        next(steps)
        await_full_buffer(loader)
        set_timeout(loader, 2)
        feeders = feeders_of(service)
        service.kill()
        end_processes(feeders)
        with pytest.raises(headrace.UnavailableError, match=r"in 2 s, since [\d:]+: at [\d:]+, .*gave UNAVAILABLE"):
            list(steps)
