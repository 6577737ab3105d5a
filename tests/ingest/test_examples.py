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
    ROBERTA,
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
from tests.ingest.test_words import labels_from
from tests.support.data import bytes_of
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
    texts = [f"<|en|><|transcribe|><|notimestamps|>{text}<|endoftext|>" for text in transcripts]
    labels = reference("openai/whisper-tiny")(texts, add_special_tokens=False)["input_ids"]
    batches = batches_of("speech_features")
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


def test_alpaca_fields(data):
    texts = zip(sentences(60, seed=1), sentences(60, seed=2), sentences(60, seed=3))
    rows = [
        {"instruction": a, "input": [f"({b})", "", None][at % 3], "output": c} for at, (a, b, c) in enumerate(texts)
    ]
    write(data / "alpaca.json", json.dumps(rows, indent=2))
    asked = ["\n\n".join(filter(None, [row["instruction"], row["input"]])) for row in rows]
    chats = [[{"role": "system", "content": "Be brief."}, *turns(a, row["output"])] for a, row in zip(asked, rows)]
    expected, batches = [expected_row(chat, smol_with_markers()) for chat in chats], batches_of("alpaca")
    for batch in batches:
        assert_holds(batch, inputs_of([expected[at] for at in batch.row_ids], reference(SMOL).pad_token_id))
    assert times_served(batches) == {("instructions", row): 2 for row in range(60)}


def test_tagging_from_a_data_set_with_class_labels(data):
    import datasets

    chance, words = random.Random(0), [text.split() for text in sentences(80, 70)]
    tags = [chance.choices(range(5), k=len(own)) for own in words]
    names = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    stored = datasets.Dataset.from_dict({"tokens": words, "ner_tags": tags}).cast_column("ner_tags", names)
    stored.to_parquet(data / "entities" / "train-0.parquet")
    batches, tokenize = batches_of("tagging"), reference("google-bert/bert-base-cased")
    for batch in batches:
        made = tokenize([words[at] for at in batch.row_ids], is_split_into_words=True, truncation=True, max_length=128)
        rows = [
            {"input_ids": made["input_ids"][number], "labels": labels_from(made.word_ids(number), tags[at])}
            for number, at in enumerate(batch.row_ids)
        ]
        assert_holds(batch, inputs_of(rows, 0))
        assert batch.targets == (batch["labels"] != -100).sum()
    assert max(batch["labels"].shape[1] for batch in batches) == 128
    assert times_served(batches) == {("sentences", row): 3 for row in range(80)}


def test_masked_language_modelling(data):
    texts, tokenizer = sentences(3000, 40), reference(ROBERTA)
    write(data / "train.txt", "\n".join(texts))
    write(data / "valid.txt", "\n".join(sentences(50, seed=1)))
    stream = torch.tensor([each for ids in tokenizer(texts)["input_ids"] for each in ids])
    with headrace.Loader(JOBS / "masked.yaml") as loader:
        steps = [(step, loader.state_dict()) for step in loader]
        assert list(map(bytes_of, loader.eval("valid"))) == list(map(bytes_of, loader.eval("valid")))
    fates, masks = Counter(), set()
    for (batch,), _ in steps:
        for row, length, ids, labels in zip(batch.row_ids, batch.lengths(), batch["input_ids"], batch["labels"]):
            stored, ids, is_target = stream[row * 128 :][:128], ids[:length], labels[:length] != -100
            is_special = torch.tensor(tokenizer.get_special_tokens_mask(stored.tolist(), None, True)).bool()
            assert is_target.sum() == max(1, round(0.15 * int((~is_special).sum()))) and not is_target[is_special].any()
            assert torch.where(is_target, labels[:length], ids).equal(stored)
            for now, before in zip(ids[is_target].tolist(), stored[is_target].tolist()):
                fates["mask" if now == tokenizer.mask_token_id else "same" if now == before else "random"] += 1
            masks.add((row, str(is_target.tolist())))
    shares = {fate: count / fates.total() for fate, count in fates.items()}
    assert shares == pytest.approx({"mask": 0.8, "random": 0.1, "same": 0.1}, abs=0.008)
    assert len(masks) == 2 * -(-len(stream) // 128)
    with headrace.Loader(JOBS / "masked.yaml") as loader:
        loader.load_state_dict(steps[20][1])
        assert list(map(bytes_of, loader)) == [bytes_of(step) for step, _ in steps[21:]]


def test_prompts_for_generation_with_their_tests(data):
    tests = [[{"arguments": [at, "a", None], "result": [0.5, {"ok": True}, "x"][at % 3]}] for at in range(40)]
    write_jsonl(data / "tasks.jsonl", [{"task": a, "tests": b} for a, b in zip(sentences(40), tests)])
    system = {"role": "system", "content": "Answer with one Python function."}
    chats, batches = [[system, {"role": "user", "content": task}] for task in sentences(40)], batches_of("generation")
    for batch in batches:
        own = [chats[at] for at in batch.row_ids]
        texts = reference(SMOL).apply_chat_template(own, add_generation_prompt=True, tokenize=False)
        expected = reference(SMOL)(texts, padding=True, padding_side="left", return_tensors="pt")
        assert_holds(batch, {**expected, "position_ids": (expected["attention_mask"].cumsum(1) - 1).clamp(min=0)})
        assert batch.objects == {"tests": [tests[at] for at in batch.row_ids]}
    assert times_served(batches) == {("tasks", row): 1 for row in range(40)}


def test_a_filtered_set_with_a_holdout(data):
    chance = random.Random(0)
    rows = [
        {"text": f"{at % 900} {text}", "lang": chance.choice(["en", "de", "fr"]), "score": chance.uniform(1, 5)}
        | {"origin": chance.choice(["news", "spam", None])}
        for at, text in enumerate(sentences(900) * 3)
    ]
    write_parquet(data / "web/0.parquet", rows[:1000], row_group_size=100)
    write_parquet(data / "web/1.parquet", rows[1000:])
    write_jsonl(data / "test.jsonl", rows[:100])
    kept = {at for at, row in enumerate(rows) if row["lang"] != "fr" and row["score"] >= 3 and row["origin"] != "spam"}
    tokenizer, sides = reference(GPT2), []
    with headrace.Loader(JOBS / "filtered.yaml") as loader:
        for steps in loader, loader.eval("valid"), loader.eval("test"):
            sides.append([])
            for (batch,) in steps:
                sides[-1] += batch.row_ids.tolist()
                ids = [[*tokenizer(rows[at]["text"]).input_ids, tokenizer.eos_token_id] for at in batch.row_ids]
                assert batch["labels"].equal(padded(ids, -100))
    train, valid, test = sides
    assert sorted(train + valid) == sorted(kept) and sorted(test) == sorted(at for at in kept if at < 100)
    assert 0.02 < len(valid) / len(kept) < 0.08
    assert not {rows[at]["text"] for at in train} & {rows[at]["text"] for at in valid}
