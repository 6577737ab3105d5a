"""Blocks give back what was written, and the cache's records and locks hold up."""

import itertools
import os
import threading
from dataclasses import dataclass

import numpy as np
import pytest

from headrace.errors import StaleRunError
from headrace_server.core.columns import Column, ColumnType
from headrace_server.core.digests import Digest
from headrace_server.storage.blocks import all_present, write_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table

LISTS = ColumnType("list", "int64")


def block_of(rows):
    values = np.array(list(itertools.chain(*rows)), np.int64)
    return write_block(Cache(), {"x": Column(LISTS, values, np.array(list(map(len, rows)))).narrowed()})


def read(table, rows):
    located = table.locate(np.array(rows))
    return table.elements("x", located.numbers, *table.extents("x", located)).tolist()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_any_rows_are_read_back_from_blocks_of_different_widths(seed):
    chance = np.random.default_rng(seed)
    ranges = [(0, 200), (-100, 2**15), (0, 2**16), (-(2**62), 2**62), (0, 1)]
    parts = [[chance.integers(*own, chance.integers(0, 400)).tolist() for _ in range(300)] for own in ranges]
    parts.insert(2, [[], []])
    rows, table = list(itertools.chain(*parts)), Table(Cache(), [block_of(part) for part in parts])
    wanted = chance.integers(0, len(rows), 500).tolist()
    assert read(table, wanted) == [value for row in wanted for value in rows[row]]
    flat = list(itertools.chain(*rows))
    assert table.spans("x", np.array([5]), np.array([len(flat) - 9])).tolist() == flat[5:-4]


def test_a_flipped_bit_is_noticed_when_its_row_is_read_and_the_block_is_removed():
    block = block_of([[row] * 1000 for row in range(300, 600)])
    with Cache().path("blocks", block.name).open("r+b") as file:
        file.seek(block.columns["x"].values_at + 299 * 2000)
        file.write(b"\xff")
    table = Table(Cache(), [block])
    assert read(table, [0]) == [300] * 1000
    with pytest.raises(StaleRunError, match="damaged"):
        read(table, [299])
    assert not all_present(Cache(), [block])


def test_a_digest_depends_on_the_values_and_not_on_cuts_or_widths():
    values = np.random.default_rng(0).integers(-100, 30_000, 20_000)
    parts = [values[:1].astype(np.int32), values[:0], values[1:9000].astype(np.int16), values[9000:]]
    assert Digest.joined(map(Digest.of, parts)) == Digest.of(values) != Digest.of(values[::-1])


def test_a_record_of_another_shape_counts_as_missing():
    @dataclass
    class Newer:
        name: str

    Cache().save("notes", "key", Digest(1, 2))
    assert (Cache().load("notes", "key", Digest), Cache().load("notes", "key", Newer)) == (Digest(1, 2), None)


def test_a_lock_excludes_others_while_lock_files_are_being_removed():
    cache, inside, overlaps, done = Cache(), [], [], threading.Event()

    def take():
        for _ in range(300):
            with cache.lock("key"):
                inside.append(1)
                done.wait(0.0001)
                overlaps.append(len(inside) > 1)
                inside.pop()

    def tidy():
        while not done.is_set():
            cache.remove_leftovers(dry_run=False)

    threads = [threading.Thread(target=target) for target in (tidy, take, take, take)]
    for thread in threads:
        thread.start()
    for thread in threads[1:]:
        thread.join()
    done.set()
    threads[0].join()
    assert overlaps == [False] * 900


def test_long_rows_are_read_whole_and_never_from_a_changed_file():
    rows = [np.arange(start, start + size).tolist() for start, size in [(2**20, 70_000), (2**21, 0), (2**22, 90_000)]]
    table = Table(Cache(), [block_of(rows[:2]), block_of(rows[2:])])
    assert read(table, [2, 1, 0, 2]) == rows[2] + rows[0] + rows[2]
    with Cache().path("blocks", table.blocks[1].name).open("r+b") as file:
        file.seek(100_000)
        file.write(b"harm")
    os.utime(file.name, ns=(0, 0))  # a clock may be too coarse to tell this write from the first
    with pytest.raises(StaleRunError):
        read(table, [2])
