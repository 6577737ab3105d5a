"""From a step to its rows, and from a row to its steps."""

import math
import time
from typing import Any

import numpy as np

from headrace.errors import UsageError
from headrace.job.values import MAX_STEPS
from headrace_server.core.arrays import Ints, expand_ranges
from headrace_server.inspection.changes import describe_changes
from headrace_server.inspection.history import excluded_after, history_of
from headrace_server.inspection.options import DEFAULT_BUDGET, SAMPLE_CHARS, Budget, RowsOptions
from headrace_server.inspection.origins import RowDescriber, TextCounter
from headrace_server.planning.passes import Entries
from headrace_server.planning.search import Search
from headrace_server.runs.run import Run, Split
from headrace_server.storage.cache import Cache

Answer = dict[str, Any]


def look_up(run: Run, cache: Cache, options: RowsOptions, budget: Budget = DEFAULT_BUDGET) -> Answer:
    split = run.split(options.eval)
    first = options.from_step if options.step is None else options.step
    if (length := split.schedule.length) is not None and first >= length:
        raise UsageError(
            f"step {first:,} is past the end of the run, which has {length:,} steps, counted from 0, when it is "
            f"planned for {run.record.ranks:,} rank{'s' * (run.record.ranks > 1)}; check the step and --ranks"
        )
    head = {"name": run.job.name, "ranks": run.record.ranks, "eval": options.eval or None}
    if options.row is None:
        answer = _rows_of_step(split.at(first), cache, first, options, budget)
        return head | (answer if options.eval else _with_changes(answer, run))
    return head | _steps_of_row(split, cache, options.source_in(run.job), options, budget)


def _with_changes(answer: Answer, run: Run) -> Answer:
    step, rows = answer["step"], answer["rows"]
    excluded = {name: excluded_after(run.written, step, name) for name in {row["source"] for row in rows}}
    for row in rows:
        if start := excluded[row["source"]].get(row["id"]):
            row["left_out"] = {"reason": "excluded", "step": start}
    changes = [own for own in describe_changes(run.train.schedule) if own["step"] == step]
    return answer | ({"changes": changes} if changes else {})


def sample_rows(run: Run, cache: Cache, count: int) -> list[Answer]:
    """A few rows of each source and evaluation set. Their number bounds the answer."""
    splits = {"": run.train} | run.eval if count else {}
    text = TextCounter(math.inf)
    return [
        row | {"eval": bool(name)}
        for name, split in splits.items()
        for source in range(len(split.datasets))
        for row in RowDescriber(split, source, cache, DEFAULT_BUDGET, text).samples(count, SAMPLE_CHARS)
    ]


def _rows_of_step(split: Split, cache: Cache, step: int, options: RowsOptions, budget: Budget) -> Answer:
    facts = split.plan.steps(step, step + 1)[0]
    by_source: dict[int, list[tuple[int, Ints, Entries]]] = {}
    matching = 0
    for batch, source, ranks, rounds, members in split.plan.batches_of(step, options.rank):
        sizes = rounds.sizes[members]
        wanted = slice(max(0, options.offset - matching), max(0, options.offset + options.limit - matching))
        if len(positions := expand_ranges(rounds.starts[members], sizes)[wanted]):
            by_source.setdefault(source, []).append((batch, np.repeat(ranks, sizes)[wanted], rounds.rows.at(positions)))
        matching += int(sizes.sum())
    earlier = split.schedule.through(step + 1).rounds_of(step, step + 1)["earlier"]
    rows, text = [], TextCounter(budget.characters)
    for source, parts in by_source.items():
        entries = Entries.joined([own for _, _, own in parts])
        places = [{"batch": batch, "rank": rank} for batch, own, _ in parts for rank in own.tolist()]
        per_round = split.schedule.phase_at(step).catalog.parts
        passes = earlier[[place["batch"] * per_round + place["rank"] % per_round for place in places]]
        described = RowDescriber(split, source, cache, budget, text).describe(entries, options.chars, passes)
        rows += [place | row for place, row in zip(places, described)]
    following = options.offset + len(rows)
    return {
        "step": step,
        "epoch": int(facts["epoch"]),
        "lr_factor": float(split.schedule.lr_factors(step, step + 1)[0]),
        "totals": {name: int(facts[name]) for name in ("rounds", "rows", "tokens", "targets")},
        "rows": sorted(rows, key=lambda row: (row["batch"], row["rank"])),
        "next_offset": following if following < matching else None,
    }


def _steps_of_row(split: Split, cache: Cache, source: int, options: RowsOptions, budget: Budget) -> Answer:
    text, schedule, first = TextCounter(budget.characters), split.schedule, options.from_step
    history = history_of(split, source, options, lambda view: RowDescriber(view, source, cache, budget, text))
    if (entries := history.entries) is None:
        return {"row": history.described, "steps": [], "searched": None, "next_step": None}
    wanted = range(first, min(options.stop_after(first, schedule), history.stop or MAX_STEPS))
    epochs = schedule.through(wanted.stop).steps["epoch"]
    deadline = time.monotonic() + budget.search_seconds
    search = Search(source, entries, wanted, options.limit, lambda: time.monotonic() > deadline, budget.part_rounds)
    found, stop = split.plan.find(search)
    dataset = split.datasets[source]
    is_joined = options.document and bool(dataset.source.rules.chunk)
    ids = dict(zip(entries.entries.tolist(), dataset.identify(entries.entries)[0].tolist()))
    steps = [
        {"step": step, "epoch": int(epochs[step]), "batch": batch, "rank": rank, "offset": history.offsets[entry]}
        | ({"chunk": ids[entry]} if is_joined else {})
        for step, batch, rank, entry in found
    ]
    described = history.described | ({"skipped_at": at} if (at := split.plan.find_skipped(search)) else {})
    following = None if stop == schedule.length else stop
    answer = {"row": described, "steps": steps, "searched": [first, stop], "next_step": following}
    return answer | ({"renumbered_at": stop} if stop == history.stop else {})
