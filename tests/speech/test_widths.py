"""With fixed shapes, a column that counts something else than the bucket does has a width of its own."""

import numpy as np
import pyarrow as pa
import pytest

import headrace

BUCKETS = {"buckets": [{"length": 4000, "rows": 4}, {"length": 8000, "rows": 2}]}


def samples(dtype="float32"):
    return [np.ones(size, dtype) for size in (3000, 3500, 4000, 7000, 8000)]


def tokens(*sizes):
    return [[1] * size for size in sizes]


def shapes_of(sources, batch=BUCKETS):
    sources = {name: {"data": pa.table(own.pop("rows")), **own} for name, own in sources.items()}
    with headrace.Loader({"sources": sources, "batch": batch, "loss": "rows"}) as loader:
        batches = [batch for step in loader for batch in step]
    return {name: {tuple(batch[name].shape[:2]) for batch in batches} for name in batches[0]}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("input_values", samples()),
        ("input_values", samples("int16")),
        ("waveform", samples("int16")),
        ("input_features", [own[:, None].tolist() for own in samples()]),
    ],
)
def test_labels_are_not_padded_to_the_width_of_audio(name, values):
    shapes = shapes_of({"a": {"rows": {name: values, "labels": tokens(3, 9, 4, 70, 12)}}})
    assert shapes == {name: {(4, 4000), (2, 8000)}, "labels": {(4, 70), (2, 70)}}


def test_chosen_shapes_and_the_text_of_speech_synthesis():
    rows = {"input_ids": tokens(3, 9, 4, 70, 12), "labels": samples()}
    shapes = shapes_of({"a": {"rows": rows}}, {"max_tokens": 16_000, "shapes": 2})
    assert {width for _, width in shapes["input_ids"] | shapes["attention_mask"]} == {70}
    assert max(width for _, width in shapes["labels"]) >= 8000


def test_sources_share_the_width_and_skipped_rows_do_not_count():
    one = {
        "rows": {"input_values": samples(), "labels": tokens(3, 9, 4, 20, 90)},
        "max_length": 7000,
        "too_long": "skip",
    }
    with pytest.warns(match="never served"):
        shapes = shapes_of({"a": one, "b": {"rows": {"input_values": samples(), "labels": tokens(1, 2, 30, 4, 5)}}})
    assert shapes["labels"] == {(4, 30), (2, 30)}


def test_a_stated_limit_stays_the_width():
    rows, columns = {"input_values": samples(), "labels": tokens(3, 9, 4, 70, 12)}, {"labels": {"max_length": 128}}
    assert shapes_of({"a": {"rows": rows, "columns": {"input_values": {}, **columns}}})["labels"] == {
        (4, 128),
        (2, 128),
    }


def test_two_texts_keep_the_buckets_width_as_do_values_for_each_token():
    ids = tokens(3000, 3500, 4000, 7000, 8000)
    rows = {"input_ids": ids, "weights": samples(), "labels": tokens(300, 90, 400, 700, 120)}
    columns = {"input_ids": {}, "labels": {}, "weights": {"aligned_with": "input_ids"}}
    shapes = shapes_of({"a": {"rows": rows, "columns": columns}})
    assert all(own == {(4, 4000), (2, 8000)} for own in shapes.values())
