"""What a run's plan says about the step that its trainers are at."""

import functools
from collections import Counter

from headrace_server.inspection.changes import describe_changes
from headrace_server.inspection.sampling import planned_shares, sampled_rounds
from headrace_server.monitoring.status import RunInfo, StepInfo
from headrace_server.monitoring.trainer_stats import source_labels
from headrace_server.planning.timeline import Timeline
from headrace_server.planning.weighted import shares, stage_unit, weight_stages
from headrace_server.runs.layouts import skipped_rows
from headrace_server.runs.run import Run
from headrace_server.storage.blocks import bytes_of

RECENT_STEPS = 100


class PlanProgress:
    def __init__(self, run: Run) -> None:
        self._run, self._schedule, job = run, run.train.schedule, run.job
        self._labels = list(source_labels(run).values())
        self._stages = functools.cache(lambda catalog: weight_stages(catalog.job))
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
            "changes": describe_changes(self._schedule),
        }

    def at(self, position: int) -> StepInfo:
        """`position` counts the steps handed out, so the step being trained is the one before it."""
        timeline = self._schedule.through(0)
        phase = self._schedule.phase_at(step := self._step(timeline, position))
        first, catalog = max(phase.start, step + 1 - RECENT_STEPS), phase.catalog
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
        phase = self._schedule.phase_at(step)
        if not self._schedule.mixer.has_epochs:
            by_tokens = stage_unit(self._run.job) == "tokens"
            weights = self._stages(phase.catalog).at(self._tokens_before(timeline, step) if by_tokens else step)
            if self._asked[0] != (phase.start, weights):
                self._asked = (phase.start, weights), self._by_label(shares(phase.catalog, weights))
        elif self._asked[0] != (phase.start, epoch := int(timeline.steps["epoch"][step])):
            parts = self._schedule.in_phases(*timeline.epoch_bounds[epoch : epoch + 2].tolist())
            first, stop = next((first, stop) for own, first, stop in parts if own is phase)
            self._asked = (phase.start, epoch), self._by_label(planned_shares(self._schedule, first, stop).tolist())
        return self._asked[1]

    def _by_label(self, by_source: list[float]) -> dict[str, float]:
        summed = dict.fromkeys(self._labels, 0.0)
        for label, share in zip(self._labels, by_source):  # sources that join later come last
            summed[label] += share
        return summed

    def _step(self, timeline: Timeline, position: int) -> int:
        return max(0, min(position, len(timeline.steps)) - 1)

    def _tokens_before(self, timeline: Timeline, position: int) -> int:
        (counted, tokens), position = self._counted, min(position, len(timeline.steps))
        between = int(timeline.steps["tokens"][min(counted, position) : max(counted, position)].sum())
        self._counted = position, tokens + (between if position > counted else -between)
        return self._counted[1]
