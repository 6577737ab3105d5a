"""Refuses jobs on audio and other files that would run, and train on something else than their author meant."""

import re
from collections.abc import Mapping

import numpy as np

from headrace.errors import JobError
from headrace.job import Source
from headrace_server.core.columns import ColumnType
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.comparison import compare_lengths
from headrace_server.datasets.measuring import split_bytes
from headrace_server.datasets.rules import RowRules, SourceUsage
from headrace_server.ingest.media.references import AUDIO_ENDINGS, AUDIO_PATH, HIDDEN
from headrace_server.ingest.records import Contents
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table, absences_in, columns_at

_TRANSCRIPT = re.compile(r"text|txt|transcri|sentence|caption|words|translation", re.I)
_AUDIO_FIELD = re.compile(rf"recording|.*(audio|speech).*|{AUDIO_ENDINGS}", re.I)
_SIGNAL = re.compile(r"input_values|input_features|audio|speech|wav|fbank|mfcc|(^|_)(log)?mel", re.I)


def check_work(source: Source, usage: SourceUsage, types: Mapping[str, ColumnType]) -> None:
    columns = source.columns or {}
    audio, files = ([name for name, own in columns.items() if getattr(own, key)] for key in ("audio", "file"))
    if files and not (source.length or audio) and usage.batch.widest_row:
        raise JobError(
            f"the plan cannot see how long `process` makes {files[0]!r}, so the batch's limit would not count it; "
            "name a stored number in `length`, such as an image's patches, or limit batches by `max_rows` alone"
        )
    is_stated = any(
        name not in audio and (name not in types or types[name].kind != "list") for name in source.measured_by
    )
    if source.too_long == "split" and (files or (source.process and is_stated)):
        raise JobError("`too_long: split` cannot cut what `process` makes; use `too_long: skip`")
    if not audio or source.too_long not in ("truncate", "split"):
        return
    for name, own in types.items():
        is_text = own.kind != "scalar" and _TRANSCRIPT.search(f"{name} {name in columns and columns[name].from_}")
        if name not in audio + files and not name.startswith(HIDDEN) and (own.kind == "list" or is_text):
            raise _cut_apart(source, audio[0], name)
    if is_stated:
        raise JobError(f"`too_long: {source.too_long}` cuts audio by its own length; set `length: {audio[0]}`")


def check_cuts(
    cache: Cache, name: str, source: Source, rules: RowRules, contents: Contents, runner: TaskRunner
) -> None:
    """For samples or features that are stored as lists, of which some rows are cut."""
    types, columns = contents.types, source.columns or {}
    for audio in (own for own in rules.groups if own in types and types[own].kind == "list"):
        if not _SIGNAL.search(f"{audio} {audio in columns and columns[audio].from_}") or audio in rules.targets_from:
            continue
        is_signal = types[audio].dtype.startswith("float") or audio.endswith(("input_values", "input_features"))
        texts = [
            own
            for own in rules.groups
            if own in types and "int" in types[own].dtype and rules.groups[own] != rules.groups[audio]
        ]
        if is_signal and texts:
            longest = compare_lengths(cache, name, contents.blocks, types, [], runner, mark=False).longest
            row = {own: np.array([longest.get(own, 0)]) for own in rules.groups}
            if rules.kept(row, np.zeros(1, np.int64))[audio][1][0] < longest[audio]:
                raise _cut_apart(source, audio, texts[0])


def _cut_apart(source: Source, audio: str, transcript: str) -> JobError:
    return JobError(
        f"`too_long: {source.too_long}` would cut the audio in {audio!r} apart from its transcript in {transcript!r}, "
        "so the model would learn words that it does not hear; set `too_long: skip`, raise the limit, "
        "or cut the recordings into shorter rows, each with its own text"
    )


def check_unmeasured(cache: Cache, usage: SourceUsage, rules: RowRules, contents: Contents) -> None:
    """A row without a list counts as one token. That suits a table of numbers, but not one that names audio."""
    if rules.measured or not usage.batch.widest_row:
        return
    block = next(block for block in contents.blocks if block.broken < block.rows)
    strings = {name: own for name, own in contents.types.items() if own.kind == "string"}
    first = columns_at(Table(cache, [block]), strings, np.flatnonzero(absences_in(cache, block) == 0)[:1])
    paths = [name for name, own in first.items() if AUDIO_PATH.fullmatch(split_bytes(own)[0].decode("latin-1"))]
    for field in [*filter(_AUDIO_FIELD.fullmatch, contents.left_out), *paths]:
        raise JobError(
            f"{field!r} holds audio that the job does not decode, so the batch's limit would count rows; add "
            f"`columns: {{input_values: {{audio: {field}}}}}` and `batch: {{max_seconds: 200}}`, "
            "or limit batches by `max_rows` alone"
        )
