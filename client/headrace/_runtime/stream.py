"""The stream of a loader's training steps: it opens the session on first use, and is all that moves the position."""

import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from headrace._runtime.change_log import first_log, log_with
from headrace._runtime.cursor import Cursor
from headrace._runtime.session import LoaderConfig, Session
from headrace._runtime.states import Entry, Saved, carried_with, entry_of, job_with, resumed_job
from headrace._runtime.world import refuse_data_loader, whole_number
from headrace.batch import Batch, Step
from headrace.errors import JobError, UsageError
from headrace.job import Change, Job
from headrace.stats import Stats
from headrace_proto.v1 import headrace_pb2 as pb

log = logging.getLogger("headrace")


class SkippedSteps(NamedTuple):
    """Steps that the loop over epochs is about to pass over, or just has."""

    start: int
    stop: int
    handling: BaseException | None  # what the loop itself runs in the handler of, as a retry does


class StepStream:
    def __init__(self, config: LoaderConfig, saved: Saved, transform: Callable[[Batch], Batch] | None) -> None:
        self._transform = transform
        self._config, (self._state, self.carried) = config, saved
        self.job = resumed_job(config.job, saved)
        self.change_listeners: list[Callable[[], object]] = []
        self.replanned: tuple[int, ...] = ()  # each time that the steps became others, the first that may differ
        self._earlier_stats = Stats()  # of the sessions that changes have ended
        self.session: Session | None = None
        self.listeners: list[Callable[[], object]] = []
        self.seeks = 0  # by the user, as opposed to moves to the next epoch
        self.skipped: SkippedSteps | None = None
        self.finished = self.closed = self._warned_of_skip = False
        self._close_session: Callable[[], object] | None = None
        self._cursor: Cursor | None = None
        self._lr_factors: dict[int, float] = {}  # the last ones known, for when there is no cursor

    @property
    def position(self) -> int:
        return self.session.position if self.session else self._state.step if self._state else 0

    def open(self) -> Session:
        self.check_usable()
        return self.session or self._start_session(self.job, Saved(self._state, self.carried))

    def open_for_loop(self) -> Session:
        refuse_data_loader()
        session, now = self.open(), self._config.world.resolve()
        if now[:2] != session.rank_info[:2]:
            raise UsageError(
                f"the loader was opened for a world of {session.rank_info.world_size}, and the process group now has "
                f"{now.world_size} ranks; first use the loader after the group is initialised"
            )
        return session

    def last_session(self) -> Session:
        """For what was learned on opening, which stays true after closing."""
        return self.session or self.open()

    def steps(self, stop: Callable[[], int | None] = lambda: None) -> Iterator[Step]:
        """`stop` is asked at each step, as the loop's body may make a change, which moves it."""
        session = self.open_for_loop()
        interrupted = True
        try:
            while self._is_before(stop()):
                session = self.open()
                with session.recorder.looping.running():
                    while session is self.session and self._is_before(stop()):
                        # The loop's body may have moved or closed the loader, or forked.
                        if self._cursor is None or os.getpid() != session.process:
                            self._cursor = self.open().cursor("", session.position)
                        session.check_agreement()
                        step = self.transformed(self._cursor.advance())
                        session.position += 1
                        session.handed_out += 1
                        self.finished = session.position == session.length
                        yield step
            interrupted = False
        finally:
            # Between two epochs the cursor stays, so that the next one's steps are already here.
            if interrupted or not self._is_before(None):
                self._drop_cursor()
        if self.finished and not self.closed:
            self.open().backend.flush()
            self.open().check_agreement()

    def transformed(self, step: Step) -> Step:
        return step._mapped(self._transform) if self._transform else step

    def change(self, keys: Mapping[str, Any]) -> None:
        """The run is opened again with one more change, and takes over only once nothing can refuse it."""
        old = self.open()
        old.check_agreement()
        try:
            change = Change(step=old.position, **keys)
        except JobError as error:
            raise JobError(f"the change at step {old.position:,}: {str(error).removeprefix('the job: ')}") from None
        carried = carried_with(old.job, self.carried, change)
        job = job_with(self._config.job, carried)
        state = pb.State(version=old.opened.state.version, step=old.position, identity=old.opened.state.identity)
        session = self._start_session(job, Saved(state, carried), entry_of(change))
        self._earlier_stats = _added(self._earlier_stats, old.stats())
        self.finished = self.finished and session.position == session.length
        if (skip := self.skipped) and skip.start == session.position:
            found = session.locate(skip.start - 1)
            self.skipped = skip._replace(stop=found.epoch_stop) if found.epoch_stop > skip.start else None
        for listener in self.change_listeners:
            listener()

    def stats(self) -> Stats:
        return _added(self._earlier_stats, self.session.stats()) if self.session else Stats()

    def move(self, position: int, is_seek: bool = True) -> None:
        self._drop_cursor()
        self.open().position = position
        self.finished, self.skipped = False, None
        self.seeks += is_seek
        for listener in self.listeners:
            listener()

    def restore(self, saved: Saved) -> None:
        """The state's changes take the place of those made here, so the run goes on as it would in a new process."""
        self.check_usable()
        session = self._start_session(resumed_job(self._config.job, saved), saved)
        self._earlier_stats = Stats()
        self.move(session.position)

    def resume_step(self) -> int:
        skip, position = self.skipped, self.position
        # A save in `except` or `finally` belongs to a run that was interrupted, and did not choose to move on.
        if skip is None or position not in (skip.start, skip.stop) or sys.exc_info()[1] not in (None, skip.handling):
            return position
        if not self._warned_of_skip and self.last_session().rank_info.rank == 0:
            self._warned_of_skip = True
            log.warning(
                "headrace: an epoch was left early, so this state resumes at step %d and skips the %d steps before it. "
                "To stop and go on later instead, save inside the loop over the epoch's steps",
                skip.stop,
                skip.stop - skip.start,
            )
        return skip.stop

    def lr_factor(self, step: int) -> float:
        factors = self._cursor.lr_factors if self._cursor and self._cursor.lr_factors else self._lr_factors
        if step not in factors:
            factors = self._lr_factors = {step: self.open().locate(self.checked_step(step)).lr_factor}
        return factors[step]

    def checked_step(self, step: int, end_allowed: bool = True) -> int:
        index, length = whole_number("the step", step), self.last_session().length
        if length is not None and index >= length + end_allowed:
            raise UsageError(f"step {index:,} is past the end of the run, which has {length:,} steps, counted from 0")
        return index

    def close(self, error: BaseException | None = None) -> None:
        self.closed = True
        if self.session:
            self.session.ending.note(error)
        self._end_session()

    def check_usable(self) -> None:
        if self.closed:
            raise UsageError("the loader is closed; make a new one, with `state=` to go on where it stopped")
        if self.session and os.getpid() != self.session.process:
            raise UsageError("the loader was opened before a fork, and lost its threads; open one in each process")

    def _is_before(self, stop: int | None) -> bool:
        """Whether a step lies ahead, before `stop` and the run's end."""
        session = self.last_session()
        length = session.length
        return (stop is None or session.position < stop) and (length is None or session.position < length)

    def _start_session(self, job: Job, saved: Saved, change: Entry | None = None) -> Session:
        old = self.session
        change_log = old.change_log if old else first_log(self._config.world.resolve().process, saved.state)
        if old and change:
            change_log = log_with(change_log, change, old.handed_out)
        session = Session(replace(self._config, job=job), saved.state, change_log)  # first, as it may be refused
        try:
            session.show_warnings(old if change else None)
        except BaseException:  # as when warnings are errors
            session.close()
            raise
        if old:
            session.handed_out = old.handed_out
            if old.opened.fingerprint != session.opened.fingerprint:
                self.replanned += (session.position if change else 0,)
        self._end_session()
        self.session, self.job, self.carried, self._lr_factors = session, job, saved.carried, {}
        self._close_session = weakref.finalize(self, session.close)
        return session

    def _end_session(self) -> None:
        self._drop_cursor()
        if self._close_session:
            self._close_session()

    def _drop_cursor(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            self._lr_factors = cursor.lr_factors or self._lr_factors
            cursor.close()


def _added(earlier: Stats, now: Stats) -> Stats:
    return replace(now, **{key: own + vars(now)[key] for key, own in vars(earlier).items() if key != "skipped"})
