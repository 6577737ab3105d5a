import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from tests.support.data import bytes_of, random_lengths, row_ids, write_tokens

LENGTHS = random_lengths(120)


@pytest.fixture
def job(tmp_path):
    source = write_tokens(tmp_path / "data/rows.parquet", LENGTHS)
    return {"sources": {"web": {"path": source}}, "batch": {"max_tokens": 200}, "epochs": 2, "accumulate": 2}


def rows_by_step(job, address, world, state=None):
    ranks = []
    for rank in range(world):
        with headrace.Loader(job, server=address, rank=rank, world_size=world, state=state) as loader:
            ranks.append([row_ids(step) for step in loader])
    return [sorted(row for rows in step for row in rows) for step in zip(*ranks, strict=True)]


def state_at(job, step, address=None, world=2):
    with headrace.Loader(job, server=address, rank=0, world_size=world) as loader:
        return loader.state_dict(step)


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.slow
def test_resuming_at_every_step_gives_the_same_rows_on_any_world_size(job, address, world):
    whole = rows_by_step(job, address, 2)
    for step in range(len(whole) + 1):
        state = state_at(job, step, address)
        with headrace.Loader(job, server=address, rank=0, world_size=world) as loader:
            loader.load_state_dict(state)
            again = loader.state_dict()
        assert again == state
        assert rows_by_step(job, address, world, again) == whole[step:]


def test_loading_in_the_middle_of_a_loop_rolls_it_back(job, address):
    with headrace.Loader(job, server=address) as loader:
        seen = []
        for step in loader:
            seen.append(bytes_of(step))
            if len(seen) == 5:
                loader.load_state_dict(loader.state_dict(2))
        assert seen[5:8] == seen[2:5] and len(seen) == len(loader) + 3


def test_moved_and_rewritten_data_is_accepted(job, address, tmp_path):
    state, rest = state_at(job, 3, address), rows_by_step(job, address, 2)[3:]
    table = pq.read_table(tmp_path / "data/rows.parquet").cast(pa.schema({"input_ids": pa.large_list(pa.int64())}))
    shutil.rmtree(tmp_path / "data")
    pq.write_table(table[:50], tmp_path / "0.parquet")
    pq.write_table(table[50:], tmp_path / "1.parquet", row_group_size=7)
    assert rows_by_step(job | {"sources": {"web": str(tmp_path)}}, address, 2, state) == rest


def test_changed_data_is_refused_by_source_and_leaves_the_loader_usable(job, address, tmp_path):
    state = state_at(job, 3, address)
    write_tokens(tmp_path / "data/rows.parquet", LENGTHS, first_row=1)
    with headrace.Loader(job, server=address) as loader:
        with pytest.raises(headrace.StateError, match="source 'web' holds other data"):
            loader.load_state_dict(state)
        assert next(iter(loader)).index == 0


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"seed": 1}, "`seed` was unset .* is 1 now"),
        ({"ranks": 4}, "`ranks` was 2 .* is 4 now"),
        ({"accumulate": 1}, "`accumulate` was 2 .* is 1 now"),
        ({"batch": {"max_tokens": 300}}, "`batch.max_tokens` of source 'web' was 200 .* is 300 now"),
        ({"shuffle": False}, "`shuffle`"),
        ({"curriculum": 1}, "`curriculum`"),
        ({"loss": "causal"}, "`loss` of source 'web'"),
        ({"accumulate": 1, "ramp": {"of": "accumulate", "unit": "steps", "stages": {0: 2, 2: 3}}}, "`accumulate`"),
        ({"epochs": None, "steps": 2}, "at step 3, and the run now has only 2"),
    ],
)
def test_a_changed_past_is_refused_by_key(job, address, change, key):
    with pytest.raises(headrace.StateError, match=key):
        rows_by_step(job | change, address, 2, state_at(job, 3, address))


@pytest.mark.parametrize(
    "change",
    [
        {"name": "second-try", "lr": {"schedule": "cosine"}},
        {"epochs": 5},
        {"epochs": None, "steps": 30},
        {"ranks": 2},
        {"accumulate": 1, "ramp": {"of": "accumulate", "unit": "steps", "stages": {0: 2, 3: 4}}},
    ],
)
def test_the_future_may_change(job, address, change):
    changed = job | change | {"eval": {"valid": job["sources"]["web"]}}
    whole = rows_by_step(changed, address, 2)
    assert whole[:3] == rows_by_step(job, address, 2)[:3]
    assert rows_by_step(changed, address, 2, state_at(job, 3, address)) == whole[3:]


def test_a_weighted_run_takes_a_new_source_with_no_weight_in_the_past(job, tmp_path):
    job |= {"epochs": None, "steps": 20, "mix": "weighted"}
    extra = {"path": write_tokens(tmp_path / "new.parquet", LENGTHS), "weight": {0: 0, 5: 1}}
    later = job | {"sources": {"new": extra, **job["sources"]}}
    assert rows_by_step(later, None, 2)[:5] == rows_by_step(job, None, 2)[:5]
    assert rows_by_step(later, None, 2, state_at(job, 5)) == rows_by_step(later, None, 2)[5:]
    with pytest.raises(headrace.StateError, match=r"saved with the sources \['web'\]"):
        rows_by_step(later, None, 2, state_at(job, 6))


@pytest.mark.parametrize(
    "damage",
    [
        {"step": -1},
        {"step": 1.5},
        {"step": True},
        {"identity": None},
        {"identity": "{"},
        {"version": 0},
        {"version": 2},
    ],
)
def test_a_damaged_or_newer_state_is_refused(job, address, damage):
    with pytest.raises(headrace.HeadraceError, match="state"):
        rows_by_step(job, address, 2, state_at(job, 3, address) | damage)


def test_a_ramp_may_be_added_if_it_has_not_moved_yet(job):
    plain, ramped = job | {"batch": {"max_rows": 10}}, job | {"batch": {}, "ramp": {"stages": {0: 10, 1: 20}}}
    assert rows_by_step(ramped, None, 2, state_at(plain, 3)) == rows_by_step(ramped, None, 2)[3:]
    with pytest.raises(headrace.StateError, match=r"`batch.max_rows` of source 'web' was 10 .* 20 from epoch 1 now"):
        rows_by_step(ramped, None, 2, state_at(plain, 4))


def test_the_limit_of_a_column_that_is_not_measured_is_part_of_the_past(tmp_path):
    path = write_tokens(tmp_path / "rows.parquet", [3, 4], extra=[[1] * 9] * 2)

    def job_with(limit):
        columns = {"input_ids": None, "extra": {"max_length": limit}}
        source = {"path": path, "columns": columns, "length": "input_ids", "too_long": "truncate"}
        return {"sources": {"web": source}, "batch": {"max_rows": 1}}

    with pytest.raises(headrace.StateError, match=r"`columns.extra.max_length` of source 'web' was 8"):
        rows_by_step(job_with(2), None, 2, state_at(job_with(8), 1))
