"""Cuts a row's tokens into the spans that are trained and those that are not, and shows each as text."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace._wire.protocol import IGNORED_LABEL
from headrace.job import roles
from headrace_server.core.arrays import Array
from headrace_server.datasets.rules import RowRules, ids_of

ELLIPSIS = "…"
# However many spans a row has, each keeps this many characters, so its beginning and its end can be seen.
FEWEST_CHARS = 48
# How a token is spelt depends on its neighbours, as with a leading space or the bytes of one character.
CONTEXT_TOKENS, CHARACTER_TOKENS = 8, 4
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"

Decoder = Callable[[Sequence[int]], str]


def label_columns(rules: RowRules, inputs: Sequence[str]) -> dict[str, list[str]]:
    """For each column of tokens to show, those that hold its targets. Labels with no such column show themselves."""
    shown: dict[str, list[str]] = {name: [] for name in inputs}
    for name in dict.fromkeys(rules.targets_from + rules.sides):
        beside = [other for other in inputs if rules.groups[other] == rules.groups[name]]
        own = (name, ids_of(name), *beside)
        labels = roles.beside(name, roles.LABELS) if rules.masking else name
        shown.setdefault(next((other for other in own if other in beside), name), []).append(labels)
    return shown


def trained_tokens(rules: RowRules, labels: Mapping[str, Array], length: int, starts: Sequence[int] = ()) -> Array:
    """`starts` are those of the documents in a chunk."""
    trained = np.zeros(length, bool)
    for name, values in labels.items():
        # A column's own `max_length` may have cut it shorter or longer than the tokens.
        first, stop = int(rules.skips_first(name)), min(length, len(values))
        trained[first:stop] |= values[first:stop] != np.int16(IGNORED_LABEL)
    if rules.boundaries and any(map(rules.skips_first, labels)):
        trained[list(starts)] = False
    return trained


def spans_of(tokens: Array, trained: Array, decode: Decoder | None, chars: int) -> list[dict[str, Any]]:
    """A row of more than `chars` characters loses the middle of its spans. Without a decoder, ids are shown."""
    bounds = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(tokens)] if len(tokens) else []
    ranges, values = list(itertools.pairwise(bounds)), tokens.tolist()

    def text(start: int, stop: int) -> str:
        return _decoded(values, start, stop, decode) if decode else " ".join(map(str, values[start:stop]))

    def shortened(start: int, stop: int, most: int) -> str:
        half = -(-most // 2)
        if stop - start > 2 * most:
            return text(start, start + most)[:half] + ELLIPSIS + text(stop - most, stop)[-half:]
        whole = text(start, stop)
        return whole if len(whole) <= most else whole[:half] + ELLIPSIS + whole[-half:]

    texts = [text(*own) for own in ranges] if len(values) <= 2 * chars else None
    if texts is None or sum(map(len, texts)) > chars:
        texts = [shortened(*own, max(chars // len(ranges), min(chars, FEWEST_CHARS))) for own in ranges]
    return [
        {"trained": bool(trained[start]), "start": start, "tokens": stop - start, "text": own}
        for (start, stop), own in zip(ranges, texts)
    ]


def _decoded(tokens: list[int], start: int, stop: int, decode: Decoder) -> str:
    """These tokens' part of the row's text. A character whose bytes lie on both sides of a bound goes after it."""
    low = _character_start(tokens, start - CONTEXT_TOKENS, decode)
    around = decode(tokens[low : _character_start(tokens, stop + 2 * CONTEXT_TOKENS, decode)])

    def offset(bound: int) -> int:
        shared = 0
        for end in range(bound, max(low, bound - CHARACTER_TOKENS), -1):
            if around.startswith(before := decode(tokens[low:end])):
                return max(shared, len(before))
            shared = max(shared, len(os.path.commonprefix([around, before])))  # noqa: RUF071 (of text)
        return shared

    return around[offset(start) : offset(stop)]


def _character_start(tokens: list[int], near: int, decode: Decoder) -> int:
    """Some decoders give up on a whole run of bytes that begins or ends within a character."""
    if not 0 < near < len(tokens):
        return max(0, near)
    for at in range(near, max(-1, near - CHARACTER_TOKENS), -1):
        if any(not decode(tokens[at : at + size + 1]).startswith(INCOMPLETE) for size in range(CHARACTER_TOKENS)):
            return at
    return near
