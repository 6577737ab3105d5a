"""Misuse gets a clear error, and every way of leaving a loop lets go of what it held."""

import gc
import multiprocessing
import subprocess
import sys
import threading

import psutil
import pytest
import torch.distributed as distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, IterableDataset

import headrace
from headrace._transport.tuning import Tuning
from tests.integrations.processes import on_processes
from tests.support.data import random_lengths, row_ids, write_tokens
from tests.support.servers import wait_until


@pytest.fixture
def job(tmp_path):
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(200))
    return {"sources": path, "eval": {"valid": path}, "epochs": "endless", "batch": {"max_rows": 4}}


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def in_data_loaders(job):
    def first(data, **options):
        return next(iter(DataLoader(data, **options)))

    forked = {"num_workers": 1, "multiprocessing_context": "fork"}
    with headrace.Loader(job | {"epochs": 1}) as loader:
        for _ in ("before it is open", "and after"):
            for data, options in [
                (Wrapper(loader), forked | {"batch_size": None}),
                (loader, forked),
                (loader, {}),
                (loader, {"batch_size": None}),
                (loader.eval("valid"), {}),
                (Wrapper(loader), {}),
                (Wrapper(loader), {"batch_size": None}),
                (Wrapper(loader.eval("valid")), {"batch_size": 2}),
            ]:
                with pytest.raises(headrace.UsageError, match="inside a DataLoader"):
                    first(data, **options)
            loader.step(0)
        assert loader.position == 0


def test_a_loader_inside_a_data_loader_is_refused(job):
    on_processes(1, in_data_loaders, job)


def after_a_fork(job, address):
    with headrace.Loader(job, server=address) as loader:
        steps, valid = iter(loader), iter(loader.eval("valid"))
        next(steps), next(valid)

        def child():
            uses = [steps.__next__, valid.__next__, loader.__iter__, lambda: loader.step(3), lambda: loader.seek(3)]
            for use in uses:
                with pytest.raises(headrace.UsageError, match="before a fork"):
                    use()
            loader.close()

        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0, process.exitcode
        rows = [row_ids(next(steps)) for _ in range(2000)]  # past all that was fetched before the fork
        assert (rows[-1], loader.stats.reconnects) == (row_ids(loader.step(2000)), 0)


def test_a_forked_child_is_refused_and_its_parent_goes_on(job, address, monkeypatch):
    # As docs/trainers.md advises: gRPC's own fork handlers now and then abort a child before it runs.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    on_processes(1, after_a_fork, job, address)


def with_a_process_group(job):
    early = headrace.Loader(job, rank=0, world_size=1)
    early.step(0)
    lazy = headrace.Loader(job)
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for loader in (headrace.Loader(job, world_size=3), headrace.Loader(job, rank=0, world_size=1), early):
        with loader, pytest.raises(headrace.UsageError, match=r"the process group (now )?has 2 ranks"):
            next(iter(loader))
    group = distributed.new_group([0])
    if rank:
        with pytest.raises(headrace.UsageError, match="not in `group`"):
            next(iter(headrace.Loader(job, group=group)))
    with lazy:
        next(iter(lazy))
        return lazy.rank, lazy.world_size


def test_a_world_that_the_process_group_contradicts_is_refused(job):
    assert on_processes(2, with_a_process_group, job) == [(0, 2), (1, 2)]


def test_a_loader_opened_before_the_process_group_is_refused(job, tmp_path):
    with headrace.Loader(job) as loader:
        loader.step(0)
        distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
        try:
            for steps in (loader, loader.eval("valid")):
                with pytest.raises(headrace.UsageError, match="first use the loader after the group is initialised"):
                    next(iter(steps))
        finally:
            distributed.destroy_process_group()


@pytest.fixture
def new_threads(address):
    """The names of the threads that began during the test and still run. The collector must not help."""
    before = set(threading.enumerate())
    gc.disable()
    yield lambda: {thread.name for thread in set(threading.enumerate()) - before}
    gc.enable()


@pytest.mark.parametrize("steps_of", [iter, lambda each: next(each.epochs()), lambda each: each.eval("valid")])
def test_a_break_or_an_exception_ends_the_prefetching(job, address, new_threads, steps_of):
    tuning = Tuning(usual_read_bytes=0, min_frames=0)  # so that the thread cannot end by having read everything
    with headrace.Loader(job | {"batch": {"max_rows": 1}, "epochs": 50}, server=address, _tuning=tuning) as loader:
        for _ in steps_of(loader):
            break
        assert "headrace-prefetch" not in new_threads()
        with pytest.raises(ZeroDivisionError) as kept:
            for step in steps_of(loader):
                step.index / 0
        assert "headrace-prefetch" not in new_threads(), kept
    wait_until(lambda: not new_threads(), 30, "the end of all threads")


def test_closing_ends_loops_that_are_still_held(job, address, new_threads):
    loader = headrace.Loader(job, server=address)
    loops = [iter(loader), iter(loader.eval("valid"))]
    for loop in loops:
        next(loop)
    assert "headrace-prefetch" in new_threads()
    loader.close()
    wait_until(lambda: not new_threads(), 30, "the end of all threads")
    for loop in loops:
        with pytest.raises(headrace.UsageError, match="the loader is closed"):
            next(loop)


def test_a_forgotten_loader_lets_go_of_everything(job, address, new_threads):
    loop = iter(headrace.Loader(job, server=address))
    next(loop)
    del loop
    wait_until(lambda: not new_threads(), 30, "the end of all threads")


def test_an_exception_closes_every_connection(job, server):
    def connections():
        return [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_ESTABLISHED]

    before = connections()
    with pytest.raises(ZeroDivisionError), headrace.Loader(job, server=server.address) as loader:
        for step in loader:
            assert [each for each in connections() if each not in before]
            step.index / 0
    wait_until(lambda: all(each in before for each in connections()), 10, "the end of all connections")


def test_importing_the_client_imports_no_framework():
    code = "import sys, headrace.integrations.accelerate; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "accelerate", "lightning", "ray"} & set(imported)
