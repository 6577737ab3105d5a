"""Builds the status of one job from its trainers' rates and its plan."""

import heapq
import time
from collections import Counter, deque

from headrace_server.inspection.sampling import planned_shares, sampled_rounds
from headrace_server.monitoring.rates import TrainerRates
from headrace_server.monitoring.status import HistoryPoint, JobStatus, RankStatus, RunInfo, SourceStatus, StepInfo
from headrace_server.monitoring.trainer_stats import TrainerGroup, source_labels
from headrace_server.planning.timeline import Timeline
from headrace_server.planning.weighted import shares, stage_unit, weight_stages
from headrace_server.runs.layouts import skipped_rows
from headrace_server.runs.run import Run
from headrace_server.storage.blocks import bytes_of

# A larger world is shown by its worst ranks: half of them by lag, and half by waiting.
SHOWN_RANKS = 16
HISTORY_POINTS = 450
# A trainer that waits for this share of its time is starved.
STARVED_SHARE = 0.05
# A smaller change in what is asked, as between two epochs, does not start the count of what is served anew.
SAME_SHARE = 0.01
RECENT_STEPS = 100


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
            **plan.at(step),  # type: ignore[typeddict-item]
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
        given = {name: served[name] / total if total else None for name in asked}
        return [
            {"name": name, "asked": share, "served": given[name], "skipped": dict(self._plan.skipped[name])}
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


class PlanProgress:
    def __init__(self, run: Run) -> None:
        self._run, self._schedule, job = run, run.train.schedule, run.job
        self._labels = list(source_labels(run).values())
        self._stages = None if self._schedule.mixer.has_epochs else weight_stages(job)
        self._counted = 0, 0  # a position, and the tokens before it
        self._asked: tuple[object, dict[str, float]] = None, {}
        self.skipped: dict[str, Counter[str]] = {label: Counter() for label in self._labels}
        for number, label in enumerate(self._labels):
            self.skipped[label].update(skipped_rows(run.train, number))
        self.run_info: RunInfo = {
            "fingerprint": run.record.fingerprint,
            "steps": self._schedule.length,
            "planned_ranks": run.record.ranks,
            "mix": job.mix.mode,
            "mix_unit": job.mix.unit,
            "cache_bytes": bytes_of(run.record.all_blocks),
        }

    def at(self, position: int) -> StepInfo:
        """`position` counts the steps handed out, so the step being trained is the one before it."""
        timeline, catalog = self._schedule.through(0), self._schedule.catalog
        step = self._step(timeline, position)
        first = max(0, step + 1 - RECENT_STEPS)
        recent, rounds = timeline.steps[first : step + 1], catalog.records(sampled_rounds(timeline, first, step + 1))
        useful, paid = (float(own.sum(dtype=float)) for own in (rounds["useful"], catalog.round_maxima(rounds, "paid")))
        largest = int(catalog.round_maxima(rounds, "largest").sum()) * catalog.width
        return {
            "epoch": int(timeline.steps["epoch"][step]),
            "lr_factor": float(self._schedule.lr_factors(step, step + 1)[0]),
            "trained_tokens": self._tokens_before(timeline, position),
            "step_rows": float(recent["rows"].mean()),
            "step_tokens": float(recent["tokens"].mean()),
            "useful_compute": min(1.0, useful / max(1, paid)),
            "balance": int(rounds["slots"].sum()) / max(1, largest),
        }

    def asked(self, position: int) -> dict[str, float]:
        """Each source's share: by the weights in force, or of the epoch under way."""
        timeline = self._schedule.through(0)
        step = self._step(timeline, position)
        if self._stages:
            by_tokens = stage_unit(self._run.job) == "tokens"
            weights = self._stages.at(self._tokens_before(timeline, step) if by_tokens else step)
            if self._asked[0] != weights:
                self._asked = weights, self._by_label(shares(self._schedule.catalog, weights))
        elif self._asked[0] != (epoch := int(timeline.steps["epoch"][step])):
            first, stop = timeline.epoch_bounds[epoch : epoch + 2].tolist()
            self._asked = epoch, self._by_label(planned_shares(self._schedule, first, stop).tolist())
        return self._asked[1]

    def _by_label(self, by_source: list[float]) -> dict[str, float]:
        summed = dict.fromkeys(self._labels, 0.0)
        for label, share in zip(self._labels, by_source):
            summed[label] += share
        return summed

    def _step(self, timeline: Timeline, position: int) -> int:
        return max(0, min(position, len(timeline.steps)) - 1)

    def _tokens_before(self, timeline: Timeline, position: int) -> int:
        (counted, tokens), position = self._counted, min(position, len(timeline.steps))
        between = int(timeline.steps["tokens"][min(counted, position) : max(counted, position)].sum())
        self._counted = position, tokens + (between if position > counted else -between)
        return self._counted[1]
