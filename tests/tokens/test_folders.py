"""Token files among what their makers leave beside them, and after the usual mistakes."""

import numpy as np
import pytest

import headrace
from tests.ingest.support import warnings_of
from tests.tokens.support import documents, job_of, joined, served, write_llmc, write_pair

ROWS = documents(400)
IDS = np.random.default_rng(0).zipf(1.2, 20_000) % 50_000


def test_the_caches_of_megatron_are_passed_over(tmp_path):
    prefix = write_pair(tmp_path / "web", ROWS)
    (cache := tmp_path / "web/cache/GPTDataset_indices").mkdir(parents=True)
    (cache / "ab-GPTDataset-train-description.txt").write_text("{}")
    for path in cache / "ab-GPTDataset-train-shuffle_index.npy", tmp_path / "web_train_indexmap_9ns_doc_idx.npy":
        np.save(path, np.arange(100))
    assert served(job_of({"path": prefix})) == served(job_of({"path": tmp_path})) == ROWS


def test_a_folder_of_tokens_that_is_named_like_a_pair_is_ambiguous(tmp_path):
    prefix = write_pair(tmp_path / "web", ROWS)
    write_pair(tmp_path / "web/part", ROWS[:3])
    with pytest.raises(headrace.DataError, match="a folder of token files and the prefix of a pair"):
        served(job_of({"path": prefix}))
    assert (served(job_of({"path": f"{prefix}.bin"})), served(job_of({"path": f"{prefix}/*"}))) == (ROWS, ROWS[:3])


@pytest.mark.parametrize(
    ("tokens", "name", "content", "cause"),
    [
        ("0.ds", "0.ds.index", bytes(80), "cannot both be token files"),
        ("a.bin", "gpt2_tokenizer.bin", np.int32([20240328, 2, *[0] * 300]).tobytes(), "holds a tokenizer of llm.c"),
        ("a.bin", "b.bin", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_what_lies_beside_flat_files_is_never_read_as_tokens(tmp_path, tokens, name, content, cause):
    write_llmc(tmp_path / tokens, joined(ROWS), "uint16")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(headrace.DataError, match=cause):
        served(job_of({"path": tmp_path, "flat": {"dtype": "uint16"}, "chunk": 64}))


def test_flat_cannot_overrule_the_type_in_an_index(tmp_path):
    prefix = write_pair(tmp_path / "web", ROWS, "int32")
    with pytest.raises(headrace.DataError, match="the tokens are int32, not uint16"):
        served(job_of({"path": prefix, "flat": {"dtype": "uint16"}, "chunk": 64}))


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        (IDS.astype("uint16"), "uint16", None),
        (np.frombuffer(b"Plain text, read byte by byte. " * 99, "uint8"), "uint8", None),
        (IDS.astype("uint16"), "uint8", "wider than a byte"),
        (IDS.astype("uint16"), "int16", "negative"),
        (np.array(joined(ROWS) * 2, "uint16"), "int32", "narrower than int32"),
        (np.where(IDS % 2, IDS, -100).astype("int32"), "int32", "a file of labels"),
        (IDS % 2 == 0, "uint32", "as in a mask"),
        (np.pad(IDS, (0, 5000)).astype("uint16"), "uint16", "never filled"),
    ],
)
def test_what_does_not_look_like_tokens_is_warned_of_by_name(tmp_path, values, dtype, cause):
    values.tofile(tmp_path / "odd.npy")
    told = warnings_of(job_of({"path": tmp_path, "flat": {"dtype": dtype}, "chunk": 64}))
    assert (cause in told and "odd.npy" in told) if cause else not told


def test_both_sides_of_a_translation_and_boundaries_without_documents_are_warned_of(tmp_path):
    for side in "de", "en":
        write_pair(tmp_path / f"mt/train.de-en.{side}", ROWS)
    assert "the sides ['de', 'en'] of a translation" in warnings_of(job_of({"path": tmp_path / "mt"}))
    np.save(tmp_path / "a.npy", IDS)
    assert "one document" in warnings_of(job_of({"path": tmp_path / "a.npy", "chunk": 64, "boundaries": "documents"}))


@pytest.mark.parametrize(
    ("tokens", "keys", "cause"),
    [
        (2**32 + 100, {"flat": {"dtype": "uint8"}}, "set `chunk`"),
        (2**25, {"flat": {"dtype": "uint8", "eos": 7}, "chunk": 64, "holdout": {"valid": 0.1}}, "check `eos`"),
    ],
)
def test_a_huge_file_that_is_one_row_is_refused(tmp_path, tokens, keys, cause):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(tokens)
    with pytest.raises(headrace.DataError, match=cause):
        len(headrace.Loader(job_of({"path": tmp_path / "a.bin"} | keys, batch={"max_rows": 1})))
