"""A loader's open run: its backend, its position, and the cursors that read from it."""

import logging
import os
import pkgutil
import uuid
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

from headrace._padding import Padder, padder_for
from headrace._runtime.cursor import Cursor, steps_of
from headrace._runtime.ending import Ending
from headrace._runtime.progress import ProgressBar, printable
from headrace._runtime.stripes import StripedPrefetcher
from headrace._runtime.world import WorldConfig, check_same_on_all_ranks, refuse_data_loader
from headrace._transport.backend import LOCAL_BACKEND, Backend, CancelToken
from headrace._transport.channels import Endpoint
from headrace._transport.tuning import Tuning
from headrace._wire.frames import Frame
from headrace.batch import Step
from headrace.errors import HeadraceWarning, UsageError
from headrace.job import Job
from headrace.stats import Stats, StatsRecorder
from headrace.version import PROTOCOL, VERSION
from headrace_proto.v1 import headrace_pb2 as pb

log = logging.getLogger("headrace")


@dataclass(frozen=True)
class LoaderConfig:
    job: Job
    world: WorldConfig
    endpoint: Endpoint | None
    timeout: float | None
    infeed: int
    device: Any
    tuning: Tuning


class Session:
    def __init__(self, config: LoaderConfig, state: pb.State | None, change_log: pb.ChangeLog) -> None:
        self.job, self.change_log = config.job, change_log
        self.handed_out = 0  # training steps, those of the loader's earlier sessions included
        self.rank_info, self.process = config.world.resolve(), os.getpid()
        refuse_data_loader()
        self.position = state.step if state else 0  # the next training step
        self.recorder, self.ending = StatsRecorder(), Ending()
        self._config = config
        self._cancel_token = CancelToken()
        self._padder: Padder | None = None
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self.backend = self._make_backend(state)
        try:
            with self.recorder.opening.running():
                self.opened = self.backend.open(self._cancel_token)
            if config.job.in_memory and config.world == WorldConfig():
                check_same_on_all_ranks(config.job.to_json(), self.opened.state.identity)
        except BaseException:
            self.backend.close()
            raise
        change_log.origin = change_log.origin or self.opened.fingerprint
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
        self._padder = self._padder or padder_for(self._config.device)
        return self._padder

    def cursor(self, eval_name: str, first: int) -> Cursor:
        self._cancel_token.check()
        split, padder = self.opened.eval[eval_name] if eval_name else self.opened.train, self.padder
        frames = StripedPrefetcher(self.backend, split, eval_name, first, self._config.tuning)
        cursor = Cursor(frames, padder, self.recorder, eval_name)
        weakref.finalize(cursor, frames.close)
        self._cursors.add(cursor)
        return cursor

    def step(self, index: int) -> Step:
        (wire_frame,) = self.backend.frames("", index, index + 1, 1, self._cancel_token)
        frame = Frame(wire_frame, self.opened.train, index)
        return next(steps_of(frame, self.padder.start(list(frame.rows.values()))(), ""))

    def locate(self, step: int) -> pb.Location:
        return self.backend.locate(step, self._cancel_token)

    def stats(self) -> Stats:
        return self.recorder.stats(self.backend.reconnects, self.skipped)

    def check_agreement(self) -> None:
        if self.backend.disagreement:
            raise UsageError(printable(self.backend.disagreement))

    def close(self) -> None:
        if os.getpid() == self.process:  # a forked child must not end its parent's session
            self._cancel_token.set()
            for cursor in list(self._cursors):
                cursor.close()
            self.backend.close()
            self._padder = None  # frees its pinned buffers

    def show_warnings(self, shown: "Session | None") -> None:
        """Those that an earlier session has shown are left out."""
        if self.rank_info.rank != 0:
            return
        for warning in self.opened.warnings:
            if not (shown and warning in shown.opened.warnings):
                warnings.warn(printable(warning), HeadraceWarning, stacklevel=2)
        for name, counts in self.skipped.items():
            if shown and shown.skipped.get(name) == counts:
                continue
            if asked := [f"{count:,} ({reason})" for reason, count in counts.items() if reason != "no_target"]:
                log.warning("headrace: source %r skips rows, as the job asks: %s", name, ", ".join(asked))

    def _make_backend(self, state: pb.State | None) -> Backend:
        config, (rank, world_size, alone, _) = self._config, self.rank_info
        request = pb.OpenRequest(
            protocol=PROTOCOL,
            client_version=VERSION,
            job=config.job.to_json(),
            seat=pb.Seat(rank=rank, world_size=world_size, infeed=config.infeed),
            state=state,
            trainer=uuid.uuid4().hex,
            alone=alone,
            change_log=self.change_log,
        )
        common = request, ProgressBar(shown=rank == 0, clock=config.tuning.clock), config.timeout
        if not config.endpoint:
            local: type[Backend] = pkgutil.resolve_name(LOCAL_BACKEND)
            return local(*common)
        from headrace._transport.remote import RemoteBackend

        return RemoteBackend(*common, config.endpoint, self._report, config.tuning)

    def _report(self) -> pb.ReportRequest:
        report = self.recorder.report(self.position)
        report.handed_out, report.error = self.handed_out, self.ending.error
        return report
