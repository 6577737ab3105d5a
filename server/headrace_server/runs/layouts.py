"""Tells trainers how each source's rows become tensors."""

import copy

import numpy as np

from headrace._wire.protocol import IGNORED_LABEL
from headrace.errors import JobError
from headrace.job import Column, Source
from headrace.job.roles import IDS, is_labels
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.errors import about
from headrace_server.datasets.prepared import AUDIO, PreparedSource
from headrace_server.datasets.rules import Role, pads_left
from headrace_server.datasets.serving import transforms_of
from headrace_server.runs.run import Split
from headrace_server.runs.striping import striping_of
from headrace_server.runs.widths import own_widths, unrounded


def describe_split(split: Split) -> pb.Split:
    layouts = []
    for number, (name, source) in enumerate(split.job.sources.items()):
        prepared, batch = split.datasets[number].source, split.job.smallest_batch_of(source)
        with about("source", name):
            roles = split.roles[number].items()
            columns = [_describe_column(*own, source, prepared, bool(batch.buckets)) for own in roles]
            widths, exact = own_widths(split, number), unrounded(split, number)
            for column in columns:
                column.unrounded = column.name in exact
                if column.name in widths:
                    column.fixed_width, column.capped = widths[column.name], prepared.rules.lines_up(column.name)
            columns += _added_columns(columns, prepared)
            _check_names(columns)
        measured = prepared.rules.measured
        layouts.append(
            pb.SourceLayout(
                name=name,
                columns=columns,
                packed=batch.layout == "packed",
                causal=prepared.rules.causal,
                masked=bool(prepared.rules.masking),
                documents=prepared.rules.boundaries,
                pad_multiple=batch.pad_multiple,
                tasks=source.tasks,
                length_column=IDS if IDS in measured else next(iter(measured), ""),
                skipped=skipped_rows(split, number),
            )
        )
    return pb.Split(steps=split.schedule.length, sources=layouts, striping=striping_of(split))


def skipped_rows(split: Split, source: int) -> dict[str, int]:
    """The rows that a pass over a source leaves out, by reason. The remainder is that of the first pass."""
    first = next((each for each in split.schedule.catalog.passes if each.source == source), None)
    remainder = first.plan.shard.rows - int(first.summary.rounds["rows"].sum()) if first else 0
    return split.datasets[source].source.skipped | ({"remainder": remainder} if remainder > 0 else {})


def _describe_column(name: str, role: Role, source: Source, prepared: PreparedSource, fixed: bool) -> pb.ColumnLayout:
    stated, own, rules = source.columns or {}, prepared.types[name], prepared.rules
    column = stated.get(name) or Column()
    kind = pb.ColumnLayout.Kind.Value(f"KIND_{own.kind.upper()}")
    layout = pb.ColumnLayout(name=name, kind=kind, dtype=own.dtype, features=own.features)
    if own.kind != "list" and (keys := column.stated("side", "mask")):
        raise JobError(f"column {name!r} holds {own}, not lists, so `{keys[0]}` has no meaning; remove it")
    if own.kind in ("string", "object"):
        return layout
    pad = _pad_value(name, role, column, prepared, fixed)
    if own.dtype.startswith("float"):
        layout.pad_float = pad
    else:
        layout.pad_integer = int(pad)
    if own.kind == "list":
        layout.pad_left, layout.mask = pads_left(name, source, rules.groups), role.mask
        layout.prompt = role.is_prompt
        layout.rate = prepared.work.media.get(name, 0) if prepared.work and own == AUDIO else 0
        if fixed and (limit := rules.limit_of(name)):
            layout.fixed_width, layout.capped = limit, rules.lines_up(name)
    return layout


def _added_columns(stored: list[pb.ColumnLayout], prepared: PreparedSource) -> list[pb.ColumnLayout]:
    layouts = []
    for transform in transforms_of(prepared.rules):
        for name, (own, leader) in transform.added.items():
            layouts.append(layout := copy.copy(next(each for each in stored if each.name == leader)))
            layout.name, layout.dtype, layout.features, layout.mask = name, own.dtype, own.features, ""
            layout.pad_integer = IGNORED_LABEL if is_labels(name) else 0
    return layouts


def _pad_value(name: str, role: Role, column: Column, prepared: PreparedSource, fixed: bool) -> int | float:
    dtype = np.dtype(prepared.types[name].dtype)
    # Any other value in a filler row, or after a row's last token, would be trained on.
    must_ignore = fixed or name in prepared.rules.targets_from
    default = IGNORED_LABEL if role.is_label and (must_ignore or dtype.kind in "if") else 0
    if role.takes_pad_id:
        default = prepared.listing.recipe.pad_id or 0
    pad = default if column.pad is None else column.pad
    if dtype.kind == "f":
        fits = abs(pad) <= float(np.finfo(dtype).max)
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = pad == int(pad) and low <= pad <= high
    if not fits:
        raise JobError(
            f"column {name!r} is served as {dtype}, which cannot hold the pad value {pad}; "
            "give it another `dtype`, such as int64, or another `pad`"
        )
    return pad


def _check_names(columns: list[pb.ColumnLayout]) -> None:
    taken = {column.name for column in columns}
    for column in columns:
        if column.mask in taken:
            raise JobError(f"the mask of {column.name!r} would be served as {column.mask!r}, which is taken; rename it")
        taken |= {column.mask} - {""}
