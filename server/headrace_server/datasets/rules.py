"""How a source's rows are measured, cut and counted. The index and the feeder both go by these, so they agree."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from headrace.errors import JobError
from headrace.job import Batching, Column, Source
from headrace.job.roles import ATTENTION_MASK, IDS, LABELS, beside, is_ids, is_labels, names_a_label
from headrace.job.sources import LengthSum
from headrace_server.core.arrays import Ints
from headrace_server.core.columns import ColumnType
from headrace_server.datasets.masking import Masking
from headrace_server.ingest.media.references import STATED_LENGTH, samples_of

# Headroom is a whole number of such parts of a length, so that its arithmetic is exact.
HEADROOM_PARTS = 10_000


@dataclass(frozen=True)
class SourceUsage:
    """What a job does with a source."""

    loss: str | None
    batch: Batching  # the smallest
    training: bool
    mask_share: float | None = None


@dataclass(frozen=True)
class RowRules:
    groups: dict[str, int]  # every list column; those of one group have equal lengths in every row
    measured: list[str]
    summed: bool
    max_length: int | None
    limits: dict[str, int]  # of single columns
    too_long: str
    chunk: int | None
    targets_from: list[str]  # none: a row is one target
    causal: bool
    keep_untargeted: bool
    packed: bool = False
    sides: list[str] = field(default_factory=list)  # the labels of a pair such as chosen and rejected; each needs one
    answers: list[str] = field(default_factory=list)  # columns whose runs of targets end in a stop token
    stop_id: int | None = None
    masking: Masking | None = None  # then the targets are some of the ids
    boundaries: bool = False  # the rows that a chunk joins stay apart
    # Lists that no block holds, such as audio, each with the stored number that is its length.
    lengths_from: dict[str, str] = field(default_factory=dict)
    headroom: int = 0  # what the plan adds to a row's length, in HEADROOM_PARTS
    is_costly: bool = False  # each row is decoded or processed as it is served

    def with_headroom(self, factor: float) -> "RowRules":
        """Rules whose limits are on rows as they are stored."""
        parts = round(factor * HEADROOM_PARTS)
        limits = {
            name: max(1, own * HEADROOM_PARTS // parts) if self.lines_up(name) else own
            for name, own in self.limits.items()
        }
        most = self.max_length and max(1, self.max_length * HEADROOM_PARTS // parts)
        return replace(self, max_length=most, limits=limits, headroom=parts - HEADROOM_PARTS)

    def planned(self, lengths: Ints) -> Ints:
        return lengths - (-lengths * self.headroom // HEADROOM_PARTS) if self.headroom and self.measured else lengths

    def lines_up(self, name: str) -> bool:
        """Whether a column has the lengths of one that is measured."""
        return any(self.groups[name] == self.groups[other] for other in self.measured)

    def limit_of(self, name: str) -> int | None:
        """A column's own limit, or else the least of those that it lines up with."""
        others = [limit for other, limit in self.limits.items() if self.groups[other] == self.groups[name]]
        return self.limits.get(name, min(others, default=None))

    def skips_first(self, name: str) -> bool:
        """Nothing predicts a row's first token, and in a packed batch or a chunk another row would."""
        return self.causal or ((self.packed or self.boundaries) and is_labels(name) and not self.masking)

    @property
    def piece_length(self) -> int | None:
        """The size of the pieces of a split row."""
        own = [limit for name, limit in self.limits.items() if self.lines_up(name)]
        return min(filter(None, [self.max_length, *own]), default=None)

    def length_of(self, lengths: Mapping[str, Ints], rows: int) -> Ints:
        if not self.measured:
            return np.ones(rows, np.int64)
        length: Ints = (np.add if self.summed else np.maximum).reduce([lengths[name] for name in self.measured])
        return length

    def kept(self, lengths: Mapping[str, Ints], offsets: Ints) -> dict[str, tuple[Ints | int, Ints]]:
        """For each list column, the elements that each entry passes over and then takes."""
        if self.too_long == "split" and (most := self.piece_length):
            return {
                name: (offsets, np.minimum(own - offsets, most)) if self.lines_up(name) else (0, own)
                for name, own in lengths.items()
            }
        kept = self._truncated(lengths) if self.too_long == "truncate" else lengths
        return {name: (0, own) for name, own in kept.items()}

    def _truncated(self, lengths: Mapping[str, Ints]) -> dict[str, Ints]:
        kept = dict(lengths)
        for name in kept:
            if limit := self.limit_of(name):
                kept[name] = np.minimum(kept[name], limit)
        if self.max_length and self.measured:
            measured = np.stack([kept[name] for name in self.measured])
            cut = _cut_longest(measured, self.max_length) if self.summed else np.minimum(measured, self.max_length)
            for leader, own in zip(self.measured, cut):
                for name in kept:
                    if name == leader or (name not in self.measured and self.groups[name] == self.groups[leader]):
                        kept[name] = np.minimum(kept[name], own)
        return kept


def _cut_longest(lengths: Ints, total: int) -> Ints:
    """Shortens the longest of each row's columns until their sum fits."""
    order = np.argsort(lengths, axis=0, kind="stable")
    ascending, room = np.take_along_axis(lengths, order, 0), np.full(lengths.shape[1], total)
    for number, own in enumerate(ascending):
        np.minimum(own, room // (len(lengths) - number), out=own)
        room -= own
    return np.take_along_axis(ascending, np.argsort(order, axis=0), 0)


def pads_left(name: str, source: Source, groups: Mapping[str, int]) -> bool:
    """A column that names no side takes that of the `input_ids` that it lines up with."""
    stated = source.columns or {}
    leaders = (own.side for ids, own in stated.items() if is_ids(ids) and groups.get(ids) == groups[name])
    return ((name in stated and stated[name].side) or next(leaders, None)) == "left"


def usage_of_prompts(source: Source, usage: SourceUsage, types: Mapping[str, ColumnType]) -> SourceUsage:
    """An evaluation set that holds only prompts has no targets among its tokens, whatever loss the job trains with."""
    if not (prompts := [name for name in types if role_of(name, source).is_prompt]):
        return usage
    if usage.batch.layout == "packed":
        raise JobError("a model cannot go on from packed prompts; give this source `batch: {layout: padded}`")
    is_needed = is_labels if usage.loss == "tokens" else is_ids
    if usage.loss in (None, "rows") or any(is_needed(name) and name not in prompts for name in types):
        return usage
    if usage.training:
        raise JobError(f"the prompt {prompts[0]!r} has no labels for `loss: {usage.loss}`; set `loss: rows`")
    return replace(usage, loss="rows", mask_share=None)


def row_rules(
    source: Source,
    usage: SourceUsage,
    types: Mapping[str, ColumnType],
    groups: dict[str, int],
    stop_id: int | None = None,
) -> RowRules:
    stated = source.measured_by
    lengths_from = {name: samples_of(name) for name, column in (source.columns or {}).items() if column.audio}
    if number := _stated_length(source, types):
        stated, lengths_from[STATED_LENGTH] = [STATED_LENGTH], number
    every_group = groups | {name: at for at, name in enumerate(lengths_from, len(groups))}
    limits = {name: column.max_length for name, column in (source.columns or {}).items() if column.max_length}
    for key, names in ("length", stated), ("max_length", [name for name in limits if name in types]):
        for name in names:
            if name not in every_group:
                raise JobError(f"`{key}` needs a list column, and {name!r} is none; the lists are {list(every_group)}")
    for task, name in source.tasks.items():
        if name not in types:
            raise JobError(f"task {task!r} names the column {name!r}, and the columns are {list(types)}")
    targets_from = _targets_from(source, usage.loss, groups)
    for name in targets_from if usage.loss == "masked" else ():
        if (labels := beside(name, LABELS)) in types:
            raise JobError(
                f"`loss: masked` makes {labels!r} itself; in `columns`, leave out or rename the other, "
                "and use no `chat` or `train_on`"
            )
    own_labels = [beside(name, LABELS) for name in groups if is_ids(name) and beside(name, LABELS) in groups]
    sides = _sides(source, targets_from if usage.loss == "causal" else own_labels)
    labelled = dict.fromkeys(targets_from + sides if usage.loss != "masked" else ())
    answers = [name for name in labelled if _has_stops(name, source, groups, usage.loss == "causal" or name in sides)]
    return RowRules(
        every_group,
        measured=stated or list(groups),
        summed=isinstance(source.length, LengthSum),
        max_length=source.max_length or usage.batch.widest_row,
        limits={name: limit for name, limit in limits.items() if name in every_group},
        too_long=source.too_long,
        chunk=source.chunk,
        targets_from=targets_from,
        causal=usage.loss == "causal",
        keep_untargeted=not usage.training,
        packed=usage.batch.layout == "packed",
        sides=sides,
        answers=answers,
        stop_id=stop_id if answers else None,
        boundaries=bool(source.boundaries),
        lengths_from=lengths_from,
        is_costly=bool(source.process or lengths_from),
    )


def _stated_length(source: Source, types: Mapping[str, ColumnType]) -> str | None:
    """The stored number that says how long `process` makes a row."""
    name = STATED_LENGTH if STATED_LENGTH in types else source.length
    if not source.process or not isinstance(name, str) or name not in types or types[name].kind != "scalar":
        if name == STATED_LENGTH:
            raise JobError(f"`length` names {source.length!r}, which is no number; list it in `columns`")
        return None
    if source.chunk:
        raise JobError("`chunk` sets every row's length; remove `length`")
    return name


def _sides(source: Source, trained: list[str]) -> list[str]:
    """A task may lack labels in a row, and a piece or a chunk is no pair."""
    sides = [name for name in trained if name not in source.tasks.values()]
    return sides if len(sides) > 1 and not source.chunk and source.too_long != "split" else []


def _has_stops(name: str, source: Source, groups: Mapping[str, int], is_generated: bool) -> bool:
    stated, ids = source.columns or {}, ids_of(name)
    for maker in stated.get(name), stated.get(ids):
        if maker and maker.is_tokenized and (maker is stated.get(name) or maker.makes_labels):
            return bool(maker.chat or maker.eos)
    return is_labels(name) and not role_of(name, source).is_tag and (is_generated or groups.get(ids) != groups[name])


def _targets_from(source: Source, loss: str | None, groups: Mapping[str, int]) -> list[str]:
    labels = [name for name in groups if is_labels(name) or name in source.tasks.values()]
    if loss is None and labels:
        raise JobError(
            f"{labels[0]!r} holds lists, so say what the loss counts: `loss: causal` (next tokens, as for chats), "
            "`loss: tokens` (labels other than -100) or `loss: rows`"
        )
    if loss == "tokens" and not labels:
        raise JobError(f"`loss: tokens` needs a list column named `labels`, and the lists are {list(groups)}")
    if loss not in ("causal", "masked"):
        return labels if loss == "tokens" else []
    pairs = {name: beside(name, LABELS) for name in groups if is_ids(name) and not role_of(name, source).is_prompt}
    if not pairs:
        raise JobError(
            f"`loss: {loss}` needs a list column named `input_ids`, and the lists are {list(groups)}; "
            "make it with `columns: {input_ids: {from: NAME}}`, `{text: NAME}` or `{chat: NAME}`. "
            "Each source and evaluation set needs its own `columns` and `tokenizer`"
        )
    if loss == "masked":
        return list(pairs)
    for name in pairs.values():
        if (column := (source.columns or {}).get(name)) and column.per:
            raise JobError(f"{name!r} has `per: word`, and so holds no next tokens; set `loss: tokens`")
    return [own if own in groups else ids for ids, own in pairs.items()]


def check_alignment(rules: RowRules, batch: Batching) -> None:
    """Refuses settings that need columns to line up which do not."""
    for name in rules.targets_from if rules.causal else ():
        if rules.groups.get(ids := ids_of(name), rules.groups[name]) != rules.groups[name]:
            raise JobError(
                f"`loss: causal` needs {name!r} as long as {ids!r} in every row; for pairs, use `loss: tokens`"
            )
    together = {
        "`chunk`": list(rules.groups) if rules.chunk else None,
        "`layout: packed`": list(rules.groups) if batch.layout == "packed" else None,
        "`too_long: split`": rules.measured if rules.too_long == "split" else None,
    }
    for setting, names in together.items():
        if names is not None and len({rules.groups[name] for name in names}) != 1:
            raise JobError(
                f"{setting} needs list columns of equal length in every row, and found {names}; "
                "name the ones to serve in `columns`, or line them up with `aligned_with`"
            )
    if batch.layout == "packed" and ("position_ids" in rules.groups or len(set(rules.limits.values())) > 1):
        raise JobError("`layout: packed` makes `position_ids` itself and cuts all columns alike; remove yours")
    if rules.boundaries and "position_ids" in rules.groups:
        raise JobError("`boundaries` makes `position_ids` itself; leave yours out of `columns`")


class Role(NamedTuple):
    has_tokens: bool
    is_sequence: bool  # tokens that the model takes as an input
    is_tag: bool  # a class or a task's label, and so no text
    is_label: bool  # padded with the value that a loss ignores
    takes_pad_id: bool
    is_prompt: bool  # for generation, so no labels are made from it
    mask: str  # the name that its attention mask is served under, if it has one


def role_of(name: str, source: Source) -> Role:
    column = (source.columns or {}).get(name) or Column()
    is_tag = name in source.tasks.values() or bool(column.classes or column.per)
    is_label = names_a_label(name) or is_tag
    return Role(
        has_tokens=is_ids(name) or column.is_tokenized,
        is_sequence=is_ids(name) or (column.is_tokenized and not is_labels(name)),
        is_tag=is_tag,
        is_label=is_label,
        takes_pad_id=is_ids(name) or (column.is_tokenized and not is_label),
        is_prompt=column.generation_prompt,
        mask=column.mask or (beside(name, ATTENTION_MASK) if is_ids(name) else ""),
    )


def ids_of(labels: str) -> str:
    return labels.removesuffix(LABELS) + IDS
