"""Rows are worked on in child processes, and a hang or a crash there names its row."""

import contextlib
import os
import threading

import numpy as np
import psutil
import pytest

from headrace.errors import DataError
from headrace_server.core.row_workers import RowLimits, RowWorkers
from headrace_server.core.stages import in_stages
from headrace_server.core.tasks import in_background
from tests.feeding.row_work import act, act_later

pytestmark = pytest.mark.slow
describe = "row {}".format


@pytest.fixture
def workers():
    yield (workers := RowWorkers(RowLimits(workers=2, row_seconds=0.5)))
    workers.close()


def test_results_keep_their_order_and_the_processes_end_on_closing(workers):
    items, pids = zip(*workers.map(act, range(500), describe))
    assert items == tuple(range(500))
    assert os.getpid() not in pids
    children = [psutil.Process(pid) for pid in set(pids)]
    workers.close()
    assert psutil.wait_procs(children, 30)[1] == []


@pytest.mark.parametrize(
    ("fault", "words"), [("crash", "crashed .signal 11"), ("exit", "exit status 3"), ("spin", "did not end in 0.5 s")]
)
@pytest.mark.parametrize("work", [act, act_later])
def test_a_fault_names_its_row_and_later_rows_are_served(workers, fault, words, work):
    with pytest.raises(DataError, match=f"^row 13: .*{words}"):
        workers.map(work, [*range(13), fault, *range(9)], describe)
    assert [item for item, _ in workers.map(act, range(9), describe)] == list(range(9))


def test_all_rows_pass_a_stage_before_any_goes_on():
    seen = []

    def stages(count):
        for _ in range(count):
            yield
        return -count

    assert in_stages(lambda count: stages(count) if count else 0, [2, 0, 1], seen.append) == [-2, 0, -1]
    assert seen == [0, 1, 2, 0, 2, 0, 2, 0]


def test_each_row_has_the_whole_time_limit(workers):
    assert len(workers.map(act_later, ["slow"] * 20, describe)) == 20


def test_arrays_of_any_size_and_layout_come_back_whole(workers):
    table = np.arange(3 * 10**6).reshape(1000, -1)
    arrays = [
        table,
        table.T,
        table[::2, 1],
        table[:0],
        np.ones(9999, np.uint8),
        table[0].astype(np.float32),
        b"x" * 10**5,
    ]
    found = workers.map(act, [{"array": own} for own in arrays] * 2, describe)
    for own, (item, _) in zip(arrays * 2, found, strict=True):
        np.testing.assert_array_equal(item["array"], own, strict=True)


def test_answers_that_are_still_held_are_not_overwritten_by_later_ones(workers):
    held = [workers.map(act, [{"array": np.full(5000, number)}], describe)[0][0]["array"][7:] for number in range(30)]
    assert all((own == number).all() for number, own in enumerate(held))


def test_an_answer_that_could_not_be_read_is_not_taken_for_the_next(monkeypatch):
    def fail(_):
        raise MemoryError

    with contextlib.closing(RowWorkers(RowLimits(workers=1))) as workers:
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr("pickle.load", fail)
            workers.map(act, ["first"], describe)
        assert workers.map(act, ["second"], describe)[0][0] == "second"


def test_an_error_comes_back_as_it_was_raised(workers):
    with pytest.raises(KeyError, match="no such thing"):
        workers.map(act, [1, "raise"], describe)


def test_a_process_that_is_killed_once_costs_nothing(workers, tmp_path):
    items = [1, tmp_path / "killed", 2]
    assert [item for item, _ in workers.map(act, items, describe)] == items


def test_waiting_for_storage_is_no_hang(workers):
    assert workers.map(act, ["slow storage"], describe)[0][0] == "slow storage"


def test_a_function_that_hangs_in_this_process_names_its_row_each_time(workers):
    released = threading.Event()
    for _ in range(3):  # more than there are threads
        with pytest.raises(DataError, match=r"^row 2: work on this row did not end"):
            workers.map(lambda item: item == 2 and released.wait(), range(4), describe, here=True)
    released.set()


def test_rows_that_hang_on_every_thread_hold_up_no_other_read(workers):
    released, begun = threading.Event(), threading.Barrier(3)
    stuck = in_background(lambda: workers.map(lambda _: (begun.wait(), released.wait()), range(2), describe, here=True))
    try:
        begun.wait()
        assert in_background(lambda: workers.map(abs, [-1, -2], describe, here=True)).result(15) == [1, 2]
        assert "did not end" in str(stuck.exception(15))
    finally:
        released.set()


def test_reads_of_one_row_each_use_all_workers():
    workers, begun, met = RowWorkers(RowLimits(workers=3)), threading.Semaphore(0), threading.Barrier(3, timeout=10)

    def meet(_):
        begun.release()
        return met.wait()

    reads = []
    for _ in range(3):
        reads.append(in_background(lambda: workers.map(meet, [0], describe, here=True)))
        begun.acquire()
    assert sorted(read.result()[0] for read in reads) == [0, 1, 2]
    workers.close()


def test_a_program_that_a_hanging_row_started_is_ended_too(tmp_path):
    workers = RowWorkers(RowLimits(workers=1, row_seconds=2))
    with pytest.raises(DataError, match="did not end"):
        workers.map(act, [("program", tmp_path / "pid")], describe)
    workers.close()
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.wait_procs([program := psutil.Process(int((tmp_path / "pid").read_text()))], 3)
        assert program.status() == psutil.STATUS_ZOMBIE
