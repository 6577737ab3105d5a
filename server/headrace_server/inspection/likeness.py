"""How alike a run's steps are, and what `stratify` or `shapes` would change. docs/inspecting.md has the figures."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.errors import DataError, JobError, LimitError
from headrace.job import Job
from headrace_server.core.arrays import Array, Floats, Ints, expand_ranges, reduce_pieces
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.passes import Shard
from headrace_server.planning.plan import Plan
from headrace_server.planning.rounds import Rounds
from headrace_server.runs.plan_warnings import nested, settings_for_fair_steps

Figures = dict[str, Any]

# A long run is measured in this many stretches of consecutive steps, as those share their windows.
STRETCHES, MOST_STEPS = 4, 2048
# Steps are alike enough if no more than this share of a variance lies between them.
FAIR_SHARE = 0.1
SUGGESTED_SHAPES = 16


def describe_steps(plan: Plan, stop: int, most_rows: int) -> Figures:
    """Of the steps before `stop`, or of some stretches of them that have about so many rows."""
    catalog, timeline = plan.catalog, plan.schedule.through(stop)
    count = max(2 * STRETCHES, min(MOST_STEPS, most_rows * stop // int(timeline.steps["rows"][:stop].sum())))
    starts = np.arange(STRETCHES) * (stop - count // STRETCHES) // (STRETCHES - 1)
    steps = np.arange(stop) if count >= stop else expand_ranges(starts, np.full(STRETCHES, count // STRETCHES))
    references, sizes = timeline.rounds_at(steps)
    real = ~references["dummy"]
    references, step_of = references[real], np.repeat(np.arange(len(steps)), sizes)[real]
    records, moments, shapes = catalog.records(references), np.zeros((3, len(references))), set[tuple[int, int]]()
    windows = references["pass"].astype(np.int64) << 32 | records["window"]
    for window in np.unique(windows).tolist():
        cut, own = catalog.cut(window >> 32, window & 0xFFFFFFFF), windows == window
        batches = cut.grid[records["position"][own]]
        moments[:, own] = _moments_of(cut)[:, batches].sum(axis=2)
        shapes.update(map(tuple, _shapes_of(cut)[batches[cut.sizes[batches] > 0]].tolist()))
    tokens, logs, squares = (np.bincount(step_of, own) for own in moments)
    by_source = np.zeros((len(steps), len(catalog.names)))
    np.add.at(by_source, (step_of, catalog.sources(references)), moments[0])
    return {
        "measured_steps": len(steps),
        "length_variance_between_steps": _between(tokens, logs[:, None], squares.sum()),
        "source_variance_between_steps": _between(tokens, by_source, tokens.sum()),
        "shapes": len(shapes),
    }


def _moments_of(cut: Rounds) -> Floats:
    """For each batch, the sums over its tokens of 1, of the logarithm of their row's length, and of its square."""
    lengths = cut.rows.lengths.clip(1).astype(np.float64)
    return np.stack([reduce_pieces(np.add, lengths * np.log(lengths) ** power, cut.sizes) for power in range(3)])


def _shapes_of(cut: Rounds) -> Ints:
    if cut.buckets is not None:
        return np.array(cut.limits.buckets, np.int64)[cut.buckets][:, ::-1]
    rows = np.ones_like(cut.sizes) if cut.limits.packed else cut.sizes.clip(1)
    return np.stack([rows, cut.limits.slots(cut.rows.lengths, cut.sizes) // rows], axis=1)


def _between(tokens: Array, sums: Array, squares: float) -> float:
    """The share of a variance over tokens that lies between steps, from each step's sums and the sum of all squares."""
    of_mean = float((sums.sum(axis=0) ** 2).sum() / tokens.sum())
    between, whole = float((sums**2 / tokens[:, None]).sum()) - of_mean, squares - of_mean
    return min(1.0, max(0.0, between / whole)) if whole > 1e-9 * tokens.sum() else 0.0


def suggest(job: Job, plan: Plan, stop: int, samples: Sequence[Ints], now: Figures) -> Iterator[Figures]:
    """Each key that would help, with the settings to go with it, and the figures of a trial on the sampled lengths."""
    variances = [name for name in now if name.endswith("_between_steps") and now[name] > FAIR_SHARE]
    if variances and not job.stratify:
        settings = {"stratify": True} | ({} if job.ramp else settings_for_fair_steps(job, plan.catalog))
        trial = trial_of(job, nested(settings), plan, stop, samples)
        if trial and any(trial[name] < now[name] / 2 for name in variances):
            yield trial | {"key": "stratify"}
    if now["shapes"] > SUGGESTED_SHAPES and not job.batch.has_fixed_shapes:
        trial = trial_of(job, {"batch": {"shapes": SUGGESTED_SHAPES}}, plan, stop, samples)
        yield from [trial | {"key": "shapes"}] if trial else []


def trial_of(job: Job, settings: dict[str, Any], plan: Plan, stop: int, samples: Sequence[Ints]) -> Figures | None:
    """None if the job cannot take these settings. It plans one epoch, or as much of a weighted run."""
    sources, stated = _sampled_sources(plan, samples), json.loads(job.to_json())
    tokens = plan.steps(0, stop)["tokens"]
    length: dict[str, Any] = {"epochs": 1, "steps": None, "tokens": None}
    if not plan.schedule.mixer.has_epochs:
        wanted = max(1, min(int(tokens.sum()), sum(own.shards[0].tokens for own in sources.values())))
        steps = int(tokens.cumsum().searchsorted(wanted)) + 1
        length |= {"epochs": None} | ({"tokens": wanted} if job.tokens else {"steps": min(steps, stop)})
    try:
        changed = Job.load(with_settings(stated, settings) | length)
        trial = Plan(changed, plan.catalog.ranks, sources)
    except (JobError, DataError, LimitError):
        return None
    timeline, catalog = trial.schedule.through(1), trial.catalog
    records = catalog.records(timeline.references)
    useful, paid = records["useful"].sum(dtype=float), catalog.round_maxima(records, "paid").sum(dtype=float)
    # Only as far as the trial goes, since a ramp may change the steps later.
    step_tokens = tokens[: min(len(timeline.steps), plan.schedule.epoch_at(0)[1] or stop)].mean()
    return describe_steps(trial, len(timeline.steps), sum(map(len, samples))) | {
        "settings": settings,
        "useful_compute": min(1.0, float(useful / paid)) if paid else 1.0,
        "steps_factor": float(max(1, step_tokens) / max(1, timeline.steps["tokens"].mean())),
    }


def with_settings(keys: Figures, settings: Figures) -> Figures:
    """A setting of None removes its key."""
    changed = {
        key: with_settings(keys[key], own) if isinstance(own, dict) and isinstance(keys.get(key), dict) else own
        for key, own in settings.items()
    }
    return {key: own for key, own in (keys | changed).items() if own is not None or key not in settings}


class _Lengths:
    def __init__(self, lengths: Ints) -> None:
        self._lengths = lengths

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        lengths = self._lengths[expand_ranges(starts, sizes)]
        return lengths, lengths


def _sampled_sources(plan: Plan, samples: Sequence[Ints]) -> dict[str, IndexedSource]:
    """Thinned to the same share of every source, so that an epoch keeps its mixture."""
    rows = [sum(shard.rows for shard in own) for own in plan.catalog.shards]
    share, found = min(len(sample) / own for sample, own in zip(samples, rows)), {}
    for name, source, sample, own in zip(plan.catalog.names, plan.catalog.indexed, samples, rows):
        count = max(1, round(own * share)) if plan.schedule.mixer.has_epochs else len(sample)
        kept = sample[np.arange(count) * len(sample) // count]
        found[name] = source._replace(index=_Lengths(kept), shards=[Shard(0, count, int(kept.sum()))])
    return found
