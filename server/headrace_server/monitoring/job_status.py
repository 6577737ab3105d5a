"""Builds the status of one job from its trainers' rates and its plan."""

import heapq
import time
from collections import Counter, deque

from headrace_server.monitoring.plan_progress import PlanProgress
from headrace_server.monitoring.rates import TrainerRates
from headrace_server.monitoring.status import HistoryPoint, JobStatus, RankStatus, SourceStatus
from headrace_server.monitoring.trainer_stats import TrainerGroup
from headrace_server.runs.run import Run

# A larger world is shown by its worst ranks: half of them by lag, and half by waiting.
SHOWN_RANKS = 16
HISTORY_POINTS = 450
# A trainer that waits for this share of its time is starved.
STARVED_SHARE = 0.05
# A smaller change in what is asked, as between two epochs, does not start the count of what is served anew.
SAME_SHARE = 0.01


class JobStatusBuilder:
    """It keeps what spans two samples: the history, and where the count of the served mixture starts."""

    def __init__(self, run: Run) -> None:
        self._plan = PlanProgress(run)
        self._asked: dict[str, float] = {}
        self._served_before: Counter[str] = Counter()
        self.history: deque[HistoryPoint] = deque(maxlen=HISTORY_POINTS)

    def build(self, group: TrainerGroup, now: float, silent_seconds: float) -> JobStatus:
        totals, plan, present = group.totals, self._plan, group.present.values()
        step = max(rates.step for rates in present or (*group.left.values(), *group.lost.values()))
        reporting = [rates for rates in present if now - rates.reported_at < silent_seconds]
        waits = [rates.wait_share for rates in reporting]
        overall_wait = min(1.0, totals["wait_seconds"] / totals["active_seconds"]) if totals["active_seconds"] else 0.0
        steps_per_second = min((rates.per_second(rates.steps) for rates in reporting), default=0.0)
        behind = group.last_step - min((rates.step for rates in reporting), default=step)
        foreseeable = plan.run_info["steps"] and steps_per_second > 1e-4
        return {
            "name": group.name,
            "state": _state(group),
            "began": group.began,
            "ended": group.ended or None,
            **plan.run_info,
            "step": step,
            **plan.at(step),
            "steps_per_second": steps_per_second,
            "tokens_per_second": sum(rates.per_second(rates.tokens) for rates in reporting),
            "seconds_left": behind / steps_per_second if foreseeable else None,
            "wait_share": overall_wait if group.ended else sum(waits) / max(1, len(waits)),
            "worst_wait_share": overall_wait if group.ended else max(waits, default=0.0),
            "blocked_seconds": max((rates.blocked for rates in reporting), default=0.0),
            "padding_share": max(0.0, 1 - totals["tokens"] / totals["slots"]) if totals["slots"] else 0.0,
            "received": totals,
            "world_size": group.world_size,
            "trainers": len(group.present),
            "connected_ranks": len({rates.rank for rates in present}),
            "lost_ranks": len(group.lost) if group.present else 0,
            "starved_ranks": len({rates.rank for rates in reporting if rates.wait_share >= STARVED_SHARE}),
            "ranks": _ranks(group, now, silent_seconds) if present else [],
            "sources": self._sources(group, step),
            "findings": [],
        }

    def record(self, job: JobStatus) -> None:
        rate, mean, worst = job["tokens_per_second"], job["wait_share"], job["worst_wait_share"]
        self.history.append((round(time.time(), 1), round(rate, 1), round(mean, 4), round(worst, 4)))

    def _sources(self, group: TrainerGroup, step: int) -> list[SourceStatus]:
        asked = self._plan.asked(step)
        changed = any(abs(asked[name] - share) > SAME_SHARE for name, share in self._asked.items())
        if changed and not group.ended:
            self._served_before = group.mixture
        if changed or not self._asked:
            self._asked = asked
        served = group.mixture - self._served_before
        total = served.total()
        return [
            {
                "name": name,
                "asked": share,
                "served": served[name] / total if total else None,
                "skipped": dict(self._plan.skipped[name]),
            }
            for name, share in asked.items()
        ]


def _state(group: TrainerGroup) -> str:
    if group.present:
        return "running"
    if group.lost:
        return "lost"
    return "finished" if all(rates.step == group.last_step for rates in group.left.values()) else "stopped"


def _ranks(group: TrainerGroup, now: float, silent_seconds: float) -> list[RankStatus]:
    """Model-parallel peers share a rank, which is shown as the worst of them."""
    ranks = []
    for trainers, listed_as in (group.left, "left"), (group.present, "ok"), (group.lost, "lost"):
        for rates in trainers.values():
            state = "silent" if listed_as == "ok" and now - rates.reported_at >= silent_seconds else listed_as
            if state != "ok":  # it reports no lag of its own any more
                lag = group.step_times.lag_of(rates.step if state != "left" else group.last_step, now)
                rates = TrainerRates(rates.rank, rates.host, rates.step, rates.reported_at, lag, 0, rates.reconnects)
            ranks.append(_rank(rates, state, now))
    ranks.sort(key=lambda rank: (rank["rank"], _lateness(rank), rank["wait_share"]))
    worst = list({rank["rank"]: rank for rank in ranks}.values())
    if len(worst) <= SHOWN_RANKS:
        return worst
    behind = heapq.nlargest(SHOWN_RANKS // 2, worst, key=_lateness)
    waiting = heapq.nlargest(SHOWN_RANKS // 2, worst, key=lambda rank: rank["wait_share"])
    shown = {rank["rank"] for rank in behind + waiting}
    return [rank for rank in worst if rank["rank"] in shown]


def _lateness(rank: RankStatus) -> tuple[bool, float, int, float]:
    return rank["state"] in ("lost", "silent"), rank["lag_seconds"], rank["lag_steps"], rank["behind_share"]


def _rank(rates: TrainerRates, state: str, now: float) -> RankStatus:
    return {
        "rank": rates.rank,
        "state": state,
        "host": rates.host,
        "step": rates.step,
        "lag_steps": rates.lag.steps,
        "lag_seconds": rates.lag.seconds,
        "behind_share": rates.behind_share,
        "wait_share": rates.wait_share,
        "blocked_seconds": rates.blocked,
        "tokens_per_second": rates.per_second(rates.tokens),
        "reconnects": rates.reconnects,
        "heard_seconds_ago": max(0.0, now - rates.reported_at),
    }
