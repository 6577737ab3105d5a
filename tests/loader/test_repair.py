"""Whatever happens to the cache under a run, the same bytes are served."""

import shutil
import time

import pytest

import headrace
from headrace_server.runs import opening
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
    return {path for path in cache.rglob("*") if path.is_file() and path.stat().st_size}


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


def test_data_that_changed_after_the_cache_lost_it_stops_the_run(tmp_path, cache_folder):
    job = {"sources": write_tokens(tmp_path / "rows.parquet", [5, 6, 7]), "batch": {"max_rows": 1}}
    with headrace.Loader(job) as loader:
        loader.step(0)
        write_tokens(tmp_path / "rows.parquet", [5, 6, 7], first_row=1)
        shutil.rmtree(cache_folder)
        with pytest.raises(headrace.StateError, match="the data changed after this run began"):
            loader.step(1)


def test_a_slow_first_run_shows_its_progress(tmp_path, monkeypatch, capsys):
    def slowly(*arguments, prepare=opening.prepare_source):
        arguments[-1].announce("preparing train", 1, 4)
        time.sleep(1.8)
        return prepare(*arguments)

    monkeypatch.setattr(opening, "prepare_source", slowly)
    assert (
        len(headrace.Loader({"sources": write_tokens(tmp_path / "rows.parquet", [5]), "batch": {"max_rows": 1}})) == 1
    )
    assert "headrace: preparing train (1 of 4)" in capsys.readouterr().err
