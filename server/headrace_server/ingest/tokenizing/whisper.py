"""Whisper's labels: the tokens that tell its decoder the language and the task, then the text, then the stop token.

The model puts the start token before its labels itself, so they lack it, as they do after the usual collator.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.errors import JobError
from headrace.job import Column as StatedColumn
from headrace.job import Source
from headrace.job.columns import FromField
from headrace.job.roles import IDS, is_labels
from headrace_server.core.arrays import Array, expand_ranges, offsets_of
from headrace_server.core.columns import Column
from headrace_server.ingest.raw_batch import ColumnError, RowError, brief
from headrace_server.ingest.recipe import Recipe, TextRecipe, WhisperRecipe
from headrace_server.ingest.tokenizing.encoder import TOKENS, Encoded, Encoder, flattened, lengths_of
from headrace_server.ingest.tokenizing.languages import language_code
from headrace_server.ingest.tokenizing.loading import WHISPER_NO_TIMES, WHISPER_START
from headrace_server.ingest.tokenizing.text_encoding import check_texts
from headrace_server.storage.cache import Cache

TASKS = "transcribe", "translate"
MAX_LABELS, MAX_SECONDS = 448, 30
# The English-only models have GPT-2's vocabulary before this token, and language tokens that they never learnt.
ENGLISH_ONLY_START = 50257
ADD_LANGUAGE = "give it a `language`, as in `language: en`, or `language: {from: FIELD}` for one in each row"


class Prefixes:
    """Makes the tokens before a text."""

    def __init__(self, tokenizer: Any) -> None:
        self._id = tokenizer.token_to_id
        self.start, self.no_times = self._id(WHISPER_START), self._id(WHISPER_NO_TIMES)
        self.is_english_only = self.start == ENGLISH_ONLY_START
        # A tokenizer may have been saved with them.
        *saved, _ = tokenizer.encode("").tokens or [""]
        self.is_whisper = saved[:1] == [WHISPER_START] and self.no_times is not None
        self.language = next(filter(None, map(language_code, saved)), None)
        self.task = next((task for task in TASKS if f"<|{task}|>" in saved), None)
        self.has_times = WHISPER_NO_TIMES not in saved

    def ids(self, language: str | None, task: str | None) -> list[int]:
        """Of the language and the task. A ValueError says what is wrong with them."""
        code, task = language and language_code(language), task and task.strip().lower()
        if language is not None and (not code or self._id(f"<|{code}|>") is None):
            raise ValueError(
                f"the language {brief(language)}, which this Whisper lacks; use a code such as en, or `{{from: FIELD}}`"
            )
        if task is not None and task not in TASKS:
            raise ValueError(f"the task {brief(task)}; use transcribe or translate")
        if self.is_english_only and (code not in (None, "en") or task == "translate"):
            what = "the task translate" if code in (None, "en") else f"the language {brief(language)}"
            raise ValueError(f"{what}, and this Whisper only transcribes English; use a multilingual one")
        return [] if self.is_english_only or not code else [self._id(f"<|{own}|>") for own in (code, task or TASKS[0])]


def prefixes_of(cache: Cache, recipe: Recipe) -> Prefixes | None:
    """None for other tokenizers, most of which need not be loaded to tell."""
    vocabulary = recipe.vocabulary
    if not vocabulary or not vocabulary.ends_with_eos or vocabulary.special_tokens["eos_token"] != "<|endoftext|>":
        return None
    prefixes = Prefixes(Encoder(cache, vocabulary).tokenizer)
    return prefixes if prefixes.is_whisper else None


def whisper_text(name: str, source: Source, text: TextRecipe, prefixes: Prefixes, notes: list[str]) -> TextRecipe:
    """A column's recipe under Whisper's tokenizer. Adds to `notes` what the user must be told."""
    columns = source.columns or {}
    column = columns[name]
    is_stated = bool(column.language or column.task)
    if not is_stated and not (is_labels(name) and text.special_tokens):
        return text
    lacks_language = not (column.language or prefixes.language or prefixes.is_english_only)
    if not is_stated and (not any(map(_audio_rate, columns.values())) or not column.is_one_text):
        # The first release served these, and its users may take the start token off themselves.
        remedy = ADD_LANGUAGE if lacks_language else "give it `task: transcribe`"
        lack = " and lacks its language and task" * lacks_language
        notes.append(f"column {name!r} begins with the start token that Whisper adds itself{lack}; {remedy}")
        return text
    if lacks_language and is_stated:
        raise JobError(f"column {name!r} has a `task`, which Whisper takes only after a language; {ADD_LANGUAGE}")
    if lacks_language:
        notes.append(f"column {name!r} lacks the language and task that Whisper is given to generate; {ADD_LANGUAGE}")
    given = {"language": column.language or prefixes.language, "task": column.task or prefixes.task}
    fixed = {key: own for key, own in given.items() if isinstance(own, str)}
    try:
        prefixes.ids(fixed.get("language"), fixed.get("task"))
    except ValueError as error:
        raise JobError(f"column {name!r} has {error}") from None
    fields = {key: own.from_ for key, own in given.items() if isinstance(own, FromField)}
    cut = min(text.truncate or MAX_LABELS, column.max_length or MAX_LABELS) if source.too_long == "truncate" else None
    return replace(text, truncate=cut, whisper=WhisperRecipe(fixed, fields, keeps_start=not is_labels(name)))


def within_whisper_limits(source: Source, recipe: Recipe) -> Source:
    """Gives Whisper's limits to the labels and the audio that state none of their own."""
    made = [name for name, own in (recipe.columns or {}).items() if own.text and own.text.whisper]
    if not made or source.chunk:
        return source
    columns = dict(source.columns or {})
    for name, column in columns.items():
        if limit := MAX_LABELS if name in made else MAX_SECONDS * _audio_rate(column):
            columns[name] = column.model_copy(update={"max_length": column.max_length or limit})
    return source.model_copy(update={"columns": columns})


def _audio_rate(column: StatedColumn) -> int:
    return column.rate if column.audio else 0


def encode_for_whisper(
    encoder: Encoder, texts: list[str], by_row: Mapping[str, Sequence[Any]], recipe: TextRecipe
) -> Encoded:
    """`by_row` has each row's `language` and `task`, of those that come from fields."""
    assert recipe.whisper
    prefixes, texts = Prefixes(encoder.tokenizer), [recipe.prefix + text for text in texts]
    check_texts([texts], recipe)
    before = _prefix_ids(prefixes, recipe.whisper, by_row, len(texts))
    encodings = encoder.encode(texts, special_tokens=False)
    lengths = lengths_of(encodings)
    ids, rows = flattened(encodings, lengths), np.repeat(np.arange(len(texts)), lengths)
    eos = encoder.vocabulary.eos_id or 0
    if len(formatted := np.unique(rows[(ids >= eos) & (ids <= prefixes.no_times)])):
        raise RowError(
            formatted.tolist(),
            f"holds Whisper's own tokens, as in {brief(texts[formatted[0]])}; take them out, as they are added",
        )
    # A text that has times must not say that it has none.
    has_times = np.isin(np.arange(len(texts)), rows[_is_time(encoder, ids)])
    times = np.where(has_times | prefixes.has_times, -1, prefixes.no_times)
    start = np.full(len(texts), prefixes.start if recipe.whisper.keeps_start else -1)
    before = np.column_stack([start, before, times])
    added = (before >= 0).sum(axis=1) + 1
    if recipe.truncate and recipe.truncate <= added.max():
        raise ColumnError(f"has {added.max()} special tokens, which leave no room in {recipe.truncate}; raise that")
    kept = np.minimum(lengths, recipe.truncate - added) if recipe.truncate else lengths
    starts = offsets_of(kept + added)[:-1]
    made = np.full(int((kept + added).sum()), eos, np.int32)
    made[expand_ranges(starts, added - 1)] = before[before >= 0]
    made[expand_ranges(starts + added - 1, kept)] = ids[expand_ranges(offsets_of(lengths)[:-1], kept)]
    truncated = {row: int(lengths[row] - kept[row]) for row in np.flatnonzero(kept < lengths).tolist()}
    return Encoded({IDS: Column(TOKENS, made, kept + added)}, truncated, Counter())


def _is_time(encoder: Encoder, ids: Array) -> Array:
    first, last = (encoder.tokenizer.token_to_id(f"<|{seconds:.2f}|>") for seconds in (0, MAX_SECONDS))
    return (ids >= first) & (ids <= last) if first and last else np.zeros(len(ids), bool)


def _prefix_ids(prefixes: Prefixes, recipe: WhisperRecipe, by_row: Mapping[str, Sequence[Any]], count: int) -> Array:
    """The tokens of each row's language and task, or -1 where it has none."""
    for key, values in by_row.items():
        if wrong := [row for row, own in enumerate(values) if not isinstance(own, str) or not own.strip()]:
            found = "no value" if values[wrong[0]] in (None, "") else brief(values[wrong[0]])
            raise RowError(wrong, f"has {found} for its {key} in the field {recipe.fields[key]!r}; fill in its name")
    pairs = list(zip(*(by_row.get(key, [recipe.fixed.get(key)] * count) for key in ("language", "task"))))
    known, faults = {}, {}
    for pair in set(pairs):
        try:
            known[pair] = prefixes.ids(*pair) or [-1, -1]
        except ValueError as error:
            faults[pair] = str(error)
    if wrong := [row for row, pair in enumerate(pairs) if pair in faults]:
        raise RowError(wrong, f"has {faults[pairs[wrong[0]]]}")
    return np.array([known[pair] for pair in pairs]).reshape(count, 2)
