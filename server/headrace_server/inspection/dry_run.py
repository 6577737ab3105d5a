"""A whole run in figures, from its plan and its index alone. docs/inspecting.md describes each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace_server.core.arrays import Array, Floats, Ints
from headrace_server.datasets.prepared import Amount, PreparedSource
from headrace_server.inspection.changes import describe_changes
from headrace_server.inspection.findings import plan_findings
from headrace_server.inspection.lengths import (
    length_edges,
    random_useful_compute,
    spread_of,
)
from headrace_server.inspection.likeness import describe_steps, suggest
from headrace_server.inspection.options import DEFAULT_BUDGET, Budget, PlanOptions
from headrace_server.inspection.sampling import amounts_of
from headrace_server.inspection.schedules import describe_schedules
from headrace_server.planning.limits import UNLIMITED, cost_of
from headrace_server.planning.samples import sample_lengths
from headrace_server.planning.schedule import Schedule
from headrace_server.planning.shapes import best_bounds
from headrace_server.runs.layouts import skipped_rows
from headrace_server.runs.run import Run, Split
from headrace_server.runs.slots import largest_batch
from headrace_server.runs.warnings import shares_of
from headrace_server.storage.blocks import bytes_of

SIZE_POINTS, LR_POINTS, MIXTURE_POINTS = 150, 400, 60
# Fewer rounds than this show whose turn it was, and not the mixture.
MIXTURE_ROUNDS = 16
# Of any one source, however many there are.
FEWEST_SAMPLED = 2**12
SUMMED = "rows", "tokens", "targets", "slots", "useful", "paid"

Figures = dict[str, Any]


class _Sums:
    """The rounds of the first steps, added up by source."""

    def __init__(self, schedule: Schedule, stop: int, part_rounds: int) -> None:
        catalog, timeline, unit = schedule.catalog, schedule.through(stop), schedule.job.mix.unit
        count = len(catalog.names)
        self.edges = _edges(stop, min(MIXTURE_POINTS, int(timeline.bounds[stop]) // catalog.parts // MIXTURE_ROUNDS))
        self.mixture = np.zeros((count, len(self.edges) - 1))
        self.batches = np.zeros(count, np.int64)
        self.room = 0  # the slots, if all batches were as large as their round's largest
        self.first_steps, self.last_steps = np.full(count, stop), np.full(count, -1)
        self.by_source = {name: np.zeros(count, float if name in ("useful", "paid") else np.int64) for name in SUMMED}
        self.largest: tuple[int, int, int, Array] = -1, 0, 0, timeline.references[0]  # slots, step, part and round
        for references, steps in timeline.in_parts(0, stop, part_rounds):
            catalog = schedule.phase_at(int(steps[0])).catalog  # a change of `ranks` changes what a round is
            records, sources = catalog.records(references), catalog.sources(references)
            self.batches += np.bincount(sources, minlength=count) * catalog.width
            np.minimum.at(self.first_steps, sources, steps)
            np.maximum.at(self.last_steps, sources, steps)
            self.room += int(catalog.round_maxima(records, "largest").sum(dtype=np.int64)) * catalog.width
            for name, sums in self.by_source.items():
                values = catalog.round_maxima(records, name) if name == "paid" else records[name]
                np.add.at(sums, sources, values.astype(sums.dtype))
            cells = sources * (len(self.edges) - 1) + self.edges.searchsorted(steps, "right") - 1
            self.mixture += np.bincount(cells, amounts_of(records, unit), self.mixture.size).reshape(count, -1)
            if (slots := int(records["largest"].max())) > self.largest[0]:
                at = int(records["largest"].argmax())
                self.largest = slots, int(steps[at]), at % catalog.parts, references[at]

    def total(self, name: str) -> Any:
        return self.by_source[name].sum().item()


def describe_run(run: Run, options: PlanOptions, budget: Budget = DEFAULT_BUDGET) -> Figures:
    split, job, ranks = run.train, run.job, run.record.ranks
    schedule = split.schedule
    stop = options.stop_after(0, schedule)
    timeline, sums = schedule.through(stop), _Sums(schedule, stop, budget.part_rounds)
    most = max(FEWEST_SAMPLED, budget.sampled_rows // len(split.datasets))
    samples = [sample_lengths(dataset.index, dataset.source.entry_count, most) for dataset in split.datasets]
    edges = length_edges(min(int(each.min()) for each in samples), max(each.source.longest for each in split.datasets))
    sources = [_describe_source(split, number, sums, samples[number], edges) for number in range(len(samples))]
    epochs = np.diff(timeline.epoch_bounds)
    if schedule.length is None:
        epochs = epochs[: timeline.steps["epoch"][stop - 1] + 1 if schedule.mixer.has_epochs else 0]
    useful = sums.by_source["useful"].tolist()
    random_paid = sum(cost / (source["random_useful_compute"] or 1) for cost, source in zip(useful, sources) if cost)
    largest, ramped = _largest_batch(split, *sums.largest), timeline.steps["ramp"]
    likeness, schedules = describe_steps(split.plan, stop, budget.sampled_rows), describe_schedules(schedule, stop)
    plan = {
        "name": job.name,
        "fingerprint": run.record.fingerprint,
        "ranks": ranks,
        "steps": schedule.length,
        "steps_per_epoch": epochs.tolist(),
        "described_steps": stop,
        "ramp": job.ramp and {"of": job.ramp.of, "first": int(ramped[0]), "last": int(ramped[stop - 1])},
        **{name: sums.total(name) for name in ("rows", "tokens", "targets", "slots")},
        "batches": int(sums.batches.sum()),
        "padding_share": 1 - _ratio(sums.total("tokens"), sums.total("slots")),
        "useful_compute": _ratio(sums.total("useful"), sums.total("paid")),
        "random_useful_compute": _ratio(sums.total("useful"), random_paid),
        "balance": _ratio(sums.total("slots"), sums.room),
        **likeness,
        "suggestions": [] if run.written.changes else list(suggest(job, split.plan, stop, samples, likeness)),
        "changes": describe_changes(schedule),
        **schedules,
        "largest_batch": _with_all_sequences(split, largest, stop),
        "mix": job.mix.mode,
        "mix_unit": job.mix.unit,
        "sources": sources,
        "eval": [_stored(name, own, 0) | {"steps": own.plan.length} for name, own in run.eval.items()],
        "cache_bytes": bytes_of(run.record.all_blocks),
        "length_edges": edges.tolist(),
        "curves": _curves(schedule, stop, sums, [own["step"] for own in schedules["marks"] if own["kind"] == "rate"]),
        "proposal": options.buckets and _propose(split, sums, samples, options.buckets, largest["slots"]),
    }
    return plan | {"findings": plan_findings(run, plan, samples)}


def _describe_source(split: Split, number: int, sums: _Sums, lengths: Ints, edges: Ints) -> Figures:
    source, catalog = split.datasets[number].source, split.schedule.catalog
    own = {name: sums.by_source[name][number].item() for name in SUMMED}
    batches = int(sums.batches[number])
    rows_per_batch = max(1, round(own["rows"] / max(1, batches)))
    return _stored(catalog.names[number], split, number) | {
        "served_rows": own["rows"],
        "served_tokens": own["tokens"],
        "served_steps": [int(sums.first_steps[number]), int(sums.last_steps[number])] if batches else None,
        "passes": own["rows"] / source.entry_count,
        "share": _ratio(sums.mixture[number].sum(), sums.mixture.sum()),
        "useful_compute": _ratio(own["useful"], own["paid"]) if batches else None,
        "random_useful_compute": random_useful_compute(lengths, rows_per_batch, catalog.ranks) if batches else None,
        "lengths": spread_of(lengths, edges) | {"longest": source.longest},
    }


def _stored(name: str, split: Split, number: int) -> Figures:
    source = split.datasets[number].source
    return {
        "name": name,
        "files": len(source.listing.files),
        "rows": source.entry_count,
        "tokens": sum(shard.tokens for shard in source.shards),
        "skipped": skipped_rows(split, number),
        "cut": {reason: count for reason, count in source.counts.items() if reason in ("truncated", "split")},
        "lost": {reason: _lost(amount, source) for reason, amount in source.lost.items()},
        "no_stop": source.counts.get("no_stop", 0),
        "cache_bytes": bytes_of(source.all_blocks),
    }


def _lost(amount: Amount, source: PreparedSource) -> Figures:
    tokens, targets = shares_of(amount, source)
    return {"tokens": amount.tokens, "targets": amount.targets, "token_share": tokens, "target_share": targets}


def _with_all_sequences(split: Split, largest: Figures, stop: int) -> Figures:
    """The plan's own figure counts one sequence of each row."""
    for number, name in enumerate(split.schedule.catalog.names):
        if (own := largest_batch(split, number, stop)) and own.slots >= largest["slots"]:
            largest = {"slots": own.slots, "rows": own.rows, "source": name, "step": own.step, "rank": own.rank}
            largest |= {"shape": [own.rows, max(own.widths.values())], "widths": own.widths, "exact": own.is_exact}
    return largest


def _largest_batch(split: Split, slots: int, step: int, part: int, reference: Array) -> Figures:
    catalog, number = split.plan.catalog, int(reference["pass"])
    record, source = catalog.rounds(number)[reference["round"]], catalog.passes[number].plan.source
    cut = catalog.cut(number, int(record["window"]))
    batches = cut.grid[record["position"]]
    if cut.buckets is None:
        rank = int(cut.limits.slots(cut.rows.lengths, cut.sizes)[batches].argmax())
        rows = int(cut.sizes[batches[rank]])
    else:
        rank, rows = 0, cut.limits.buckets[cut.buckets[batches[0]]][1]
    shape = [1, slots] if cut.limits.packed else [rows, slots // max(1, rows)]
    return {"slots": slots, "rows": rows, "shape": shape, "source": source, "step": step, "rank": part + rank}


def _curves(schedule: Schedule, stop: int, sums: _Sums, turns: Sequence[int]) -> Figures:
    steps, edges = schedule.through(stop).steps[:stop], _edges(stop, SIZE_POINTS)
    firsts = edges[:-1]
    curves: Figures = {"steps": firsts.tolist()}
    for name in "rows", "tokens":
        curves[name] = (np.add.reduceat(steps[name], firsts) / np.diff(edges)).round(2).tolist()
        curves[f"fewest_{name}"] = np.minimum.reduceat(steps[name], firsts).tolist()
        curves[f"most_{name}"] = np.maximum.reduceat(steps[name], firsts).tolist()
    # The last step and those where the curve turns are points too, or a short warm-up would not show.
    lr_steps = np.union1d(_edges(stop, LR_POINTS).clip(max=stop - 1), np.array(turns, int)).tolist()
    shares = sums.mixture / sums.mixture.sum(axis=0).clip(1)
    return curves | {
        "lr_steps": lr_steps,
        "lr_factors": [float(schedule.lr_factors(step, step + 1)[0]) for step in lr_steps],
        "mixture_steps": sums.edges.tolist(),
        "mixture": dict(zip(schedule.catalog.names, shares.round(4).tolist())),
    }


def _propose(split: Split, sums: _Sums, samples: Sequence[Ints], count: int, slots: int) -> Figures:
    """One set of buckets for all sources, in which each counts as often as the run serves its rows."""
    limits, lengths = split.schedule.catalog.plan(0, 0, 0).limits, np.concatenate(samples)
    sizes = list(map(len, samples))
    weights: Floats = np.repeat(sums.by_source["rows"] / sizes, sizes)
    longest = max(dataset.source.longest for dataset in split.datasets)
    bounds, filled = best_bounds(lengths, weights, longest, count, limits.pad_multiple)
    most_rows = split.job.eval_batch_of(next(iter(split.job.sources.values()))).max_rows or UNLIMITED
    rows = [limits.round_rows(min(most_rows, max(1, slots // bound))) for bound in bounds]
    paid = float(filled @ cost_of(np.array(bounds, float)))
    return {
        "buckets": [{"length": bound, "rows": own} for bound, own in zip(bounds, rows)],
        "shares": (filled / filled.sum()).tolist(),
        "useful_compute": _ratio(weights @ cost_of(lengths.astype(float)), paid),
    }


def _edges(steps: int, points: int) -> Ints:
    points = max(1, min(points, steps))
    return np.arange(points + 1) * steps // points


def _ratio(part: float, whole: float) -> float:
    return min(1.0, float(part / whole)) if whole else 1.0
