"""Says in words what is wrong with a running job, and where to look."""

from collections.abc import Iterator

from headrace_server.core.formatting import counted, duration, percent
from headrace_server.monitoring.job_status import STARVED_SHARE
from headrace_server.monitoring.status import Finding, JobStatus, RankStatus

# Ranks in lockstep are one step apart for a moment in every step, and a report takes a moment to arrive.
SECONDS_ONE_STEP_BEHIND, SECONDS_FURTHER_BEHIND = 3, 0.5
HABITUAL_SHARE = 0.3
BLOCKED_SECONDS = 5
CAUSES = {
    "queue": "Reads queue for the feeders: add feeders.",
    "frame": "Feeders spend their time building frames: add feeders, or check the cache's disk.",
    "send": "Feeders spend their time sending: check the network.",
}


def findings_of(job: JobStatus, busiest_stage: str | None) -> list[Finding]:
    """The gravest first."""
    return [{"kind": kind, "rank": rank, "text": text} for kind, rank, text in _findings(job, busiest_stage)]


def _findings(job: JobStatus, busiest_stage: str | None) -> Iterator[tuple[str, int | None, str]]:
    ranks = job["ranks"]
    for state, what in ("lost", "lost its connection"), ("silent", "stopped reporting"):
        if gone := [rank for rank in ranks if rank["state"] == state]:
            first = max(gone, key=lambda rank: rank["heard_seconds_ago"])
            more = f" {job['lost_ranks']:,} ranks are lost." if state == "lost" and job["lost_ranks"] > 1 else ""
            when = f"at step {first['step']:,}, {duration(first['heard_seconds_ago'])} ago"
            yield state, first["rank"], f"{_named(first)} {what} {when}.{more}"
    reporting = [rank for rank in ranks if rank["state"] == "ok"]
    if not reporting:
        return
    if job["blocked_seconds"] >= BLOCKED_SECONDS:
        blocked = max(reporting, key=lambda rank: rank["blocked_seconds"])
        yield "blocked", blocked["rank"], f"{_named(blocked)} has had no data for {duration(job['blocked_seconds'])}."
    if 2 * job["starved_ranks"] > job["connected_ranks"]:
        cause = CAUSES.get(busiest_stage or "", "The feeders report no work: check that they run and can be reached.")
        yield "starved", None, f"Trainers wait for data {percent(job['wait_share'])} of their time. {cause}"
    elif job["starved_ranks"]:
        starved = max(reporting, key=lambda rank: rank["wait_share"])
        text = f"waits for data {percent(starved['wait_share'])} of its time, and most ranks do not"
        yield "starved", starved["rank"], f"{_named(starved)} {text}: check its network and its CPU."
    last = max(reporting, key=lambda rank: (rank["lag_steps"], rank["lag_seconds"]))
    if last["lag_seconds"] >= (SECONDS_FURTHER_BEHIND if last["lag_steps"] > 1 else SECONDS_ONE_STEP_BEHIND):
        how = f"is {counted(last['lag_steps'], 'step')} and {duration(last['lag_seconds'])} behind"
    elif (last := max(reporting, key=lambda rank: rank["behind_share"]))["behind_share"] >= HABITUAL_SHARE:
        how = "often takes its step after the others"
    else:
        return
    why = "" if last["wait_share"] >= STARVED_SHARE else " It is not waiting for data: look at its own work."
    yield "behind", last["rank"], f"{_named(last)} {how}.{why}"


def _named(rank: RankStatus) -> str:
    return f"Rank {rank['rank']}" + (f" ({rank['host']})" if rank["host"] else "")
