"""Whatever happens to the cache under a run, the same bytes are served."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace_server.core.tasks import TaskRunner
from headrace_server.runs import opening
from headrace_server.storage import mapped as mapped
from headrace_server.storage.cache import OPENING, Cache
from tests.support.data import bytes_of, random_lengths, write_tokens


def flip_a_byte(path):
    with path.open("r+b") as file:
        middle = file.seek(path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(middle)
        file.write(bytes([byte ^ 1]))


HARM = {
    "flipped": flip_a_byte,
    "shortened": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "removed": lambda path: path.unlink(),
}


def files_in(cache):
    settled = (path for path in cache.rglob("*") if path.parent.name != "partial")  # another job may be writing
    return {path for path in settled if path.is_file() and path.stat().st_size}


@pytest.mark.parametrize("harm", HARM)
def test_damaged_files_are_noticed_and_rebuilt(tmp_path, request, address, cache_folder, harm):
    cache = request.getfixturevalue("server").cache if address else cache_folder
    others = files_in(cache)
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(9000, seed=list(HARM).index(harm)))
    job = {"sources": path, "batch": {"max_tokens": 8192}}
    with headrace.Loader(job, server=address) as loader:
        whole = list(map(bytes_of, loader))
        for own in files_in(cache) - others:
            HARM[harm](own)
        loader.seek(0)
        assert list(map(bytes_of, loader)) == whole
        assert loader.stats.reconnects


def test_a_block_written_to_between_its_check_and_its_use_is_not_served(tmp_path, cache_folder, monkeypatch):
    job = {"sources": write_tokens(tmp_path / "rows.parquet", random_lengths(9000)), "batch": {"max_tokens": 10**6}}
    with headrace.Loader(job) as loader:
        sound = bytes_of(loader.step(0))
        harm = [max(cache_folder.glob("*/blocks/*/*"), key=lambda path: path.stat().st_size)]

        def harmed_first(*arguments, join=mapped.join_ranges):
            if harm:
                flip_a_byte(harm.pop())
            return join(*arguments)

        monkeypatch.setattr(mapped, "join_ranges", harmed_first)
        assert bytes_of(loader.step(0)) == sound and not harm


def test_data_that_changed_after_the_cache_lost_it_stops_the_run(tmp_path, cache_folder):
    job = {"sources": write_tokens(tmp_path / "rows.parquet", [5, 6, 7]), "batch": {"max_rows": 1}}
    with headrace.Loader(job) as loader:
        loader.step(0)
        write_tokens(tmp_path / "rows.parquet", [5, 6, 7], first_row=1)
        shutil.rmtree(cache_folder)
        with pytest.raises(headrace.StateError, match="the data changed after this run began"):
            loader.step(1)


def runner_in(arguments):
    return next(own for own in arguments if isinstance(own, TaskRunner))


@pytest.mark.slow
def test_a_slow_first_run_shows_its_progress(tmp_path, monkeypatch, capsys):
    def slowly(*arguments, prepare=opening.prepare_source):
        runner_in(arguments).announce("preparing train", 1, 4)
        time.sleep(1.8)
        return prepare(*arguments)

    monkeypatch.setattr(opening, "prepare_source", slowly)
    assert (
        len(headrace.Loader({"sources": write_tokens(tmp_path / "rows.parquet", [5]), "batch": {"max_rows": 1}})) == 1
    )
    assert "headrace: preparing train (1 of 4)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_frozen_holder_of_the_cache_runs_into_the_timeout(tmp_path, request, address, cache_folder):
    cache = Cache(request.getfixturevalue("server").cache if address else cache_folder)
    job = {"sources": write_tokens(tmp_path / "rows.parquet", [5]), "batch": {"max_rows": 1}}
    with cache.lock(OPENING), pytest.raises(headrace.UnavailableError, match="still waiting for another process"):
        len(headrace.Loader(job, server=address, timeout=4))


@pytest.mark.slow
def test_a_rank_waits_past_its_timeout_for_another_that_is_still_preparing(tmp_path, monkeypatch):
    def slowly(*arguments, prepare=opening.prepare_source):
        for _ in range(30):
            runner_in(arguments).announce("preparing train")
            time.sleep(0.1)
        return prepare(*arguments)

    monkeypatch.setattr(opening, "prepare_source", slowly)
    job = {"sources": write_tokens(tmp_path / "rows.parquet", [5, 6]), "batch": {"max_rows": 1}}
    loaders = [headrace.Loader(job, rank=rank, world_size=2, timeout=2) for rank in range(2)]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(len, loaders)) == [1, 1]


def test_a_second_job_leaves_the_first_ones_files_in_place(tmp_path, cache_folder):
    path, files = write_tokens(tmp_path / "rows.parquet", [5, 6]), []
    for limit in 10, 20:
        assert len(headrace.Loader({"sources": path, "batch": {"max_tokens": limit}}))
        files.append({block: block.stat().st_ino for block in cache_folder.glob("*/blocks/*/*")})
    assert files[0] == files[1] != {}
