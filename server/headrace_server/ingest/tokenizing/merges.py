"""Byte-pair encoding of many plain words at once, as `tokenizers` spends some microseconds on each rare one.

A plain word is ASCII letters, perhaps after a space. Every byte-level pre-tokenizer leaves it whole, so its ids follow
from the merges alone: join the pair of the lowest rank, the leftmost of equals, until no pair has a rank.
"""

import re
import string
from typing import Any

import numpy as np
from pydantic_core import from_json

from headrace_server.core.arrays import Array, offsets_of
from headrace_server.ingest.tokenizing.cuts import steps_of

LONGEST_WORD = 24
SPACE = "Ġ"  # as a byte-level vocabulary spells it
_ALPHABET = SPACE + string.ascii_letters
_PLACE_BITS = 5


class Merges:
    def __init__(self, vocabulary: dict[str, int], merges: list[list[str]], whole_words: bool) -> None:
        self._edge = max(vocabulary.values()) + 1  # stands before and after each word, and merges with nothing
        self._id_of_byte = np.zeros(256, np.int32)
        self._id_of_byte[list(f" {string.ascii_letters}".encode())] = [vocabulary[own] for own in _ALPHABET]
        self._whole_words = vocabulary if whole_words else None
        # By rank. One more rank stands for the pairs that have none.
        left, right = (np.array([vocabulary[own[side]] for own in merges], np.int64) for side in (0, 1))
        self._merged = np.array([vocabulary[one + other] for one, other in merges], np.int32)
        self._pairs, self._no_rank = np.append(left << 32 | right, -1), len(merges)
        # A hash table of ranks, with linear probing. A pair that is listed twice has its later rank.
        self._slot_bits = len(merges).bit_length() + 2
        self._slots = np.full(2**self._slot_bits + len(merges), self._no_rank, np.int32)
        ranks = self._no_rank - 1 - np.unique(self._pairs[-2::-1], return_index=True)[1]
        slots = self._slot_of(self._pairs[ranks])
        while len(ranks):
            is_free = self._slots[slots] == self._no_rank
            self._slots[slots[is_free]] = ranks[is_free]
            is_left = self._slots[slots] != ranks
            ranks, slots = ranks[is_left], slots[is_left] + 1
        self._rank_of_bytes = self._ranks(*np.meshgrid(self._id_of_byte, self._id_of_byte, indexing="ij"))

    def encode(self, letters: Array, bounds: Array) -> tuple[Array, Array]:
        """The ids of the words between these bounds, and the bounds of each word's ids."""
        symbols, sizes = self._id_of_byte.take(letters), np.diff(bounds)
        if self._whole_words:
            text = letters.tobytes().decode().replace(" ", SPACE)
            spelt = map(text.__getitem__, map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))
            whole = np.array([self._whole_words.get(word, -1) for word in spelt], np.int32)
            symbols[bounds[:-1][whole >= 0]], sizes[whole >= 0] = whole[whole >= 0], 1
        first_ranks = self._rank_of_bytes.take(letters[:-1].astype(np.uint16) << 8 | letters[1:])
        counts, is_token = np.zeros_like(sizes), np.zeros(len(symbols), bool)
        # Each column is a word of `size` symbols. A merge makes it one shorter, and the words of that size join in.
        longest = int(sizes.max(initial=0))
        words, ids, ranks = np.empty(0, int), np.empty((longest + 2, 0), np.int32), np.empty((longest + 1, 0), np.int32)
        for size in range(longest, 0, -1):
            places, joining = np.arange(size + 1, dtype=np.int32)[:, None], np.flatnonzero(sizes == size)
            read, words = bounds[joining] + places[:-1], np.append(words, joining)
            ids = _widened(ids, symbols.take(read), self._edge)
            ranks = _widened(ranks, first_ranks.take(read[:-1]), self._no_rank)

            best = (ranks << _PLACE_BITS | places).min(axis=0)
            is_done = best >> _PLACE_BITS == self._no_rank
            done, going = np.flatnonzero(is_done), np.flatnonzero(~is_done)
            written = bounds[words[done]] + places[:-1]
            symbols[written], is_token[written], counts[words[done]] = ids[1:-1, done], True, size

            words, ids, ranks, best = words[going], ids.take(going, 1), ranks.take(going, 1), best[going]
            at, columns, merged = best & (2**_PLACE_BITS - 1), np.arange(len(words)), self._merged[best >> _PLACE_BITS]
            ids, ranks = _without(ids, places < at), _without(ranks, places[:-1] < at)
            cells = columns + len(words) * at.astype(np.int64)
            before, after = cells - len(words), cells + len(words)
            ids.ravel()[cells] = merged
            ranks.ravel()[before] = self._ranks(ids.take(before), merged)
            ranks.ravel()[cells] = self._ranks(merged, ids.take(after))
        return symbols[is_token], offsets_of(counts)

    def _ranks(self, left: Array, right: Array) -> Array:
        pairs = (left.astype(np.int64) << 32 | right).ravel()
        ranks: Array = self._slots.take(slots := self._slot_of(pairs))
        taken = np.flatnonzero((self._pairs.take(ranks) != pairs) & (ranks != self._no_rank))
        while len(taken):
            slots[taken] += 1
            ranks[taken] = found = self._slots[slots[taken]]
            taken = taken[(self._pairs[found] != pairs[taken]) & (found != self._no_rank)]
        return ranks

    def _slot_of(self, pairs: Array) -> Array:
        mixed = pairs.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return (mixed >> np.uint64(64 - self._slot_bits)).view(np.int64)


def plain_words(letters: Array, bounds: Array) -> Array:
    """Which of the words between these bounds `Merges` takes."""
    is_other, sizes = (letters | 32) - np.uint8(ord("a")) >= 26, np.diff(bounds)
    is_other[bounds[:-1][letters[bounds[:-1]] == ord(" ")]] = False
    is_plain: Array = sizes <= LONGEST_WORD
    is_plain[bounds.searchsorted(np.flatnonzero(is_other), "right") - 1] = False
    return is_plain


def is_byte_pairs(tokenizer: Any) -> bool:
    """Whether each token spells bytes of the text and nothing else. For a tokenizer that has safe cuts."""
    model, last = tokenizer.model, steps_of(tokenizer.pre_tokenizer)[-1]
    if type(model).__name__ != "BPE" or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    return not (model.continuing_subword_prefix or model.end_of_word_suffix or model.unk_token or model.byte_fallback)


def merges_of(tokenizer: Any) -> Merges | None:
    """None if more than the merges decides the ids of a plain word."""
    added = tokenizer.get_added_tokens_decoder().values()
    if not is_byte_pairs(tokenizer) or any(re.fullmatch(" ?[A-Za-z]*", token.content) for token in added):
        return None
    model = from_json(tokenizer.model.__getstate__(), cache_strings=False)
    vocabulary, merges = model["vocab"], model["merges"]
    if len(vocabulary) != tokenizer.get_vocab_size(False) or not all(c in vocabulary for c in _ALPHABET):
        return None  # tokens share an id, or letters have none
    return Merges(vocabulary, merges, model["ignore_merges"])


def _widened(table: Array, columns: Array, edge: int) -> Array:
    """With more columns, each between two edges."""
    wider = np.empty((len(table), table.shape[1] + columns.shape[1]), np.int32)
    wider[:, : table.shape[1]], wider[1:-1, table.shape[1] :] = table, columns
    wider[0] = wider[-1] = edge
    return wider


def _without(table: Array, stays: Array) -> Array:
    """Moves up each cell that does not stay. Arithmetic is several times as quick as `np.where`."""
    shorter: Array = table[:-1] - table[1:]
    shorter *= stays
    shorter += table[1:]
    return shorter
