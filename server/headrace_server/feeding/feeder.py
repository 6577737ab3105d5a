"""Serves any step of any run in the cache to any rank. It keeps no cursor, so any feeder can answer any request."""

import contextlib
import weakref
from collections.abc import Iterator

from headrace._wire.encoding import WireFrame
from headrace.errors import StaleRunError, UsageError
from headrace.job.values import MAX_STEPS
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.lru import SizedLruCache
from headrace_server.core.tasks import TaskRunner
from headrace_server.feeding.frames import build_frame, frame_size, frame_stop
from headrace_server.ingest.contents import check_access
from headrace_server.ingest.files import Roots
from headrace_server.runs.record import RunRecord
from headrace_server.runs.requests import checked_fingerprint, rank_spec_of
from headrace_server.runs.run import Run
from headrace_server.storage.cache import Cache

DEFAULT_MEMORY = 256 * 2**20
MAX_READ_BYTES = 64 * 2**20


class Feeder:
    def __init__(self, cache: Cache, memory_bytes: int = DEFAULT_MEMORY, roots: Roots | None = None) -> None:
        self.cache, self._roots = cache, roots
        self.windows = SizedLruCache(memory_bytes)
        self.runs = SizedLruCache(memory_bytes)
        self._opened: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()

    def adopt(self, run: Run) -> None:
        """Serves a run that this process opened, for as long as its opener keeps it."""
        self._opened[run.record.fingerprint] = run

    def read(self, request: pb.ReadRequest) -> Iterator[WireFrame]:
        rank_spec = rank_spec_of(request.seat)
        with self._using(request.fingerprint) as run:
            split = run.split(request.eval)
            for reader in split.readers:
                reader.refresh()
            first, end = request.first_step, split.schedule.length or MAX_STEPS - 1
            _check_step(first, end)
            stop = min(end, request.stop_step) if request.HasField("stop_step") else end
            room = min(max(request.max_bytes, 1), MAX_READ_BYTES)
            size = frame_size(room)
            while first < stop and room > size // 2:
                wire_frame = build_frame(
                    split, first, frame_stop(split, first, stop, rank_spec, min(size, room)), rank_spec
                )
                first += len(wire_frame.frame.steps.batches)
                room -= wire_frame.size
                yield wire_frame

    def locate(self, request: pb.LocateRequest) -> pb.Location:
        with self._using(request.fingerprint) as run:
            schedule = run.train.schedule
            _check_step(request.step, schedule.length or MAX_STEPS - 1)
            epoch, stop = schedule.epoch_at(request.step)
            factor = float(schedule.lr_factors(request.step, request.step + 1)[0])
            return pb.Location(epoch=epoch, epoch_stop=stop, lr_factor=factor)

    def release_idle(self, seconds: float) -> None:
        self.runs.forget_idle(seconds)
        self.windows.forget_idle(seconds)

    @contextlib.contextmanager
    def _using(self, fingerprint: str) -> Iterator[Run]:
        checked_fingerprint(fingerprint)
        try:
            yield self._opened.get(fingerprint) or self.runs.get(fingerprint, lambda: self._load(fingerprint), Run.size)
        except StaleRunError:
            self.runs.forget(fingerprint)  # the rebuilt run may have other blocks
            raise

    def _load(self, fingerprint: str) -> Run:
        record = self.cache.load("runs", fingerprint, RunRecord)
        if record is None:
            raise StaleRunError(f"the cache at {self.cache.root} has no run {fingerprint}; open the job again")
        if self._roots:
            for source in record.all_sources:
                check_access(source.listing, self._roots)
        return Run(self.cache, record, self.windows, TaskRunner())


def _check_step(step: int, length: int) -> None:
    if step > length:
        raise UsageError(f"step {step:,} is past the end of the run, which has {length:,} steps")
