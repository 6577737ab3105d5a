"""Ramps, mixing, evaluation and resuming, from files to steps."""

import itertools
import warnings
from collections import Counter

import pytest
import torch

import headrace
from tests.datasets.ranks import batches_of, contents, every_rank
from tests.support.data import random_lengths, row_ids, write_tokens


@pytest.fixture
def tasks(tmp_path):
    """Two sources that differ in columns, limits and loss."""
    text = {"path": write_tokens(tmp_path / "text.parquet", random_lengths(90)), "loss": "causal"}
    columns = {"stars": [row % 5 for row in range(20)], "uid": [f"review-{row}" for row in range(20)]}
    path = write_tokens(tmp_path / "reviews.parquet", random_lengths(20, seed=1), **columns)
    return {"text": text, "reviews": {"path": path, "batch": {"max_rows": 2}, "tasks": {"rating": "stars"}}}


def test_sources_keep_their_own_columns_limits_and_loss(tasks):
    for (step,) in every_rank({"sources": tasks, "batch": {"max_tokens": 256}, "mix": "together"}, 1):
        text, reviews = step
        assert (text.source, reviews.source, reviews.split) == ("text", "reviews", "train")
        assert "stars" not in text and "labels" not in reviews
        assert reviews[reviews.tasks["rating"]].tolist() == (reviews.row_ids % 5).tolist()
        assert reviews.strings == {"uid": [f"review-{row}" for row in reviews.row_ids]}
        assert (reviews.targets, reviews.weight, text.weight) == (2, 1, 1)


@pytest.mark.slow
def test_all_rules_at_once_resume_at_any_step_on_another_world_size(tasks, address):
    tasks["text"]["batch"] = {"layout": "packed"}
    job = {"sources": tasks, "epochs": 3, "curriculum": 1, "accumulate": 2, "mix": {"fillup": True}}
    job |= {"ramp": {"of": "max_tokens", "start": 128, "end": 512, "period": 2}}
    job |= {"lr": {"schedule": "cosine", "warmup_ratio": 0.1, "scale": "sqrt"}}
    steps = every_rank(job, 2, server=address)
    with headrace.Loader(job, rank=0, world_size=2, server=address) as loader:
        assert len(loader) == len(steps)
        states = [loader.state_dict(step) for step in range(1, len(steps), 6)]
    for state, world_size in zip(states, itertools.cycle([3, 1])):
        resumed = every_rank(job, world_size, state=state, server=address)
        assert [(contents(step), step[0].lr_factor) for step in resumed] == [
            (contents(step), step[0].lr_factor) for step in steps[state["step"] :]
        ]


def test_weights_change_for_the_future_at_a_resume_and_no_row_repeats(tmp_path):
    paths = {name: write_tokens(tmp_path / f"{name}.parquet", [10] * 200) for name in ("old", "kept", "new")}

    def job(**weights):
        sources = {name: {"path": paths[name], "weight": weight} for name, weight in weights.items()}
        return {"sources": sources, "mix": "weighted", "steps": 60, "batch": {"max_rows": 4}}

    with headrace.Loader(job(old=1, kept=1)) as loader:
        past, state = [step[0] for step in itertools.islice(loader, 20)], loader.state_dict()
    future = batches_of(job(old={0: 1, 20: 0}, kept=1, new={0: 0, 20: 3}), state=state)
    assert Counter(batch.source for batch in future) == {"kept": 10, "new": 30}
    assert set(Counter((batch.source, row) for batch in past + future for row in batch.row_ids).values()) == {1}
    with pytest.raises(headrace.StateError, match="weight"):
        batches_of(job(old={0: 1, 19: 0}, kept=1), state=state)


@pytest.mark.parametrize("normalize", ["step", "source", "mean"])
@pytest.mark.slow
def test_weighted_losses_add_up_to_what_normalize_defines(tmp_path, normalize):
    sources = {name: write_tokens(tmp_path / f"{name}.parquet", random_lengths(9, seed=ord(name))) for name in "ab"}
    job = {"sources": sources, "mix": "together", "batch": {"max_tokens": 100}, "loss": "causal"}
    steps = every_rank(job | {"normalize": normalize, "ranks": 2}, 3)
    for step in steps:
        batches = [batch for own in step for batch in own]
        # A target's loss is its token's id.
        losses = [batch["labels"][:, 1:][batch["labels"][:, 1:] != -100].double() for batch in batches]
        found = sum(batch.weight * loss.mean() for batch, loss in zip(batches, losses)) / 3
        real = {
            name: torch.cat(
                [loss for batch, loss in zip(batches, losses) if batch.source == name and not batch.is_dummy]
            )
            for name in sources
        }
        everything = torch.cat(list(real.values()))
        expected = {
            "step": everything.mean(),
            "source": sum(own.mean() for own in real.values()),
            "mean": everything.sum() / (sum(own[0].targets for own in steps) / len(steps)),
        }
        assert found.item() == pytest.approx(expected[normalize].item())


def test_uneven_targets_under_a_fixed_row_count_draw_a_warning_with_the_remedy(tasks):
    job = {"sources": {"text": tasks["text"]}, "batch": {"max_rows": 4}}
    with pytest.warns(headrace.HeadraceWarning, match="normalize: mean"):
        batches_of(job)
    with warnings.catch_warnings():
        warnings.simplefilter("error", headrace.HeadraceWarning)
        batches_of(job | {"normalize": "mean"})


def test_an_empty_source_is_named(tmp_path, tasks):
    sources = tasks | {"nothing": write_tokens(tmp_path / "empty.parquet", [])}
    with pytest.raises(headrace.DataError, match="'nothing'"):
        batches_of({"sources": sources, "batch": {"max_rows": 4}, "mix": {"fillup": True}})


def test_an_epoch_left_early_is_followed_by_the_next_with_its_own_size_and_order(tmp_path):
    job = {"sources": write_tokens(tmp_path / "a.parquet", [5] * 60), "ramp": {"stages": {0: 2, 2: 6}}, "epochs": 3}
    with headrace.Loader(job) as loader:
        firsts = [(len(epoch), next(iter(epoch))) for epoch in loader.epochs()]
    assert [(steps, step.epoch, step.rows) for steps, step in firsts] == [(30, 0, 2), (30, 1, 2), (10, 2, 6)]
    assert row_ids(firsts[0][1]) != row_ids(firsts[1][1])


@pytest.mark.slow
def test_shards_rotate_only_when_asked_and_an_endless_run_goes_round(tmp_path):
    # fairseq takes any path with a colon for a list of shards.
    paths = [write_tokens(tmp_path / f"part:{part}.parquet", [5] * 2, 2 * part) for part in range(2)]
    for rotate, expected in (True, [[0, 1], [2, 3]] * 3), (False, [[0, 1, 2, 3]] * 6):
        job = {"sources": {"a": {"path": paths, "rotate": rotate}}, "batch": {"max_rows": 4}, "epochs": "endless"}
        with headrace.Loader(job) as loader:
            assert [sorted(row_ids(step)) for step in itertools.islice(loader, 6)] == expected


def test_evaluation_is_whole_in_order_and_leaves_the_training_position_alone(tmp_path):
    valid = write_tokens(tmp_path / "valid.parquet", random_lengths(11))
    job = {"sources": write_tokens(tmp_path / "a.parquet", [5] * 24), "batch": {"drop_remainder": True}}
    job |= {"ramp": {"start": 2, "end": 4}, "accumulate": 2, "curriculum": 1}
    job |= {"eval": {"valid": valid, "small": {"path": valid, "batch": {"max_rows": 1}}}}

    def interrupted(loader):
        steps = []
        for step in loader:
            steps.append(step)
            assert len(list(loader.eval("valid"))) == len(loader.eval("valid")) == 2
        return steps

    assert list(map(contents, every_rank(job, 2, interrupted))) == list(map(contents, every_rank(job, 2)))
    for name, rows in ("valid", [8, 3]), ("small", [2] * 5 + [1]):
        steps = every_rank(job, 2, lambda loader, name=name: list(loader.eval(name)))
        assert [step[0].rows for step in steps] == rows
        assert [row for step in steps for own in step for row in row_ids(own)] == list(range(11))
        assert {batch.split for step in steps for own in step for batch in own} == {name}
    assert [own[0].is_dummy for own in steps[-1]] == [False, True]


def test_evaluation_skips_a_row_that_its_own_token_limit_cannot_hold(tmp_path):
    path = write_tokens(tmp_path / "a.parquet", [5, 30, 6])
    job = {"sources": path, "batch": {"max_tokens": 64}}
    job["eval"] = {"valid": {"path": path, "too_long": "skip", "batch": {"max_tokens": 16}}}
    with headrace.Loader(job) as loader:
        assert [row_ids(step) for step in loader.eval("valid")] == [[0, 2]]
