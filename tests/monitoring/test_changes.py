"""`plan`, `rows` and the status of a run with changes, beside what its loaders serve."""

import json
from collections import defaultdict

import pytest

import headrace
from tests.monitoring.support import ask, run_command, saved, served
from tests.monitoring.test_rows import places_in
from tests.support.data import random_lengths, write_tokens

LENGTHS = random_lengths(260)


@pytest.fixture
def job(tmp_path):
    old, gone = (write_tokens(tmp_path / f"{at}.parquet", LENGTHS[at : at + 100], at) for at in (0, 100))
    new = write_tokens(tmp_path / "new.parquet", LENGTHS[200:], 200)
    changes = [
        {"step": 3, "batch": {"max_tokens": 120}, "ranks": 3, "sources": {"web": {"exclude": list(range(10))}}},
        {"step": 6, "skip": 2},
        {"step": 9, "sources": {"web": {"path": [old, new]}, "code": {"path": new}}},
    ]
    keys = {"batch": {"max_tokens": 200}, "epochs": 2, "ranks": 2, "lr": "linear", "changes": changes}
    return {"sources": {"web": [old, gone]}, **keys}


def length_of(job):
    with headrace.Loader(job) as loader:
        return len(loader)


@pytest.mark.filterwarnings("ignore:`stratify` needs")
@pytest.mark.parametrize("stratify", [False, True])
def test_the_plan_lists_each_change_and_counts_what_is_served(job, tmp_path, stratify):
    job |= {"stratify": stratify}
    plan, steps = ask("plan", path := saved(tmp_path, job)), served(job, 1)[0]
    assert (plan["steps"], plan["rows"], plan["tokens"]) == (
        len(steps),
        *(sum(getattr(own, key) for own in steps) for key in ("rows", "tokens")),
    )
    assert plan["batches"] == 2 * 3 + 3 * (len(steps) - 3) and plan["largest_batch"]["step"] < 3
    lengths = [length_of(job | {"changes": job["changes"][:count]}) for count in range(4)]
    assert [(own["step"], own["steps_before"], own["steps"]) for own in plan["changes"]] == list(
        zip([3, 6, 9], lengths, lengths[1:])
    )
    unskipped = served(job | {"changes": job["changes"][:1]}, 1)[0]
    assert [own["skipped_rows"] for own in plan["changes"]] == [0, unskipped[6].rows + unskipped[7].rows, 0]
    assert plan["sources"][0]["skipped"] == {"excluded": 10, "removed": 100}
    assert "batch: {max_tokens: 120}, ranks: 3, sources: {web: {exclude: [0, 1, 2, 3, and 6 more]}}" in run_command(
        "plan", path
    )


def test_rows_agree_with_the_loaders_on_both_sides_of_each_change(job, tmp_path):
    path, early, late = saved(tmp_path, job), places_in(served(job, 2)), places_in(served(job, 3))
    places = [own for own in early if own[0] < 3] + [own for own in late if own[0] >= 3]
    for step in 2, 3, 6, 9, 30:
        found = [
            (step, own["batch"], own["rank"], own["source"], own["id"])
            for own in ask("rows", path, "--step", step)["rows"]
        ]
        assert sorted(found) == sorted(own for own in places if own[0] == step)
    for source, row in ("web", 5), ("web", 50), ("web", 150), ("web", 230), ("code", 7):
        found = [
            (own["step"], own["batch"], own["rank"], source, row)
            for own in ask("rows", path, "--row", f"{source}:{row}")["steps"]
        ]
        assert found == sorted(own for own in places if own[3:] == (source, row))


def test_excluded_removed_and_skipped_rows_are_shown_as_such(job, tmp_path):
    seen = served(job | {"changes": []}, 2)[0][1][0].row_ids.tolist()[0]
    job["changes"][0]["sources"]["web"]["exclude"] = [seen]
    path = saved(tmp_path, job)
    assert "It is excluded from step 3 on." in run_command("rows", path, "--row", f"web:{seen}")
    assert [own["step"] for own in ask("rows", path, "--row", f"web:{seen}")["steps"]] == [1]
    assert run_command("rows", path, "--step", 1).count("(excluded from step 3 on)") == 1
    assert "left out with its file from step 9 on" in run_command("rows", path, "--row", f"web:{100 + (seen == 100)}")
    skipped = served(job | {"changes": job["changes"][:1]}, 3)[0][7][0].row_ids.tolist()[0]
    assert "skipped by the change at step 6" in run_command("rows", path, "--row", f"web:{skipped}")
    assert all(own["epoch"] == 1 for own in ask("rows", path, "--row", f"web:{skipped}")["steps"])
    assert "It begins with the change `skip: 2`, which passes over" in run_command("rows", path, "--step", 6)
    job["changes"][0]["step"] = 0
    assert ask("rows", saved(tmp_path, job), "--row", f"web:{seen}")["row"]["skipped"] == "excluded"


@pytest.mark.parametrize("first", [{"chunk": 16}, {}])
def test_a_document_is_followed_through_a_change_of_chunk(job, tmp_path, first):
    job |= {"sources": {"web": {"path": job["sources"]["web"], **first}}, "epochs": 1, "ranks": 1}
    path, steps_of = (
        saved(tmp_path, job | {"changes": [{"step": 9, "sources": {"web": {"chunk": 50}}}]}),
        defaultdict(set),
    )
    for step in range(ask("plan", path)["steps"]):
        for row in ask("rows", path, "--step", step, "--chars", 0)["rows"]:
            for part in row.get("documents", [row]):
                steps_of[part["id"]].add(step)
    assert len(steps_of) == 200
    for document in range(0, 200, 13):
        assert {own["step"] for own in ask("rows", path, "--document", document)["steps"]} == steps_of[document]
    assert "At step 9 `chunk` changes" in run_command("rows", path, "--row", 3)


def test_a_finished_run_is_inspected_from_its_job_and_state(job, address, tmp_path):
    whole, changes = dict(job), {own["step"]: own for own in job.pop("changes")}
    del job["ranks"]
    with headrace.Loader(job, server=address, rank=0, world_size=2) as loader:
        for _ in loader:
            if change := changes.get(loader.position):
                loader.change(**{key: value for key, value in change.items() if key != "step"})
        (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    server = ["--server", address] if address else []
    for question in ["plan"], ["rows", "--step", 10], ["rows", "--row", "web:4"]:
        expected = ask(question[0], saved(tmp_path, whole), *question[1:], *server)
        found = ask(question[0], saved(tmp_path, job), *question[1:], "--state", state, *server)
        assert found | {"fingerprint": ""} == expected | {"fingerprint": ""}
    with pytest.raises(headrace.StateError, match="`seed`"):
        ask("plan", saved(tmp_path, job | {"seed": 5}), "--state", state, *server)
    with pytest.raises(headrace.UsageError, match="began with 2"):
        ask("plan", saved(tmp_path, job), "--state", state, "--ranks", 3, *server)


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "cannot read"), (b"PK\x03\x04\x80", "not JSON"), (b"[1]", "a state holds")]
)
def test_a_file_that_is_no_state_is_refused(job, tmp_path, content, reason):
    content and (tmp_path / "state").write_bytes(content)
    with pytest.raises(headrace.StateError, match=reason):
        ask("plan", saved(tmp_path, job), "--state", tmp_path / "state")


@pytest.mark.parametrize("mix", [{"mix": "weighted"}, {"steps": None, "epochs": 1}])
def test_the_status_lists_the_changes_and_asks_for_the_mixture_in_force(simulated, mix):
    change = {"step": 100, "ranks": 3, "sources": {"code": {"path": simulated.path}}}
    (trainer,) = simulated.world(1, changes=[change], stratify=True, **mix)
    for step, share in (100, 0), (101, 0.5):
        simulated.report(trainer, step)
        job = simulated.job()
        assert [own["asked"] for own in job["sources"]] == pytest.approx([1 - share, share], abs=0.05)
        assert [own["step"] for own in job["changes"]] == [100] and 0.5 < job["balance"] <= 1
