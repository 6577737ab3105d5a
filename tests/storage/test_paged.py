"""Reading blocks in S3 through memory that is used again."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace_server.core.columns import Column, ColumnType
from headrace_server.storage import paged
from headrace_server.storage.blocks import write_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.s3.pages import PAGE, Slabs
from headrace_server.storage.tables import Table, columns_at


def test_a_slab_is_used_again_only_when_no_part_of_it_is_held():
    slabs = Slabs(100)
    held, rest = slabs.take(3, 8)[1:, :5], slabs.take(100, 8)
    first, count = rest.ctypes.data, len(rest)
    held[:] = 7
    del rest
    slabs.take(8, 8).fill(0)
    slabs.take(8, 8).fill(0)
    assert count == 5 and (held == 7).all()
    del held
    assert slabs.take(8, 8)[3:].ctypes.data == first


@pytest.mark.parametrize("has_local_cache", [False, True])
def test_threads_read_the_right_rows_while_pages_come_and_go(url, tmp_path, monkeypatch, has_local_cache):
    monkeypatch.setattr(paged, "LEAST_MEMORY", 16 * PAGE)
    monkeypatch.setattr(paged, "BUFFER_PAGES", 32)
    cache, dice = Cache(url, tmp_path if has_local_cache else None), np.random.default_rng(0)
    lengths = dice.choice([0, 1, 30, 2048, 9000], (3, 1500), p=[0.1, 0.3, 0.58, 0.01, 0.01])
    rows, kind = [dice.integers(0, 2**15, own, np.int16) for own in lengths.ravel()], ColumnType("list", "int16")
    columns = [Column(kind, np.concatenate(rows[1500 * at :][:1500]), own) for at, own in enumerate(lengths)]
    table = Table(cache, [write_block(cache, {"ids": own}) for own in columns])
    table.mapped.expect_windows_of(8 * PAGE, 100)

    def check(first):
        wanted = np.random.default_rng(first).permutation(600) + first
        found = columns_at(table, {"ids": kind}, wanted)["ids"]
        assert np.array_equal(found.lengths, lengths.ravel()[wanted])
        assert np.array_equal(found.values, np.concatenate([rows[at] for at in wanted]))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, dice.integers(len(rows) - 600, size=40)))
