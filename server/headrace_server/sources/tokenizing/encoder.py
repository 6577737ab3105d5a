"""Turns a batch of texts or chats into columns of token ids and labels."""

import bisect
import itertools
import threading
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import StaleRunError
from headrace.protocol import IGNORED_LABEL
from headrace_server.arrays import Array, expand_ranges, offsets_of
from headrace_server.sources.recipe import ChatRecipe, TextRecipe, Vocabulary
from headrace_server.sources.rows import ColumnError, RowError
from headrace_server.sources.tokenizing.finding import load_tokenizer, needs
from headrace_server.sources.tokenizing.messages import MAX_TEXT_CHARACTERS, ChatError, messages_of, too_long, tools_of
from headrace_server.storage.cache import Cache
from headrace_server.storage.columns import Column, ColumnType

MOST_LOADED = 4
TOKENS = ColumnType("list", "int64")

_loading = threading.Lock()
_loaded: dict[tuple[str, int | None], Any] = {}  # the least recently used first


class Encoded(NamedTuple):
    columns: dict[str, Column]  # input_ids, and perhaps labels or token_type_ids
    truncated: dict[int, int]  # the tokens cut, by row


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
        inputs: Sequence[Any] = fields[0] if len(fields) == 1 else list(zip(*fields))
        encodings = _encode(self._tokenizer.encode_batch_fast, inputs, recipe.special_tokens)
        long = self._truncate(encodings, inputs, recipe, pair=len(fields) > 1) if recipe.truncate else {}
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        made = {"input_ids": _flat(encodings, "ids", lengths)}
        if len(fields) > 1 and self._vocabulary.has_segments:
            made["token_type_ids"] = _flat(encodings, "type_ids", lengths)
        if recipe.label_last:
            starts = np.array([_start_of_second(encoding.sequence_ids) for encoding in encodings])
            made["labels"] = _labels(made["input_ids"], offsets_of(lengths)[:-1] + starts, lengths - starts)
        if recipe.eos:
            ends, eos = np.cumsum(lengths), self._vocabulary.eos_id or 0
            made = {name: np.insert(own, ends, 1 if name == "token_type_ids" else eos) for name, own in made.items()}
            lengths = lengths + 1
        return Encoded({name: Column(TOKENS, own, lengths) for name, own in made.items()}, long)

    def chats(self, fields: list[list[Any]], tools: list[Any] | None, recipe: ChatRecipe) -> Encoded:
        needs("jinja2")
        from headrace_server.sources.tokenizing.templates import template_of

        vocabulary, texts, spans, faults = self._vocabulary, [], [], {}
        special_tokens = tuple(vocabulary.special_tokens.items())
        for row, parts in enumerate(zip(*fields)):
            try:
                own_tools = tools_of(tools[row]) if tools else None
                source = (own_tools and vocabulary.templates.get("tool_use")) or vocabulary.templates["default"]
                text, own = template_of(source, special_tokens).trained(messages_of(parts), own_tools, recipe.train_on)
            except ChatError as error:
                faults[row] = str(error)
            else:
                texts.append(text)
                spans.append(own)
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
        return Encoded({"input_ids": Column(TOKENS, ids, lengths), "labels": Column(TOKENS, labels, lengths)}, {})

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
