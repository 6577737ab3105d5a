"""The file in which a machine keeps what it reads from S3."""

import fcntl
import resource
import subprocess
import sys

import numpy as np
import pytest

from headrace_server.storage.s3.local import FILE_NAME, Ring
from headrace_server.storage.s3.pages import SEALED, checksums_in, checksums_of, hashes_of, room_for

SIZE = 2 * 10**6


def pages_of(ids):
    pages = np.repeat(ids[:, None], SEALED // 8, axis=1).view(np.uint8)
    checksums_in(pages)[:] = checksums_of(hashes_of(pages), ids)
    return pages


def held(ring, ids):
    (into := room_for(len(ids))).fill(0)
    found = ring.read(ids, ids, into)
    assert np.array_equal(into[found], pages_of(ids[found]))
    return found


def taken(folder):
    statuses = [path.stat() for path in [folder, *folder.iterdir()]]
    return max(sum(own.st_size for own in statuses), sum(512 * own.st_blocks for own in statuses))


def test_the_newest_pages_are_kept_whoever_wrote_them(tmp_path):
    dice, rings, written = np.random.default_rng(0), [Ring(tmp_path / FILE_NAME, SIZE) for _ in range(3)], []
    for _ in range(200):
        ids = np.unique(dice.integers(2000) + dice.integers(0, 80, dice.integers(1, 150)))
        rings[dice.integers(2)].write(ids, pages_of(ids))
        written += ids.tolist()
        reader = rings[dice.choice(3, p=[0.48, 0.48, 0.04])]  # the third falls far behind
        found = np.flatnonzero(held(reader, np.arange(2100)))
        assert set(written[-470:]) <= set(found.tolist()) <= set(written[-490:]) and taken(tmp_path) <= SIZE


def test_a_smaller_size_takes_effect_and_a_removed_file_is_made_again(tmp_path):
    large, small, ids = Ring(tmp_path / FILE_NAME, SIZE), Ring(tmp_path / FILE_NAME, SIZE // 4), np.arange(1000)
    for ring in large, small, large:
        ring.write(ids, pages_of(ids))
    assert taken(tmp_path) <= SIZE // 4 and held(small, ids).any()
    (tmp_path / FILE_NAME).unlink()
    assert not held(small, ids).any()
    small.write(ids[:9], pages_of(ids[:9]))
    assert held(large, ids).sum() == 9


def test_a_smaller_size_takes_effect_though_all_that_is_read_is_there(tmp_path):
    ids = np.arange(400)
    Ring(tmp_path / FILE_NAME, SIZE).write(ids, pages_of(ids))
    small = Ring(tmp_path / FILE_NAME, SIZE // 4)
    missed = ids[~held(small, ids)]
    if len(missed):
        small.write(missed, pages_of(missed))
    assert taken(tmp_path) <= SIZE // 4


def test_on_a_full_disk_it_goes_on_in_the_room_that_it_has(tmp_path):
    ring, limits = Ring(tmp_path / FILE_NAME, SIZE), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        for ids in np.arange(1000).reshape(-1, 10):
            ring.write(ids, pages_of(ids))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert held(ring, np.arange(990, 1000)).all() and ring.capacity < SIZE // 2
    for ids in np.arange(1000).reshape(-1, 10):
        ring.write(ids, pages_of(ids))
    assert held(ring, np.arange(600, 1000)).all() and ring.capacity > SIZE * 0.9


def test_a_page_that_is_damaged_cut_short_or_of_another_block_is_not_found(tmp_path):
    ring, ids = Ring(path := tmp_path / FILE_NAME, SIZE), np.arange(10)
    ring.write(ids, pages_of(ids))
    assert not ring.read(ids, ids + 1, room_for(10)).any()
    content = bytearray(path.read_bytes()[:-1])
    content[-5 * SEALED - 100] ^= 1
    path.write_bytes(content[:-100])
    assert ids[~held(ring, ids)].tolist() == [4, 9]


def test_a_frozen_writer_holds_up_nobody(tmp_path):
    ring, ids = Ring(tmp_path / FILE_NAME, SIZE), np.arange(10)
    ring.write(ids, pages_of(ids))
    with (tmp_path / FILE_NAME).open() as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        ring.write(ids + 10, pages_of(ids + 10))
        assert held(ring, np.arange(20)).sum() == 10


@pytest.mark.slow
def test_processes_that_write_at_once_stay_within_the_size(tmp_path):
    program = f"""
import pathlib, numpy as np
from tests.storage.test_local_cache import Ring, pages_of
ring = Ring(pathlib.Path({str(tmp_path / FILE_NAME)!r}), {SIZE})
for ids in np.arange(30_000).reshape(-1, 100):
    ring.write(ids, pages_of(ids))
"""
    writers = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(3)]
    while any(each.poll() is None for each in writers):
        assert taken(tmp_path) <= SIZE
    assert not any(each.returncode for each in writers)
    assert held(Ring(tmp_path / FILE_NAME, SIZE), np.arange(30_000))[-100:].all()
