"""From a step to its rows, and from a row to its steps."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import UsageError
from headrace_server.core.arrays import Array, Ints, expand_ranges
from headrace_server.datasets.reader import SourceReader
from headrace_server.inspection.options import SAMPLE_CHARS, RowsOptions, check_text_size
from headrace_server.inspection.origins import Origins
from headrace_server.inspection.sampling import step_chunks
from headrace_server.planning.buckets import bucket_of
from headrace_server.planning.catalog import PlannedPass
from headrace_server.planning.passes import Entries, Pass
from headrace_server.planning.windows import cut_window
from headrace_server.runs.run import Run, Split
from headrace_server.storage.cache import Cache

# Each pass costs the cutting of a window. A longer search stops, and says where to go on.
SEARCH_SECONDS = 20

Answer = dict[str, Any]


class _Budget:
    def __init__(self) -> None:
        self._characters = 0

    def spend(self, characters: int) -> None:
        self._characters += characters
        check_text_size(self._characters)


class _Serving(NamedTuple):
    round: int  # of its pass
    rank: int
    entry: int


def look_up(run: Run, cache: Cache, options: RowsOptions) -> Answer:
    split = run.split(options.eval)
    first = options.from_step if options.step is None else options.step
    if (length := split.schedule.length) is not None and first >= length:
        raise UsageError(
            f"step {first:,} is past the end of the run, which has {length:,} steps, counted from 0, when it is "
            f"planned for {run.record.ranks:,} rank{'s' * (run.record.ranks > 1)}; check the step and --ranks"
        )
    head = {"name": run.job.name, "ranks": run.record.ranks, "eval": options.eval or None}
    if options.row is None:
        return head | _rows_of_step(split, cache, first, options)
    return head | _steps_of_row(split, cache, options.source_in(run.job), options.row, options)


def sample_rows(run: Run, cache: Cache, count: int) -> list[Answer]:
    """A few rows of each source and evaluation set. Their number bounds the answer."""
    splits = {"": run.train} | run.eval if count else {}
    return [
        row | {"eval": bool(name)}
        for name, split in splits.items()
        for source in range(len(split.readers))
        for row in _origins(split, cache, source).samples(count, SAMPLE_CHARS, lambda _: None)
    ]


def _origins(split: Split, cache: Cache, source: int) -> Origins:
    name = split.schedule.catalog.names[source]
    return Origins(cache, name, split.job.sources[name], split.readers[source])


def _rows_of_step(split: Split, cache: Cache, step: int, options: RowsOptions) -> Answer:
    facts = split.schedule.through(step + 1).steps[step]
    ranks = np.arange(split.schedule.catalog.ranks) if options.rank is None else np.array([options.rank])
    by_source: dict[int, list[tuple[int, Ints, Entries]]] = {}
    matching = 0
    for batch, (source, rounds, position) in enumerate(split.dealer.rounds_of(step)):
        members = rounds.grid[position, ranks]
        sizes = rounds.sizes[members]
        wanted = slice(max(0, options.offset - matching), max(0, options.offset + options.limit - matching))
        if len(positions := expand_ranges(rounds.starts[members], sizes)[wanted]):
            by_source.setdefault(source, []).append((batch, np.repeat(ranks, sizes)[wanted], rounds.rows.at(positions)))
        matching += int(sizes.sum())
    rows, budget = [], _Budget()
    for source, parts in by_source.items():
        entries = Entries.joined([own for _, _, own in parts])
        described = _origins(split, cache, source).describe(entries, options.chars, budget.spend)
        seats = [{"batch": batch, "rank": rank} for batch, own, _ in parts for rank in own.tolist()]
        rows += [rank_spec | row for rank_spec, row in zip(seats, described)]
    following = options.offset + len(rows)
    return {
        "step": step,
        "epoch": int(facts["epoch"]),
        "lr_factor": float(split.schedule.lr_factors(step, step + 1)[0]),
        "totals": {name: int(facts[name]) for name in ("rounds", "rows", "tokens", "targets")},
        "rows": sorted(rows, key=lambda row: row["batch"]),
        "next_offset": following if following < matching else None,
    }


def _steps_of_row(split: Split, cache: Cache, source: int, row: int, options: RowsOptions) -> Answer:
    origins, schedule, first = _origins(split, cache, source), split.schedule, options.from_step
    entries = origins.entries_of(row)
    if not len(entries.entries):
        return {"row": origins.skipped(row), "steps": [], "searched": None, "next_step": None}
    described = origins.describe(entries.at(slice(1)), options.chars, _Budget().spend)[0]
    whole = {"length": int(entries.lengths.sum()), "targets": int(entries.targets.sum())}
    found, stop = _search(split, source, entries, first, options.stop_after(first, schedule), options.limit)
    timeline = schedule.through(stop)
    offsets = dict(zip(entries.entries.tolist(), split.readers[source].identify(entries.entries)[1].tolist()))
    steps = [
        {
            "step": step,
            "epoch": int(timeline.steps["epoch"][step]),
            "batch": batch,
            "rank": rank,
            "offset": offsets[own],
        }
        for step, batch, rank, own in found
    ]
    return {
        "row": described | whole | {"pieces": len(entries.entries), "skipped": None},
        "steps": steps,
        "searched": [first, stop],
        "next_step": None if stop == schedule.length else stop,
    }


def _search(
    split: Split, source: int, entries: Entries, first: int, stop: int, limit: int
) -> tuple[list[tuple[int, int, int, int]], int]:
    """The step, batch, rank and entry of each serving, and the step before which that list is whole."""
    timeline, passes = split.schedule.through(stop), split.schedule.catalog.passes
    deadline, found = time.monotonic() + SEARCH_SECONDS, list[tuple[int, int, int, int]]()
    servings: dict[int, dict[int, list[_Serving]]] = {}  # by pass and round
    for references, steps in step_chunks(timeline, first, stop):
        numbers, firsts = np.unique(references["pass"], return_index=True)
        for at, number in sorted(zip(firsts.tolist(), numbers.tolist())):
            if passes[number].source != source or number in servings:
                continue
            if time.monotonic() > deadline and steps[at] > first:
                stop = int(steps[at])
                break
            servings[number] = {}
            for serving in _servings(passes[number], split.readers[source], entries):
                servings[number].setdefault(serving.round, []).append(serving)
        wanted = [number << 32 | own for number in numbers.tolist() for own in servings.get(number, ())]
        for at in np.flatnonzero(np.isin(_keys(references), wanted)).tolist():
            (number, own), step = references[at].item(), int(steps[at])
            if step >= stop or (len(found) >= limit and step > found[-1][0]):
                return found, min(step, stop)
            batch = at - int(steps.searchsorted(step))
            found += [(step, batch, serving.rank, serving.entry) for serving in servings[number][own]]
        if stop <= steps[-1]:
            break
    return found, stop


def _keys(references: Array) -> Ints:
    keys: Ints = references["pass"].astype(np.int64) << 32 | references["round"]
    return keys


def _servings(summarized: PlannedPass, reader: SourceReader, entries: Entries) -> Iterator[_Serving]:
    _, plan, summary = summarized
    for window in _windows_with(plan, summary.bucket_counts, entries):
        cut = cut_window(plan, reader.index, window, summary.bucket_counts)
        at = np.flatnonzero(np.isin(cut.rows.entries, entries.entries))
        batches = (cut.starts + cut.sizes).searchsorted(at, "right")
        positions, ranks = np.divmod(np.argsort(cut.grid.ravel())[batches], plan.ranks)
        own = np.flatnonzero(summary.rounds["window"] == window)
        rounds = own[np.argsort(summary.rounds["position"][own])][positions]
        yield from sorted(map(_Serving, rounds.tolist(), ranks.tolist(), cut.rows.entries[at].tolist()))


def _windows_with(plan: Pass, bucket_counts: Ints | None, entries: Entries) -> list[int]:
    """The windows that may serve these consecutive entries."""
    low, high, found = entries.entries[0], entries.entries[-1], []
    for window in range(plan.windows):
        starts, sizes = plan.ranges(window)
        if ((starts <= high) & (starts + sizes > low)).any():
            found.append(window)
    if bucket_counts is not None:  # a bucket carries its last rows on to the window in which it next fills a round
        for bucket in np.unique(bucket_of(entries.lengths, plan.limits)).tolist():
            filled = np.cumsum(bucket_counts[:, bucket]) // (plan.limits.buckets[bucket][1] * plan.ranks)
            found += filled.searchsorted(filled[found], "right").clip(max=plan.windows - 1).tolist()
    return sorted(set(found))
