"""`headrace cache` lists what is prepared, and prunes all that no live run needs."""

import json
import os
import threading
import time

import pytest
from click.testing import CliRunner

import headrace
from headrace.errors import CacheError
from headrace_server.cli.main import headrace as command
from headrace_server.datasets import measuring
from headrace_server.runs.pruning import holdings, prune
from headrace_server.storage.cache import OPENING, Cache
from tests.audio import support as audio
from tests.ingest.support import GPT2, job_of, served, write
from tests.support.data import bytes_of, random_lengths, write_tokens

DAY = 86_400


def run(*arguments):
    result = CliRunner().invoke(command, ["cache", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def files_in(cache):
    return {path for path in cache.folder.rglob("*") if path.is_file()}


def age(paths, seconds):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def held():
    return [each.first_file.rpartition("/")[2] for each in holdings(Cache()).data_sets]


@pytest.fixture
def three(tmp_path):
    """Data sets that were last opened 30, 20 and 10 days ago."""
    paths = []
    for number, name in enumerate("abc"):
        before = files_in(Cache())
        paths.append(write_tokens(tmp_path / f"{name}.parquet", random_lengths(2000, seed=number)))
        served(paths[-1])
        age(files_in(Cache()) - before, (30 - 10 * number) * DAY)
    return paths


def test_the_listing_names_each_data_set_with_its_size(three, cache_folder, monkeypatch):
    monkeypatch.delenv("HEADRACE_CACHE")
    listing = json.loads(run("--cache", cache_folder, "--json"))
    assert [(each["first_file"], each["rows"], each["in_use"]) for each in listing["data_sets"]] == [
        (path, 2000, False) for path in reversed(three)
    ]
    assert listing["bytes"] == sum(path.stat().st_size for path in files_in(Cache(cache_folder)))
    assert all(path in run("--cache", cache_folder) for path in three)


@pytest.mark.slow
def test_a_prune_leaves_nothing_when_nothing_runs(three, tmp_path):
    served(write(tmp_path / "a.txt", "some text"), tokenizer=GPT2, columns={"input_ids": {"text": "text"}})
    before, size = files_in(Cache()), holdings(Cache()).bytes
    assert "Would remove 4 data sets" in run("prune", "--dry-run")
    assert files_in(Cache()) == before
    assert json.loads(run("--json", "prune"))["freed_bytes"] == size
    assert files_in(Cache()) == {Cache().path("locks", OPENING)}
    assert len(served(three[0])) == 2000


@pytest.mark.filterwarnings("ignore:the job's files changed")
def test_a_live_run_keeps_its_data_even_if_the_files_are_gone(three):
    job = job_of(three[0]) | {"batch": {"max_rows": 100}}
    with headrace.Loader(job, rank=0, world_size=2) as loader:
        expected = [bytes_of(step) for step in loader]
    with headrace.Loader(job, rank=0, world_size=2) as loader:
        len(loader)
        os.remove(three[0])  # noqa: PTH107
        assert "in use" in run()
        run("prune", "--max-size", "0B")
        assert held() == ["a.parquet"]
        with headrace.Loader(job, rank=0, world_size=2) as late_rank:
            assert [bytes_of(step) for step in loader] == [bytes_of(step) for step in late_rank] == expected
    run("prune")
    assert held() == []


def test_a_prune_by_age_spares_what_was_opened_lately_and_that_opens_without_work(three):
    served(three[0])
    run("prune", "--older-than", "15d")
    assert held() == ["a.parquet", "c.parquet"]
    before = files_in(Cache())
    served(three[0]), served(three[2])
    assert {path.parts[-3] for path in files_in(Cache()) - before} <= {"locks", "v1"}


def test_audio_that_was_measured_is_spared_and_not_measured_again(tmp_path, monkeypatch):
    job = audio.job_of(audio.manifest(tmp_path), {"audio": "audio_filepath"})
    with headrace.Loader(job) as loader:
        steps = len(loader)
        assert [each.in_use for each in holdings(Cache()).data_sets] == [True]
    assert prune(Cache(), older_than=DAY).freed_bytes == 0
    with monkeypatch.context() as patch:
        patch.setattr(measuring.audio, "measure", None)
        assert len(audio.steps_of(job)) == steps
    prune(Cache())
    assert holdings(Cache()).bytes == 0


def test_a_prune_by_size_removes_the_oldest_first(three):
    size = holdings(Cache()).bytes
    pruned = json.loads(run("prune", "--max-size", f"{size * 0.8 / 1024:.1f} KiB", "--json"))
    assert held() == ["c.parquet", "b.parquet"]
    assert pruned["kept_bytes"] == holdings(Cache()).bytes <= size * 0.8


def test_blocks_that_a_spared_data_set_shares_stay(three, tmp_path):
    served(tmp_path)
    blocks = set((Cache().folder / "blocks").glob("*/*"))
    run("prune", "--older-than", "1h")
    assert [each.files for each in holdings(Cache()).data_sets] == [3]
    assert set((Cache().folder / "blocks").glob("*/*")) == blocks


def test_only_abandoned_partial_files_go():
    old, new = (write(Cache().folder / "partial" / name, "half") for name in ("old", "new"))
    age([old], DAY)
    prune(Cache())
    assert (old.exists(), new.exists()) == (False, True)


def test_a_prune_waits_for_a_job_that_is_being_opened(three):
    waiting = threading.Event()
    pruning = threading.Thread(target=prune, args=[Cache()], kwargs={"on_wait": waiting.set})
    with Cache().lock(OPENING, shared=True):
        pruning.start()
        assert waiting.wait(30)
        assert len(held()) == 3
    pruning.join()
    assert held() == []


def test_nothing_is_pruned_while_a_live_run_cannot_be_read(three):
    with Cache().pin("job", "f" * 32), pytest.raises(CacheError, match="live run"):
        prune(Cache())
    assert len(held()) == 3


def test_a_cache_that_does_not_exist_is_empty_and_stays_so(tmp_path):
    assert "holds 0 data sets in 0 B" in run("--cache", tmp_path / "none")
    run("prune", "--cache", tmp_path / "none")
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("flags", [["--older-than", "30"], ["--max-size", "1,5GB"], ["--max-size", "-1GB"]])
def test_an_amount_needs_a_plain_number_and_a_unit(flags):
    result = CliRunner().invoke(command, ["cache", "prune", *flags])
    assert result.exit_code == 2 and "expected a number and a unit" in result.output


def test_a_file_s_name_stays_text_in_the_listing(tmp_path):
    served(write_tokens(tmp_path / "[bold]\x1b[2J.parquet", [3]))
    assert "[bold]\\x1b[2J.parquet" in run()
