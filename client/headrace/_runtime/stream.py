"""The stream of a loader's training steps: it opens the session on first use, and is all that moves the position."""

import logging
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from headrace._runtime.cursor import Cursor
from headrace._runtime.session import LoaderConfig, Session
from headrace._runtime.world import refuse_data_loader, whole_number
from headrace.batch import Step
from headrace.errors import UsageError
from headrace_proto.v1 import headrace_pb2 as pb

log = logging.getLogger("headrace")


class SkippedSteps(NamedTuple):
    """Steps that the loop over epochs is about to pass over, or just has."""

    start: int
    stop: int
    handling: BaseException | None  # what the loop itself runs in the handler of, as a retry does


class StepStream:
    def __init__(self, config: LoaderConfig, state: pb.State | None) -> None:
        self._config, self._state = config, state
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
        return self.session or self._start_session(self._state)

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

    def steps(self, stop: int | None) -> Iterator[Step]:
        session = self.open_for_loop()
        end = math.inf if session.length is None else session.length
        interrupted = True
        try:
            with session.recorder.looping.running():
                while self.position < (end if stop is None else stop):
                    # The loop's body may have moved or closed the loader, loaded a state, or forked.
                    if self._cursor is None or session is not self.session or os.getpid() != session.process:
                        session = self.open()
                        self._cursor = self._cursor or session.cursor("", session.position)
                    step = self._cursor.advance()
                    session.position += 1
                    self.finished = session.position == end
                    yield step
            interrupted = False
        finally:
            # Between two epochs the cursor stays, so that the next one's steps are already here.
            if interrupted or self.position >= end:
                self._drop_cursor()
        if self.finished and not self.closed:
            session.backend.flush()

    def move(self, position: int, is_seek: bool = True) -> None:
        self._drop_cursor()
        self.open().position = position
        self.finished, self.skipped = False, None
        self.seeks += is_seek
        for listener in self.listeners:
            listener()

    def restore(self, state: pb.State) -> None:
        self.check_usable()
        self._start_session(state)
        self.move(state.step)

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

    def close(self) -> None:
        self.closed = True
        self._end_session()

    def check_usable(self) -> None:
        if self.closed:
            raise UsageError("the loader is closed; make a new one, with `state=` to go on where it stopped")
        if self.session and os.getpid() != self.session.process:
            raise UsageError("the loader was opened before a fork, and lost its threads; open one in each process")

    def _start_session(self, state: pb.State | None) -> Session:
        session = Session(self._config, state)  # first, as it may refuse the state
        self._end_session()
        self.session, self._lr_factors = session, {}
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
