"""The quick ways to sort must give the order of a plain stable sort."""

import numpy as np
import pytest

from headrace_server.planning import randomness
from headrace_server.planning.limits import Limits
from headrace_server.planning.rounds import cut_sorted


@pytest.mark.parametrize("part_rows", [700, 2**18])
@pytest.mark.parametrize("highest", [0, 5, 1000, 2**16, 2**31 - 1, 2**34 - 1, 2**35, 2**62])
@pytest.mark.parametrize("ties", [None, (0, "rows")])
def test_the_order_is_by_value_then_by_chance_then_by_position(part_rows, highest, ties, monkeypatch):
    monkeypatch.setattr(randomness, "PART_ROWS", part_rows)
    values = (np.random.default_rng(0).random(5000) ** 4 * highest).astype(np.int32 if highest < 2**31 else np.int64)
    chance = [randomness.random_digits(ties, 5000)] if ties else []
    assert np.array_equal(randomness.ascending(values, ties), np.lexsort([*chance, values]))
    digits = randomness.random_digits((highest,), 10_000).reshape(2, -1)
    assert np.array_equal(randomness.permutation((highest,), 5000), np.lexsort(digits))


def test_many_rows_of_few_lengths_are_cut_by_their_true_lengths():
    lengths = np.tile(np.array([2, 0, 8], np.int32), 4096)
    order, sizes, ordered = cut_sorted(lengths, Limits(max_tokens=8192), 1, None)
    assert lengths[order].tolist() == ordered.tolist() == [8] * 4096 + [2] * 4096 + [0] * 4096
    assert sizes.tolist() == [1024] * 4 + [4096, 4096]
