"""Works out from a tokenizer's settings where a text can be cut into words without changing its ids.

A cut is safe if no step of the tokenizer looks across it. The models work on one pre-token at a time, so that leaves
the added tokens, the normalizer and the pre-tokenizer. Every rule here is about two adjacent bytes, of which the second
is ASCII and the first is no white space. So no rule depends on a version of Unicode.
"""

import json
import string
from typing import Any

import numpy as np

from headrace_server.core.arrays import Array

LETTERS, DIGITS, SIGNS = (own.encode() for own in (string.ascii_letters, string.digits, string.punctuation))
BLANKS, NOT_ASCII = b" \t\r\n", bytes(range(128, 256))
VISIBLE = LETTERS + DIGITS + SIGNS
# What a regex may take for white space beyond ASCII, by the last two bytes. Other characters that end so get no cut.
_SPACES = "\x85\xa0\u1680\u180e\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200C)))
_ENDS_SPACE = np.zeros(2**16, bool)
_ENDS_SPACE[[int.from_bytes(own.encode()[-2:], "little") for own in _SPACES]] = True

Rules = list[tuple[bytes, bytes]]  # cut between any of the first bytes and any of the second

_BEFORE_SPACE: Rules = [(VISIBLE + NOT_ASCII, b" ")]
# Neither regex looks behind, and each looks ahead only after white space. So any place where a match must end will do.
# In Llama 3's, a sign may start a word, and may take the line ends that follow it.
_LLAMA: Rules = [
    *_BEFORE_SPACE,
    (LETTERS, DIGITS + SIGNS + BLANKS),
    (DIGITS, LETTERS + SIGNS + BLANKS),
    (SIGNS, DIGITS),
]
_GPT2: Rules = [*_LLAMA, (SIGNS + NOT_ASCII, BLANKS), (SIGNS.replace(b"'", b""), LETTERS)]
_BERT: Rules = [(VISIBLE + NOT_ASCII, BLANKS + SIGNS), (SIGNS, VISIBLE)]
LLAMA_REGEXES = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for number in (r"\p{N}{1,3}", r"\p{N}")  # the second is Qwen's
]


def safe_cuts(tokenizer: Any) -> Array | None:
    """A table for `word_starts`, or None if no place is known to be safe."""
    normalizers = [step["type"] for step in steps_of(tokenizer.normalizer)]
    rules = _rules(normalizers, steps_of(tokenizer.pre_tokenizer))
    if not rules or getattr(tokenizer.model, "dropout", None) or tokenizer.padding or tokenizer.truncation:
        return None
    table = np.zeros((256, 256), bool)  # by the byte after, and the byte before
    for before, after in rules:
        table[np.ix_(list(after), list(before))] = True
    for token in tokenizer.get_added_tokens_decoder().values():
        content = token.content.encode()
        # Such a token is looked for in the normalized text, whose bytes may not be those that were cut.
        is_elusive = normalizers and token.normalized and (token.rstrip or not _is_never_cut(content, normalizers))
        if token.single_word or is_elusive:
            return None
        table[list(content[1:]), list(content[:-1])] = False
        if token.rstrip:
            table[list(BLANKS), content[-1]] = False
    return table.ravel()


def word_starts(table: Array, data: bytes, row_bounds: Array) -> Array:
    """Where each word starts in these rows of UTF-8, and where the last one ends."""
    starts = np.zeros(len(data) + 1, bool)
    if len(data) > 1:
        pairs = np.ndarray(len(data) - 1, "<u2", data, strides=1)
        for at in range(0, len(pairs), 2**16):  # `take` widens its indices, and this many stay in the processor's cache
            table.take(own := pairs[at : at + 2**16], out=starts[at + 1 : at + 1 + len(own)], mode="wrap")
        if not data.isascii():
            after = np.flatnonzero(starts[2:] & (np.frombuffer(data, np.uint8)[1:] > 127))
            starts[after[_ENDS_SPACE[pairs[after]]] + 2] = False
    starts[row_bounds] = True
    return np.flatnonzero(starts)


def steps_of(part: Any) -> list[dict[str, Any]]:
    """The settings of a normalizer, a pre-tokenizer or a post-processor, with sequences unpacked."""

    def unpacked(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        inner = next(own for own in step.values() if isinstance(own, list))
        return [each for own in inner for each in unpacked(own)]

    return [] if part is None else unpacked(json.loads(part.__getstate__()))


def _rules(normalizers: list[str], steps: list[dict[str, Any]]) -> Rules | None:
    kinds = [step["type"] for step in steps]
    # BERT's normalizer changes single characters, and sorts marks, which never move past an ASCII character.
    if kinds == ["BertPreTokenizer"] and normalizers in ([], ["BertNormalizer"]):
        return _BERT
    # NFC joins no ASCII character to the one before it, and a mark leaves a letter a letter, and a sign a sign.
    if kinds[-1:] != ["ByteLevel"] or normalizers not in ([], ["NFC"]):
        return None
    if kinds[:-1] in ([], ["Digits"]) and steps[-1]["use_regex"]:
        # A space is put before each text that lacks one, so a word must have its own.
        return _BEFORE_SPACE if steps[-1]["add_prefix_space"] else _GPT2
    split = [
        {"type": "Split", "pattern": {"Regex": own}, "behavior": "Isolated", "invert": False} for own in LLAMA_REGEXES
    ]
    is_plain = len(steps) == 2 and not (steps[-1]["use_regex"] or steps[-1]["add_prefix_space"])
    return _LLAMA if is_plain and steps[0] in split else None


def _is_never_cut(content: bytes, normalizers: list[str]) -> bool:
    """GPT-NeoX has tokens for runs of spaces."""
    return content.isalpha() or (normalizers == ["NFC"] and not content.strip(b" "))
