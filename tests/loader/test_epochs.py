"""A state saved around an epoch that is left early resumes what the unbroken run goes on to, and loses nothing else."""

import contextlib
import copy
import itertools

import pytest

import headrace
from tests.support.data import write_tokens


@pytest.fixture
def job(tmp_path):
    """Three epochs of five steps."""
    return {"sources": write_tokens(tmp_path / "rows.parquet", [4] * 10), "batch": {"max_rows": 2}, "epochs": 3}


@pytest.fixture
def loader(job):
    with headrace.Loader(job) as loader:
        yield loader


def saved(loader):
    return loader.state_dict()["step"]


class Bar:
    """Wraps an iterable as tqdm does."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        for each in self.iterable:  # noqa: UP028
            yield each


def by_break(steps):
    taken = []
    for step in steps:
        taken.append(step.index)
        if len(taken) == 2:
            break
    return taken


LEAVING = {
    "break": by_break,
    "bar": lambda epoch: by_break(Bar(epoch)),
    "enumerate": lambda epoch: by_break(step for _, step in enumerate(epoch)),
    "islice": lambda epoch: [step.index for step in itertools.islice(epoch, 2)],
}


@pytest.mark.parametrize("leave", LEAVING.values(), ids=LEAVING)
def test_a_resume_after_leaving_an_epoch_equals_the_unbroken_run(job, address, leave):
    def run(state=None):
        with headrace.Loader(job, server=address, state=state) as loader:
            return [(leave(epoch), loader.state_dict()) for epoch in loader.epochs()]

    whole = run()
    assert [steps for steps, _ in whole] == [[0, 1], [5, 6], [10, 11]]
    for number, (_, state) in enumerate(whole, 1):
        assert state.keys() == {"version", "step", "identity"}
        assert run(state) == whole[number:]


def test_a_save_inside_the_inner_loop_skips_nothing(loader):
    for epoch in loader.epochs():
        for _ in range(2):  # the second loop goes on after the first
            for step in itertools.islice(epoch, 2):
                assert saved(loader) == step.index + 1
    assert saved(loader) == loader.position == 15


def test_a_look_at_the_next_step_does_not_end_the_loop_around_it(loader):
    for epoch in loader.epochs():
        for _ in epoch:
            next(iter(epoch))
            assert saved(loader) == 2
            return


@pytest.mark.parametrize("begun", [True, False])
def test_a_save_at_the_top_of_an_epoch_starts_there(loader, begun):
    for epoch in loader.epochs():
        assert saved(loader) == epoch.first == 5 * epoch.index
        if begun:
            by_break(epoch)


def test_an_iterator_that_is_kept_has_not_left_its_epoch_until_it_is_closed(loader):
    for epoch in loader.epochs():
        steps = iter(epoch)
        next(steps)
        assert saved(loader) == epoch.first + 1
        steps.close()
        assert saved(loader) == epoch.stop


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_save_after_an_exception_keeps_the_rest_of_the_epoch(loader, error):
    states = []
    with contextlib.suppress(error):
        for epoch in loader.epochs():
            try:
                for _ in epoch:
                    raise error
            except error:
                states.append(saved(loader))
                raise
            finally:
                states.append(saved(loader))
    assert [*states, saved(loader)] == [1, 1, 1]


def test_a_run_inside_a_handler_still_skips(loader):
    try:
        raise MemoryError
    except MemoryError:
        assert [(by_break(epoch), saved(loader))[1] for epoch in loader.epochs()] == [5, 10, 15]


@pytest.mark.parametrize("wrap", [lambda epochs: epochs, Bar])
def test_leaving_both_loops_keeps_the_rest_of_the_epoch(loader, wrap):
    epochs = wrap(loader.epochs())
    for epoch in epochs:
        by_break(epoch)
        break
    assert saved(loader) == 2
    assert [step.index for step in next(loader.epochs())] == [2, 3, 4]


def test_epochs_that_are_listed_first_are_all_served(loader):
    epochs = list(loader.epochs())
    assert saved(loader) == 0
    assert [step.index for epoch in epochs for step in epoch] == list(range(15))


def test_a_seek_and_a_stated_step_overrule_the_skip(loader):
    for epoch in loader.epochs():
        by_break(epoch)
        assert loader.state_dict(loader.position)["step"] == 2
        loader.seek(1)
        assert saved(loader) == 1
        break


def test_a_state_that_skips_says_so_once(loader, caplog):
    for epoch in loader.epochs():
        by_break(epoch)
        saved(loader)
    (message,) = caplog.messages
    assert "resumes at step 5 and skips the 3 steps" in message


def test_the_rate_after_a_resume_is_that_of_the_unbroken_run(job):
    torch = pytest.importorskip("torch")

    def run(state=None):
        optimizer, found = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0), []
        with headrace.Loader(job | {"lr": {"schedule": "linear"}}, state=state) as loader:
            headrace.optim.scheduler(optimizer, loader)
            for epoch in loader.epochs():
                for step in itertools.islice(epoch, 2):
                    optimizer.step()
                    assert optimizer.param_groups[0]["lr"] == step.lr_factor
                found.append((step.lr_factor, loader.state_dict()))
        return found

    whole = run()
    assert run(whole[0][1]) == whole[1:]


def test_a_copy_of_an_unopened_loader_has_its_own_position(loader):
    with copy.copy(loader) as other:
        other.seek(3)
    assert (saved(loader), saved(other)) == (0, 3)
