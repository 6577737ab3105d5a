"""Builds the status of one job from its trainers' rates and its plan."""

import heapq
import itertools
import time
from collections import Counter, deque

from headrace_server.core.findings import gravest_first
from headrace_server.inspection.schedules import zero_rate
from headrace_server.monitoring.findings import IDLE_FACTOR, Thresholds, earlier_crash, findings_of
from headrace_server.monitoring.lateness import late_shares
from headrace_server.monitoring.plan_progress import PlanProgress
from headrace_server.monitoring.rates import STARVED_SHARE, StepLag, TrainerRates
from headrace_server.monitoring.status import HistoryPoint, JobStatus, RankStatus, SourceStatus
from headrace_server.monitoring.trainer_stats import ENDED_SECONDS, TrainerGroup
from headrace_server.runs.run import Run

# A larger world is shown by its worst ranks: half of them by lag, and half by waiting.
SHOWN_RANKS = 16
HISTORY_POINTS = 450
# A smaller change in what is asked, as between two epochs, does not start the count of what is served anew.
SAME_SHARE = 0.01
# Files may begin to fail late in a run, so the last five minutes are judged by themselves too.
RECENT_POINTS, FEWEST_RECENT_ROWS = 150, 1000


class JobStatusBuilder:
    """It keeps what spans two samples: the history, and where the count of the served mixture starts."""

    def __init__(self, run: Run, limits: Thresholds) -> None:
        self._plan, self._limits = PlanProgress(run), limits
        self._planned_findings = list(zero_rate(run.train.schedule))
        self._mixed_from = 0
        self._asked: dict[str, float] = {}
        self._served_before: Counter[str] = Counter()
        self.history: deque[HistoryPoint] = deque(maxlen=HISTORY_POINTS)
        self._recent_rows = deque([(0.0, 0.0)], RECENT_POINTS)  # all and broken ones, at each sample

    def build(self, group: TrainerGroup, now: float, silent_seconds: float, feeding_remedy: str) -> JobStatus:
        job = self._figures(group, now, silent_seconds)
        found = [*findings_of(job, self._limits, feeding_remedy), *self._planned_findings * bool(group.present)]
        job["findings"] = gravest_first([*earlier_crash(_replaced_crashes(group, now)), *found])
        job["ranks"] = _shown(job["ranks"], {each["rank"] for each in found}) if group.present else []
        if any(each["severity"] == "critical" for each in found):
            job["seconds_left"] = None
        return job

    def _figures(self, group: TrainerGroup, now: float, silent_seconds: float) -> JobStatus:
        totals, plan, present = group.totals, self._plan, group.present.values()
        step = max(rates.step for rates in present or (*group.left.values(), *group.lost.values()))
        reporting = [rates for rates in present if now - rates.reported_at < silent_seconds]
        waits = [rates.wait_share for rates in reporting]
        overall_wait = min(1.0, totals["wait_seconds"] / totals["active_seconds"]) if totals["active_seconds"] else 0.0
        steps_per_second = min((rates.per_second(rates.steps) for rates in reporting), default=0.0)
        behind = group.last_step - min((rates.step for rates in reporting), default=step)
        usual_pace = min((rates.usual_steps_per_second for rates in reporting), default=0.0)
        foreseeable = plan.run_info["steps"] and usual_pace > 1e-4
        ranks, sources = _ranks(group, now, silent_seconds), self._sources(group, step)
        missing = self._missing(group, ranks, now)
        rows, broken = totals["rows"] - self._recent_rows[0][0], totals["broken_rows"] - self._recent_rows[0][1]
        return {
            "name": group.name,
            "user": group.user,
            "state": group.state,
            "began": group.began,
            "ended": group.ended or None,
            **plan.run_info,
            "step": step,
            **plan.at(step),  # type: ignore[typeddict-item]
            "steps_per_second": steps_per_second,
            "tokens_per_second": sum(rates.per_second(rates.tokens) for rates in reporting),
            "seconds_left": behind / usual_pace if foreseeable else None,
            "wait_share": overall_wait if group.ended else sum(waits) / max(1, len(waits)),
            "worst_wait_share": overall_wait if group.ended else max(waits, default=0.0),
            "blocked_seconds": max((rates.blocked for rates in reporting), default=0.0),
            "padding_share": max(0.0, 1 - totals["tokens"] / totals["slots"]) if totals["slots"] else 0.0,
            "recent_broken_share": broken / rows if rows >= FEWEST_RECENT_ROWS else 0.0,
            "received": totals,
            "world_size": group.world_size,
            "trainers": len(group.present),
            "connected_ranks": len({rates.rank for rates in present}),
            "lost_ranks": len(group.lost) if group.present else 0,
            "starved_ranks": len({rates.rank for rates in reporting if rates.wait_share >= STARVED_SHARE}),
            "missing_ranks": group.world_size - len(ranks) if missing else 0,
            "longest_pause_seconds": group.longest_pause,
            "mixed_steps": max(0, min(step - self._mixed_from, *(own["steps_taken"] for own in ranks))),
            "ranks": sorted(ranks + missing, key=lambda rank: rank["rank"]),
            "sources": sources,
            "findings": [],
        }

    def _missing(self, group: TrainerGroup, ranks: list[RankStatus], now: float) -> list[RankStatus]:
        """The first few that are overdue. Until a step is taken, ranks may be loading their model."""
        due = group.opened_at + self._limits.pause * IDLE_FACTOR
        if not group.present or now < min(due, (group.first_step_at or due) + self._limits.absent):
            return []
        seen = {rank["rank"] for rank in ranks}
        numbers = itertools.islice((own for own in range(group.world_size) if own not in seen), SHOWN_RANKS // 2)
        return [_rank(TrainerRates(number, "", 0, group.opened_at), "missing", now) for number in numbers]

    def record(self, job: JobStatus) -> None:
        rate, mean, worst = job["tokens_per_second"], job["wait_share"], job["worst_wait_share"]
        self.history.append((round(time.time(), 1), round(rate, 1), round(mean, 4), round(worst, 4)))
        self._recent_rows.append((job["received"]["rows"], job["received"]["broken_rows"]))

    def _sources(self, group: TrainerGroup, step: int) -> list[SourceStatus]:
        asked = self._plan.asked(step)
        changed = any(abs(asked[name] - share) > SAME_SHARE for name, share in self._asked.items())
        if changed and not group.ended:
            self._served_before = group.mixture
        if changed or not self._asked:
            self._asked, self._mixed_from = asked, step
        served = group.mixture - self._served_before
        total = served.total()
        given = {name: served[name] / total if total else None for name in asked}
        return [
            {"name": name, "asked": share, "served": given[name], "skipped": dict(self._plan.skipped[name])}
            for name, share in asked.items()
        ]


def _ranks(group: TrainerGroup, now: float, silent_seconds: float) -> list[RankStatus]:
    """Model-parallel peers share a rank, which is shown as the worst of them."""
    ranks, present = [], list(group.present.values())
    for rates, late in zip(present, late_shares([rates.collectives for rates in present])):
        if now - rates.reported_at < silent_seconds:
            ranks.append(_rank(rates, "ok", now) | {"late_share": late})
        else:
            ranks.append(_rank(_at_rest(rates, group.step_times.lag_of(rates.step, now)), "silent", now))
    ranks += (_rank(_at_rest(own, StepLag()), "crashed" if own.error else "left", now) for own in group.left.values())
    ranks += (_rank(_at_rest(own, group.step_times.lag_of(own.step, now)), "lost", now) for own in group.lost.values())
    ranks.sort(key=lambda rank: (rank["rank"], _lateness(rank), rank["wait_share"]))
    return list({rank["rank"]: rank for rank in ranks}.values())


def _replaced_crashes(group: TrainerGroup, now: float) -> list[RankStatus]:
    told = {rank for rank, rates in group.left.items() if rates.error}
    recent = (own for own in group.crashes.values() if now - own.reported_at < ENDED_SECONDS)
    return [_rank(own, "crashed", now) for own in recent if own.rank not in told]


def _at_rest(rates: TrainerRates, lag: StepLag) -> TrainerRates:
    """For one that no longer reports, and so has no speed, and no lag of its own."""
    kept = {name: getattr(rates, name) for name in ("reconnects", "error", "steps_taken", "idle")}
    return TrainerRates(rates.rank, rates.host, rates.step, rates.reported_at, lag, **kept)


def _shown(ranks: list[RankStatus], named: set[int | None]) -> list[RankStatus]:
    if len(ranks) <= SHOWN_RANKS:
        return ranks
    behind = heapq.nlargest(SHOWN_RANKS // 2, ranks, key=lambda rank: (rank["rank"] in named, _lateness(rank)))
    waiting = heapq.nlargest(SHOWN_RANKS // 2, ranks, key=lambda rank: rank["wait_share"])
    shown = {rank["rank"] for rank in behind + waiting}
    return [rank for rank in ranks if rank["rank"] in shown]


def _lateness(rank: RankStatus) -> tuple[bool, float, int, float]:
    return rank["state"] not in ("ok", "left"), rank["lag_seconds"], rank["lag_steps"], rank["late_share"]


def _rank(rates: TrainerRates, state: str, now: float) -> RankStatus:
    unheard = max(0.0, now - rates.reported_at)
    return {
        "rank": rates.rank,
        "state": state,
        "error": rates.error,
        "host": rates.host,
        "step": rates.step,
        "lag_steps": rates.lag.steps,
        "lag_seconds": rates.lag.seconds,
        "behind_share": rates.behind_share,
        "wait_share": rates.wait_share,
        "blocked_seconds": rates.blocked,
        "tokens_per_second": rates.per_second(rates.tokens),
        "reconnects": rates.reconnects,
        "heard_seconds_ago": unheard,
        "steps_per_second": rates.per_second(rates.steps),
        "steps_taken": rates.steps_taken,
        "in_loop": rates.in_loop,
        "idle_seconds": rates.idle + unheard * (state != "ok"),
        "starved_seconds": rates.starved,
        "collectives": rates.collectives.begun,
        "late_share": 0.0,
    }
