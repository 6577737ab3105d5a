"""`headrace rows` agrees with what loaders serve, in both directions."""

import functools
import json
import math
from collections import defaultdict

import pytest

from headrace.errors import LimitError, UsageError
from headrace_server.inspection.lookup import look_up
from headrace_server.inspection.options import Budget, RowsOptions
from headrace_server.planning import ORDERS
from headrace_server.storage.cache import Cache
from tests.monitoring.runs import run_of
from tests.monitoring.support import HOSTILE, ask, run_command, saved, served
from tests.support.data import random_lengths, tokens_of, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")

LENGTHS = random_lengths(700)
BUCKETS = [{"length": 3, "rows": 2}, {"length": 30, "rows": 2}, {"length": 64, "rows": 1}]
JOBS = {
    "windows": ({}, {"batch": {"max_tokens": 64}, "epochs": 2, "accumulate": 3}),
    "buckets": ({}, {"batch": {"buckets": BUCKETS}, "epochs": 2}),
    "split": ({"too_long": "split", "max_length": 16}, {"batch": {"max_tokens": 256}, "curriculum": 1}),
    "chunks": ({"chunk": 50}, {"batch": {"max_tokens": 200, "layout": "packed"}, "loss": "causal"}),
    "rotating": ({"rotate": True}, {"batch": {"max_rows": 7, "drop_remainder": True}, "epochs": 3}),
    "weighted": ({}, {"batch": {"max_rows": 16}, "mix": "weighted", "steps": 60}),
}


@pytest.fixture
def files(tmp_path):
    return [
        write_tokens(tmp_path / "a.parquet", LENGTHS[:300]),
        write_tokens(tmp_path / "b.parquet", LENGTHS[300:], 300),
    ]


@pytest.fixture
def simple(tmp_path, files):
    job = {"sources": {"web": files}, "eval": {"valid": files[1]}, "batch": {"max_rows": 10}, "epochs": 5, "ranks": 2}
    return saved(tmp_path, job)


def rows_within(budget, run, **options):
    return look_up(run, Cache(), RowsOptions(**options), budget)


def places_in(by_rank):
    return [
        (step.index, number, rank, batch.source, row)
        for rank, steps in enumerate(by_rank)
        for step in steps
        for number, batch in enumerate(step)
        for row in batch.row_ids.tolist()
    ]


@pytest.mark.parametrize(("source", "keys"), JOBS.values(), ids=JOBS)
@pytest.mark.slow
def test_steps_and_rows_are_those_that_loaders_serve(tmp_path, files, monkeypatch, source, keys):
    monkeypatch.setitem(ORDERS, 1, functools.partial(ORDERS[1], smallest_window=1))
    tiny = write_tokens(tmp_path / "tiny.parquet", [3] * 14 + [2])
    job = {"sources": {"web": {"path": files} | source, "tiny": tiny}, "ranks": 2} | keys
    path, by_rank = saved(tmp_path, job), served(job, 2)
    places, steps_of = places_in(by_rank), defaultdict(list)
    for step in 0, len(by_rank[0]) // 2, len(by_rank[0]) - 1:
        found = [
            (step, *(row[key] for key in ("batch", "rank", "source", "id")))
            for row in ask("rows", path, "--step", step)["rows"]
        ]
        assert found == sorted((place for place in places if place[0] == step), key=lambda place: place[1:3])
    for place in places:
        steps_of[place[3:]].append(place[:3])
    rare = [row for row in range(400) if LENGTHS[row] <= 3]  # their bucket carries them over several windows
    run = run_of(path)
    for name, row in [("tiny", 14), *(("web", row) for row in [0, 299, 300, *rare[:8]])]:
        found = rows_within(Budget(part_rounds=50), run, source=name, row=row, chars=0)["steps"]
        assert sorted((each["step"], each["batch"], each["rank"]) for each in found) == sorted(steps_of[name, row])


def test_a_row_is_shown_with_its_file_its_place_there_and_its_values(simple, files):
    for step in 0, 20:
        for row in rows_within(Budget(read_bytes=200), run_of(simple), step=step, chars=1000)["rows"]:
            assert (row["file"], row["file_row"]) == (
                (files[0], row["id"]) if row["id"] < 300 else (files[1], row["id"] - 300)
            )
            assert row["columns"] == {"input_ids": tokens_of(row["id"], LENGTHS[row["id"]])}
    assert f"web:310, row 10 of {files[1]}, length {LENGTHS[310]}" in run_command("rows", simple, "--row", 310)


def test_a_chunk_is_traced_to_the_row_where_it_begins(tmp_path):
    paths = [write_tokens(tmp_path / "a.parquet", [4, 4, 0, 9]), write_tokens(tmp_path / "b.parquet", [2, 8], 4)]
    path = saved(tmp_path, {"sources": {"web": {"path": paths, "chunk": 4}}, "batch": {"max_rows": 8}})
    found = sorted(
        (row["id"], paths.index(row["file"]), row["file_row"]) for row in ask("rows", path, "--step", 0)["rows"]
    )
    assert found == [(0, 0, 0), (1, 0, 1), (2, 0, 3), (3, 0, 3), (4, 0, 3), (5, 1, 1), (6, 1, 1)]
    with pytest.raises(UsageError, match="has no row 7; it has 7 chunks"):
        ask("rows", path, "--row", 7)


def test_text_is_decoded_and_stays_text(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: number for number, word in enumerate(["?", "the", "cat", "sat", "[red]\x1b[2J"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    (tmp_path / "words").mkdir()
    tokenizer.save(str(tmp_path / "words/tokenizer.json"))
    records = [{"body": "the cat [red]\x1b[2J sat", "note": HOSTILE}, {"body": "cat " * 500, "note": None}]
    (data := tmp_path / "[b]\x1b.jsonl").write_text("\n".join(map(json.dumps, records)))
    columns = {"input_ids": {"text": "body"}, "note": {}}
    source = {"path": str(tmp_path / "*.jsonl"), "tokenizer": str(tmp_path / "words"), "columns": columns}
    path = saved(tmp_path, {"sources": {"a:b": source}, "batch": {"max_rows": 2}})
    long, short = ask("rows", path, "--step", 0)["rows"]
    assert (short["text"], short["columns"], short["file"]) == (records[0]["body"], {"note": HOSTILE}, str(data))
    assert (long["text"], long["columns"]) == ("cat " * 50 + "…", {"note": None})
    for shown in run_command("rows", path, "--step", 0), run_command("rows", path, "--row", "a:b:0"):
        assert "the cat [red]\\x1b[2J sat" in shown and "[b]\\x1b.jsonl" in shown and "\x1b" not in shown


def test_values_that_json_lacks_are_shown_by_name(tmp_path):
    data = write_tokens(tmp_path / "a.parquet", [3], score=[math.inf], audio=[[0.5, math.nan]])
    (row,) = ask("rows", saved(tmp_path, {"sources": data, "batch": {"max_rows": 2}}), "--step", 0)["rows"]
    assert (row["columns"]["score"], row["columns"]["audio"]) == ("inf", [0.5, "nan"])


def test_a_skipped_row_says_why(tmp_path):
    (data := tmp_path / "a.jsonl").write_text(
        "\n".join(['{"input_ids": [1]}', "{oops", *(f'{{"input_ids": {[1] * n}}}' for n in (3, 9))])
    )
    source = {"path": str(data), "max_length": 5, "too_long": "skip", "on_error": "skip"}
    path = saved(tmp_path, {"sources": {"web": source}, "loss": "causal", "batch": {"max_rows": 2}})
    reasons = [ask("rows", path, "--row", row)["row"]["skipped"] for row in range(4)]
    assert reasons == ["no_target", "broken", None, "too_long"]
    assert "It is in no step: it is too long" in run_command("rows", path, "--row", 3)


def test_an_evaluation_set_is_looked_up_too(simple):
    places = places_in(served(simple, 2, "valid"))
    found = ask("rows", simple, "--eval", "valid", "--step", 3, "--rank", 1)["rows"]
    assert [row["id"] for row in found] == [place[4] for place in places if place[:3] == (3, 0, 1)]
    assert [each["step"] for each in ask("rows", simple, "--eval", "valid", "--row", found[0]["id"])["steps"]] == [3]


def test_a_long_answer_comes_in_parts_that_join_to_the_whole(simple):
    def joined(key, flag, following, *question):
        answers = [ask("rows", simple, *question)]
        while answers[-1][following] is not None:
            answers.append(ask("rows", simple, *question, flag, answers[-1][following]))
        return len(answers), [each for answer in answers for each in answer[key]]

    rows, steps = ask("rows", simple, "--step", 3)["rows"], ask("rows", simple, "--row", 5)["steps"]
    assert joined("rows", "--offset", "next_offset", "--step", 3, "--limit", 7) == (3, rows)
    assert joined("steps", "--from-step", "next_step", "--row", 5, "--limit", 2) == (3, steps)
    run, parts = run_of(simple), [{"next_step": 0}]
    while (first := parts[-1]["next_step"]) is not None:
        parts.append(rows_within(Budget(search_seconds=-1), run, row=5, from_step=first))
    assert (len(parts[1:]), [each for part in parts[1:] for each in part["steps"]]) == (5, steps)
    with pytest.raises(LimitError, match="lower --limit or --chars"):
        rows_within(Budget(characters=100), run, step=3)


def test_an_endless_run_is_searched_an_epoch_at_a_time(tmp_path, files):
    path = saved(tmp_path, {"sources": files, "epochs": "endless", "batch": {"max_rows": 10}})
    answer = ask("rows", path, "--row", 5, "--from-step", 700)
    assert (answer["searched"], answer["next_step"], [each["epoch"] for each in answer["steps"]]) == (
        [700, 770],
        770,
        [10],
    )
    assert 5 in [row["id"] for row in ask("rows", path, "--step", answer["steps"][0]["step"])["rows"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give one of --step N and --row"),
        (["--step", 1, "--row", 1], "give one of"),
        (["--step", 175], "step 175 is past the end of the run, which has 175 steps"),
        (["--step", -1], "--step: input should be greater than or equal to 0, and found -1"),
        (["--step", 0, "--rank", 2], "rank 2 is outside a world of 2"),
        (["--row", "web:700"], "source 'web' has no row 700; it has 700 rows"),
        (["--row", "wbe:1"], r"no source 'wbe'; it has \['web'\]"),
        (["--row", "valid:1"], "add --eval valid"),
        (["--row", 1, "--eval", "test"], "no evaluation set 'test'"),
        (["--row", 1, "--rank", 0], "--rank has no meaning with --row"),
    ],
)
def test_what_does_not_exist_gets_a_clear_message(simple, flags, message):
    with pytest.raises(UsageError, match=message):
        run_command("rows", simple, *flags)
