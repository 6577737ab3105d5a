"""BERT's WordPiece for many plain words at once, as merges.py is for BPE: take the longest known piece, and go on."""

import re
import string
from typing import Any

import numpy as np

from headrace_server.core.arrays import Array, offsets_of
from headrace_server.ingest.tokenizing.cuts import steps_of
from headrace_server.ingest.tokenizing.merges import LONGEST_WORD

# A piece is spelt with one of these before it: for the start of a word, and for the rest.
_FIRST, _LATER = "^", "#"
_ROOTS = {"": 0, _FIRST: 1, _LATER: 2}  # the first is a dead end


class WordPieces:
    def __init__(self, pieces: dict[str, int], lowercase: bool) -> None:
        # A trie, in which a letter goes by its low six bits.
        nodes = list(dict.fromkeys([*_ROOTS, *(own[:size] for own in pieces for size in range(2, len(own) + 1))]))
        numbers, inner = {own: at for at, own in enumerate(nodes)}, nodes[len(_ROOTS) :]
        self._next = np.zeros(64 * len(nodes), np.int32)
        self._next[[64 * numbers[own[:-1]] + ord(own[-1]) % 64 for own in inner]] = range(len(_ROOTS), len(nodes))
        self._ids, self._case_bit = np.array([pieces.get(own, -1) for own in nodes], np.int32), 32 * lowercase

    def encode(self, letters: Array, bounds: Array) -> tuple[Array, Array]:
        """The ids of the words between these bounds, and the bounds of each word's ids."""
        codes, ids = (letters | self._case_bit) & 63, np.full(len(letters), -1, np.int32)
        starts, stops, root = bounds[:-1] + (letters[bounds[:-1]] == ord(" ")), bounds[1:], _ROOTS[_FIRST]
        while len(left := np.flatnonzero(starts < stops)):
            starts, stops = starts[left], stops[left]
            ends, words, at, nodes = starts.copy(), np.arange(len(left)), starts, np.full(len(left), root)
            while len(words):
                nodes, at = self._next[64 * nodes + codes[at]], at + 1
                known = np.flatnonzero((found := self._ids[nodes]) >= 0)
                ids[starts[words[known]]], ends[words[known]] = found[known], at[known]
                going = np.flatnonzero((nodes > 0) & (at < stops[words]))
                words, at, nodes = words[going], at[going], nodes[going]
            starts, root = ends, _ROOTS[_LATER]
        return ids[ids >= 0], offsets_of(ids >= 0)[bounds]


def word_pieces_of(tokenizer: Any) -> WordPieces | None:
    """None if a plain word could be unknown, or hold an added token. For a tokenizer that has safe cuts."""
    model, added = tokenizer.model, tokenizer.get_added_tokens_decoder().values()
    if type(model).__name__ != "WordPiece" or steps_of(tokenizer.pre_tokenizer)[0]["type"] != "BertPreTokenizer":
        return None
    if model.max_input_chars_per_word < LONGEST_WORD or any(re.fullmatch(" ?[A-Za-z]*", own.content) for own in added):
        return None
    vocabulary, pieces = tokenizer.get_vocab(False), dict[str, int]()
    for mark, prefix in (_FIRST, ""), (_LATER, model.continuing_subword_prefix):
        spelt = {token[len(prefix) :]: number for token, number in vocabulary.items() if token.startswith(prefix)}
        plain = (own for own in spelt if own.isascii() and own.isalpha() and len(own) <= LONGEST_WORD)
        pieces |= {mark + own: spelt[own] for own in plain}
    lowercase = any(step["lowercase"] for step in steps_of(tokenizer.normalizer))
    letters = string.ascii_lowercase if lowercase else string.ascii_letters
    is_complete = all(mark + letter in pieces for mark in (_FIRST, _LATER) for letter in letters)
    return WordPieces(pieces, lowercase) if is_complete else None
