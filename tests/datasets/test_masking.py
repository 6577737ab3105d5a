"""`loss: masked`: exact counts, BERT's shares, and masks that follow the seed, the source, the pass and the row."""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest
from click.testing import CliRunner

import headrace
from headrace._transport.tuning import Tuning
from headrace_server.cli.main import headrace as command
from headrace_server.core.columns import Column, ColumnType
from headrace_server.core.hashing import derived, seed_of
from headrace_server.datasets.masking import Masking
from tests.ingest.support import write, write_parquet
from tests.support.byte_tokens import byte_tokenizer
from tests.support.data import bytes_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(no target|never served|also in the evaluation)")

STOP, MASK, SIZE = 256, 259, 260
ROWS = [np.random.default_rng(row).integers(0, 258, 1 + row % 41).tolist() + [STOP] * (row % 2) for row in range(120)]
ROWS[7] = [STOP, STOP]
MASKING = Masking(["input_ids"], 0.15, MASK, [256, 257, 258, MASK], SIZE)
PADDED, PACKED = {"max_tokens": 256}, {"max_tokens": 256, "layout": "packed", "pad_multiple": 8}
BUCKETS = {"buckets": [{"length": 16, "rows": 7}, {"length": 48, "rows": 3}]}


@pytest.fixture
def source(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<mask>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    path = write_parquet(tmp_path / "rows.parquet", {"input_ids": ROWS})
    return {"path": str(path), "tokenizer": str(tmp_path / "tokenizer.json")}


def job_of(source, **job):
    return {"sources": {"a": source}, "loss": "masked", "batch": PADDED} | job


def rows_in(batch):
    """Each row's id, offset, ids and labels."""
    ends = batch.lengths().cumsum(0).tolist()
    ids, labels = (np.split(batch[name][batch.mask(name)].numpy(), ends) for name in ("input_ids", "labels"))
    return list(zip(batch.row_ids.tolist(), batch.offsets.tolist(), ids, labels))


def masks_of(steps):
    """By source and row, what it looks like each time that it comes."""
    found = defaultdict(list)
    for batch in (batch for step in steps for batch in step):
        for row, _, ids, labels in rows_in(batch):
            found[batch.source, row].append((ids.tolist(), labels.tolist()))
    return dict(found)


def steps_of(job, **options):
    with headrace.Loader(job, **options) as loader:
        return list(loader)


@pytest.mark.parametrize(
    ("keys", "batch", "share"),
    [
        ({}, PADDED, 0.15),
        ({"columns": {"input_ids": {"side": "left"}}}, PADDED, 0.5),
        ({}, PACKED, 1),
        ({}, BUCKETS, 0.001),
        ({}, PADDED | {"shapes": 3}, 0.15),
        ({"chunk": 30}, PACKED, 0.15),
        ({"columns": {"input_ids": {"max_length": 10}}, "too_long": "truncate"}, BUCKETS, 0.25),
        ({"max_length": 10, "too_long": "split"}, PACKED, 0.15),
    ],
    ids=["padded", "left", "packed", "buckets", "shapes", "chunk", "truncate", "split"],
)
def test_counts_and_weights_are_exact(keys, batch, share, source, address):
    job = job_of(source | keys, batch=batch, mask_share=share, accumulate=2)
    size, stream = keys.get("chunk") or (10 if "too_long" in keys else 99), np.concatenate(ROWS)
    seen = Counter()
    for steps in zip(*(steps_of(job, server=address, rank=rank, world_size=2) for rank in range(2))):
        batches = [own for step in steps for own in step if not own.is_dummy]
        counts = [int((own["labels"] != -100).sum()) for own in batches]
        assert [own.targets for own in batches] == counts and steps[0].targets == sum(counts)
        assert [own.weight for own in batches] == pytest.approx([2 * count / sum(counts) for count in counts])
        for row, offset, ids, labels in (each for own in batches for each in rows_in(own)):
            stored = stream[row * size :][:size] if "chunk" in keys else np.array(ROWS[row][offset:][:size])
            is_target = labels != -100
            assert np.where(is_target, labels, ids).tolist() == stored.tolist() and (labels < STOP).all()
            assert is_target.sum() == max(1, round(share * int((stored < STOP).sum())))
            seen[row, offset] += 1
    assert set(seen.values()) == {1} and len(seen) > 80 and ("chunk" in keys or (7, 0) not in seen)


def test_the_shares_hold_and_every_position_and_pair_is_as_likely():
    rows, length = 40_000, 20
    ids = np.tile(np.arange(length, dtype=np.uint8), rows)
    column = Column(ColumnType("list", "int64"), ids, np.full(rows, length))
    made = MASKING.apply({"input_ids": column}, derived(seed_of(0), np.arange(rows)))
    is_target = made["labels"].values != -100
    served, stored = made["input_ids"].values[is_target], ids[is_target]
    assert np.mean(served == MASK) == pytest.approx(0.8, abs=0.004)
    assert np.mean(served == stored) == pytest.approx(0.1 + 0.1 / 256, abs=0.003)
    drawn = np.bincount(served[(served != MASK) & (served != stored)])
    assert len(drawn) == STOP and 20 < drawn.min() < drawn.max() < 80
    chosen = is_target.reshape(rows, length).astype(float)
    together = chosen.T @ chosen / rows
    assert np.diag(together) == pytest.approx(3 / 20, abs=0.007)
    assert together[~np.eye(length, dtype=bool)] == pytest.approx(3 / 20 * 2 / 19, abs=0.0025)


def test_the_draws_never_change(source):
    """A run that is resumed under a later release must go on with the same masks."""
    assert derived(np.array([1234567], np.uint64), np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]
    found = masks_of(steps_of(job_of(source, epochs=2, seed=3)))["a", 40]
    assert [{at: ids[at] for at, label in enumerate(labels) if label != -100} for ids, labels in found] == [
        {3: 259, 14: 14, 15: 259, 17: 259, 35: 259, 40: 259},
        {6: 259, 11: 259, 15: 259, 23: 259, 28: 259, 33: 259},
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mix",
    [{"epochs": 3}, {"steps": 90, "mix": "weighted"}, {"epochs": 3, "stratify": True}],
    ids=["epochs", "weighted", "stratified"],
)
def test_masks_follow_the_seed_the_source_and_the_pass_and_nothing_else(mix, source, address):
    job = job_of(source, sources={"a": source, "b": source}, ranks=2, **mix)
    masks = masks_of(whole := steps_of(job))
    other_seed = masks_of(steps_of(job | {"seed": 1}))
    for row in 39, 40, 80:
        times = masks["a", row] + masks["b", row] + other_seed["a", row]
        assert len(times) >= 9 and len(set(map(str, times))) == len(times)

    for world in 2, 3:
        by_rank = [steps_of(job, server=address, rank=rank, world_size=world) for rank in range(world)]
        found = masks_of(step for steps in zip(*by_rank) for step in steps)
        assert {key: sorted(own) for key, own in found.items()} == {key: sorted(own) for key, own in masks.items()}
    packed = masks_of(steps_of(job | {"batch": PACKED}))
    assert all(own[0] in packed[key] for key, own in masks.items())

    with headrace.Loader(job) as loader:
        next(step for step in loader if step.index == 20)
        state = loader.state_dict()
    with headrace.Loader(job, server=address, _tuning=Tuning(usual_read_bytes=1)) as loader:
        loader.load_state_dict(state)
        assert list(map(bytes_of, loader)) == list(map(bytes_of, whole[21:]))


def test_an_evaluation_set_always_has_the_same_masks(source, address):
    with headrace.Loader(
        job_of(source, epochs=2, eval={"held": source | {"mask_share": 0.5}}), server=address
    ) as loader:
        before = masks_of(loader.eval("held"))
        list(loader)
        assert masks_of(loader.eval("held")) == before
    assert len(before) == len(ROWS) and before["held", 7] == [([STOP] * 2, [-100] * 2)]
    assert sum(label != -100 for label in before["held", 40][0][1]) == round(sum(each < STOP for each in ROWS[40]) / 2)


@pytest.mark.parametrize("stratify", [False, True])
def test_rows_shows_the_targets_of_that_step(stratify, source, tmp_path):
    job = job_of(source, sources={"a": source, "b": source}, epochs=2, accumulate=2, stratify=stratify)
    step, path = steps_of(job)[-1], str(write(tmp_path / "job.yaml", json.dumps(job)))
    shown = json.loads(CliRunner().invoke(command, ["rows", path, "--step", str(step.index), "--json"]).stdout)["rows"]
    trained = [[span["trained"] for span in row["spans"] for _ in range(span["tokens"])] for row in shown]
    assert trained == [(labels != -100).tolist() for batch in step for *_, labels in rows_in(batch)]
    assert "⟦" in CliRunner().invoke(command, ["plan", path]).stdout


def test_what_cannot_be_masked_is_refused(source, tmp_path):
    byte_tokenizer().save(str(tmp_path / "plain.json"))
    labelled = write_parquet(tmp_path / "labelled.parquet", {"input_ids": ROWS, "labels": ROWS})
    for change, reason in [
        ({"tokenizer": None}, "name the ids' `tokenizer`"),
        ({"tokenizer": str(tmp_path / "plain.json")}, "the tokenizer has none"),
        ({"path": labelled}, "makes 'labels' itself"),
        ({"columns": {"ids": {"from": "input_ids"}}}, "`loss: masked` needs a list column named `input_ids`"),
        ({"columns": {"input_ids": {"dtype": "float32"}}}, "correct its `dtype`"),
    ]:
        with pytest.raises(headrace.JobError, match=reason):
            steps_of(job_of(source | change))
    with pytest.warns(headrace.HeadraceWarning, match="ids outside the tokenizer's 260"):
        steps_of(job_of(source | {"path": write_parquet(tmp_path / "other.parquet", {"input_ids": [[1, 260]]})}))


def test_a_state_is_refused_under_other_masks(source, tmp_path):
    with headrace.Loader(job_of(source)) as loader:
        next(iter(loader))
        state = loader.state_dict()
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<other>", "<mask>"])
    tokenizer.save(str(tmp_path / "other.json"))
    for change in {"mask_share": 0.2}, {"tokenizer": str(tmp_path / "other.json")}:
        with pytest.raises(headrace.StateError), headrace.Loader(job_of(source | change)) as loader:
            loader.load_state_dict(state)
            len(loader)
