"""The questions that the command line puts, to a server or in its own process."""

from dataclasses import dataclass
from typing import Any

from headrace.errors import UsageError
from headrace.job import Job
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.findings import RunWarning, gravest_first
from headrace_server.inspection.dry_run import describe_run
from headrace_server.inspection.lookup import look_up, sample_rows
from headrace_server.inspection.options import PlanOptions, RowsOptions
from headrace_server.runs.identity import identity_of
from headrace_server.runs.requests import RunSpec, rank_spec_of, run_spec_of
from headrace_server.runs.resuming import check_state
from headrace_server.runs.run import Run, check_steps
from headrace_server.runs.warnings import warnings_for
from headrace_server.storage.cache import Cache


@dataclass(frozen=True)
class Query:
    spec: RunSpec | None  # None: it is about the server's jobs
    options: PlanOptions | RowsOptions | None = None

    @classmethod
    def read(cls, request: pb.InspectRequest) -> "Query":
        """Whatever can be refused without the data is refused here, before any is prepared."""
        if request.question == "jobs":
            return cls(None)
        if request.question not in ("plan", "rows"):
            raise UsageError(f"this server cannot answer {request.question[:50]!r}; upgrade it")
        job = Job.from_json(request.job)
        if job.ranks and request.ranks and job.ranks != request.ranks:
            raise UsageError(
                f"--ranks is {request.ranks:,}, but the job has `ranks: {job.ranks}`, which decides its steps at any "
                "world size; leave the flag out, or change the job"
            )
        ranks = job.ranks or rank_spec_of(pb.Seat(world_size=request.ranks or 1)).devices
        options = (PlanOptions if request.question == "plan" else RowsOptions).read(request.options)
        spec = RunSpec(job, ranks, alone=True)
        if options.state:
            state, seat = pb.State(**options.state.model_dump()), pb.Seat(world_size=1)
            spec = run_spec_of(pb.OpenRequest(protocol=PROTOCOL, job=request.job, seat=seat, state=state, alone=True))
            if request.ranks not in (0, spec.ranks):
                raise UsageError(
                    f"--ranks is {request.ranks:,}, but the state's run began with {spec.ranks:,}; leave it out"
                )
        if isinstance(options, RowsOptions):
            options.check(job, spec.ranks)
        return cls(spec, options)

    def answer(self, run: Run, cache: Cache) -> dict[str, Any]:
        assert self.options
        warnings = []
        if saved := self.options.state:
            warnings = check_state(cache, run, identity_of(run), pb.State(**saved.model_dump()))
        if isinstance(self.options, RowsOptions):
            return look_up(run, cache, self.options)
        check_steps(run, run.record.ranks)
        warned, plan = (
            [*(RunWarning("resume", own) for own in warnings), *warnings_for(run)],
            describe_run(run, self.options),
        )
        return plan | {
            "findings": gravest_first([*plan["findings"], *(own.as_finding() for own in warned)]),
            "samples": sample_rows(run, cache, self.options.rows),
            "warnings": [own.message for own in warned],
        }
