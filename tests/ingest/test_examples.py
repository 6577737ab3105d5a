"""The jobs in examples/jobs, with tensors checked against `transformers` and the rows that were written."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace
from tests.ingest.support import (
    BERT,
    GPT2,
    SMOL,
    T5,
    compressed,
    reference,
    sentences,
    write,
    write_csv,
    write_jsonl,
    write_parquet,
)
from tests.ingest.test_chats import expected_row, random_chats, smol_with_markers, turns
from tests.support.servers import Server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("known_tokenizers")]

JOBS = Path(__file__).parents[2] / "examples" / "jobs"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def batches_of(name, server=None):
    with headrace.Loader(JOBS / f"{name}.yaml", server=server) as loader:
        return [batch for step in loader for batch in step]


def padded(rows, value, multiple=1):
    width = -(-max(map(len, rows)) // multiple) * multiple
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])


def inputs_of(rows, pad, prefix="", multiple=1):
    """The tensors for rows of `input_ids` and `labels`."""
    ids = [row["input_ids"] for row in rows]
    return {
        f"{prefix}input_ids": padded(ids, pad, multiple),
        f"{prefix}attention_mask": padded([[1] * len(own) for own in ids], 0, multiple),
        f"{prefix}labels": padded([row["labels"] for row in rows], -100, multiple),
    }


def assert_holds(batch, expected):
    torch.testing.assert_close(dict(batch), dict(expected), rtol=0, atol=0)


def times_served(batches):
    return Counter((batch.source, row) for batch in batches for row in batch.row_ids.tolist())


def test_chat_fine_tuning(data):
    chats = [*random_chats(80), turns("Count.", "and on " * 2000)]
    write_jsonl(data / "chats" / "0.jsonl", [{"messages": chat} for chat in chats[:50]])
    write_jsonl(data / "chats" / "1.jsonl", [{"messages": chat} for chat in chats[50:]])
    rows, batches = [expected_row(chat, smol_with_markers()) for chat in chats], batches_of("chat")
    for batch in batches:
        assert_holds(batch, expected := inputs_of([rows[at] for at in batch.row_ids], reference(SMOL).pad_token_id))
        assert batch.targets == (expected["labels"][:, 1:] != -100).sum()
    assert times_served(batches) == {("chats", row): 2 for row in range(80)}


def test_pretraining_from_s3_in_chunks_with_a_staged_mixture(data, put):
    texts = {"web": sentences(2400, 60, seed=1), "books": sentences(900, 60, seed=2)}
    streams = {
        name: [each for ids in reference(GPT2)(own)["input_ids"] for each in (*ids, 50256)]
        for name, own in texts.items()
    }
    with Server(data / "server", "--data-root", "s3://corpora") as server:
        for number in range(3):
            rows = [{"text": text, "url": number} for text in texts["web"][number * 800 :][:800]]
            put(f"corpora/web/{number}.jsonl.zst", compressed(write_jsonl(data / "a.jsonl", rows), "zstd", "zst"))
        put("corpora/books/mills.txt", "\n\n".join(texts["books"]).encode())
        put("corpora/books/README.md", b"Not a book.")
        batches = batches_of("pretraining", server.address)
    for batch in batches:
        chunks = [streams[batch.source][at * 256 :][:256] for at in batch.row_ids]
        assert_holds(batch, inputs_of([{"input_ids": chunk, "labels": chunk} for chunk in chunks], 0))
    books = [batch.source == "books" for batch in batches]
    assert (len(books), sum(books[:30]), sum(books[30:])) == (40, pytest.approx(3, abs=1), pytest.approx(8, abs=1))
    assert set(times_served(batches).values()) == {1}


def test_translation_pairs(data):
    english, german = sentences(120, 90, seed=1), sentences(120, 90, seed=2)
    write(data / "translation" / "train.en", "\n".join(english))
    write(data / "translation" / "train.de", "\n".join(german))
    prompts = [f"translate English to German: {text}" for text in english]
    batches = batches_of("translation")
    for batch in batches:
        own, targets = ([texts[at] for at in batch.row_ids] for texts in (prompts, german))
        made = reference(T5)(own, text_target=targets, truncation=True, max_length=128)
        rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(made["input_ids"], made["labels"])]
        assert_holds(batch, inputs_of(rows, 0, multiple=8))
    assert max(batch["labels"].shape[1] for batch in batches) == 128
    assert times_served(batches) == {("pairs", row): 1 for row in range(120)}


def test_speech_features_with_token_labels(data):
    chance, transcripts = np.random.default_rng(0), sentences(40)
    features = [chance.normal(size=(frames, 80)) for frames in chance.integers(20, 300, 40)]
    audio = pa.array([{"fbank": own.tolist(), "bytes": b"RIFF"} for own in features])
    write_parquet(
        data / "speech" / "0.parquet", {"audio": audio, "transcript": transcripts, "speaker": list("ab") * 20}
    )
    labels, batches = reference("openai/whisper-tiny")(transcripts)["input_ids"], batches_of("speech")
    for batch in batches:
        own = [torch.tensor(features[at], dtype=torch.float32) for at in batch.row_ids]
        expected = {
            "input_features": torch.nn.utils.rnn.pad_sequence(own, batch_first=True),
            "attention_mask": padded([[1] * len(frames) for frames in own], 0),
            "labels": padded([labels[at] for at in batch.row_ids], -100),
        }
        assert_holds(batch, expected)
        assert batch["attention_mask"].numel() <= 3000
        assert batch.strings == {"speaker": ["ab"[at % 2] for at in batch.row_ids]}
    assert times_served(batches) == {("utterances", row): 1 for row in range(40)}


def test_preference_pairs(data):
    chats = random_chats(50)
    pairs = [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": worse}
        for chat, worse in zip(chats, sentences(50, seed=9))
    ]
    write(data / "preferences.json", json.dumps(pairs, indent=2))
    sides = {
        "chosen_": chats,
        "rejected_": [[*p["prompt"], {"role": "assistant", "content": p["rejected"]}] for p in pairs],
    }
    batches = batches_of("preference")
    for batch in batches:
        expected = {}
        for prefix, own in sides.items():
            rows = [expected_row(own[at], smol_with_markers(), last=True) for at in batch.row_ids]
            expected |= inputs_of(rows, reference(SMOL).pad_token_id, prefix)
        assert_holds(batch, expected)
        assert batch.targets == len(batch.row_ids)
        assert batch["chosen_input_ids"].numel() + batch["rejected_input_ids"].numel() <= 8192
    assert times_served(batches) == {("pairs", row): 1 for row in range(50)}


def test_multi_task_classification(data):
    chance, first, second = random.Random(0), sentences(70, 50, seed=1), sentences(70, 50, seed=2)
    stars, golds = chance.choices(range(2), k=70), chance.choices(range(3), k=40)
    write_csv(
        data / "reviews.csv", [{"review": a, "sentiment": ["negative", "positive"][y]} for a, y in zip(first, stars)]
    )
    names = ["entailment", "neutral", "contradiction"]
    write(
        data / "inference.tsv",
        "premise\thypothesis\tgold\n" + "".join(f"{a}\t{b}\t{names[y]}\n" for a, b, y in zip(first, second, golds)),
    )
    tasks = {"reviews": ("sentiment", [first], stars), "inference": ("entailment", [first, second], golds)}
    batches = batches_of("multitask")
    for batch in batches:
        task, fields, labels = tasks[batch.source]
        texts = [[own[at] for at in batch.row_ids] for own in fields]
        expected = reference(BERT)(
            *texts,
            truncation=True,
            max_length=64,
            padding=True,
            return_tensors="pt",
            return_token_type_ids=len(texts) > 1,
        )
        assert_holds(batch, {**expected, "labels": torch.tensor([labels[at] for at in batch.row_ids])})
        assert batch.tasks == {task: "labels"}
    assert times_served(batches) == {(name, row): 3 for name, own in tasks.items() for row in range(len(own[2]))}
