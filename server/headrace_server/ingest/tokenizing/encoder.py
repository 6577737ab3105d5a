"""A loaded tokenizer, and what the encoding of texts and of chats shares."""

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace._wire.protocol import IGNORED_LABEL
from headrace.errors import StaleRunError
from headrace_server.core.arrays import Array, expand_ranges
from headrace_server.core.columns import Column, ColumnType
from headrace_server.ingest.raw_batch import RowError
from headrace_server.ingest.recipe import Vocabulary
from headrace_server.ingest.tokenizing.ctc import Alphabet, is_ctc
from headrace_server.ingest.tokenizing.loading import load_tokenizer
from headrace_server.ingest.tokenizing.word_cache import Tokens, WordCache
from headrace_server.storage.cache import Cache

TOKENS = ColumnType("list", "int64")

_loading = threading.Lock()


class Encoded(NamedTuple):
    columns: dict[str, Column]  # by role: the ids, and perhaps labels or token types
    truncated: dict[int, int]  # the tokens cut, by row
    remarks: Counter[str]  # warnings, each with the rows that it is about
    is_corrected: bool = True  # the first release may have made other ids or labels


def tokenizer_of(cache: Cache, digest: str, truncate: int | None = None) -> Any:
    with _loading:  # it takes up to seconds, so threads wait for one of them
        return _loaded(cache.root, digest, truncate)


@functools.lru_cache(4)
def _loaded(root: Path | str, digest: str, truncate: int | None) -> Any:
    if (content := Cache(root).load_bytes("tokenizers", digest)) is None:
        Cache(root).remove("tokenizers", digest)
        raise StaleRunError("the cache lost its copy of the tokenizer; open the job again")
    tokenizer = load_tokenizer(content)
    if truncate:
        tokenizer.enable_truncation(truncate)
    return tokenizer


_word_cache_of = functools.lru_cache(4)(WordCache)


class Encoder:
    def __init__(self, cache: Cache, vocabulary: Vocabulary) -> None:
        self.cache, self.vocabulary = cache, vocabulary
        self.tokenizer = tokenizer_of(cache, vocabulary.digest)
        with _loading:
            self.words = _word_cache_of(self.tokenizer)

    def tokens(self, fields: Sequence[Sequence[str]], special_tokens: bool) -> Tokens:
        """Of the texts of one field, or of a pair. This is much quicker than `encode`."""
        if tokens := self.words.encode(fields, special_tokens):
            return tokens
        is_pair = len(fields) > 1
        return tokens_of(self.encode(list(zip(*fields)) if is_pair else fields[0], special_tokens), is_pair)

    def encode(
        self, inputs: Sequence[Any], special_tokens: bool, with_offsets: bool = False, is_split: bool = False
    ) -> list[Any]:
        """If the batch fails, each row is tried alone to find those at fault."""
        method = self.tokenizer.encode_batch if with_offsets else self.tokenizer.encode_batch_fast
        try:
            return list(method(inputs, is_pretokenized=is_split, add_special_tokens=special_tokens))
        except Exception:  # `tokenizers` raises nothing narrower
            errors = {}
            for row, each in enumerate(inputs):
                try:
                    method([each], is_pretokenized=is_split)
                except Exception as error:
                    errors[row] = str(error)
            if not errors:
                raise
        raise RowError(list(errors), f"cannot be tokenized ({errors[min(errors)]}); repair it, or remove the row")

    @functools.cached_property
    def alphabet(self) -> Alphabet | None:
        """Of a CTC tokenizer."""
        return Alphabet(self.tokenizer) if is_ctc(self.tokenizer) else None

    @functools.cached_property
    def added_tokens(self) -> frozenset[str]:
        return frozenset(token.content for token in self.tokenizer.get_added_tokens_decoder().values())

    @functools.cached_property
    def bounding_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that may start a text, and those that may end one."""
        sample, found = self.tokenizer.encode("a"), []
        for at, name in (0, "bos_token"), (-1, "eos_token"):
            added = sample.ids[at] if sample.ids and sample.special_tokens_mask[at] else None
            named = self.tokenizer.token_to_id(self.vocabulary.special_tokens.get(name, ""))
            found.append([each for each in (added, named) if each is not None])
        return found[0], found[1]


def with_accept_hint(kind: str, reason: str, verb: str = "train on") -> str:
    return f"{reason}. To {verb} it as it is, give the column `accept: [{kind}]`"


def accepted_remark(kind: str) -> str:
    return f"has {kind.replace('_', ' ')}, and is served as it is; without `accept: [{kind}]` these are broken rows"


def lengths_of(encodings: list[Any]) -> Array:
    return np.fromiter(map(len, encodings), np.int64, len(encodings))


def flattened(encodings: list[Any], lengths: Array, attribute: str = "ids") -> Array:
    values = itertools.chain.from_iterable(getattr(encoding, attribute) for encoding in encodings)
    return np.fromiter(values, np.int32, int(lengths.sum()))


def tokens_of(encodings: list[Any], is_pair: bool) -> Tokens:
    lengths = lengths_of(encodings)
    return Tokens(
        flattened(encodings, lengths), lengths, flattened(encodings, lengths, "type_ids") if is_pair else None
    )


def labels_for(ids: Array, starts: Array, sizes: Array) -> Array:
    labels, trained = np.full_like(ids, IGNORED_LABEL), expand_ranges(starts, sizes)
    labels[trained] = ids[trained]
    return labels
