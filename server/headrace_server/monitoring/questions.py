"""The questions that the command line puts, to a server or in its own process."""

from dataclasses import dataclass
from typing import Any

from headrace.errors import UsageError
from headrace.job import Job
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.feeding.feeder import seat_of
from headrace_server.runs.admission import Admission
from headrace_server.runs.opening import Wish
from headrace_server.storage.cache import Cache


@dataclass(frozen=True)
class Question:
    wish: Wish | None  # None: it is about the server's jobs

    @classmethod
    def read(cls, request: pb.InspectRequest) -> "Question":
        if request.question == "jobs":
            return cls(None)
        if request.question != "plan":
            raise UsageError(f"this server cannot answer {request.question[:50]!r}; upgrade it")
        job = Job.from_json(request.job)
        return cls(Wish(job, job.ranks or seat_of(pb.Seat(world_size=request.ranks or 1)).devices, alone=True))

    def answer(self, admission: Admission, cache: Cache) -> dict[str, Any]:
        return {"steps": admission.run.train.schedule.length}
