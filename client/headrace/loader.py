"""The loader's public methods. `_runtime/stream.py` does the work behind them."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from headrace._runtime.epochs import Epoch, EpochIterator
from headrace._runtime.session import LoaderConfig
from headrace._runtime.states import Saved, parse_state, state_dict
from headrace._runtime.stream import StepStream
from headrace._runtime.world import NotADataset, RankInfo, WorldConfig, refuse_data_loader, whole_number
from headrace._transport.channels import Endpoint, Tls
from headrace._transport.tuning import Tuning
from headrace.batch import Batch, Step
from headrace.errors import EndlessError, LimitError, UsageError
from headrace.job import Job, JobLike
from headrace.job.values import MAX_RANKS
from headrace.stats import Stats

if TYPE_CHECKING:
    import torch


class Loader(NotADataset):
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
        batch_transform: Callable[[Batch], Batch] | None = None,
        _tuning: Tuning | None = None,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout is {timeout!r}; give a number of seconds above 0, or math.inf")
        if whole_number("infeed", infeed, 1) * whole_number("world_size", world_size or 1, 1) > MAX_RANKS:
            raise LimitError(f"the world is past the limit of {MAX_RANKS:,} ranks; use model parallelism")
        server = server or os.environ.get("HEADRACE_SERVER")
        job = Job.load(job)
        if server:
            job.refuse_objects()
        self._world = WorldConfig(rank, world_size, group, split_size)
        endpoint = Endpoint.of(server, token, tls) if server else None
        config = LoaderConfig(job, self._world, endpoint, timeout, infeed, device, _tuning or Tuning())
        self._stream = StepStream(config, Saved() if state is None else parse_state(state), batch_transform)

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Releases threads and streams. `state_dict`, `len` and `stats` still answer."""
        self._stream.close(sys.exc_info()[1])  # as at the end of a `with`, or in a `finally`

    def __len__(self) -> int:
        if (length := self._stream.last_session().length) is None:
            raise EndlessError("an endless run has no length; give the job `epochs`, `steps` or `tokens`")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step]:
        self._check_unfinished()
        return self._stream.steps()

    def __getstate__(self) -> dict[str, Any]:
        if self._stream.session:
            raise UsageError("an open Loader cannot be copied or pickled; make a new one from its `state_dict()`")
        return self.__dict__ | {"_stream": copy.copy(self._stream)}  # so that a shallow copy has its own position

    @property
    def job(self) -> Job:
        """Its `changes` include those made by `change`."""
        return self._stream.job

    @property
    def position(self) -> int:
        """The steps handed out so far, which is the index of the next."""
        return self._stream.position

    @property
    def rank(self) -> int:
        return self._rank_info().rank

    @property
    def world_size(self) -> int:
        return self._rank_info().world_size

    @property
    def stats(self) -> Stats:
        return self._stream.stats()

    def epochs(self) -> Iterator[Epoch]:
        """The remaining steps, epoch by epoch. Leaving an epoch early skips the rest of it, also at a resume."""
        self._check_unfinished()
        return EpochIterator(self._stream)

    def eval(self, name: str) -> Evaluation:
        """An evaluation set. Looping over it, any number of times, never moves the training position."""
        if name not in self.job.eval:
            raise UsageError(f"the job has no evaluation set {name!r}; it has {list(self.job.eval)}")
        return Evaluation(self._stream, name)

    def step(self, index: int) -> Step:
        """One step, without moving."""
        step = self._stream.open().step(self._stream.checked_step(index, end_allowed=False))
        return self._stream.transformed(step)

    def seek(self, index: int) -> None:
        """Makes this step the next."""
        self._stream.open()
        self._stream.move(self._stream.checked_step(index))

    def change(
        self,
        *,
        batch: Mapping[str, Any] | None = None,
        accumulate: int | None = None,
        sources: Mapping[str, Any] | None = None,
        skip: int | None = None,
        ranks: int | None = None,
    ) -> None:
        """Makes an entry of the job's `changes` at the position. Every rank calls it alike.

        The state carries the change. One that is refused leaves the loader as it was.
        """
        keys = {"batch": batch, "accumulate": accumulate, "sources": sources, "skip": skip, "ranks": ranks}
        self._stream.change({key: value for key, value in keys.items() if value is not None})

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The position, or the one just before `step`. It is the same on all ranks, and loads on any world size.

        After an epoch of `epochs()` was left early, the position saved is the start of the next.
        """
        state = self._stream.last_session().opened.state
        step = self._stream.resume_step() if step is None else self._stream.checked_step(step)
        return state_dict(state, step, self._stream.carried)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that is refused leaves the loader as it was."""
        self._stream.restore(parse_state(state))

    def lr_factor(self, step: int) -> float:
        """A step's `lr_factor`, without fetching the step."""
        return self._stream.lr_factor(step)

    def on_move(self, callback: Callable[[], object]) -> None:
        """Has a function called after each `seek` and `load_state_dict`."""
        self._stream.listeners.append(callback)

    def _rank_info(self) -> RankInfo:
        return self._stream.session.rank_info if self._stream.session else self._world.resolve()

    def _check_unfinished(self) -> None:
        refuse_data_loader()
        self._stream.check_usable()
        if self._stream.finished:
            raise UsageError(
                "this loader has finished its run, and one loop covers all its epochs; set `epochs` in the job, loop "
                "over `loader.epochs()`, or call `loader.seek(0)` to see the same steps again"
            )


class Evaluation(NotADataset):
    """The steps over an evaluation set: each row exactly once, and as many steps on every rank."""

    def __init__(self, stream: StepStream, name: str) -> None:
        self._stream = stream
        self.name = name

    def __len__(self) -> int:
        return self._stream.last_session().opened.eval[self.name].steps

    def __iter__(self) -> Iterator[Step]:
        session = self._stream.open_for_loop()
        with contextlib.closing(session.cursor(self.name, 0)) as cursor, session.recorder.looping.running():
            for _ in range(len(self)):
                self._stream.check_usable()
                yield self._stream.transformed(cursor.advance())
        session.backend.flush()
