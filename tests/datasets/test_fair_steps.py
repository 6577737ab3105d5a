"""`stratify` and `shapes`, from files to tensors."""

import re

import numpy as np
import pytest
import torch

import headrace
from headrace.errors import DataError, HeadraceWarning, JobError, StateError, UsageError
from tests.monitoring.support import ask, saved, served
from tests.support.data import bytes_of, random_lengths, tokens_of, write_tokens

LENGTHS = {"web": np.random.default_rng(0).lognormal(3, 0.7, 900).astype(int).clip(2, 120), "code": random_lengths(300)}
FAIR = {"stratify": True, "ranks": 4, "loss": "causal", "batch": {"max_tokens": 512}}
SHAPES = {"loss": "causal", "batch": {"max_tokens": 512, "shapes": 6}}


@pytest.fixture
def sources(tmp_path):
    return {name: {"path": write_tokens(tmp_path / f"{name}.parquet", own)} for name, own in LENGTHS.items()}


def rows_in(batches):
    return sorted((batch.source, row) for batch in batches for row in batch.row_ids.tolist())


@pytest.mark.parametrize("batch", [{}, {"shapes": 6}, {"layout": "packed"}])
@pytest.mark.parametrize("world_size", [4, 3])
def test_each_row_comes_once_with_its_tokens_and_an_exact_weight(sources, batch, world_size):
    by_rank = served(FAIR | {"sources": sources, "batch": FAIR["batch"] | batch}, world_size)
    steps = [[batch for own in step for batch in own] for step in zip(*by_rank, strict=True)]
    assert rows_in(batch for step in steps for batch in step) == sorted(
        (name, row) for name, own in LENGTHS.items() for row in range(len(own))
    )
    assert all({batch.source for batch in step} == set(LENGTHS) for step in steps[:-1])
    for step in steps:
        targets = [0 if batch.is_dummy else int((batch["labels"][:, 1:] != -100).sum()) for batch in step]
        assert [batch.weight for batch in step] == pytest.approx([world_size * own / sum(targets) for own in targets])
        for batch in step:
            wanted = [token for row in batch.row_ids for token in tokens_of(row, LENGTHS[batch.source][row])]
            assert batch.is_dummy or batch["input_ids"][batch["input_ids"] > 0].tolist() == wanted


def test_a_round_has_the_same_keys_on_every_rank(tmp_path, sources):
    sources["scored"] = {"path": write_tokens(tmp_path / "s.parquet", random_lengths(300), score=[0.5] * 300)}
    rounds = [turn for step in zip(*served(FAIR | {"sources": sources}, 4)) for turn in zip(*step)]
    assert all(len({frozenset(batch) for batch in turn}) == 1 for turn in rounds)
    assert {"scored"} in (found := [{batch.source for batch in turn} for turn in rounds]) and {"web", "code"} in found


@pytest.mark.parametrize("keys", [FAIR, SHAPES, FAIR | SHAPES | {"mix": "weighted", "steps": 20}])
def test_a_run_resumes_from_a_state_here_or_through_a_server(sources, keys, address):
    job = keys | {"sources": sources}
    with headrace.Loader(job, rank=1, world_size=4) as loader:
        steps = [(bytes_of(step), loader.state_dict()) for step in loader]
    with headrace.Loader(job, rank=1, world_size=4, state=steps[4][1], server=address) as loader:
        assert [bytes_of(step) for step in loader] == [step for step, _ in steps[5:]]


def test_a_state_does_not_load_under_another_order(tmp_path, sources):
    job = FAIR | SHAPES | {"sources": sources}
    with headrace.Loader(job) as loader:
        next(iter(loader))
        state = loader.state_dict()
    masked = {"columns": {"input_ids": {"mask": "keep"}}}
    for change, message in [
        ({"stratify": False}, "`stratify` was true"),
        ({"batch": {"max_tokens": 512, "shapes": 5}}, "`batch.shapes` of source 'web' was 6"),
        ({"eval": {"long": write_tokens(tmp_path / "long.parquet", [200])}}, "limit a new one with `max_length`"),
        ({"sources": sources | {"code": sources["code"] | masked}}, "`shares rounds with` of source 'code' was web"),
    ]:
        with pytest.raises(StateError, match=message), headrace.Loader(job | change, state=state) as loader:
            len(loader)
    with headrace.Loader(
        job | {"eval": {"short": write_tokens(tmp_path / "short.parquet", [9])}}, state=state
    ) as loader:
        assert next(iter(loader)).index == 1


def test_rows_finds_what_the_ranks_get(tmp_path, sources):
    job = FAIR | {"sources": sources, "accumulate": 2}
    path, by_rank = saved(tmp_path, job), served(job, 4)
    for step in 2, len(by_rank[0]) - 1:
        places = [
            (number, rank, batch.source, row)
            for rank, own in enumerate(by_rank)
            for number, batch in enumerate(own[step])
            for row in batch.row_ids.tolist()
        ]
        for flags, wanted in ([], places), (["--rank", 2], [place for place in places if place[1] == 2]):
            rows = ask("rows", path, "--step", step, "--chars", 0, *flags)["rows"]
            assert sorted((row["batch"], row["rank"], row["source"], row["id"]) for row in rows) == sorted(wanted)
        for number, rank, source, row in places[:: len(places) // 4]:
            (found,) = ask("rows", path, "--row", f"{source}:{row}")["steps"]
            assert (found["step"], found["batch"], found["rank"]) == (step, number, rank)


def test_evaluation_keeps_the_order_of_its_files(sources):
    held_out = {"code": sources.pop("code")}
    (steps,) = served(FAIR | {"ranks": 1, "accumulate": 4, "sources": sources, "eval": held_out}, 1, "code")
    assert [row for (batch,) in steps for row in batch.row_ids.tolist()] == list(range(300))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"stratify": True, "accumulate": 4}])
def test_a_compiled_model_makes_at_most_as_many_graphs_as_there_are_shapes(tmp_path, sources, keys):
    held_out = {"valid": write_tokens(tmp_path / "valid.parquet", [*random_lengths(80, 150), 170])}
    job = {"sources": sources, "eval": held_out, "batch": {"max_tokens": 256, "shapes": 16}} | keys
    graphs, shapes = [], set()

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = torch.compile(lambda ids, mask: (ids * mask).sum(), backend=count, dynamic=False, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=64), headrace.Loader(job) as loader:
        for batch in (batch for steps in (loader, loader.eval("valid")) for step in steps for batch in step):
            assert model(batch["input_ids"], batch["attention_mask"]) == batch["input_ids"].sum()
            shapes.add(batch["input_ids"].shape)
    assert 8 < len(graphs) == len(shapes) <= 16


def test_an_evaluation_set_with_limits_of_its_own_gets_shapes_of_its_own(sources):
    job = SHAPES | {"sources": sources, "eval": {"valid": sources.pop("code") | {"batch": {"max_tokens": 1024}}}}
    shapes = {batch["input_ids"].shape for (batch,) in served(job, 1, "valid")[0]}
    assert 1 < len(shapes) <= 6 and all(512 < rows * width <= 1024 for rows, width in shapes)


def test_shapes_can_be_fed_to_several_devices_at_once_unless_they_are_stratified(sources):
    with headrace.Loader(SHAPES | {"sources": sources}, infeed=2) as loader:
        assert len({batch["input_ids"].shape for step in loader for batch in step}) <= 6
    with pytest.raises(UsageError, match="`infeed` joins batches of one shape"):
        len(headrace.Loader(FAIR | SHAPES | {"sources": sources}, infeed=2))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ranks": 1}, "this job has 1 (ranks x accumulate = 1 x 1); set `accumulate: 4` and `max_tokens: 128`"),
        ({"ranks": 2, "batch": {"max_tokens": 200}}, "set `accumulate: 2` and `max_tokens: 120`"),
        ({"ranks": 3, "batch": {"max_rows": 32}}, "set `accumulate: 2` and `max_rows: 16`"),
        ({"batch": {"max_rows": 4}, "normalize": "mean"}, "limit batches by `max_tokens` instead"),
    ],
)
@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
def test_a_job_that_gains_little_is_told_what_would_help(sources, keys, message):
    with (
        pytest.warns(HeadraceWarning, match=re.escape(message)),
        headrace.Loader(FAIR | {"sources": sources} | keys) as loader,
    ):
        len(loader)


@pytest.mark.parametrize("keys", [{}, {"ranks": 1, "batch": {"max_tokens": 512, "layout": "packed"}}])
def test_a_job_with_fair_steps_draws_no_warning(tmp_path, sources, keys):
    assert ask("plan", saved(tmp_path, FAIR | {"sources": sources} | keys))["warnings"] == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stratify": True, "shuffle": False}, "`shuffle: false` keeps its order"),
        ({"stratify": True, "curriculum": 1}, "`curriculum` puts short rows first"),
        ({"batch": {"shapes": 4}}, "has no batch limit"),
        ({"batch": {"shapes": 4, "max_tokens": 64, "pool": 2}}, "`pool` has no meaning"),
        ({"batch": {"shapes": 4, "max_tokens": 64, "layout": "packed"}}, "set `pad_multiple`"),
        ({"batch": {"shapes": 4, "buckets": [{"length": 8, "rows": 2}]}}, "remove `shapes`"),
        ({"ramp": {"of": "max_rows"}}, "batch.shapes fixes every shape, so `max_rows` cannot ramp"),
    ],
)
def test_what_has_no_meaning_is_refused(keys, message):
    with pytest.raises(JobError, match=message):
        headrace.Job.load(SHAPES | {"sources": "rows.parquet"} | keys)


@pytest.mark.parametrize("keys", [FAIR, SHAPES, FAIR | SHAPES | {"mix": "weighted", "steps": 3}])
def test_a_source_with_no_rows_left_is_named(tmp_path, keys):
    source = {"path": write_tokens(tmp_path / "a.parquet", [900]), "too_long": "skip"}
    with pytest.raises(DataError, match="source 'a'"):
        len(headrace.Loader(keys | {"sources": {"a": source}}))


@pytest.mark.parametrize(
    "batch", [{"max_tokens": 512, "shapes": 4}, {"buckets": [{"length": n, "rows": 4} for n in (9, 120)]}]
)
def test_rows_that_every_epoch_drops_are_warned_of(tmp_path, batch):
    path = write_tokens(tmp_path / "a.parquet", [9] * 3000 + [120] * 15)
    job = {"sources": path, "loss": "causal", "ranks": 4, "batch": batch | {"drop_remainder": True}}
    (warning,) = ask("plan", saved(tmp_path, job))["warnings"]
    assert "the widths [120] never fill a round" in warning and "the same 15 rows" in warning
