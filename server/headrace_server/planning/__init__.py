"""The planner: pure functions from row lengths and a job to steps. Nothing here does I/O or reads a clock.

Saved states depend on the order made here, so it is a stored format. A change that moves any row needs a new line in
ORDERS, and the old ones stay for the states that name them. tests/planning/test_golden.py pins them.
"""

from headrace.job import Job
from headrace_server.planning.plan import FirstPlan, Plan

ORDERS: dict[int, type[Plan]] = {1: FirstPlan, 2: Plan}
ORDER_VERSION = max(ORDERS)


def order_of(job: Job) -> int:
    """For a run that starts now: the oldest version that is right for it, so that older servers can resume it."""
    recuts = job.curriculum or (job.ramp and job.ramp.of != "accumulate")
    cuts_short = job.mix.mode == "together" or any(source.rounds for source in job.sources.values())
    return 2 if recuts and cuts_short else 1
