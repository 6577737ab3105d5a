"""The loader: a position in a run."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from headrace._runtime.cursor import Cursor
from headrace._runtime.epochs import Epoch, Epochs, Skip
from headrace._runtime.session import Session, Settings, inside_data_loader, refuse_data_loader
from headrace._runtime.state import state_at, state_from
from headrace._runtime.world import World, whole_number
from headrace._transport.channels import Endpoint, Tls
from headrace.batch import Step
from headrace.errors import EndlessError, LimitError, UsageError
from headrace.job import Job, JobLike
from headrace.job.values import MAX_RANKS
from headrace.stats import Stats

if TYPE_CHECKING:
    import torch

    from headrace_proto.v1 import headrace_pb2 as pb

log = logging.getLogger("headrace")


class Loader:
    """The steps of a job, for one rank. It opens on first use. docs/client.md describes each argument."""

    def __init__(
        self,
        job: JobLike,
        *,
        server: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        device: torch.device | str | int | None = None,
        state: Mapping[str, Any] | None = None,
        token: str | None = None,
        timeout: float | None = None,
        tls: Tls | None = None,
        split_size: int = 1,
        infeed: int = 1,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout is {timeout!r}; give a number of seconds above 0, or math.inf")
        if whole_number("infeed", infeed, 1) * whole_number("world_size", world_size or 1, 1) > MAX_RANKS:
            raise LimitError(f"the world is past the limit of {MAX_RANKS:,} ranks; use model parallelism")
        server = server or os.environ.get("HEADRACE_SERVER")
        self.job = Job.load(job)
        self._world = World(rank, world_size, group, split_size)
        self._settings = Settings(
            self.job, Endpoint.of(server, token, tls) if server else None, timeout, infeed, device
        )
        self._state = None if state is None else state_from(state)
        self._position = self._state.step if self._state else 0
        self._session: Session | None = None
        self._release: Callable[[], object] | None = None
        self._cursor: Cursor | None = None
        self._lr_factors: tuple[int, list[float]] = 0, []
        self._listeners: list[Callable[[], object]] = []
        self._moves = 0
        self._skip: Skip | None = None
        self._finished = self._closed = self._told_of_skip = False

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Releases threads and streams. `state_dict`, `len` and `stats` still answer."""
        self._closed = True
        self._drop_cursor()
        if self._release:
            self._release()

    def __len__(self) -> int:
        if (length := self._known().length) is None:
            raise EndlessError("an endless run has no length; give the job `epochs`, `steps` or `tokens`")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step]:
        self._check_unfinished()
        return self._steps(None)

    def __getitem__(self, _: object) -> NoReturn:
        raise inside_data_loader()

    def __getstate__(self) -> dict[str, Any]:
        if self._session:
            raise UsageError(
                "an open Loader cannot be copied or pickled; save `loader.state_dict()`, and make a new one"
            )
        return self.__dict__

    @property
    def position(self) -> int:
        """The steps handed out so far, which is the index of the next."""
        return self._position

    @property
    def rank(self) -> int:
        return (self._session.place if self._session else self._world.place()).rank

    @property
    def world_size(self) -> int:
        return (self._session.place if self._session else self._world.place()).world_size

    @property
    def stats(self) -> Stats:
        session = self._session
        return session.meter.stats(session.backend.reconnects, session.skipped) if session else Stats()

    def epochs(self) -> Iterator[Epoch]:
        """The remaining steps, epoch by epoch. Leaving an epoch early skips the rest of it, also at a resume."""
        self._check_unfinished()
        return Epochs(self)

    def eval(self, name: str) -> Evaluation:
        """An evaluation set. Looping over it, any number of times, never moves the training position."""
        if name not in self.job.eval:
            raise UsageError(f"the job has no evaluation set {name!r}; it has {list(self.job.eval)}")
        return Evaluation(self, name)

    def step(self, index: int) -> Step:
        """One step, without moving."""
        return self._open().step(self._checked(index, end_allowed=False))

    def seek(self, index: int) -> None:
        """Makes this step the next."""
        self._open()
        self._move(self._checked(index))

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The position, or the one just before `step`. It is the same on all ranks, and loads on any world size.

        After an epoch of `epochs()` was left early, the position saved is the start of the next.
        """
        return state_at(self._known().opened.state, self._resume_step() if step is None else self._checked(step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that is refused leaves the loader as it was."""
        saved = state_from(state)
        self._check_usable()
        self._begin(saved, saved.step)
        self._move(saved.step)

    def lr_factor(self, step: int) -> float:
        """A step's `lr_factor`, without fetching the step."""
        frame = self._cursor.frame if self._cursor else None
        first, factors = (frame.first, frame.lr_factors) if frame else self._lr_factors
        if not 0 <= step - first < len(factors):
            first, factors = self._lr_factors = step, [self._open().locate(self._checked(step)).lr_factor]
        return factors[step - first]

    def on_move(self, callback: Callable[[], object]) -> None:
        """Has a function called after each `seek` and `load_state_dict`."""
        self._listeners.append(callback)

    def _steps(self, stop: int | None) -> Iterator[Step]:
        session = self._open_for_loop()
        end = math.inf if session.length is None else session.length
        interrupted = True
        try:
            with session.meter.looping():
                while self._position < (end if stop is None else stop):
                    cursor = self._cursor
                    if cursor is None or os.getpid() != session.process:
                        session = self._open()
                        cursor = self._cursor = session.cursor("", self._position)
                    step = cursor.advance()
                    self._position = session.meter.position = cursor.position
                    self._finished = self._position == end
                    yield step
            interrupted = False
        finally:
            # Between two epochs the cursor stays, so that the next one's steps are already here.
            if interrupted or self._position >= end:
                self._drop_cursor()
        if self._finished and not self._closed:
            session.backend.flush()

    def _resume_step(self) -> int:
        skip = self._skip
        if skip is None or not skip.applies_at(self._position):
            return self._position
        if not self._told_of_skip and self.rank == 0:
            self._told_of_skip = True
            log.warning(
                "headrace: an epoch was left early, so this state resumes at step %d and skips the %d steps before it. "
                "To stop and go on later instead, save inside the loop over the epoch's steps",
                skip.stop,
                skip.stop - skip.start,
            )
        return skip.stop

    def _move(self, position: int, asked: bool = True) -> None:
        self._drop_cursor()
        self._position = self._open().meter.position = position
        self._finished, self._skip = False, None
        self._moves += asked
        for listener in self._listeners:
            listener()

    def _drop_cursor(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor and self._session and os.getpid() == self._session.process:
            if cursor.frame:
                self._lr_factors = cursor.frame.first, cursor.frame.lr_factors
            cursor.close()

    def _open(self) -> Session:
        self._check_usable()
        return self._session or self._begin(self._state, self._position)

    def _open_for_loop(self) -> Session:
        refuse_data_loader()
        session = self._open()
        if self._world.place()[:2] != session.place[:2]:
            raise UsageError(
                f"the loader was opened for a world of {session.place.world_size}, and the process group now has "
                f"{self._world.place().world_size} ranks; first use the loader after the group is initialised"
            )
        return session

    def _known(self) -> Session:
        """For what was learned on opening, which stays true after closing."""
        return self._session or self._open()

    def _begin(self, state: pb.State | None, position: int) -> Session:
        session = Session(self._settings, self._world.place(), state, position)
        self._drop_cursor()
        if self._release:
            self._release()
        self._session, self._lr_factors = session, (0, [])
        self._release = weakref.finalize(self, session.close)
        return session

    def _checked(self, step: Any, end_allowed: bool = True) -> int:
        index, length = whole_number("the step", step), self._known().length
        if length is not None and index >= length + end_allowed:
            raise UsageError(f"step {index:,} is past the end of the run, which has {length:,} steps, counted from 0")
        return index

    def _check_usable(self) -> None:
        if self._closed:
            raise UsageError("the loader is closed; make a new one, with `state=` to go on where it stopped")
        if self._session and os.getpid() != self._session.process:
            raise UsageError(
                "the loader was opened before a fork, and its threads stayed behind; open one in each process"
            )

    def _check_unfinished(self) -> None:
        refuse_data_loader()
        self._check_usable()
        if self._finished:
            raise UsageError(
                "this loader has finished its run, and one loop covers all its epochs; set `epochs` in the job, loop "
                "over `loader.epochs()`, or call `loader.seek(0)` to see the same steps again"
            )


class Evaluation:
    """The steps over an evaluation set: each row exactly once, and as many steps on every rank."""

    def __init__(self, loader: Loader, name: str) -> None:
        self._loader = loader
        self.name = name

    def __len__(self) -> int:
        return self._loader._known().opened.eval[self.name].steps

    def __getitem__(self, _: object) -> NoReturn:
        raise inside_data_loader()

    def __iter__(self) -> Iterator[Step]:
        session = self._loader._open_for_loop()
        with contextlib.closing(session.cursor(self.name, 0)) as cursor, session.meter.looping():
            for _ in range(len(self)):
                self._loader._check_usable()
                yield cursor.advance()
        session.backend.flush()
