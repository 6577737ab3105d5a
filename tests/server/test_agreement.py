"""Which trainers the server takes for ranks of one world, and when it holds that they disagree."""

import contextlib
from types import SimpleNamespace

import pytest

from headrace import UsageError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.agreement import Agreement

CHANGE = pb.ChangeCall(step=90, handed_out=120, digest="a", text="skip=5")
OTHER = pb.ChangeCall(step=90, handed_out=120, digest="b", text="skip=6")


@pytest.fixture
def server_side():
    agreement = Agreement()
    with contextlib.ExitStack() as stack:

        def join(loader, rank, *calls, world="", user=""):
            log = pb.ChangeLog(loader=loader, origin="first", world=world, process=rank, calls=calls)
            request = pb.OpenRequest(trainer=loader, seat=pb.Seat(rank=rank, world_size=2), change_log=log)
            stack.enter_context(agreement.joined(request, SimpleNamespace(fingerprint="now", user=user)))

        def report(loader, step, handed_out):
            return agreement.report(pb.ReportRequest(trainer=loader, step=step, handed_out=handed_out))

        yield SimpleNamespace(join=join, report=report, leave_all=stack.close)


def test_a_rank_that_has_yet_to_go_back_is_not_blamed_and_one_that_goes_on_is(server_side):
    server_side.join("a", 0, CHANGE)
    server_side.join("b", 1)
    assert server_side.report("b", 120, 120) == server_side.report("b", 90, 120) == ""
    told = server_side.report("b", 91, 121)
    assert "rank 0 called `loader.change(skip=5)` at step 90, and rank 1 went on" in told
    assert server_side.report("a", 91, 121) == told


def test_a_change_that_another_rank_has_passed_is_refused(server_side):
    server_side.join("b", 1)
    server_side.report("b", 95, 125)
    with pytest.raises(UsageError, match="rank 1 went on without"):
        server_side.join("a", 0, CHANGE)


@pytest.mark.parametrize("apart", [{"world": "another launch"}, {"user": "ana"}])
def test_other_worlds_with_the_same_job_are_not_compared(server_side, apart):
    server_side.join("a", 0, CHANGE)
    server_side.join("b", 1, OTHER, **apart)
    with pytest.raises(UsageError, match=r"skip=5.*skip=6"):
        server_side.join("c", 1, OTHER)


def test_two_runs_that_cannot_be_told_apart_are_left_alone(server_side):
    for loader, rank in ("a", 0), ("b", 1), ("c", 0), ("d", 1):
        server_side.join(loader, rank)
    server_side.join("a", 0, CHANGE)
    server_side.join("d", 1, OTHER)
    assert server_side.report("c", 200, 200) == server_side.report("b", 200, 200) == ""


def test_a_world_is_forgotten_when_its_last_rank_leaves(server_side):
    server_side.join("a", 0, CHANGE)
    server_side.leave_all()
    server_side.join("b", 1, OTHER)
    assert server_side.report("b", 200, 200) == ""
