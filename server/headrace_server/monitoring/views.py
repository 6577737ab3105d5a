"""One job as the status page, `headrace jobs` and the metrics show it."""

import heapq
import time
from collections import Counter, deque
from typing import Any, NamedTuple
from urllib.parse import unquote

from headrace_server.monitoring.ledger import GroupSnapshot
from headrace_server.monitoring.pace import Pace
from headrace_server.monitoring.plan_progress import PlanProgress
from headrace_server.runs.run import Run

# A larger world is shown by its worst ranks: half of them by lag, and half by waiting.
SHOWN_RANKS = 16
HISTORY_POINTS = 450
# A trainer that waits for this share of its time is starved.
STARVED_SHARE = 0.05
# A smaller change in what is asked, as between two epochs, does not start the count of what is served anew.
SAME_SHARE = 0.01

View = dict[str, Any]


class _Standing(NamedTuple):
    lateness: tuple[bool, float, int, float]
    wait_share: float
    pace: Pace
    state: str


class Watch:
    """What is remembered about a crew between two looks at it."""

    def __init__(self, run: Run) -> None:
        self._course = PlanProgress(run)
        self._asked: dict[str, float] = {}
        self._served_before: Counter[str] = Counter()
        self.history: deque[tuple[float, float, float, float]] = deque(maxlen=HISTORY_POINTS)

    def view(self, roll: GroupSnapshot, now: float, silent_seconds: float) -> View:
        crew, totals, course = roll.crew, roll.totals, self._course
        step = max(pace.step for pace in roll.present or (*roll.left, *roll.lost))
        heard = [pace for pace in roll.present if now - pace.heard < silent_seconds]
        ranks = _ranks(roll, now, silent_seconds)
        waits = [pace.wait_share for pace in heard]
        overall_wait = min(1.0, totals["wait_seconds"] / totals["active_seconds"]) if totals["active_seconds"] else 0.0
        steps_per_second = min((pace.per_second(pace.steps) for pace in heard), default=0.0)
        behind = crew.last_step - min((pace.step for pace in heard), default=step)
        foreseeable = course.settings["steps"] and steps_per_second > 1e-4
        return {
            "name": crew.name,
            "state": _state(roll),
            "began": crew.began,
            "ended": roll.ended or None,
            **course.settings,
            "step": step,
            **course.at(step),
            "steps_per_second": steps_per_second,
            "tokens_per_second": sum(pace.per_second(pace.tokens) for pace in heard),
            "seconds_left": behind / steps_per_second if foreseeable else None,
            "wait_share": overall_wait if roll.ended else sum(waits) / max(1, len(waits)),
            "worst_wait_share": overall_wait if roll.ended else max(waits, default=0.0),
            "blocked_seconds": max((pace.blocked for pace in heard), default=0.0),
            "padding_share": max(0.0, 1 - totals["tokens"] / totals["slots"]) if totals["slots"] else 0.0,
            "received": totals,
            "world_size": crew.world_size,
            "trainers": len(roll.present),
            "connected_ranks": len({pace.rank for pace in roll.present}),
            "lost_ranks": len(roll.lost) if roll.present else 0,
            "starved_ranks": len({pace.rank for pace in heard if pace.wait_share >= STARVED_SHARE}),
            "ranks": ranks,
            "sources": self._sources(roll, step),
        }

    def note(self, view: View) -> None:
        rate, mean, worst = view["tokens_per_second"], view["wait_share"], view["worst_wait_share"]
        self.history.append((round(time.time(), 1), round(rate, 1), round(mean, 4), round(worst, 4)))

    def _sources(self, roll: GroupSnapshot, step: int) -> list[View]:
        asked = self._course.asked(step)
        changed = any(abs(asked[name] - share) > SAME_SHARE for name, share in self._asked.items())
        if changed and not roll.ended:
            self._served_before = roll.mixture
        if changed or not self._asked:
            self._asked = asked
        served = roll.mixture - self._served_before
        total = served.total()
        return [
            {
                "name": name,
                "asked": share,
                "served": served[name] / total if total else None,
                "skipped": dict(self._course.skipped[name]),
            }
            for name, share in asked.items()
        ]


def _state(roll: GroupSnapshot) -> str:
    if roll.present:
        return "running"
    if roll.lost:
        return "lost"
    return "finished" if all(pace.step == roll.crew.last_step for pace in roll.left) else "stopped"


def _ranks(roll: GroupSnapshot, now: float, silent_seconds: float) -> list[View]:
    """Model-parallel peers share a rank, which is shown as the worst of them."""
    if not roll.present:
        return []
    front, by_rank = roll.crew.front, dict[int, _Standing]()
    for paces, state in (roll.left, "left"), (roll.present, "ok"), (roll.lost, "lost"):
        for pace in paces:
            own = "silent" if state == "ok" and now - pace.heard >= silent_seconds else state
            if own != "ok":  # it reports no lag of its own any more
                lag = front.lag_of(pace.step if own != "left" else roll.crew.last_step, now)
                pace = Pace(pace.rank, pace.peer, pace.step, pace.heard, lag, reconnects=pace.reconnects)
            lateness = own in ("lost", "silent"), pace.lag.seconds, pace.lag.steps, pace.behind_share
            standing = _Standing(lateness, pace.wait_share, pace, own)
            if pace.rank not in by_rank or standing[:2] >= by_rank[pace.rank][:2]:
                by_rank[pace.rank] = standing
    shown = sorted(by_rank)
    if len(shown) > SHOWN_RANKS:
        behind = heapq.nlargest(SHOWN_RANKS // 2, shown, key=lambda rank: by_rank[rank].lateness)
        waiting = heapq.nlargest(SHOWN_RANKS // 2, shown, key=lambda rank: by_rank[rank].wait_share)
        shown = sorted({*behind, *waiting})
    return [_rank(by_rank[rank].pace, by_rank[rank].state, now) for rank in shown]


def _rank(pace: Pace, state: str, now: float) -> View:
    return {
        "rank": pace.rank,
        "state": state,
        "host": unquote(pace.peer).partition(":")[2].rpartition(":")[0],
        "step": pace.step,
        "lag_steps": pace.lag.steps,
        "lag_seconds": pace.lag.seconds,
        "behind_share": pace.behind_share,
        "wait_share": pace.wait_share,
        "blocked_seconds": pace.blocked,
        "tokens_per_second": pace.per_second(pace.tokens),
        "reconnects": pace.reconnects,
        "heard_seconds_ago": max(0.0, now - pace.heard),
    }
