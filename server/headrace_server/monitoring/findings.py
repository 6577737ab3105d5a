"""Says what is wrong with a job, and what to do about it. docs/monitoring.md explains each finding."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from headrace_server.core.findings import Finding, finding
from headrace_server.core.formatting import counted, duration, percent
from headrace_server.inspection.waste import MOST_PADDING
from headrace_server.monitoring.status import JobStatus, RankStatus

BLOCKED_SECONDS = 5
# A rank that does not wait for the others is behind if it is this far back, and still losing ground.
BEHIND_STEPS, BEHIND_SECONDS, SLOWER_PACE = 3, 2, 0.8
# One that does is slow if they wait for it for this share of the time.
LATE_SHARE = 0.3
NEARLY_WORST = 0.6
# A job may pause for so many times the longest pause that it has come back from, up to a limit.
PAUSE_FACTOR, LONGEST_PAUSE_SECONDS = 2, 1800
# And for so many times the usual limit outside its loop, or in its first step, which may compile the model.
IDLE_FACTOR = 5
# Shares of fewer batches or steps than these say little.
FEWEST_BATCHES, FEWEST_MIXED_STEPS = 200, 1000
MIXTURE_GAP, BROKEN_SHARE = 0.05, 0.01
RESTART = "Then restart the job from its last checkpoint."


class Thresholds(NamedTuple):
    """The seconds for which each must last to be a finding."""

    pause: float = 45
    absent: float = 20
    starved: float = 15

    @classmethod
    def for_pause(cls, seconds: float) -> "Thresholds":
        return cls(seconds, *(min(seconds, usual) for usual in cls()[1:]))


def findings_of(job: JobStatus, limits: Thresholds, feeding_remedy: str) -> Iterator[Finding]:
    """`job` has all its ranks. Of a cause and the waiting that follows from it, only the cause is told."""
    if job["state"] != "running":
        yield from _gone(job, limits)
        return
    reporting = [rank for rank in job["ranks"] if rank["state"] == "ok"]
    stopped = [*_gone(job, limits), *_absent(job), *_blocked(reporting, feeding_remedy)]
    stopped = stopped or list(_stalled(job, reporting, limits))
    starved = list(_starved(reporting, limits, feeding_remedy))
    yield from stopped + starved
    if reporting and not stopped:
        yield from _behind(job, reporting)
    yield from _about_data(job)


def _gone(job: JobStatus, limits: Thresholds) -> Iterator[Finding]:
    """The first to go is named, as the others then fail in their collectives or are killed by their launcher."""
    # Ranks close at different moments, and one may save the model first. So that counts only while another trains on.
    is_training = any(rank["state"] == "ok" and rank["in_loop"] for rank in job["ranks"])
    # A launcher such as `torch.multiprocessing` catches an exception, so that rank seems to close, and the others fail.
    has_failed = any(rank["state"] in ("crashed", "lost") for rank in job["ranks"])
    gone = [
        rank
        for rank in job["ranks"]
        if rank["state"] in ("crashed", "lost")
        or (
            rank["state"] == "left"
            and rank["step"] != job["steps"]
            and (has_failed or (is_training and rank["idle_seconds"] >= limits.absent))
        )
    ]
    if not gone:
        return
    first = max(gone, key=lambda rank: (round(rank["idle_seconds"], 6), rank["state"] == "crashed"))
    what, remedy = {
        "crashed": (f"raised {first['error']}", "Read the traceback in its log."),
        "lost": ("lost its connection", "Read its log, and look for the out-of-memory killer on its host."),
        "left": ("closed its loader", "Read in its log why it left its loop before the others."),
    }[first["state"]]
    text = f"{_named(first)} {what} {_at(first)}"
    if job["state"] == "running":
        text += f", {duration(first['idle_seconds'])} ago"
    more = f" {counted(len(gone) - 1, 'more rank')} went after it." * (len(gone) > 1)
    waiting = " The others are still connected, and may be waiting for it." * (job["state"] == "running")
    yield finding(first["state"], f"{text}.{more}{waiting}", f"{remedy} {RESTART}", rank=first["rank"])


def earlier_crash(crashes: Sequence[RankStatus]) -> Iterator[Finding]:
    """Of trainers whose rank another has, so that the job may well go on."""
    if first := max(crashes, key=lambda rank: rank["heard_seconds_ago"], default=None):
        text = f"{_named(first)} raised {first['error']} {_at(first)}.{_also(len(crashes))}"
        text += " A retry, a model-parallel peer or another run of this job has the same rank."
        yield finding("crashed", text, "Read the traceback in its log.", rank=first["rank"])


def _absent(job: JobStatus) -> Iterator[Finding]:
    if silent := [rank for rank in job["ranks"] if rank["state"] == "silent"]:
        first = max(silent, key=lambda rank: rank["heard_seconds_ago"])
        text = f"{_named(first)} stopped reporting {_at(first)}, {duration(first['heard_seconds_ago'])} ago."
        remedy = "Its process or its machine is frozen, or cut off from the server: check that host."
        yield finding("silent", text + _also(len(silent)), remedy, rank=first["rank"])
    if first_missing := next((rank for rank in job["ranks"] if rank["state"] == "missing"), None):
        since = duration(first_missing["idle_seconds"])
        text = f"{_named(first_missing)} of {job['world_size']:,} has not connected in {since}."
        remedy = "Check that it started, that it reaches this server, and that it has the same job and world size."
        yield finding("missing", text + _also(job["missing_ranks"]), remedy, rank=first_missing["rank"])


def _blocked(reporting: Sequence[RankStatus], feeding_remedy: str) -> Iterator[Finding]:
    if blocked := [rank for rank in reporting if rank["blocked_seconds"] >= BLOCKED_SECONDS]:
        first = max(blocked, key=lambda rank: rank["blocked_seconds"])
        text = f"{_named(first)} has had no data for {duration(first['blocked_seconds'])}.{_also(len(blocked))}"
        remedy = feeding_remedy if 2 * len(blocked) > len(reporting) else "Its log names the address that fails."
        yield finding("blocked", text, remedy, rank=first["rank"])


def _stalled(job: JobStatus, reporting: Sequence[RankStatus], limits: Thresholds) -> Iterator[Finding]:
    """Those that have got least far hang, if none of them does anything. The others are waiting for them."""
    counts = all(rank["collectives"] for rank in reporting)
    places = [(rank["step"], rank["collectives"] * counts) for rank in reporting]
    least = min(places, default=None)
    last = [rank for rank, place in zip(reporting, places) if place == least]
    if not last:
        return
    is_training = any(rank["in_loop"] and rank["steps_taken"] > 1 for rank in reporting)
    usual = min(PAUSE_FACTOR * job["longest_pause_seconds"], LONGEST_PAUSE_SECONDS)
    if last[0]["step"] == job["steps"]:  # it saves or uploads the model
        usual = LONGEST_PAUSE_SECONDS
    if (idle := min(rank["idle_seconds"] for rank in last)) < max(
        usual, limits.pause * IDLE_FACTOR ** (not is_training)
    ):
        return
    how = f"for {duration(idle)}, {_at(last[0])}"
    remedy = "Unless it is saving or evaluating, it hangs: `py-spy dump --pid PID` on its host shows where."
    if len(last) == len(reporting) > 1:
        yield finding("stalled", f"None of its {len(last):,} ranks has taken a batch {how}.", remedy)
        return
    others = " The others have got further." * (len(last) < len(reporting))
    text = f"{_named(last[0])} has taken no batch {how}.{_also(len(last))}{others}"
    yield finding("stalled", text, remedy, rank=last[0]["rank"])


def _starved(reporting: Sequence[RankStatus], limits: Thresholds, feeding_remedy: str) -> Iterator[Finding]:
    if not (starved := [rank for rank in reporting if rank["starved_seconds"] >= limits.starved]):
        return
    if 2 * sum(2 * rank["starved_seconds"] >= limits.starved for rank in reporting) > len(reporting):
        share = sum(rank["wait_share"] for rank in reporting) / len(reporting)
        yield finding("starved", f"Trainers wait for data {percent(share)} of their time.", feeding_remedy)
        return
    worst = _among_worst(starved, lambda rank: rank["wait_share"])
    text = f"{_named(worst)} waits for data {percent(worst['wait_share'])} of its time, and most ranks do not."
    yield finding("starved", text + _also(len(starved)), "Check that host's network and its CPU.", rank=worst["rank"])


def _behind(job: JobStatus, reporting: Sequence[RankStatus]) -> Iterator[Finding]:
    fed = [rank for rank in reporting if not rank["starved_seconds"]]
    pace = SLOWER_PACE * max(rank["steps_per_second"] for rank in reporting)
    far = [rank for rank in fed if rank["lag_steps"] >= BEHIND_STEPS and rank["lag_seconds"] >= BEHIND_SECONDS]
    if slow := [rank for rank in far if rank["steps_per_second"] < pace]:
        last = _among_worst(slow, lambda rank: rank["lag_steps"])
        how = f"is {counted(last['lag_steps'], 'step')} and {duration(last['lag_seconds'])} behind, and slower."
    elif slow := [rank for rank in fed if rank["late_share"] >= LATE_SHARE and rank["step"] != job["steps"]]:
        last = _among_worst(slow, lambda rank: rank["late_share"])
        how = f"is slow: other ranks wait for it {last['late_share']:.0%} of the time."
    else:
        return
    remedy = "It is not waiting for data. Look at its host, and at work that only it does, such as logging."
    yield finding("behind", f"{_named(last)} {how}{_also(len(slow))}", remedy, rank=last["rank"])


def _about_data(job: JobStatus) -> Iterator[Finding]:
    received = job["received"]
    if received["batches"] < FEWEST_BATCHES:
        return
    overall = received["broken_rows"] / max(1, received["rows"])
    if (share := max(overall, job["recent_broken_share"])) >= BROKEN_SHARE:
        how_many = f"{percent(min(1, share))} of {'the latest' if share > overall else 'all'}"
        text = f"{received['broken_rows']:,.0f} rows were broken and trained nothing, which is {how_many}."
        yield finding("broken_rows", text, "`loader.stats.broken` has each with its reason. Mend or exclude them.")
    if job["padding_share"] >= MOST_PADDING:
        text = f"{percent(job['padding_share'])} of what the model computes on is padding."
        yield finding("much_padding", text, "Run `headrace plan` on the job, which names the line to change.")
    if job["mix"] == "weighted" and job["mixed_steps"] >= FEWEST_MIXED_STEPS:
        worst = max(job["sources"], key=lambda source: source["asked"] - (source["served"] or 0))
        if worst["asked"] - (served := worst["served"] or 0) > MIXTURE_GAP:
            text = (
                f"Source {worst['name']!r} gets {percent(served)}, and its weight asks for {percent(worst['asked'])}."
            )
            yield finding("mixture", text, "Check that the training script does not seek past steps.")


def _among_worst(ranks: Sequence[RankStatus], badness: Callable[[RankStatus], float]) -> RankStatus:
    """Ranks on one bad host take turns at being the worst, and each new name would start an alert's wait anew."""
    least = NEARLY_WORST * max(map(badness, ranks))
    return next(rank for rank in ranks if badness(rank) >= least)


def _named(rank: RankStatus) -> str:
    return f"Rank {rank['rank']}" + (f" ({rank['host']})" if rank["host"] else "")


def _at(rank: RankStatus) -> str:
    """A rank's `step` counts those handed out, so the one that it works on is the one before."""
    return f"at step {rank['step'] - 1:,}" if rank["step"] else "before its first step"


def _also(count: int) -> str:
    return f" The same goes for {counted(count - 1, 'more rank')}." * (count > 1)
