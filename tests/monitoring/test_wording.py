"""What the commands say beside their figures."""

import pytest

from headrace.errors import AccessError
from headrace_server.api import inspect_client
from tests.ingest.support import served, write, write_parquet
from tests.monitoring.support import ask, run_command, saved
from tests.support.data import random_lengths, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")


@pytest.fixture
def tokens(tmp_path):
    return write_tokens(tmp_path / "a.parquet", random_lengths(400))


def test_a_refused_token_names_the_flag(monkeypatch):
    def refuse(*_):
        raise AccessError("the server needs a token; pass the server's as `token`, or set HEADRACE_TOKEN")

    monkeypatch.setattr(inspect_client, "ask", refuse)
    with pytest.raises(AccessError, match="with --token-file, or set HEADRACE_TOKEN"):
        run_command("jobs")


@pytest.mark.parametrize("of", ["max_rows", "accumulate"])
def test_the_plan_shows_how_far_the_ramp_gets(of, tokens, tmp_path):
    job = {"sources": tokens, "batch": {"max_tokens": 1024}, "ramp": {"of": of, "start": 2, "end": 6, "period": 2}}
    assert f"{of} from 2 to 6" in run_command("plan", saved(tmp_path, job | {"epochs": 3}))
    assert ask("plan", saved(tmp_path, job | {"epochs": 2}))["ramp"] == {"of": of, "first": 2, "last": 4}


def test_proposed_buckets_say_what_their_figure_leaves_out(tokens, tmp_path):
    shown = run_command("plan", saved(tmp_path, {"sources": tokens, "batch": {"max_tokens": 1024}}), "--buckets", 3)
    assert "give at most" in shown and "leaves out the short batches and dummies" in shown


@pytest.mark.parametrize("flags", [["--row", 1], ["--step", 0]])
def test_a_row_of_a_text_file_is_not_taken_for_a_line(flags, tokens, tmp_path):
    for path, has_lines in (str(write(tmp_path / "a.txt", "one\n\ntwo\n")), True), (tokens, False):
        shown = run_command("rows", saved(tmp_path, {"sources": path, "batch": {"max_rows": 2}}), *flags)
        assert ("without blank lines" in shown) == has_lines


def test_data_sets_of_one_file_are_told_apart(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"a": [[1]], "b": [[2]]})
    for name in "ab":
        served(path, columns=[name])
    shown = run_command("cache")
    assert [line.split()[0] for line in shown.splitlines()[1:3]] == [
        each["key"][:8] for each in ask("cache")["data_sets"]
    ]
    assert "differ in their files, or in settings" in shown
