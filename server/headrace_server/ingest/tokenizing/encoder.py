"""Turns a batch of texts or chats into columns of token ids and labels."""

import bisect
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from headrace._wire.protocol import IGNORED_LABEL
from headrace.errors import StaleRunError
from headrace_server.core.arrays import Array, expand_ranges, offsets_of
from headrace_server.core.columns import Column, ColumnType
from headrace_server.ingest.raw_batch import ColumnError, RowError
from headrace_server.ingest.recipe import ChatRecipe, TextRecipe, Vocabulary
from headrace_server.ingest.tokenizing.loading import load_tokenizer, needs
from headrace_server.ingest.tokenizing.messages import (
    MAX_TEXT_CHARACTERS,
    Chat,
    ChatError,
    messages_of,
    parse_json,
    too_long,
    tools_of,
)
from headrace_server.storage.cache import Cache

MOST_LOADED = 4
TOKENS = ColumnType("list", "int64")
OPEN_COMPLETION = (
    "ends in no stop token, so the model would not learn to stop; set `eos: true`, or `eos: false` if that is meant"
)

_loading = threading.Lock()
_loaded: dict[tuple[str, int | None], Any] = {}  # the least recently used first


class Encoded(NamedTuple):
    columns: dict[str, Column]  # input_ids, and perhaps labels or token_type_ids
    truncated: dict[int, int]  # the tokens cut, by row
    remarks: Counter[str]  # warnings, each with the rows that it is about
    is_corrected: bool = True  # the first reader may have made other ids or labels


def tokenizer_of(cache: Cache, digest: str, truncate: int | None = None) -> Any:
    """Loading takes up to seconds, so a process keeps a few."""
    with _loading:
        if (tokenizer := _loaded.pop((digest, truncate), None)) is None:
            if (content := cache.load_bytes("tokenizers", digest)) is None:
                cache.remove("tokenizers", digest)
                raise StaleRunError("the cache lost its copy of the tokenizer; open the job again")
            tokenizer = load_tokenizer(content)
            if truncate:
                tokenizer.enable_truncation(truncate)
        _loaded[digest, truncate] = tokenizer
        if len(_loaded) > MOST_LOADED:
            del _loaded[next(iter(_loaded))]
        return tokenizer


class Encoder:
    def __init__(self, cache: Cache, vocabulary: Vocabulary) -> None:
        self._cache, self._vocabulary = cache, vocabulary
        self._tokenizer = tokenizer_of(cache, vocabulary.digest)

    def texts(self, fields: list[list[str]], recipe: TextRecipe) -> Encoded:
        """One field, or the two of a pair."""
        if recipe.prefix:
            fields = [[recipe.prefix + text for text in fields[0]], *fields[1:]]
        for texts in fields:
            _check_sizes(texts)
        remarks, vocabulary = Counter[str](), self._vocabulary
        if recipe.label_last and (empty := [row for row, text in enumerate(fields[1]) if not text.strip()]):
            if "empty_turns" not in recipe.accept:
                raise RowError(empty, _refusal("empty_turns", "has an empty completion; fill it in, or remove the row"))
            remarks[_accepted("empty_turns")] = len(empty)
        # The model will see a prompt and its completion as one text, unless it tells segments apart as BERT does.
        joins = recipe.label_last and not vocabulary.has_segments
        is_pair = len(fields) > 1 and not joins
        inputs: Sequence[Any] = list(zip(*fields)) if is_pair else list(map("".join, zip(*fields)))
        encodings = _encode(self._tokenizer.encode_batch_fast, inputs, recipe.special_tokens)
        long = self._truncate(encodings, inputs, recipe, is_pair) if recipe.truncate else {}
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        made = {"input_ids": _flat(encodings, "ids", lengths)}
        if is_pair and vocabulary.has_segments:
            made["token_type_ids"] = _flat(encodings, "type_ids", lengths)
        if recipe.label_last:
            if joins:
                prompts = _encode(self._tokenizer.encode_batch_fast, fields[0], recipe.special_tokens)
                starts = _common_lengths(made["input_ids"], lengths, prompts)
            else:
                starts = np.array([_start_of_second(encoding.sequence_ids) for encoding in encodings])
            made["labels"] = _labels(made["input_ids"], offsets_of(lengths)[:-1] + starts, lengths - starts)
        tokens = len(made["input_ids"])
        made, lengths = _without_doubles(made, lengths, *self._bounding_tokens)
        is_open = _last_tokens(made["input_ids"], lengths) != (-2 if vocabulary.eos_id is None else vocabulary.eos_id)
        if eos_token := vocabulary.special_tokens.get("eos_token") if recipe.eos or recipe.label_last else None:
            is_open &= [row in long or not text.rstrip().endswith(eos_token) for row, text in enumerate(fields[-1])]
        if recipe.eos:
            ends, eos = np.cumsum(lengths)[is_open], vocabulary.eos_id or 0
            made = {name: np.insert(own, ends, 1 if name == "token_type_ids" else eos) for name, own in made.items()}
            lengths = lengths + is_open
        elif recipe.label_last and not (recipe.may_stay_open or (recipe.special_tokens and vocabulary.closes)):
            remarks[OPEN_COMPLETION] = int(is_open.sum())
        is_corrected = joins or len(made["input_ids"]) != tokens + len(lengths) * recipe.eos
        return Encoded({name: Column(TOKENS, own, lengths) for name, own in made.items()}, long, remarks, is_corrected)

    def chats(
        self,
        fields: list[str],
        rows: list[tuple[Any, ...]],
        tools: list[Any],
        variables: list[Any],
        recipe: ChatRecipe,
        are_cells: bool,
    ) -> Encoded:
        needs("jinja2")
        from headrace_server.ingest.tokenizing.chats import renderer_of

        vocabulary, texts, spans, faults, remarks = self._vocabulary, [], [], {}, Counter[str]()
        special_tokens, added = tuple(vocabulary.special_tokens.items()), self._added_tokens
        for row, values in enumerate(rows):
            try:
                messages, own = messages_of(values, fields, are_cells), parse_json(variables[row])
                chat = Chat(
                    messages, tools_of(tools[row], bool(recipe.tools), messages), own if isinstance(own, dict) else None
                )
                source = (chat.tools and vocabulary.templates.get("tool_use")) or vocabulary.templates["default"]
                rendered = (renderer := renderer_of(source, special_tokens, added)).render(chat, recipe)
                for fault in rendered.faults:
                    if fault.kind not in recipe.accept:
                        raise ChatError(_refusal(*fault))
            except ChatError as error:
                faults[row] = str(error)
                continue
            texts.append(rendered.text)
            spans.append(rendered.spans)
            remarks.update(
                sorted({_accepted(fault.kind) for fault in rendered.faults} | renderer.remarks(chat, rendered))
            )
        if faults:
            raise RowError(list(faults), next(iter(faults.values())))
        # The template has put in all the special tokens that a chat needs.
        encodings = _encode(self._tokenizer.encode_batch, texts, False)
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        ids = _flat(encodings, "ids", lengths)
        ranges = [_tokens_in(encoding.offsets, own) for encoding, own in zip(encodings, spans)]
        if empty := [row for row, own in enumerate(ranges) if not any(size for _, size in own)]:
            raise RowError(empty, "has no token to train on; check its turns and the chat template")
        starts, sizes = np.array(list(itertools.chain.from_iterable(ranges))).T
        labels = _labels(ids, starts + np.repeat(offsets_of(lengths)[:-1], list(map(len, ranges))), sizes)
        columns = {"input_ids": Column(TOKENS, ids, lengths), "labels": Column(TOKENS, labels, lengths)}
        return Encoded(columns, {}, remarks)

    @functools.cached_property
    def _added_tokens(self) -> frozenset[str]:
        return frozenset(token.content for token in self._tokenizer.get_added_tokens_decoder().values())

    @functools.cached_property
    def _bounding_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that may start a text, and those that may end one."""
        sample, found = self._tokenizer.encode("a"), []
        for at, name in (0, "bos_token"), (-1, "eos_token"):
            added = sample.ids[at] if sample.ids and sample.special_tokens_mask[at] else None
            named = self._tokenizer.token_to_id(self._vocabulary.special_tokens.get(name, ""))
            found.append([each for each in (added, named) if each is not None])
        return found[0], found[1]

    def _truncate(self, encodings: list[Any], inputs: Sequence[Any], recipe: TextRecipe, pair: bool) -> dict[int, int]:
        """Encodes the long rows again, cut as `transformers` cuts them: the longer text first, and no special token."""
        limit = (recipe.truncate or 0) - recipe.eos
        if limit <= (added := self._tokenizer.num_special_tokens_to_add(pair)):
            raise ColumnError(
                f"has {added + recipe.eos} special tokens, which leave no room in {recipe.truncate}; "
                "raise `max_length`, or the batch's limit"
            )
        if long := {row: len(encoding) - limit for row, encoding in enumerate(encodings) if len(encoding) > limit}:
            cutter = tokenizer_of(self._cache, self._vocabulary.digest, limit)
            for row, encoding in zip(long, cutter.encode_batch_fast([inputs[row] for row in long])):
                encodings[row] = encoding
        return long


def _encode(method: Any, inputs: Sequence[Any], special_tokens: bool) -> list[Any]:
    def refusal(some: Sequence[Any]) -> str | None:
        try:
            method(some)
        except Exception as error:  # `tokenizers` raises nothing narrower
            return str(error)
        return None

    try:
        return list(method(inputs, add_special_tokens=special_tokens))
    except Exception:
        if not (faults := {row: reason for row, each in enumerate(inputs) if (reason := refusal([each]))}):
            raise
    raise RowError(list(faults), f"cannot be tokenized ({next(iter(faults.values()))}); repair it, or remove the row")


def _refusal(kind: str, reason: str) -> str:
    return f"{reason}. To train on it as it is, give the column `accept: [{kind}]`"


def _accepted(kind: str) -> str:
    return f"has {kind.replace('_', ' ')}, and is served as it is; without `accept: [{kind}]` these are broken rows"


def _last_tokens(ids: Array, lengths: Array) -> Array:
    return np.where(lengths > 0, np.append(-1, ids)[np.cumsum(lengths)], -1)


def _without_doubles(
    made: dict[str, Array], lengths: Array, first: list[int], last: list[int]
) -> tuple[dict[str, Array], Array]:
    """Text that was formatted beforehand has the tokens already that the tokenizer puts around it."""
    ids, bounds = made["input_ids"], offsets_of(lengths)
    rows = np.flatnonzero(lengths > 1)
    outer = (bounds[rows], 1, first), (bounds[rows + 1] - 1, -1, last)
    # Of two equal tokens the later one goes, so that both ends of a short row name the same one.
    doubled = np.unique(
        np.concatenate([at[np.isin(ids[at], own) & (ids[at] == ids[at + way])] + (way > 0) for at, way, own in outer])
    )
    if not len(doubled):
        return made, lengths
    removed = np.diff(doubled.searchsorted(bounds))
    return {name: np.delete(own, doubled) for name, own in made.items()}, lengths - removed


def _common_lengths(ids: Array, lengths: Array, prompts: list[Any]) -> Array:
    """How many first tokens each row shares with its prompt. A token that spans the boundary is the completion's."""
    own = np.fromiter(map(len, prompts), np.int64, len(prompts))
    sizes: Array = np.minimum(own, lengths)
    within = expand_ranges(np.zeros_like(sizes), sizes)
    prompted = _flat(prompts, "ids", own)[within + np.repeat(offsets_of(own)[:-1], sizes)]
    differs = prompted != ids[within + np.repeat(offsets_of(lengths)[:-1], sizes)]
    np.minimum.at(sizes, np.repeat(np.arange(len(sizes)), sizes)[differs], within[differs])
    return sizes


def _check_sizes(texts: list[str]) -> None:
    if max(map(len, texts)) > MAX_TEXT_CHARACTERS:
        long = [row for row, text in enumerate(texts) if len(text) > MAX_TEXT_CHARACTERS]
        raise RowError(long, too_long(texts[long[0]]))


def _flat(encodings: list[Any], attribute: str, lengths: Array) -> Array:
    values = itertools.chain.from_iterable(getattr(encoding, attribute) for encoding in encodings)
    return np.fromiter(values, np.int32, int(lengths.sum()))


def _labels(ids: Array, starts: Array, sizes: Array) -> Array:
    labels, trained = np.full_like(ids, IGNORED_LABEL), expand_ranges(starts, sizes)
    labels[trained] = ids[trained]
    return labels


def _start_of_second(sequences: list[int | None]) -> int:
    """Where a pair's second text starts, or the end if it is empty."""
    return sequences.index(1) if 1 in sequences else len(sequences)


def _tokens_in(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The first token and the count of those that overlap each span of characters."""
    firsts = [bisect.bisect_right(offsets, start, key=itemgetter(1)) for start, _ in spans]
    stops = [bisect.bisect_left(offsets, stop, key=itemgetter(0)) for _, stop in spans]
    return [(first, max(stop - first, 0)) for first, stop in zip(firsts, stops)]
