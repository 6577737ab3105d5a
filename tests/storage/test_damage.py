"""Any amount of damage is repaired in a few attempts, and files are never served stale."""

import os

import pytest

import headrace
from headrace.errors import StaleRunError
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest import pieces
from headrace_server.runs import repair
from headrace_server.storage.cache import Cache
from headrace_server.storage.folder import Folder
from tests.support.data import bytes_of, tokens_of, write_tokens


def damage(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damaged!")


def blocks_in(cache):
    return set(cache.glob("*/blocks/*/*"))


def many_files(folder, count):
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:04}.jsonl").write_text(f'{{"input_ids": {tokens_of(number, 2 + number)}}}\n')
    return {"sources": str(folder), "batch": {"max_rows": 8}, "normalize": "mean"}


def read(job, address=None):
    with headrace.Loader(job, server=address) as loader:
        return list(map(bytes_of, loader)), loader.stats.reconnects


@pytest.fixture
def attempts(monkeypatch):
    made = []
    monkeypatch.setattr(repair.Repair, "attempt", lambda own, real=repair.Repair.attempt: made.append(1) or real(own))
    return made


@pytest.mark.parametrize("change", [{}, {"loss": "causal"}], ids=["same index", "new index"])
@pytest.mark.slow
def test_one_open_repairs_every_damaged_block(tmp_path, request, address, cache_folder, attempts, change):
    cache = request.getfixturevalue("server").cache if address else cache_folder
    others, job = blocks_in(cache), many_files(tmp_path / "data", 160)
    sound, _ = read(job | change, address)
    if change:
        for path in cache.glob("*/indexes/*/*"):
            path.unlink()
    for path in blocks_in(cache) - others:
        damage(path)
    attempts.clear()
    served, reopened = read(job | change, address)
    assert served == sound and len(attempts) <= 5 and reopened <= 8


@pytest.mark.slow
def test_one_loop_repairs_every_damaged_block_and_prepares_each_once(tmp_path, cache_folder, attempts, monkeypatch):
    job, prepared = many_files(tmp_path / "data", 160), []
    with headrace.Loader(job) as loader:
        sound = list(map(bytes_of, loader))
        for path in blocks_in(cache_folder):
            damage(path)
        run = pieces.convert_piece
        monkeypatch.setattr(pieces, "convert_piece", lambda own: prepared.append(1) or run(own))
        assert [bytes_of(loader.step(index)) for index in range(len(loader))] == sound
    assert len(attempts) <= 5 and len(prepared) == 160


def test_a_single_damaged_block_has_no_others_read(tmp_path, cache_folder, monkeypatch):
    sound, _ = read(job := many_files(tmp_path / "data", 10))
    damage(min(blocks_in(cache_folder)))
    monkeypatch.setattr(repair, "remove_damaged", None)
    assert read(job)[0] == sound


def test_a_cache_that_damages_all_it_is_given_is_given_up(tmp_path, monkeypatch, attempts):
    def write_block(folder, name, *parts, real=Folder.write_block):
        real(folder, name, *parts)
        damage(folder.path("blocks", name))

    monkeypatch.setattr(Folder, "write_block", write_block)
    with pytest.raises(headrace.CacheError, match="keeps losing data"):
        read(many_files(tmp_path / "data", 30))
    assert len(attempts) < 15


def rewrite(path, text):
    """With the same size and modification time, as `cp -p` may leave it."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def first_row(job):
    with headrace.Loader(job | {"batch": {"max_rows": 1}}) as loader:
        return loader.step(0)[0]["input_ids"][0].tolist()


def test_a_file_of_the_same_size_and_time_is_read_again(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2]}\n')
    assert first_row({"sources": str(path)}) == [1, 2]
    rewrite(path, '{"input_ids": [3, 4]}\n')
    assert first_row({"sources": str(path)}) == [3, 4]


def test_a_tokenizer_of_the_same_size_and_time_is_read_again(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")

    def tokenizer(*words):
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(9))), "?"))
        made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return made.to_str()

    (tmp_path / "tokenizer.json").write_text(tokenizer("?", "a", "b"))
    (tmp_path / "rows.jsonl").write_text('{"text": "a b"}\n')
    source = {
        "path": str(tmp_path / "rows.jsonl"),
        "tokenizer": str(tmp_path),
        "columns": {"input_ids": {"text": "text"}},
    }
    assert first_row({"sources": {"train": source}}) == [1, 2]
    rewrite(tmp_path / "tokenizer.json", tokenizer("?", "b", "a"))
    assert first_row({"sources": {"train": source}}) == [2, 1]


@pytest.mark.parametrize("times", [1, 100])
def test_a_change_of_permissions_during_preparation_is_not_taken_for_a_writer(tmp_path, monkeypatch, times):
    path, left = tmp_path / "rows.parquet", iter(range(times))
    job = {"sources": write_tokens(path, [3])}

    def run(task, real=pieces.convert_piece):
        before = path.stat().st_ctime_ns
        if next(left, None) is not None:
            while path.stat().st_ctime_ns == before:
                path.chmod(0o644)
        return real(task)

    monkeypatch.setattr(pieces, "convert_piece", run)
    if times == 1:
        assert first_row(job) == tokens_of(0, 3)
    else:
        with pytest.raises(headrace.DataError, match="keeps being replaced, or given other permissions"):
            first_row(job)


def test_repairs_outlast_the_minute_for_which_nfs_remembers_a_missing_file():
    slept = []
    mending = repair.Repair(Cache(), TaskRunner(), "job", set(), slept.append)
    with pytest.raises(headrace.CacheError, match="keeps losing data"):
        for attempt in range(100):
            with mending.attempt():
                assert attempt > 1 or not slept
                raise StaleRunError("cannot read the block")
    assert 60 < sum(slept) < 120
