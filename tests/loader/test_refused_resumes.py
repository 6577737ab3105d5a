"""What a resume says when the job or its files differ: the entry of `changes` to paste, or that the rate jumps."""

import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import headrace
from tests.support.data import random_lengths, write_tokens

pytestmark = pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")

LENGTHS, STEP = random_lengths(150), 4
A, B, NEW = range(60), range(60, 120), range(120, 150)


@pytest.fixture
def job(tmp_path):
    write_tokens(tmp_path / "data/b.parquet", LENGTHS[:60])
    write_tokens(tmp_path / "data/c.parquet", LENGTHS[60:120], 60)
    return {"sources": {"web": {"path": str(tmp_path / "data")}}, "batch": {"max_tokens": 200}}


def write_new(path):
    return write_tokens(path, LENGTHS[120:], 120)


def with_source(job, **keys):
    return job | {"sources": job["sources"] | {"web": job["sources"]["web"] | keys}}


def batches_of(steps):
    return [batch for step in steps for batch in step if not batch.is_dummy]


def begin(job, address=None):
    with headrace.Loader(job, server=address) as loader:
        return batches_of(step for _, step in zip(range(STEP), loader)), loader.state_dict()


def refusal(job, state, address=None):
    with pytest.raises(headrace.StateError) as raised, headrace.Loader(job, server=address, state=state) as loader:
        len(loader)
    return str(raised.value)


def resume_pasted(job, message, state, folder, address=None):
    (path := folder / "job.yaml").write_text(
        yaml.safe_dump(job, sort_keys=False) + message[message.index("\nchanges:\n") :]
    )
    with headrace.Loader(path, server=address, state=state) as loader:
        return batches_of(loader), loader.job.at()


def rows_in(batches, source="web"):
    return Counter(row for batch in batches if batch.source == source for row in batch.row_ids.tolist())


BUCKETS = {"buckets": [{"length": 30, "rows": 4}, {"length": 60, "rows": 2}]}


@pytest.mark.parametrize(
    ("first", "edit", "own", "undo"),
    [
        ({}, {"batch": {"max_tokens": 100}, "accumulate": 2}, {}, "set `batch.max_tokens` back to 200; set `accum"),
        ({}, {"batch": {"max_rows": 4}}, {}, "remove `batch.max_rows`"),
        ({}, {"batch": BUCKETS}, {}, "remove `batch.buckets`"),
        ({"batch": BUCKETS}, {"batch": {"max_tokens": 90, "pad_multiple": 2}}, {}, "set `batch.buckets` back"),
        ({}, {"ranks": 2}, {}, "set `ranks` back to 1"),
        ({}, {}, {"batch": {"max_tokens": 100}}, "`sources.web.batch.max_tokens`"),
        ({}, {}, {"max_length": 64}, "remove `sources.web.max_length`"),
    ],
)
def test_pasting_the_entry_gives_the_edited_settings(job, tmp_path, first, edit, own, undo):
    job |= first
    (before, state), edited = begin(job), headrace.Job.load(with_source(job | edit, **own))
    message = refusal(edited, state)
    after, now = resume_pasted(job, message, state, tmp_path)
    assert undo in message and rows_in(before + after) == Counter([*A, *B])

    def settings(each):
        source = each.sources["web"]
        return dict(each.batch_of(source)), each.accumulate, each.ranks, source.max_length

    assert settings(now) == settings(edited)


def test_batches_that_are_too_small_for_the_longest_row(job, tmp_path):
    before, state = begin(job)
    edited = with_source(job | {"batch": {"max_tokens": 40}}, too_long="split")
    after, _ = resume_pasted(job, refusal(edited, state), state, tmp_path)
    assert sum(batch.tokens for batch in before + after) == sum(LENGTHS[:120])


def test_a_longer_chunk(job, tmp_path):
    before, state = begin(job := with_source(job, chunk=16))
    after, _ = resume_pasted(job, refusal(with_source(job, chunk=50), state), state, tmp_path)
    assert max(batch["input_ids"].shape[1] for batch in after) == 50
    assert sum(batch.tokens for batch in before + after) == sum(LENGTHS[:120])


@pytest.mark.parametrize("pattern", ["data", "data/*.parquet"])
def test_a_new_shard_under_the_same_path(job, address, tmp_path, pattern, cache_folder):
    before, state = begin(job := with_source(job, path=str(tmp_path / pattern)), address)
    write_new(tmp_path / "data/a.parquet")  # it sorts first, and still gets the last ids
    message = refusal(job, state, address)
    shutil.rmtree(cache_folder)
    after, _ = resume_pasted(job, message, state, tmp_path, address)
    assert "First" not in message and rows_in(before + after) == Counter([*A, *B, *NEW])


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_a_second_folder(job, tmp_path, cache_folder, keeps_cache):
    before, state = begin(job)
    paths = [str(tmp_path / "data"), str(Path(write_new(tmp_path / "more/a.parquet")).parent)]
    keeps_cache or shutil.rmtree(cache_folder)
    message = refusal(with_source(job, path=paths), state)
    after, now = resume_pasted(job, message, state, tmp_path)
    assert "put `sources.web.path`" in message and now.sources["web"].path == paths
    assert rows_in(before + after) == Counter([*A, *B, *NEW])


@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_removed_file(job, address, tmp_path, is_deleted):
    before, state = begin(job, address)
    if is_deleted:
        (tmp_path / "data/b.parquet").unlink()
    message = refusal(job if is_deleted else with_source(job, path=str(tmp_path / "data/c.parquet")), state, address)
    after, _ = resume_pasted(job, message, state, tmp_path, address)
    assert "b.parquet readable" in message and rows_in(after) == Counter(B) - rows_in(before)


def test_rows_removed_from_a_file(job, tmp_path):
    (before, state), path = begin(job), tmp_path / "data/c.parquet"
    table = pq.read_table(path)
    pq.write_table(table.take([row for row in range(60) if row not in (0, 7, 8, 59)]), path)
    message = refusal(job, state)
    assert f"restore {path}" in message and "exclude: [60, 67, 68, 119]" in message
    pq.write_table(table, path)
    after, _ = resume_pasted(job, message, state, tmp_path)
    assert rows_in(after) == Counter([*A, *B]) - rows_in(before) - Counter([60, 67, 68, 119])


def test_a_second_source_beside_one_that_had_no_name(job, address, tmp_path):
    before, state = begin(job := job | {"sources": str(tmp_path / "data")}, address)
    sources = {"web": job["sources"], "no": {"path": write_new(tmp_path / "odd: #name.parquet"), "max_length": 64}}
    message = refusal(job | {"sources": sources}, state, address)
    after, _ = resume_pasted(job, message, state, tmp_path, address)
    assert "call source 'web' 'train' again; take source 'no' out of `sources`" in message
    assert (rows_in(before + after, "train"), rows_in(after, "no")) == (Counter([*A, *B]), Counter(range(30)))


def test_another_mixture(job, tmp_path):
    code = {"path": write_new(tmp_path / "code.parquet")}
    job |= {"mix": "weighted", "steps": 40, "sources": job["sources"] | {"code": code}}
    _, state = begin(job)
    edited = job | {
        "sources": {"web": job["sources"]["web"] | {"weight": 3}, "math": {"path": code["path"], "weight": 9}}
    }
    edited["sources"]["math"]["path"] = write_tokens(tmp_path / "math.parquet", LENGTHS, 500)
    after, now = resume_pasted(job, refusal(edited, state), state, tmp_path)
    assert {name: own.weight[0] for name, own in now.sources.items()} == {"web": 3, "code": 0, "math": 9}
    assert {batch.source for batch in after} == {"web", "math"}


def test_no_entry_is_offered_for_what_cannot_change(job, tmp_path):
    _, state = begin(job)
    assert "changes:" not in refusal(job | {"seed": 1}, state)
    assert "remove `seed`, which cannot change" in refusal(job | {"seed": 1, "accumulate": 2}, state)
    write_tokens(tmp_path / "data/c.parquet", LENGTHS[60:119], 7)
    assert "changes:" not in refusal(job, state)


def factors(job, step, edit, address=None):
    with headrace.Loader(job, server=address) as loader:
        state, before = loader.state_dict(step), loader.lr_factor(step)
    with headrace.Loader(job | edit, server=address, state=state) as loader:
        return before, loader.lr_factor(step)


@pytest.mark.parametrize(
    ("lr", "step", "edit"),
    [
        ({"schedule": "cosine"}, 97, {"steps": 200}),
        ({"schedule": "cosine", "warmup_ratio": 0.1}, 20, {"steps": 1000}),
    ],
)
def test_a_longer_run_warns_with_both_factors_and_a_remedy_that_works(job, address, lr, step, edit):
    job |= {"steps": 100, "lr": lr}
    with pytest.warns(headrace.HeadraceWarning, match="set `lr.steps: 100`") as caught:
        before, after = factors(job, step, edit, address)
    assert f"was {before:.3g} when the state was saved, and is {after:.3g} now" in str(caught[0].message)
    assert factors(job, step, edit | {"lr": lr | {"steps": 100}}, address) == (before, before)


def test_the_rate_may_move_by_a_tenth_of_its_peak(job):
    job |= {"steps": 100, "lr": "linear"}
    assert factors(job, 50, {"steps": 124}) == pytest.approx((0.5, 74 / 124))
    assert factors(job, 50, {"changes": [{"step": 50, "accumulate": 2}]}) == (0.5, 0.5)
    with pytest.warns(headrace.HeadraceWarning, match="ignores the warm-up"):  # any other warning is still an error
        assert factors(job | {"lr": {"schedule": "constant", "warmup_steps": 90}}, 50, {}) == (1, 1)
    for edit, remedy in ({"steps": 126}, "lr.steps"), ({"lr": "constant"}, "restore `lr`"):
        with pytest.warns(headrace.HeadraceWarning, match=remedy):
            factors(job, 50, edit)


def test_the_factor_after_a_change_is_that_of_the_stretched_curve(job):
    job |= {"epochs": 2, "lr": "linear", "changes": [{"step": 5, "batch": {"max_tokens": 100}}]}
    factors(job, 50, {})
    with pytest.warns(headrace.HeadraceWarning, match="restore the length") as caught:
        before, _ = factors(job, 50, {"epochs": 5})
    assert f"was {before:.3g} when" in str(caught[0].message)
