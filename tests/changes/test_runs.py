"""What each kind of change does to a run, and to the states that it saves."""

import json
from pathlib import Path

import pytest

import headrace
from headrace.errors import DataError, JobError, StateError
from tests.changes.support import Files, opened, servings
from tests.support.byte_tokens import byte_tokenizer, text_source
from tests.support.data import bytes_of, random_lengths, row_ids, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")


@pytest.fixture
def job(tmp_path):
    for part in range(3):
        write_tokens(
            tmp_path / f"web/{part}.parquet", random_lengths(60, 20, part), first_row=60 * part, vocabulary=200
        )
    return {"sources": {"web": {"path": str(tmp_path / "web")}}, "loss": "causal", "batch": {"max_tokens": 64}}


def steps_of(job, *changes, state=None, **options):
    with headrace.Loader(job | {"changes": list(changes)}, state=state, **options) as loader:
        return list(loader)


def state_of(job, step, *changes, **options):
    with headrace.Loader(job | {"changes": list(changes)}, **options) as loader:
        return loader.state_dict(step)


def ids_of(steps):
    return sorted(row for step in steps for row in row_ids(step))


def web(step, **keys):
    return {"step": step, "sources": {"web": keys}}


def closing_tokenizer():
    """It ends each row with a token, and so cuts long rows itself."""
    tokenizer, processors = byte_tokenizer(), pytest.importorskip("tokenizers").processors
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 256)])
    return tokenizer


@pytest.mark.parametrize("mode", ["shuffled", "together", "weighted"])
def test_a_skip_leaves_the_later_steps_as_they_were(job, mode):
    job["sources"]["code"] = job["sources"]["web"]
    job |= {"mix": mode, "steps": 120, "stratify": True, "ranks": 2}
    plain, skipped = (steps_of(job, *own) for own in ([], [{"step": 5, "skip": 40}, {"step": 9, "skip": 2}]))
    assert len(skipped) == 120
    assert list(map(row_ids, skipped[:78])) == list(map(row_ids, plain[:5] + plain[45:49] + plain[51:]))


def test_accumulate_alone_regroups_the_same_batches(job):
    plain, changed = steps_of(job), steps_of(job, {"step": 4, "accumulate": 3})
    assert [len(step) for step in changed[3:6]] == [1, 3, 3]
    assert [row for step in changed for row in row_ids(step)] == [row for step in plain for row in row_ids(step)]


def test_the_rest_of_the_rates_curve_is_stretched(job):
    job |= {"lr": "linear"}
    plain, changed = ([own.lr_factor for own in steps_of(job, *each)] for each in ([], [{"step": 9, "accumulate": 2}]))
    left = len(changed) - 9
    assert changed[:10] == plain[:10] and len(changed) < len(plain)
    assert changed[9:] == pytest.approx([plain[9] * (left - step) / left for step in range(left)])


def test_each_step_is_padded_by_its_own_settings(job, address):
    changes = {"step": 3, "batch": {"pad_multiple": 16}}, {"step": 6, "batch": {"layout": "packed"}}
    steps = steps_of(job, *changes, server=address)
    assert list(map(bytes_of, steps[:3])) == list(map(bytes_of, steps_of(job)[:3]))
    assert ["cu_seq_lens_q" in step[0] for step in steps] == [False] * 6 + [True] * (len(steps) - 6)
    assert {step[0]["input_ids"].shape[1] % 16 for step in steps[3:]} == {0}
    assert ids_of(steps) == list(range(180))


def test_a_longer_chunk_joins_what_the_pass_has_left(tmp_path):
    path = Files(tmp_path).write("web.parquet", [25] * 40)
    job = {"sources": {"web": {"path": path, "chunk": 10}}, "batch": {"max_tokens": 40}, "epochs": 2}
    run = opened(job | {"changes": [web(5, chunk=40)]})
    served = servings(run, 0, run.train.schedule.length)
    assert [len(own.tokens) for own in served] == [10] * 20 + [40] * 45
    for passes in 0, 1:
        assert sorted(t for own in served if own.earlier_passes == passes for t in own.tokens) == list(range(2, 1002))


def test_masks_are_drawn_by_the_pass_whatever_changed(job, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["[MASK]"])
    (tmp_path / "bytes").mkdir()
    tokenizer.save(str(tmp_path / "bytes/tokenizer.json"))
    job["sources"]["web"]["tokenizer"] = str(tmp_path / "bytes")
    job |= {"loss": "masked", "epochs": 2}

    def labels(steps):
        rows = ((step.epoch, *own) for step in steps for own in zip(row_ids(step), step[0]["labels"], strict=True))
        return {(epoch, row): own[own >= 0].tolist() for epoch, row, own in rows}

    assert labels(steps_of(job, {"step": 7, "batch": {"max_tokens": 128}})) == labels(steps_of(job))


def test_evaluation_takes_smaller_batches_if_its_rows_fit_them(job, tmp_path):
    job["eval"] = {
        "short": write_tokens(tmp_path / "a.parquet", [8] * 8),
        "long": write_tokens(tmp_path / "b.parquet", [60]),
    }
    with headrace.Loader(job | {"changes": [{"step": 3, "batch": {"max_tokens": 32}}]}) as loader:
        assert [list(map(row_ids, loader.eval(name))) for name in job["eval"]] == [[[0, 1, 2, 3], [4, 5, 6, 7]], [[0]]]


def test_a_rotation_goes_on_from_its_shard(job, tmp_path):
    paths = [str(tmp_path / f"web/{part}.parquet") for part in range(3)]
    job |= {"sources": {"web": {"path": paths[:2], "rotate": True}}, "epochs": 6}
    third = next(step.index for step in steps_of(job) if step.epoch == 2)
    steps = steps_of(job, web(third + 1, path=paths))
    shards = [ids_of(step for step in steps if step.epoch == epoch) for epoch in range(6)]
    assert shards == [list(range(60 * own, 60 * own + 60)) for own in (0, 1, 0, 1, 2, 0)]


@pytest.mark.parametrize("recut", [{}, {"max_length": 9, "too_long": "truncate"}])
def test_a_file_that_returns_is_served_from_the_next_pass(job, tmp_path, recut):
    changes = web(9, path=str(tmp_path / "web/[12].parquet")), web(10, path=str(tmp_path / "web"), **recut)
    steps = steps_of(job | {"epochs": 2}, *changes)
    assert min(ids_of(step for step in steps[9:] if step.epoch == 0)) >= 60
    assert ids_of(step for step in steps if step.epoch == 1) == list(range(180))


@pytest.mark.parametrize("fate", ["deleted", "damaged"])
def test_a_run_goes_on_without_a_shard_that_it_has_lost(job, tmp_path, address, fate):
    before, state = steps_of(job, server=address)[:8], state_of(job, 8, server=address)
    change, lost = web(8, path=str(tmp_path / "web/[02].parquet")), tmp_path / "web/1.parquet"
    lost.unlink() if fate == "deleted" else lost.write_text("no table")
    after = steps_of(job, change, state=state, server=address)
    assert ids_of(after) == sorted({*range(60), *range(120, 180)} - set(ids_of(before)))
    later = state_of(job, 12, change, state=state, server=address)
    assert list(map(bytes_of, steps_of(job, change, state=later, server=address))) == list(map(bytes_of, after[4:]))


def test_without_the_cache_a_lost_shard_is_missed(job, tmp_path, monkeypatch):
    state = state_of(job, 8)
    (tmp_path / "web/1.parquet").unlink()
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "empty"))
    with pytest.raises(StateError, match="other data"):
        steps_of(job, web(8, path=str(tmp_path / "web/[02].parquet")), state=state)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_folder_gains_a_shard(job, tmp_path, monkeypatch, is_named):
    before, state = steps_of(job)[:8], state_of(job, 8)
    new = write_tokens(tmp_path / "web/00.parquet", [5] * 20, first_row=180, vocabulary=200)
    if is_named:  # the job alone then says when it joins
        monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "empty"))
    after = steps_of(job, web(8, path=[str(Path(new).parent), new][: 1 + is_named]), state=state)
    assert ids_of(before + after) == list(range(200))
    firsts = {row: int(own[0]) for step in after for row, own in zip(row_ids(step), step[0]["input_ids"], strict=True)}
    assert firsts == {row: row * 7919 % 199 + 1 for row in firsts}


EARLY, LATE = {"step": 3, "accumulate": 2}, web(6, exclude=[4])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ([EARLY], None),
        ([EARLY, LATE, LATE | {"step": 9}], None),
        ([EARLY, {"step": 6, "skip": 2}], None),
        ([EARLY, LATE | {"step": 5}], "step 5 lies in the past"),
        ([LATE], "after a change at step 3, which the job lacks"),
        ([EARLY | {"accumulate": 3}, LATE], "step 3 was another"),
        ([EARLY | web(3, exclude=[1])], "step 3 was another"),
    ],
)
def test_a_state_loads_under_other_changes_only_from_its_step_on(job, changes, reason):
    state = state_of(job, 6, EARLY, LATE)
    if reason:
        with pytest.raises(StateError, match=reason):
            steps_of(job, *changes, state=state)
    else:
        assert list(map(bytes_of, steps_of(job, *changes, state=state))) == list(
            map(bytes_of, steps_of(job, *changes)[6:])
        )


def test_a_state_is_tied_to_the_stages_that_a_skip_passed_over(job):
    def ramped(step):
        return job | {"ramp": {"of": "accumulate", "unit": "steps", "stages": {0: 1, step: 2}}}

    skip = {"step": 2, "skip": 8}
    state = state_of(ramped(6), 4, skip)
    with pytest.raises(StateError, match="step 2 was another"):
        steps_of(ramped(8), skip, state=state)
    assert steps_of(ramped(14), skip, state=state_of(ramped(12), 4, skip))


def test_a_state_is_tied_to_the_data_of_a_source_that_joined(job, tmp_path):
    change = {"step": 2, "sources": {"math": write_tokens(tmp_path / "math.parquet", [5] * 9)}}
    early, late = state_of(job, 2, change), state_of(job, 3, change)
    write_tokens(tmp_path / "math.parquet", [6] * 9)
    assert steps_of(job, change, state=early)
    with pytest.raises(StateError, match="source 'math' holds other data"):
        steps_of(job, change, state=late)


@pytest.mark.slow
def test_a_hundred_changes_leave_the_state_small(job):
    changes = [web(step, exclude=list(range(step))) | {"batch": {"max_tokens": 64 + step}} for step in range(1, 101)]
    assert len(json.dumps(state_of(job | {"steps": 200}, 150, *changes))) < 8_000


@pytest.mark.parametrize(
    ("change", "error", "reason"),
    [
        ({"step": 500, "skip": 1}, JobError, "past the end of the run, which has 3. steps"),
        ({"step": 5, "skip": 500}, JobError, "skips 500 steps, and the run has only"),
        (web(5, exclude=[180]), JobError, "step 5: source 'web': `exclude` names 180, and it has 180 rows"),
        (web(5, exclude=list(range(180))), JobError, "no row would be left"),
        ({"step": 5, "batch": {"max_tokens": 8}}, DataError, "step 5: source 'web'.*set `too_long`"),
    ],
)
def test_what_only_the_data_shows_is_refused_at_the_start(job, change, error, reason):
    with pytest.raises(error, match=reason):
        steps_of(job, change)


def test_files_with_other_columns_cannot_join(job, tmp_path):
    other = write_tokens(tmp_path / "other.parquet", [5], score=[0.5])
    with pytest.raises(DataError, match=r"other\.parquet gives the columns .*'score'"):
        steps_of(job, web(5, path=[job["sources"]["web"]["path"], other]))


def test_new_files_have_their_share_held_out(job, tmp_path):
    job["sources"]["web"]["holdout"] = {"valid": 0.2}
    copy = write_tokens(tmp_path / "copy.parquet", random_lengths(60, 20, 0), vocabulary=200)
    few = write_tokens(tmp_path / "few.parquet", [5], first_row=999, vocabulary=200)
    paths, kept = [job["sources"]["web"]["path"], copy, few], ids_of(steps_of(job))
    served = ids_of(steps_of(job, web(4, path=paths[:2]), web(5, path=paths)))
    assert [row for row in served if row < 240] == kept + [180 + row for row in kept if row < 60]


def test_held_out_rows_stay_out_when_chunks_drop_a_column(tmp_path):
    path = write_tokens(tmp_path / "a.parquet", [1] * 100, vocabulary=10**6, score=list(range(100)))
    job = {"sources": {"web": {"path": path, "holdout": {"valid": 0.3}}}, "batch": {"max_tokens": 8}}

    def tokens(steps):
        return sorted(token for step in steps for token in step[0]["input_ids"].ravel().tolist())

    assert tokens(steps_of(job, web(2, chunk=1))) == tokens(steps_of(job))


def test_held_out_rows_stay_out_when_the_tokenizer_cuts_them_anew(job, tmp_path):
    rows = [{"text": f"{row:03}" * 9} for row in range(90)]
    source = text_source(tmp_path, rows, {"input_ids": {"text": "text"}}, closing_tokenizer())
    job["sources"]["web"] = source | {"max_length": 8, "too_long": "truncate", "holdout": {"valid": 0.3}}
    steps = steps_of(job, web(2, max_length=16))
    assert ids_of(steps) == ids_of(steps_of(job)) and steps[-1][0]["input_ids"].shape[1] == 16


def test_rows_in_memory_that_are_processed_can_change(job):
    rows = [{"input_ids": [1] * length} for length in random_lengths(50, 20)]
    job["sources"]["web"] = {"data": rows, "process": lambda row, rng: {"input_ids": row["input_ids"] + 1}}
    before = ids_of(steps_of(job)[:3])
    steps = steps_of(job, web(3, exclude=[0, 1, 2]) | {"batch": {"max_tokens": 32}})
    assert ids_of(steps) == sorted({*before, *range(3, 50)})
    assert {int(step[0]["input_ids"].max()) for step in steps} == {2}


def test_a_tokenizer_that_cuts_rows_follows_max_length(job, tmp_path):
    source = text_source(tmp_path, [{"text": "x" * 40}] * 30, {"input_ids": {"text": "text"}}, closing_tokenizer())
    job["sources"]["web"] = source | {"max_length": 8, "too_long": "truncate"}
    steps = steps_of(job, web(2, max_length=32))
    assert [step[0]["input_ids"].shape[1] for step in steps] == [8] * 2 + [32] * (len(steps) - 2)
    assert ids_of(steps) == list(range(30)) and all((step[0]["input_ids"][:, -1] == 256).all() for step in steps)


@pytest.mark.parametrize(("rows", "sizes"), [(25, [40, 40, 40, 25, 25]), (70, [40, 40, 40])])
def test_only_the_remainder_of_what_is_left_is_dropped(job, rows, sizes):
    job["batch"] = {"max_rows": 40, "drop_remainder": True}
    steps = steps_of(job, {"step": 3, "batch": {"max_rows": rows}})
    assert [step.rows for step in steps] == sizes and len(set(ids_of(steps))) == sum(sizes)
