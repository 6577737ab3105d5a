"""`loss: masked`: how many of a row's tokens are targets, which they are in a pass, and what stands in their place.

The index counts and the feeder chooses by the same rule, so `batch.targets` is exact. A resumed run must get the
same masks, so the draws are a stored format.
"""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from headrace._wire.protocol import IGNORED_LABEL
from headrace.errors import JobError
from headrace.job.roles import LABELS, beside
from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of, reduce_pieces
from headrace_server.core.columns import Column, ColumnType
from headrace_server.core.hashing import Seeds, derived, permuted
from headrace_server.ingest.recipe import Vocabulary
from headrace_server.ingest.tokenizing.encoder import tokenizer_of
from headrace_server.storage.cache import Cache

# For tokenizers whose files leave the name to a class in `transformers`.
USUAL_MASKS = "[MASK]", "<mask>"
# Of ten targets, so many become the mask token. The next becomes a random one, and the last stays.
MASKED_TENTHS = 8
LABEL_TYPE = ColumnType("list", "int64")
HALF = np.uint64(32)


@dataclass(frozen=True)
class Masking:
    columns: list[str]  # of ids
    share: float
    mask_id: int
    special_ids: list[int]  # in ascending order
    vocabulary_size: int

    @property
    def added(self) -> dict[str, tuple[ColumnType, str]]:
        return {beside(name, LABELS): (LABEL_TYPE, name) for name in self.columns}

    @property
    def bytes_per_token(self) -> float:
        return 4 * len(self.columns)

    def targets(self, ids: Array, lengths: Ints) -> Ints:
        """How many each row has."""
        return self._count(reduce_pieces(np.add, ~self._is_special(ids), lengths))

    def apply(self, columns: dict[str, Column], seeds: Seeds) -> dict[str, Column]:
        made = dict(columns)
        for number, name in enumerate(sorted(self.columns)):
            made[name], made[beside(name, LABELS)] = self._mask(columns[name], derived(seeds, number))
        return made

    def _mask(self, column: Column, seeds: Seeds) -> tuple[Column, Column]:
        assert column.lengths is not None
        ids, lengths = column.values, column.lengths
        chosen, counts = self._choose(self._is_special(ids), lengths, seeds)
        draws = derived(np.repeat(seeds, counts), chosen - np.repeat(offsets_of(lengths)[:-1], counts))
        tenths = _below(draws, 10)
        fits = self.vocabulary_size - 1 <= np.iinfo(ids.dtype).max
        masked = ids.astype(ids.dtype if fits else np.int32)
        masked[chosen[tenths < MASKED_TENTHS]] = self.mask_id
        at_random = tenths == MASKED_TENTHS
        masked[chosen[at_random]] = self._ordinary[_below(draws[at_random] << HALF, len(self._ordinary))]
        labels = np.full(len(ids), IGNORED_LABEL, np.promote_types(ids.dtype, np.int8))
        labels[chosen] = ids[chosen]
        return column._replace(values=masked), Column(LABEL_TYPE, labels, lengths)

    def _choose(self, is_special: Array, lengths: Ints, seeds: Seeds) -> tuple[Ints, Ints]:
        """The targets' places in ascending order, and their count in each row. They are its tokens of lowest key."""
        candidates, sizes = np.flatnonzero(~is_special), reduce_pieces(np.add, ~is_special, lengths)
        counts = self._count(sizes)
        # No two keys of a row are equal, so a bound on them takes an exact number.
        keys = np.repeat(np.arange(len(sizes), dtype=np.uint64) << HALF, sizes)
        keys |= permuted(expand_ranges(np.zeros_like(sizes), sizes, np.uint32), seeds, sizes)
        filled = sizes > 0
        bounds = np.sort(keys)[(offsets_of(sizes)[:-1] + counts - 1)[filled]]
        return candidates[np.flatnonzero(keys <= np.repeat(bounds, sizes[filled]))], counts

    def _count(self, candidates: Ints) -> Ints:
        counts: Ints = np.minimum(np.maximum(np.rint(self.share * candidates), 1), candidates).astype(np.int64)
        return counts

    def _is_special(self, ids: Array) -> Array:
        """A negative id is, as it could not be a label. One past the vocabulary is not."""
        found: Array = self._specials.take(ids, mode="clip") | (ids < 0)
        return found

    @functools.cached_property
    def _specials(self) -> Array:
        return np.isin(np.arange(self.vocabulary_size + 1), self.special_ids)

    @functools.cached_property
    def _ordinary(self) -> Ints:
        """A random token is never special: a stray pad token would shift RoBERTa's positions."""
        return np.flatnonzero(~self._specials[:-1])


def _below(draws: Seeds, count: int) -> Array:
    """Evenly spread numbers from the upper half of each draw."""
    numbers: Array = ((draws >> HALF) * np.uint64(count) >> HALF).astype(np.int64)
    return numbers


def masking_of(cache: Cache, vocabulary: Vocabulary | None, ids: Mapping[str, ColumnType], share: float) -> Masking:
    if vocabulary is None:
        raise JobError("`loss: masked` needs the mask token and the special tokens; name the ids' `tokenizer`")
    tokenizer = tokenizer_of(cache, vocabulary.digest)
    added = tokenizer.get_added_tokens_decoder()
    usual = next((token.content for token in added.values() if token.content in USUAL_MASKS), "")
    if (mask_id := tokenizer.token_to_id(vocabulary.special_tokens.get("mask_token", usual))) is None:
        raise JobError(
            "`loss: masked` needs a mask token, and the tokenizer has none; choose one like BERT's, "
            "or add one with `add_special_tokens({'mask_token': '<mask>'})` and save it"
        )
    special = {number for number, token in added.items() if token.special}
    special |= {mask_id, *map(tokenizer.token_to_id, vocabulary.special_tokens.values())}
    sample = tokenizer.encode("")
    special |= set(itertools.compress(sample.ids, sample.special_tokens_mask))
    size = tokenizer.get_vocab_size()
    for name, own in ids.items():
        if own.features or "int" not in own.dtype or size - 1 > np.iinfo(own.dtype).max:
            raise JobError(f"column {name!r} holds {own}, and masks need any of {size:,} ids; correct its `dtype`")
    return Masking(list(ids), share, mask_id, sorted(special - {None}), size)
