"""Preparation is done once, survives interruptions, and is done again where the cache is damaged."""

import collections
import errno
import importlib
import os
import pathlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from headrace.errors import CacheError, DataError
from headrace_server.ingest import contents, pieces
from headrace_server.ingest.tokenizing import encoder
from headrace_server.storage.cache import Cache
from tests.ingest.support import column, compressed, contents_of, served, write, write_jsonl, write_parquet

ROWS = [{"n": n, "ids": [n] * (n % 5 + 1)} for n in range(1500)]


@pytest.fixture(params=["plain", "gzip"])
def large(request, tmp_path, small_pieces):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    return compressed(path, "gzip", "gz") if request.param == "gzip" else path


def test_adding_or_changing_a_file_prepares_only_that_file(tmp_path, prepared_pieces):
    for name in "ac":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"s": name}])
    assert column("s", tmp_path) == ["a", "c"]
    write_jsonl(tmp_path / "b.jsonl", [{"s": "b"}])
    assert column("s", tmp_path) == ["a", "b", "c"]
    write_jsonl(tmp_path / "a.jsonl", [{"s": "new"}])
    assert column("s", tmp_path) == ["new", "b", "c"]
    assert collections.Counter(prepared_pieces) == {"a.jsonl": 2, "b.jsonl": 1, "c.jsonl": 1}


def test_jobs_that_want_the_same_file_at_once_prepare_it_once(large, prepared_pieces):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(contents_of, [large, large.parent] * 2))
    assert all(result == results[0] for result in results)
    assert len(prepared_pieces) == len(results[0].blocks) > 5


def interrupt(path, after):
    """Another process prepares so many pieces, and dies in the middle of writing the next."""
    script = f"""
import os, pathlib
from headrace.job import Source
from headrace_server.ingest import contents, files, listing
from headrace_server.storage.cache import Cache
from headrace_server.core.tasks import TaskRunner

files.SIZES.piece_bytes, files.SIZES.batch_bytes = 4000, 700
replace, blocks = pathlib.Path.replace, []

def die(partial, target):
    blocks.extend({{"blocks"}} & set(target.parts))
    return os._exit(9) if len(blocks) > {after} else replace(partial, target)

pathlib.Path.replace = die
listed = listing.list_source(Source(path={str(path)!r}), files.Roots(), Cache())
contents.prepare_contents(Cache(), "data", listed, TaskRunner())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9


@pytest.mark.slow
def test_an_interrupted_preparation_goes_on_where_it_stopped(large, prepared_pieces, monkeypatch):
    interrupt(large, after=4)
    monkeypatch.setattr(contents, "split_file", None)  # the scan is not repeated either
    assert served(large) == ROWS
    assert len(prepared_pieces) == len(contents_of(large).blocks) - 4


@pytest.mark.slow
def test_a_damaged_copy_of_a_compressed_piece_is_made_again(tmp_path, small_pieces):
    interrupt(path := compressed(write_jsonl(tmp_path / "a.jsonl", ROWS), "gzip", "gz"), after=4)
    write(next((Cache().folder / "spools").glob("*/*")), "damaged")
    assert served(path) == ROWS


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
@pytest.mark.parametrize("kind", ["blocks", "pieces", "contents", "indexes", "runs", "tokenizers", "vocabularies"])
def test_damage_to_the_cache_is_noticed_and_repaired(kind, damage, tmp_path):
    Tokenizer(WordLevel({"Hello": 7}, "Hello")).save(str(tmp_path / "tokenizer.json"))
    source = {"tokenizer": str(tmp_path), "columns": {"input_ids": {"text": "text"}}}
    path = write(tmp_path / "a.txt", "Hello\n" * 50)
    served(path, **source)
    files = list((Cache().folder / kind).glob("*/*"))
    assert files
    for file in files:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.unlink()
        if damage != "remove":
            write(file, bytes(content if damage == "flip" else content[:40]))
    if kind == "tokenizers":  # it is only read when there is something to tokenize
        os.utime(path, (1, 1))
        importlib.reload(encoder)  # as in a new process, which has loaded none
    assert column("input_ids", path, **source) == [[7]] * 50


@pytest.mark.parametrize("writes", [0, 1, 6, 17])
@pytest.mark.slow
def test_a_full_disk_leaves_the_cache_valid(large, writes, monkeypatch):
    real_open, left = pathlib.Path.open, iter(range(writes))

    def open_on_full_disk(path, *arguments, **options):
        file = real_open(path, *arguments, **options)
        if path.parent.name == "partial" and next(left, None) is None:
            with file:
                file.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    with monkeypatch.context() as full, pytest.raises(CacheError, match=r"No space left.*headrace cache prune"):
        full.setattr(pathlib.Path, "open", open_on_full_disk)
        contents_of(large)
    assert not list((Cache().folder / "partial").iterdir())
    assert served(large) == ROWS


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch):
    path, run = write_jsonl(tmp_path / "a.jsonl", ROWS[:5]), pieces.convert_piece
    with monkeypatch.context() as racing, pytest.raises(DataError, match="changed while the job was using it"):
        racing.setattr(pieces, "convert_piece", lambda task: (run(task), write_jsonl(path, ROWS[:9]))[0])
        contents_of(path)
    assert served(path) == ROWS[:9]


def test_many_large_files_are_prepared_a_few_at_a_time(tmp_path, small_pieces, set_sizes, monkeypatch):
    set_sizes(scanned_ahead_bytes=1)
    for number in range(3):
        compressed(write_jsonl(tmp_path / f"{number}.jsonl", ROWS[number * 500 :][:500]), "gzip", "gz")
    waiting, split = [], contents.split_file
    monkeypatch.setattr(
        contents, "split_file", lambda task: (waiting.extend(Cache().folder.glob("spools/*/*")), split(task))[1]
    )
    assert contents_of(tmp_path).file_rows == [500] * 3
    assert not waiting


@pytest.mark.slow
def test_tokenized_parquet_is_prepared_without_pandas(tmp_path):
    path = write_parquet(
        tmp_path / "a.parquet", [{"input_ids": [1, 2], "s": s, "b": True, "f": 0.5} for s in ("a", None)]
    )
    script = f"""
import sys
from headrace.job import Source
from headrace_server.ingest import contents, files, listing
from headrace_server.storage.cache import Cache
from headrace_server.core.tasks import TaskRunner

listed = listing.list_source(Source(path={str(path)!r}), files.Roots(), Cache())
contents.prepare_contents(Cache(), "data", listed, TaskRunner())
assert not {{"pandas", "tokenizers", "jinja2"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
