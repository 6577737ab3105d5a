"""Serves any step of any run in the cache to any rank. It keeps no cursor, so any feeder can answer any request."""

import weakref
from collections.abc import Iterator

from headrace._wire.frames import WireFrame
from headrace.errors import UsageError
from headrace.job.values import MAX_STEPS
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.row_workers import RowLimits, RowWorkers
from headrace_server.core.users import OPERATOR, User
from headrace_server.feeding.ahead import AheadLimits, ReadAhead
from headrace_server.feeding.frames import build_frame, frame_size, frame_stop
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.requests import rank_spec_of

MAX_READ_BYTES = 64 * 2**20


class Feeder:
    def __init__(self, runs: LoadedRuns, limits: AheadLimits | None = None, rows: RowLimits | None = None) -> None:
        self.runs, self._ahead, self._row_limits = runs, ReadAhead(limits), rows
        # An entry lasts while its threads or a read refer to it.
        self._workers: weakref.WeakValueDictionary[str, RowWorkers] = weakref.WeakValueDictionary()

    def read(self, request: pb.ReadRequest, user: User = OPERATOR) -> Iterator[WireFrame]:
        rank_spec = rank_spec_of(request.seat)
        with self.runs.of(user).using(request.fingerprint) as run:
            split = run.split(request.eval)
            for reader in split.datasets:
                reader.refresh()
            first, end = request.first_step, split.schedule.length or MAX_STEPS - 1
            _check_step(first, end)
            stop = min(end, request.stop_step) if request.HasField("stop_step") else end
            room = min(max(request.max_bytes, 1), MAX_READ_BYTES)
            size = frame_size(room)
            workers = self._workers.setdefault(request.fingerprint, RowWorkers(self._row_limits))
            while first < stop and room > size // 2:
                until = frame_stop(split, first, stop, rank_spec, min(size, room))
                until, fetched = self._ahead.take(split, rank_spec, range(first, until), stop)
                wire_frame = build_frame(split, first, until, rank_spec, fetched, workers, self.runs.of(user).roots)
                first += len(wire_frame.frame.steps.batches)
                room -= wire_frame.size
                yield wire_frame

    def locate(self, request: pb.LocateRequest, user: User = OPERATOR) -> pb.Location:
        with self.runs.of(user).using(request.fingerprint) as run:
            schedule = run.train.schedule
            _check_step(request.step, schedule.length or MAX_STEPS - 1)
            epoch, stop = schedule.epoch_at(request.step)
            factor = float(schedule.lr_factors(request.step, request.step + 1)[0])
            return pb.Location(epoch=epoch, epoch_stop=stop, lr_factor=factor)

    def close(self) -> None:
        for workers in list(self._workers.values()):
            workers.close()
        self.runs.release_idle(0)


def _check_step(step: int, length: int) -> None:
    if step > length:
        raise UsageError(f"step {step:,} is past the end of the run, which has {length:,} steps")
