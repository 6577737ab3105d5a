"""Each kind of token file is served token for token, and one that cannot be read gets its cause and its remedy."""

import gzip
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace.errors import AccessError, DataError, HeadraceWarning, JobError
from headrace_server.ingest.files import SIZES
from tests.support.byte_tokens import text_source
from tests.tokens.support import (
    EOS,
    FAIRSEQ_CODES,
    MEGATRON,
    MEGATRON_DTYPES,
    documents,
    job_of,
    joined,
    megatron_rows,
    served,
    write_llmc,
    write_pair,
)

pytestmark = pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")
ROWS = documents(200)
TOKENS = joined(ROWS)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [*MEGATRON_DTYPES, "sentences", "multimodal", "merged"])
def test_what_megatron_wrote(name):
    rows = megatron_rows(name if name in MEGATRON_DTYPES else "uint16") * (1 + (name == "merged"))
    assert served(job_of(str(MEGATRON / name))) == rows
    assert joined(served(job_of({"path": MEGATRON / name, "chunk": 7}))) == joined(rows)


@pytest.mark.parametrize("dtype", FAIRSEQ_CODES)
def test_fairseqs_index_in_every_type(dtype, tmp_path):
    top = min(int(np.iinfo(dtype).max), 2**63 - 1)
    rows = [[top - token % 100 for token in row] for row in ROWS]
    assert served(job_of(write_pair(tmp_path / "train.de-en.de", rows, dtype))) == rows


def test_files_of_several_types_and_kinds_are_one_source(tmp_path):
    write_pair(tmp_path / "a", ROWS, "uint64")
    write_pair(tmp_path / "b", [], "uint16")
    write_pair(tmp_path / "c", [[], [4_000_000_000], []], "uint32")
    for ending in ".bin", ".idx":
        shutil.copy(MEGATRON / f"int8{ending}", f"d{ending}")
    np.save("e.npy", np.array(TOKENS, np.uint16))
    expected = [*TOKENS, 4_000_000_000, *joined(megatron_rows("int8")), *TOKENS]
    assert joined(served(job_of({"path": ".", "chunk": 64}))) == expected


@pytest.mark.parametrize(
    "path", ["d/a_doc", "d/a_doc.bin", "d/a_doc.idx", "d/*.bin", "d/*.idx", "d/*_doc", "d/a*", "d", ["d/a_doc", "d"]]
)
def test_each_way_to_name_a_pair_serves_it_once(path, tmp_path):
    write_pair(tmp_path / "d/a_doc", ROWS)
    for name in "dict.txt", "dict.de.txt", "preprocess.log":
        Path("d", name).write_text("the 100\n")
    assert served(job_of(path)) == ROWS


FLAT = {
    "numpy": (lambda path: np.save(path.open("wb"), np.array(TOKENS, np.int32)), {}),
    "numpy 2.0": (lambda path: np.lib.format.write_array(path.open("wb"), np.array([TOKENS]), (2, 0)), {}),
    "llm.c": (lambda path: write_llmc(path, TOKENS, "uint16"), {"dtype": "uint16"}),
    "llm.c for Llama": (lambda path: write_llmc(path, TOKENS, "uint32"), {}),
    "raw": (lambda path: np.array(TOKENS, np.uint32).tofile(path), {"dtype": "UInt32"}),
}


@pytest.mark.parametrize("name", ["a.npy", "a.bin", "shard_00"])
@pytest.mark.parametrize("kind", FLAT)
def test_flat_files(kind, name):
    write, flat = FLAT[kind]
    write(Path(name))
    assert served(job_of({"path": name, "flat": flat | {"eos": EOS}})) == ROWS
    assert served(job_of({"path": name, "flat": flat}, batch={"max_rows": 1})) == [TOKENS]


@pytest.mark.parametrize("seed", range(6))
def test_rows_do_not_depend_on_where_a_scan_is_divided(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(SIZES, "piece_bytes", 12 + 5 * seed)
    monkeypatch.setattr(SIZES, "batch_bytes", 1 + 7 * seed)
    rows = documents(20, 3, seed) + documents(6, 700, seed) + [[5, 6]] * (seed % 2)
    np.save("a.npy", np.array(joined(rows), np.uint16))
    batch = {"max_tokens": 1024}
    assert served(job_of({"path": "a.npy", "flat": {"eos": EOS}}, batch=batch)) == rows
    assert served(job_of(write_pair(tmp_path / "b", rows), batch=batch)) == rows


def test_a_file_of_more_than_two_billion_tokens():
    with Path("a.bin").open("wb") as file:
        file.seek(2**32 + 96)  # a sparse file
        file.write(bytes([1, 2, 3, 4]))
    source = {"path": "a.bin", "flat": {"dtype": "uint8"}}
    for keys in {"chunk": 2**20}, {"max_length": 2**20, "too_long": "split"}:
        with headrace.Loader(job_of(source | keys, batch={"max_rows": 1}, shuffle=False), device="cpu") as loader:
            (last,) = loader.step(4096)
        assert last["input_ids"].tolist() == [[0] * 96 + [1, 2, 3, 4]]
        assert last.row_ids[0] * 2**20 + last.offsets[0] == 2**32


def patch(name, at, content):
    with Path(name).open("r+b") as file:
        file.seek(at)
        file.write(content)


def resize(name, by):
    with Path(name).open("r+b") as file:
        file.truncate(Path(name).stat().st_size + by)


class Explosive:
    def __reduce__(self):
        return Path("unpickled").touch, ()


RAW = {"path": "raw.npy", "flat": {"dtype": "uint16"}}
BAD = {
    "no index": (lambda: Path("a.idx").unlink(), "a.bin", r"a\.bin has no header.*put its \.idx beside it"),
    "no index, by prefix": (lambda: Path("a.idx").unlink(), "a", r"a\.bin has no header"),
    "no tokens": (lambda: Path("a.bin").unlink(), "a", r"a\.idx has no .*a\.bin beside it"),
    "short tokens": (lambda: resize("a.bin", -2), "a", r"a\.bin has .* bytes, and .*a\.idx describes"),
    "long tokens": (lambda: resize("a.bin", 2), "a", "do not match"),
    "short index": (lambda: resize("a.idx", -8), "a", r"a\.idx is cut off"),
    "empty index": (lambda: Path("a.idx").write_bytes(b""), "a", r"a\.idx is cut off"),
    "huge count": (lambda: patch("a.idx", 18, b"\xff" * 8), "a", r"a\.idx is cut off or damaged"),
    "wrong length": (lambda: patch("a.idx", 26 + 4 * 7, struct.pack("<i", 77)), "a", r"a\.idx is damaged.*sequence 8"),
    "negative length": (lambda: patch("a.idx", 26, struct.pack("<i", -1)), "a", r"a\.idx is damaged.*sequence 0"),
    "version": (lambda: patch("a.idx", 9, b"\x02"), "a", "version 2"),
    "dtype code": (lambda: patch("a.idx", 17, b"\x63"), "a", "unknown dtype 99"),
    "floats": (None, str(MEGATRON / "float32"), "describes floats"),
    "torchnet": (lambda: patch("a.idx", 0, b"TNTIDX\0\0"), "a", "--dataset-impl mmap"),
    "other index": (lambda: patch("a.idx", 0, b"PACK"), "a", "no Megatron or fairseq index"),
    "no dtype": (None, {"path": "raw.npy", "flat": {"eos": 0}}, r"raw\.npy has no header.*flat: \{dtype: uint16\}"),
    "odd size": (lambda: resize("raw.npy", -1), RAW, "no whole number of uint16"),
    "other dtype": (None, RAW | {"path": "b.npy"}, "says that it holds int32"),
    "short numpy": (lambda: resize("b.npy", -4), "b.npy", r"b\.npy is cut off"),
    "numpy header": (lambda: patch("b.npy", 12, b"(((("), "b.npy", "header that is cut off or damaged"),
    "short llm.c": (lambda: resize("c.bin", -2), "c.bin", r"c\.bin is cut off"),
    "llm.c version": (lambda: patch("c.bin", 4, b"\x09"), "c.bin", "unknown version 9"),
    "float numpy": (lambda: np.save("b.npy", np.ones(9)), "b.npy", "values of type float64"),
    "big-endian": (lambda: np.save("b.npy", np.ones(9, ">u2")), "b.npy", "little-endian"),
    "table": (lambda: np.save("b.npy", np.ones((4, 8), int)), "b.npy", r"shape \(4, 8\).*chunk: 8"),
    "objects": (lambda: np.save("b.npy", np.array([Explosive()])), "b.npy", "pickled objects"),
    "pickle": (lambda: Path("t.pt").write_bytes(pickle.dumps(Explosive())), RAW | {"path": "t.pt"}, "an archive"),
    "gzip": (lambda: Path("a.npy.gz").write_bytes(gzip.compress(b"ab")), RAW | {"path": "a.*"}, "compressed"),
    "two kinds": (lambda: Path("a.jsonl").write_text('{"a": 1}'), "a.*", r"a\.jsonl is no token file"),
    "eos": (None, RAW | {"flat": {"dtype": "uint16", "eos": 128_001}}, "cannot be `eos: 128001`"),
    "empty": (lambda: Path("raw.npy").write_bytes(b""), RAW, "it is empty"),
    "narrow": (None, {"path": "a", "columns": {"input_ids": {"dtype": "int16"}}}, r"a\.bin holds the id .* of 32,768"),
}


@pytest.mark.parametrize("case", BAD)
def test_files_that_cannot_be_read(case, tmp_path):
    damage, source, message = BAD[case]
    write_pair(tmp_path / "a", ROWS)
    np.array(TOKENS, np.uint16).tofile("raw.npy")
    np.save("b.npy", np.array(TOKENS, np.int32))
    write_llmc(Path("c.bin"), TOKENS, "uint16")
    if damage:
        damage()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(DataError, match=message):
        len(headrace.Loader(job_of(source)))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_megatron_index_cut_anywhere_is_refused():
    shutil.copy(MEGATRON / "uint16.bin", "a.bin")
    index = (MEGATRON / "uint16.idx").read_bytes()
    for size in *range(0, len(index), 7), 26 + 12 * 12:  # the last has the size of fairseq's
        Path("a.idx").write_bytes(index[:size])
        with pytest.raises(DataError, match=r"a\.idx"):
            len(headrace.Loader(job_of("a")))


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"where": {"lang": "en"}}, "`where` has no meaning"),
        ({"aligned": ["de", "en"]}, "`aligned` has no meaning"),
        ({"columns": ["input_ids", "labels"]}, "one column `input_ids`"),
        ({"flat": {"dtype": "uint16"}, "holdout": {"valid": 0.1}}, "give `flat` its `eos`"),
        ({"boundaries": "documents"}, "add `chunk`"),
    ],
)
def test_settings_without_a_meaning(keys, message, tmp_path):
    with pytest.raises(JobError, match=message):
        len(headrace.Loader(job_of({"path": write_pair(tmp_path / "a", ROWS)} | keys)))


@pytest.mark.parametrize(
    "dtype, flat, message",
    [
        ("uint32", {"dtype": "uint16"}, "wider than uint16"),
        ("uint16", {"dtype": "uint32"}, "narrower than uint32"),
        ("uint16", {"dtype": "uint16", "eos": 50_256}, "`eos: 50256` ends no row"),
    ],
)
def test_warnings_of_settings_that_do_not_fit_the_ids(dtype, flat, message):
    np.array(TOKENS * 2, dtype).tofile("a.bin")
    with pytest.warns(HeadraceWarning, match=message):
        len(headrace.Loader(job_of({"path": "a.bin", "flat": flat, "chunk": 64})))


def test_warnings_of_other_files_and_of_documents_in_sentences():
    np.save("a.npy", np.array(TOKENS))
    Path("a.csv.gz").write_bytes(gzip.compress(b"0,17,first\n"))  # as OLMo has beside its tokens
    with pytest.warns(HeadraceWarning, match=r"passed over: .*a\.csv\.gz"):
        assert served(job_of({"path": ".", "flat": {"eos": EOS}})) == ROWS
    with pytest.warns(HeadraceWarning, match="documents of several sequences"):
        served(job_of({"path": MEGATRON / "sentences", "chunk": 8, "boundaries": "documents"}))


def test_an_id_beyond_the_vocabulary_is_never_served(tmp_path):
    tokenizer = text_source(tmp_path, [], {})["tokenizer"]
    job = job_of({"path": "a.npy", "tokenizer": tokenizer, "chunk": 4096}, batch={"max_rows": 64})
    ids = np.full(2**20, 258, np.int16)
    for position, wrong, read in (5, 259, len), (100_000, 259, list), (100_000, -1, list):  # the first is sampled
        np.save("a.npy", np.where(np.arange(2**20) == position, np.int16(wrong), ids))
        with pytest.raises(DataError, match=rf"a\.npy holds the id {wrong} at byte {128 + 2 * position:,}.* 259;"):
            read(headrace.Loader(job))
    np.save("a.npy", ids)
    assert len(served(job)) == 256


@pytest.mark.parametrize("linked", [".bin", ".idx"])
def test_both_files_of_a_pair_lie_under_the_data_roots(linked, server, tmp_path):
    for ending in ".bin", ".idx":
        (Path.symlink_to if ending == linked else lambda to, file: shutil.copy(file, to))(
            Path(f"a{ending}"), MEGATRON / f"uint16{ending}"
        )
    for path in "a", "a.bin", "a.idx":
        with pytest.raises(AccessError, match="outside the server's data roots"):
            len(headrace.Loader(job_of(str(tmp_path / path)), server=server.address))
