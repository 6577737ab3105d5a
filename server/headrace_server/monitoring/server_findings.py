"""Says what is wrong with the server itself, and why its trainers may be waiting."""

from collections.abc import Iterator

from headrace_server.core.findings import Finding, finding
from headrace_server.core.formatting import counted, duration, percent, size
from headrace_server.monitoring.feeder_stats import RECENT_SECONDS, FeederStats
from headrace_server.monitoring.status import CacheStatus

LEAST_FREE_SHARE = 0.05
MOST_RESTARTS = 3
NO_FEEDER_SECONDS = 30


def server_findings(feeders: FeederStats, cache: CacheStatus, users_problem: str) -> Iterator[Finding]:
    recent, lately = feeders.recent_totals(), f"in the last {duration(RECENT_SECONDS)}"
    if (seconds := feeders.seconds_without()) >= NO_FEEDER_SECONDS:
        text = f"There has been no feeder for {duration(seconds)}, so the server's own process serves all trainers."
        yield finding("no_feeders", text, "The server's log says why feeders cannot start.")
    if recent["restarts"] >= MOST_RESTARTS:
        text = f"{recent['restarts']:,} feeders died or fell silent {lately}."
        yield finding("feeders_restarting", text, "The log names the node. If memory ran out, lower `--feeder-memory`.")
    if (disk := cache.get("disk_bytes")) and (free := cache["free_bytes"]) < LEAST_FREE_SHARE * disk:
        text = f"The cache's disk has {size(free)} free, or {percent(free / disk)}. Once it is full, jobs are refused."
        yield finding("cache_disk", text, "Free space with `headrace cache prune --older-than 30d`.")
    if failed := recent["local_cache_failed_writes"]:
        text = f"{counted(failed, 'write')} to a local cache failed {lately}, so feeders read from S3 again."
        yield finding(
            "local_cache", text, "Free space on the machine whose disk is full, or lower `--local-cache-size`."
        )
    if users_problem:
        remedy = "Mend the file. Until then the last good one holds, and a token that you removed still works."
        yield finding("users_file", f"Not in force: {users_problem}.", remedy)


def feeding_remedy(feeders: FeederStats) -> str:
    """Every user may read it, so it gives no figure."""
    stages, recent = feeders.recent_stages(), feeders.recent_totals()
    if not stages["frame"]["calls"]:
        return "The feeders report no work: check that they run and can be reached."
    busiest = max(stages, key=lambda stage: stages[stage]["seconds"])
    if busiest == "send":
        return "Feeders spend their time sending: check the network."
    if busiest == "frame" and recent["local_cache_evicted_bytes"] > recent["local_cache_hit_bytes"] / 2:
        return "Feeders keep fetching from S3 what their local cache has had to drop: raise `--local-cache-size`."
    cause = (
        "Reads queue for the feeders" if busiest == "queue" else "Feeders spend their time reading and decoding rows"
    )
    if feeders.most is None:
        return f"{cause}: raise `--feeders`, or check the cache's disk."
    if len(feeders) < feeders.wanted:
        return f"{cause}, and more are wanted than have started: add nodes, or see the server's log."
    if feeders.wanted < feeders.most:
        return f"{cause}. The server adds feeders by itself if they are the limit; if not, check the cache's disk."
    return f"{cause}, and there are as many as allowed: raise the upper bound of `--feeders`."
