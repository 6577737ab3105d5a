"""A loader's open run: its backend, and the cursors that read from it."""

import logging
import os
import sys
import traceback
import uuid
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

from headrace._padding import Padder, padder_for
from headrace._runtime.cursor import Cursor, steps_of
from headrace._runtime.prefetch import Prefetcher
from headrace._runtime.progress import ProgressBar, printable
from headrace._runtime.world import Place
from headrace._transport.backend import Backend, CancelToken
from headrace._transport.channels import Endpoint
from headrace._wire.frames import Frame
from headrace.batch import Step
from headrace.errors import HeadraceWarning, UsageError
from headrace.job import Job
from headrace.stats import Meter
from headrace.version import PROTOCOL, VERSION
from headrace_proto.v1 import headrace_pb2 as pb

log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Settings:
    job: Job
    endpoint: Endpoint | None
    timeout: float | None
    infeed: int
    device: Any


class Session:
    def __init__(self, settings: Settings, place: Place, state: pb.State | None, position: int) -> None:
        refuse_data_loader()
        self.place, self.process = place, os.getpid()
        self.meter = Meter(position)
        self._settings = settings
        self._cancel_token = CancelToken()
        self._padder: Padder | None = None
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self.backend = _backend(settings, place, state, self.meter)
        try:
            with self.meter.opening.running():
                self.opened = self.backend.open(self._cancel_token)
            if place.rank == 0:
                self._tell()
        except BaseException:
            self.backend.close()
            raise
        self.length = self.opened.train.steps if self.opened.train.HasField("steps") else None

    @property
    def skipped(self) -> dict[str, dict[str, int]]:
        splits = {"": self.opened.train} | {"eval." + name: split for name, split in self.opened.eval.items()}
        return {
            name or source.name: dict(sorted(source.skipped.items()))
            for name, split in splits.items()
            for source in split.sources
            if source.skipped
        }

    @property
    def padder(self) -> Padder:
        self._padder = self._padder or padder_for(self._settings.device)
        return self._padder

    def cursor(self, eval_name: str, first: int) -> Cursor:
        self._cancel_token.check()
        split, padder = self.opened.eval[eval_name] if eval_name else self.opened.train, self.padder
        frames = Prefetcher(self.backend, split, eval_name, first, split.steps if split.HasField("steps") else None)
        cursor = Cursor(frames, padder, self.meter, eval_name, first)
        weakref.finalize(cursor, frames.close)
        self._cursors.add(cursor)
        return cursor

    def step(self, index: int) -> Step:
        (wire_frame,) = self.backend.frames("", index, index + 1, 1, self._cancel_token)
        frame = Frame(wire_frame, self.opened.train, index)
        return next(steps_of(frame, self.padder.start(list(frame.rows.values()))(), ""))

    def locate(self, step: int) -> pb.Location:
        return self.backend.locate(step, self._cancel_token)

    def close(self) -> None:
        if os.getpid() == self.process:  # a forked child must not say goodbye for its parent
            self._cancel_token.set()
            for cursor in list(self._cursors):
                cursor.close()
            self.backend.close()

    def _tell(self) -> None:
        for warning in self.opened.warnings:
            warnings.warn(printable(warning), HeadraceWarning, stacklevel=2)
        for name, counts in self.skipped.items():
            if asked := [f"{count:,} ({reason})" for reason, count in counts.items() if reason != "no_target"]:
                log.warning("headrace: source %r skips rows, as the job asks: %s", name, ", ".join(asked))


def _backend(settings: Settings, place: Place, state: pb.State | None, meter: Meter) -> Backend:
    request = pb.OpenRequest(
        protocol=PROTOCOL,
        client_version=VERSION,
        job=settings.job.to_json(),
        seat=pb.Seat(rank=place.rank, world_size=place.world_size, infeed=settings.infeed),
        state=state,
        trainer=uuid.uuid4().hex,
        alone=place.alone,
    )
    show = ProgressBar(shown=place.rank == 0)
    if settings.endpoint:
        from headrace._transport.remote import RemoteBackend

        return RemoteBackend(request, show, settings.timeout, settings.endpoint, meter.report)
    from headrace_server.local import LocalBackend

    return LocalBackend(request, show, settings.timeout)


def refuse_data_loader() -> None:
    """Finds a DataLoader's worker, or the fetcher of one without workers among the callers."""
    if (data := sys.modules.get("torch.utils.data")) is None:
        return
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if data.get_worker_info() is not None or "torch.utils.data._utils.fetch" in callers:
        raise inside_data_loader()


def inside_data_loader() -> UsageError:
    return UsageError(
        "a Loader is inside a DataLoader, which would shard and batch its steps again; loop over the Loader itself, "
        "which already prefetches. For Hugging Face's Trainer, use `HeadraceTrainer`. For one step, call "
        "`loader.step(i)`"
    )
