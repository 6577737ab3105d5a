"""Tokenizes texts by encoding each distinct word once. cuts.py says why the ids are those of the whole text."""

import functools
import itertools
import threading
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace_server.core.arrays import Array, offsets_of, reduce_pieces
from headrace_server.ingest.tokenizing.cuts import safe_cuts, steps_of, word_starts
from headrace_server.ingest.tokenizing.merges import Merges, is_byte_pairs, merges_of, plain_words
from headrace_server.ingest.tokenizing.word_pieces import WordPieces, word_pieces_of

# These only put tokens around a text, or move its offsets.
POST_PROCESSORS = {"ByteLevel", "TemplateProcessing", "BertProcessing", "RobertaProcessing"}
# Finding a batch's words goes through the kept ones, so a small batch goes through only the first, which are common.
KEPT_PER_WORD = 16


class Limits(NamedTuple):
    kept_bytes: int = 16 * 2**20  # about 400,000 words with their ids
    new_share: float = 0.6  # with more of a batch's bytes in new words, whole texts are quicker
    words_for_arrays: int = 2_000  # for fewer new words, setting up the arrays takes longer than `tokenizers`


class Tokens(NamedTuple):
    ids: Array
    lengths: Array
    types: Array | None = None  # of a pair


class WordCache:
    """Threads may share one. Both words and ids are held as Arrow's binary values, which it gathers fastest."""

    def __init__(self, tokenizer: Any, limits: Limits = Limits()) -> None:  # noqa: B008
        self._tokenizer, self._limits, self._lock = tokenizer, limits, threading.Lock()
        is_known = {step["type"] for step in steps_of(tokenizer.post_processor)} <= POST_PROCESSORS
        self._cuts = safe_cuts(tokenizer) if is_known else None
        self._kept = (_binary(b"", np.zeros(1, np.int64)),) * 2

    def encode(self, fields: Sequence[Sequence[str]], special_tokens: bool) -> Tokens | None:
        """Takes the texts of one field, or of a pair. None means that the tokenizer itself must be asked."""
        if self._cuts is None:
            return None
        try:
            parts = [own for texts in fields if (own := self._bare(self._cuts, texts))]
            return self._framed(parts, special_tokens) if len(parts) == len(fields) else None
        except _Refused:
            return None

    def token_bounds(self, texts: Sequence[str], tokens: Tokens) -> tuple[Array, Array] | None:
        """The bytes before each token and after the last, and whether each row's tokens spell just its text."""
        if self._token_sizes is None:
            return None
        sizes = self._token_sizes.take(tokens.ids)
        is_spelt = reduce_pieces(np.add, sizes, tokens.lengths) == [len(text.encode()) for text in texts]
        if self._tokenizer.normalizer:
            is_spelt &= [unicodedata.is_normalized("NFC", text) for text in texts]
        return offsets_of(sizes), is_spelt

    def _bare(self, cuts: Array, texts: Sequence[str]) -> Tokens | None:
        try:
            rows = list(map(str.encode, texts))
        except UnicodeEncodeError:
            return None
        data, row_bounds = b"".join(rows), offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        starts = word_starts(cuts, data, row_bounds)
        words = _binary(data, starts).dictionary_encode()
        ids, bounds = _unpacked(self._ids_of(words.dictionary, len(data)).take(words.indices))
        return Tokens(ids.view(np.int32), np.diff(bounds[starts.searchsorted(row_bounds)]) // 4)

    def _ids_of(self, words: pa.Array, text_bytes: int) -> pa.Array:
        kept_words, kept_ids = self._kept
        found = pc.index_in(kept_words[: KEPT_PER_WORD * len(words)], words)
        places = np.full(len(words), -1)
        places[_numbers(found.drop_null(), np.int32)] = _numbers(pc.indices_nonzero(found.is_valid()), np.int64)
        kept_ids = kept_ids[: KEPT_PER_WORD * len(words)]
        if len(new := np.flatnonzero(places < 0)):
            order, ids = self._encode_new(words.take(_indices(new)), text_bytes)
            places[new[order]] = len(kept_ids) + np.arange(len(new))
            kept_ids = pa.concat_arrays([kept_ids, ids])
            if len(kept_words) <= KEPT_PER_WORD * len(words):  # or they may be among those that it did not go through
                self._keep(words.take(_indices(new[order])), ids)
        return kept_ids.take(_indices(places))

    def _keep(self, words: pa.Array, ids: pa.Array) -> None:
        """A full cache starts again, as the text may have moved on to other words."""
        with self._lock:
            kept = tuple(map(pa.concat_arrays, zip(self._kept, (words, ids))))
            is_full = sum(own.nbytes for own in kept) > self._limits.kept_bytes
            self._kept = (_binary(b"", np.zeros(1, np.int64)),) * 2 if is_full else kept

    def _encode_new(self, words: pa.Array, text_bytes: int) -> tuple[Array, pa.Array]:
        """Gives an order of the words, and their ids in that order."""
        is_plain, parts = np.zeros(len(words), bool), []
        if len(words) >= self._limits.words_for_arrays and (model := self._shared_model()):
            is_plain = plain_words(*_unpacked(words))
            parts.append(model.encode(*_unpacked(words.take(_indices(np.flatnonzero(is_plain))))))
        others = words.take(_indices(np.flatnonzero(~is_plain)))
        if len(_unpacked(others)[0]) > self._limits.new_share * text_bytes:
            raise _Refused
        ids = [own.ids for own in self._ask(others.view(pa.large_string()).to_pylist(), False)]
        parts.append((np.fromiter(itertools.chain.from_iterable(ids), np.int32), offsets_of(list(map(len, ids)))))
        return np.argsort(~is_plain, kind="stable"), pa.concat_arrays([_binary(own, 4 * at) for own, at in parts])

    def _framed(self, fields: list[Tokens], special_tokens: bool) -> Tokens | None:
        """Puts the texts of each row together as the tokenizer does those of a sample."""
        [sample] = self._ask(["a" if len(fields) == 1 else ("a", "b")], special_tokens)
        owners = sample.sequence_ids
        firsts = [at for at, own in enumerate(owners) if own is None or not at or own != owners[at - 1]]
        is_plain = sample.special_tokens_mask == [int(own is None) for own in owners]
        if not is_plain or sorted(owners[at] for at in firsts if owners[at] is not None) != list(range(len(fields))):
            return None
        if len(firsts) == 1:
            return fields[0]
        ones = np.ones_like(fields[0].lengths)
        sizes = np.stack([ones if owners[at] is None else fields[owners[at]].lengths for at in firsts], axis=1)
        parts = np.repeat(np.tile(np.array(firsts, np.min_scalar_type(len(owners))), len(sizes)), sizes.ravel())
        ids = np.array(sample.ids, np.int32).take(parts)
        for number, field in enumerate(fields):
            ids[parts == owners.index(number)] = field.ids
        types = np.array(sample.type_ids, np.int32).take(parts) if len(fields) > 1 else None
        return Tokens(ids, sizes.sum(axis=1), types)

    def _ask(self, inputs: list[Any], special_tokens: bool) -> Any:
        try:
            return self._tokenizer.encode_batch_fast(inputs, add_special_tokens=special_tokens)
        except Exception:  # `tokenizers` raises nothing narrower. Encoding whole texts will find the rows at fault.
            raise _Refused from None

    def _shared_model(self) -> Merges | WordPieces | None:
        with self._lock:  # so that only one thread makes it
            return self._model

    @functools.cached_property
    def _model(self) -> Merges | WordPieces | None:
        return merges_of(self._tokenizer) or word_pieces_of(self._tokenizer)

    @functools.cached_property
    def _token_sizes(self) -> Array | None:
        """In bytes, if a token's offsets are just those of the bytes that it spells."""
        tokenizer, added = self._tokenizer, self._tokenizer.get_added_tokens_decoder()
        trims = any(step.get("trim_offsets") for step in steps_of(tokenizer.post_processor))
        if trims or not is_byte_pairs(tokenizer) or any(own.lstrip or own.rstrip for own in added.values()):
            return None
        vocabulary = tokenizer.get_vocab(False)
        sizes = np.zeros(max([*vocabulary.values(), *added]) + 1, np.int32)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        for number, token in added.items():
            if sizes[number] not in (0, size := len(token.content.encode())):
                return None
            sizes[number] = size
        return sizes


class _Refused(Exception):
    """This batch is better encoded text by text."""


# These go by buffers, as Arrow's own conversions import pandas if it is installed.
def _binary(values: bytes | Array, bounds: Array) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(values)])


def _unpacked(array: pa.Array) -> tuple[Array, Array]:
    """The bytes and the bounds of a binary array that is no slice."""
    _, offsets, values = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1)
    return np.frombuffer(values, np.uint8, bounds[-1]), bounds


def _indices(numbers: Array) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def _numbers(array: pa.Array, dtype: type) -> Array:
    return np.frombuffer(array.buffers()[1], dtype, len(array)) if len(array) else np.empty(0, dtype)
