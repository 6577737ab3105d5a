"""Finds the columns that a bucket's width or `pad_multiple` does not suit, such as the transcript beside audio."""

import numpy as np

from headrace.job import Source
from headrace.job.roles import attention_mask_of, is_ids
from headrace_server.datasets.dataset import Dataset
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.planning.passes import Entries
from headrace_server.runs.run import Split

# Two columns of one type count different things if one is so many times as long, as with samples stored as integers.
OTHER_SCALE = 100
PART_ENTRIES = 2**20


def own_widths(split: Split, number: int) -> dict[str, int]:
    """The columns of a source that are padded to their own longest row. Sources share it, as they share shapes."""
    sources = list(split.job.sources.values())
    if not (names := _apart(split, number, sources[number])):
        return {}
    longest = dict.fromkeys(names, 1)
    for other, source in enumerate(sources):
        if shared := set(names) & set(_apart(split, other, source)):
            for dataset in split.file_groups[other]:
                for name, own in _longest(dataset, sorted(shared)).items():
                    longest[name] = max(longest[name], own)
    return longest


def unrounded(split: Split, number: int) -> list[str]:
    """Where `pad_multiple` counts samples, the columns that count something else."""
    source, rules = list(split.job.sources.values())[number], split.datasets[number].source.rules
    audio = [name for name, own in (source.columns or {}).items() if own.audio]
    return [name for name in rules.groups if source.rate and name not in audio and not rules.lines_up(name)]


def _apart(split: Split, number: int, source: Source) -> list[str]:
    """A column that the job gives a `max_length` has that for its width."""
    prepared = split.datasets[number].source
    rules = prepared.rules
    if not split.job.smallest_batch_of(source).buckets or len(set(rules.groups.values())) < 2 - (not rules.measured):
        return []
    limited = {rules.groups.get(name) for name, own in (source.columns or {}).items() if own.max_length}
    stored = prepared.kept_types  # the others are decoded or made as they are served, and then give rows their length
    totals = {
        name: sum(own.columns[name].elements for own in prepared.contents.blocks)
        if name in stored
        else sum(shard.tokens for shard in prepared.shards)
        for name in rules.groups
    }
    leader = max(rules.measured, key=lambda name: totals[name], default=None)
    return [
        name
        for name, group in rules.groups.items()
        if group not in limited
        and (
            leader is None
            or not rules.lines_up(name)
            or _holds_signal(prepared, name) != _holds_signal(prepared, leader)
            or totals[name] * OTHER_SCALE <= totals[leader]
        )
        and (leader is None or group != rules.groups[leader])
    ]


def _holds_signal(prepared: PreparedSource, name: str) -> bool:
    """As opposed to tokens, or to values that line up with them."""
    groups = prepared.rules.groups
    aligned = {other: prepared.types[other] for other in groups if groups[other] == groups[name]}
    return all(
        own.dtype.startswith("float") or own.features or (attention_mask_of(other) and not is_ids(other))
        for other, own in aligned.items()
    )


def _longest(dataset: Dataset, names: list[str]) -> dict[str, int]:
    longest, count = dict.fromkeys(names, 0), dataset.source.entry_count
    for start in range(0, count, PART_ENTRIES):
        entries = np.arange(start, min(start + PART_ENTRIES, count))
        lengths = dataset.column_lengths(Entries(entries, *dataset.index.read(entries[:1], np.array([len(entries)]))))
        longest = {name: max(own, int(lengths[name].max())) for name, own in longest.items()}
    return longest
