"""Text that is split into words, with labels equal to those made from `word_ids` in `transformers`."""

import functools
import json
import random

import numpy as np
import pytest

import headrace
from tests.ingest.support import (
    BERT,
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    WORDS,
    job_of,
    reference,
    refusal,
    served,
    served_by_id,
    write,
    write_arrow,
    write_csv,
    write_jsonl,
    write_parquet,
)

pytestmark = [pytest.mark.usefixtures("known_tokenizers"), pytest.mark.slow]

CLASSES = ["O", "B-PER", "I-PER"]
COLUMNS = {"input_ids": {"words": "tokens"}, "labels": {"from": "tags", "per": "word", "classes": CLASSES}}


def tagged(count, words=(*WORDS, '"', "'s", "[", "\\", "1\xa0000")):
    chance = random.Random(0)
    sizes = [chance.randint(1, 12) for _ in range(count)]
    return [{"tokens": chance.choices(words, k=size), "tags": chance.choices(CLASSES, k=size)} for size in sizes]


@functools.cache
def splitting(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, add_prefix_space=True) if name in (GPT2, ROBERTA) else reference(name)


def expected_row(row, name, **options):
    made = splitting(name)(row["tokens"], is_split_into_words=True, **options)
    return {
        "input_ids": made["input_ids"],
        "labels": labels_from(made.word_ids(), list(map(CLASSES.index, row["tags"]))),
    }


def labels_from(words, tags):
    return [-100 if word in (None, before) else tags[word] for word, before in zip(words, [None, *words])]


@pytest.mark.parametrize("limit", [None, 7])
@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2, T5])
def test_labels_equal_those_from_word_ids(name, limit, tmp_path):
    rows = tagged(100)
    cut = {"max_length": limit, "too_long": "truncate"} if limit else {}
    found = served(write_jsonl(tmp_path / "a.jsonl", rows), loss="tokens", tokenizer=name, columns=COLUMNS, **cut)
    assert found == [expected_row(row, name, truncation=bool(limit), max_length=limit) for row in rows]


def test_words_keep_their_spaces_where_a_tokenizer_cannot_add_them(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"tokens": ["Rye", "is", 42, "<|im_end|>"]}])
    (row,) = served(path, tokenizer=SMOL, columns={"input_ids": {"words": "tokens", "eos": True}})
    assert reference(SMOL).decode(row["input_ids"]) == " Rye is 42<|im_end|>"


def test_every_way_to_store_them_gives_the_same_rows(tmp_path):
    rows = tagged(60)
    numbered = [row | {"tags": list(map(CLASSES.index, row["tags"]))} for row in rows]
    spellings = [json.dumps, repr, lambda own: str(np.array(own)), lambda own: " ".join(map(str, own))]
    sources = []
    for kind, own in ("names", rows), ("numbers", numbered):
        sources += [
            {"path": writer(tmp_path / f"{kind}.{ending}", own)}
            for ending, writer in [("jsonl", write_jsonl), ("parquet", write_parquet), ("arrow", write_arrow)]
        ]
        for at, spell in enumerate(spellings):
            cells = [{name: spell(values) for name, values in row.items()} for row in own]
            sources.append({"path": write_csv(tmp_path / f"{kind}{at}.csv", cells)})
    for name in "tokens", "tags":
        write(tmp_path / f"lines.{name}", "\n".join(" ".join(row[name]) for row in rows))
    sources.append({"path": tmp_path / "lines.*", "aligned": ["tokens", "tags"]})
    expected = [expected_row(row, BERT) for row in rows]
    for source in sources:
        assert served(loss="tokens", tokenizer=BERT, columns=COLUMNS, **source) == expected, source
    bare = COLUMNS | {"labels": {"from": "tags", "per": "word"}}
    assert served(tmp_path / "numbers.parquet", loss="tokens", tokenizer=BERT, columns=bare) == expected


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_a_word_with_no_token_shifts_no_label_and_is_told(name, tmp_path):
    rows = [{"tokens": ["", "Ann", "\u200b", "Lee"], "tags": ["O", "B-PER", "O", "I-PER"]}, *tagged(3)]
    with pytest.warns(headrace.HeadraceWarning, match="in 1 of 4 rows: column 'input_ids' has a word that gives no"):
        found = served(write_jsonl(tmp_path / "a.jsonl", rows), loss="tokens", tokenizer=name, columns=COLUMNS)
    assert found == [expected_row(row, name) for row in rows]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"tags": ["O"]}, "column 'tags' has 1 labels for 2 words"),
        ({"tags": ["O", "B-LOC"]}, "holds 'B-LOC', which is not among"),
        ({"tags": ["O", None]}, "has a null in its list"),
        ({"tags": None}, "is null"),
        ({"tokens": ["a", None]}, "has a null in its list"),
        ({"tokens": ["a", 1.5]}, "holds 1.5 as a word"),
        ({"tokens": "['a' 'b' ... 'c']"}, "no whole list"),
    ],
)
def test_a_faulty_row_is_named_or_skipped(row, reason, tmp_path):
    good = {"tokens": ["a", "b"], "tags": ["O", "O"]}
    path, source = write_jsonl(tmp_path / "a.jsonl", [good, good | row, good]), {"tokenizer": BERT, "columns": COLUMNS}
    assert "line 2" in (found := refusal(path, **source)) and reason in found
    assert list(served_by_id(path, on_error="skip", **source)) == [0, 2]


def test_numbers_must_be_those_of_the_classes_and_names_need_classes(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [{"tokens": ["a", "b"], "tags": own} for own in ([0, -100], [1, 3])])
    assert "row 1: column 'tags' holds 3" in refusal(path, tokenizer=BERT, columns=COLUMNS)
    bare = COLUMNS | {"labels": {"from": "tags", "per": "word"}}
    path = write_jsonl(tmp_path / "a.jsonl", tagged(2))
    assert "list them in `classes`" in refusal(path, tokenizer=BERT, columns=bare)
    assert "set `loss: tokens`" in refusal(path, loss="causal", tokenizer=BERT, columns=COLUMNS)
    assert "needs one column with `words`" in refusal(
        path, tokenizer=BERT, columns=COLUMNS | {"input_ids": {"text": "a"}}
    )


@pytest.mark.parametrize(
    ("source", "batch"),
    [
        ({"max_length": 8, "too_long": "split"}, {"max_tokens": 64}),
        ({"chunk": 8}, {"max_tokens": 64}),
        ({}, {"max_tokens": 128, "layout": "packed"}),
        ({}, {"buckets": [{"length": 16, "rows": 4}, {"length": 64, "rows": 3}]}),
    ],
    ids=["split", "chunk", "packed", "buckets"],
)
def test_each_word_of_each_task_is_one_target_in_every_layout(source, batch, tmp_path, address):
    rows = tagged(50)
    columns = {"input_ids": {"words": "tokens"}, "ner_labels": COLUMNS["labels"], "other_labels": COLUMNS["labels"]}
    job = job_of(write_jsonl(tmp_path / "a.jsonl", rows), "tokens", tokenizer=BERT, columns=columns, **source)
    found = []
    with headrace.Loader(job | {"batch": batch}, server=address) as loader:
        for (own,) in loader:
            is_target = own["ner_labels"] != -100
            assert own["ner_labels"].equal(own["other_labels"]) and own.targets == 2 * is_target.sum()
            found += zip(own["input_ids"][is_target].tolist(), own["ner_labels"][is_target].tolist())
    expected = [pair for row in rows for pair in zip(*expected_row(row, BERT).values()) if pair[1] != -100]
    assert sorted(found) == sorted(expected)
