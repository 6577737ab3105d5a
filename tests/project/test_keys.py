"""Pins the names of the cache's files, and the fields of its records.

A key is a hash of JSON that holds the names and the order of dataclass fields, so renaming a field would make every
user's cache miss. Between them, these jobs give each such field a value other than its default. keys.json has for each:

- `names`: the files whose keys are the same on any machine.
- `hashed`: the JSON behind each key that holds a file's path and times, or a tokenizer as its library writes it.
  `$folder`, `$size NAME`, `$version NAME` and `$tokenizer` stand for those, and `{"$key": ...}` for a key within it.

Change keys.json only together with the version of the reader, the index, the vocabulary or the cache.
"""

import contextlib
import json
from pathlib import Path

import pytest
import xxhash

import headrace
from tests.support.byte_tokens import byte_tokenizer, chat, stored_source, text_source
from tests.support.data import row_ids, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")

PINNED = json.loads(Path(__file__).with_name("keys.json").read_text())
NAMED = "blocks", "indexes", "plans", "runs"
HASHED = "pieces", "splits", "spools", "contents", "vocabularies"
JSON_RECORDS = "pieces", "splits", "contents", "indexes", "runs", "vocabularies"
# The keys of these are data, such as the names of columns.
MAPPINGS = {"sources", "eval", "columns", "types", "groups", "limits", "classes", "longest", "templates", "remarks"}
CHECKSUM_DIGITS = 32
HERE = Path()


def job_of(source, **job):
    return {"sources": {"data": source}, "batch": {"max_tokens": 256}} | job


def planned(source=None, **job):
    """A source with just enough rows for its plans to be kept."""
    path = write_tokens(Path("tokens.parquet"), [2 + row * row % 11 for row in range(2**13)])
    return job_of({"path": path} | (source or {}), loss="causal", **job)


def tokenized(rows, columns, tokenizer=None, **source):
    return text_source(HERE, rows, columns, tokenizer) | {"tokenizer": "./bytes"} | source


def limits():
    batch = {"max_tokens": 256, "max_rows": 16, "rows_multiple": 2, "pad_multiple": 4, "pool": 5}
    return planned(seed=5, ranks=2, epochs=2, curriculum=1, batch=batch | {"drop_remainder": True})


def buckets():
    return planned(shuffle=False, batch={"buckets": [{"length": 4, "rows": 32}, {"length": 12, "rows": 8}]})


def packed():
    source = {"max_length": 8, "too_long": "split"}
    return planned(source, mix="weighted", steps=3, batch={"max_tokens": 256, "layout": "packed"})


def chunks():
    paths = [write_tokens(Path(f"{part}.parquet"), [5, 9, 14, 3], first_row=part) for part in range(2)]
    return job_of({"path": paths, "rotate": True, "chunk": 8}, loss="causal", eval={"held": {"path": paths[0]}})


def features():
    rows = [{"frames": [[0.5, 1.5]] * (2 + row), "marks": [1] * (2 + row)} for row in range(4)]
    return job_of(stored_source(HERE, rows) | {"columns": {"frames": {}, "marks": {"aligned_with": "frames"}}})


def pairs():
    names = [f"{side}_{column}" for side in ("chosen", "rejected") for column in ("input_ids", "labels")]
    rows = [{name: [row + 1] * (3 + row + name.startswith("c")) for name in names} for row in range(6)]
    rules = {
        "columns": {name: {} for name in names} | {"chosen_input_ids": {"max_length": 7}},
        "length": {"sum": ["chosen_input_ids", "rejected_input_ids"]},
        "too_long": "skip",
    }
    return job_of(stored_source(HERE, rows) | rules, loss="causal")


def uneven_columns():
    rows = [{"input_ids": [1, 2, 3], "tags": [4] * (2 if row == 3 else 3)} for row in range(30)]
    columns = {"input_ids": {}, "tags": {"aligned_with": "input_ids"}}
    return job_of(stored_source(HERE, rows) | {"columns": columns, "on_error": "skip"})


def chats():
    rows = [{"messages": chat("Grind it?", "Yes" + "!" * row), "kit": None} for row in range(5)]
    column = {"chat": "messages", "train_on": "last", "tools": "kit", "eos": True, "accept": "lost_messages"}
    return job_of(tokenized(rows, {"input_ids": column}), loss="causal")


def texts():
    closing = byte_tokenizer()
    processors = pytest.importorskip("tokenizers").processors
    closing.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B:1 </s>:1", [("</s>", 256)])
    rows = [{"ask": "wheat " * row, "answer": "flour", "kind": "ab"[row % 2]} for row in range(1, 6)]
    columns = {
        "input_ids": {
            "text": ["ask", "answer"],
            "prefix": "Q: ",
            "train_on": "last",
            "eos": False,
            "accept": "lost_messages",
        },
        "other_ids": {"text": "answer", "special_tokens": False, "eos": True},
        "kind": {"classes": ["a", "b"], "dtype": "int16"},
    }
    return job_of(tokenized(rows, columns, closing, max_length=24, too_long="truncate"), loss="causal")


def aligned_files():
    Path("train.de").write_text("Mehl\nWasser\n")
    Path("train.en").write_text("flour\nwater\n")
    columns = {"input_ids": {"text": "de"}, "labels": {"text": "en"}}
    return job_of(tokenized([], columns, path="train.de", aligned=["de", "en"]), loss="tokens")


def stated_table():
    Path("table.dat").write_text("a|b\n1,5|2\n2,5|3\n", "cp1252")
    reading = {"format": "csv", "encoding": "cp1252", "delimiter": "|", "quotes": False, "decimal": ",", "header": 1}
    return job_of({"path": "table.dat", "column_names": ["size", "count"]} | reading)


def widened_types():
    Path("0.csv").write_text("size,count\n1,2\n3,4\n")
    Path("1.csv").write_text("size,count\n1.5,2\n3.5,4\n")
    return job_of({"path": "*.csv", "decimal": "."})


def table_in_pieces():
    """A piece has 32 MiB."""
    Path("large.csv").write_text("size; note\n" + "".join(f"{row}; {'x' * 1000};\n" for row in range(38_000)))
    return job_of({"path": "large.csv", "columns": ["size"]})


def interrupted():
    """A piece of a JSON array is spooled, and its copy stays when a broken row stops the preparation."""
    rows = [{"input_ids": [1, 2] if row != 5 else "no list", "note": "x" * 2**16} for row in range(130)]
    Path("array.json").write_text(json.dumps(rows, indent=1))
    return job_of({"path": "array.json", "columns": ["input_ids"]})


def transformed():
    Path("mill.dist-info").mkdir()
    Path("mill.dist-info/METADATA").write_text("Name: mill\nVersion: 1.5\n")
    Path("mill.dist-info/entry_points.txt").write_text("[headrace.transforms]\nsame = copy:copy\n")
    return job_of(stored_source(HERE, [{"input_ids": [1, 2, 3]}]) | {"transform": "same"})


JOBS = [
    *(limits, buckets, packed, chunks, features, pairs, uneven_columns, chats, texts),
    *(aligned_files, stated_table, widened_types, table_in_pieces, interrupted, transformed),
]


def key_of(parts):
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def files_of(cache, kind):
    return sorted(cache.glob(f"v1/{kind}/*/*"))


def filled(template, cache):
    if isinstance(template, list):
        return [filled(each, cache) for each in template]
    if isinstance(template, dict):
        own = {name: filled(value, cache) for name, value in template.items()}
        return key_of(own["$key"]) if "$key" in own else own
    if not isinstance(template, str):
        return template
    if template == "$tokenizer":
        (copy,) = files_of(cache, "tokenizers")
        return copy.name
    if template.startswith("$version "):
        status = Path(template.removeprefix("$version ")).stat()
        return f"{status.st_mtime_ns} {status.st_ctime_ns}"
    if template.startswith("$size "):
        return Path(template.removeprefix("$size ")).stat().st_size
    return template.replace("$folder", str(Path.cwd()))


def fields_in(value, path=""):
    """Each field of a record, as in `blocks.columns.*.type`."""
    if isinstance(value, list):
        for each in value:
            yield from fields_in(each, path)
    elif isinstance(value, dict):
        for name, own in value.items():
            yield (field := f"{path}.{'*' if path.rpartition('.')[2] in MAPPINGS else name}".lstrip("."))
            yield from fields_in(own, field)


def fields_of(cache, kind):
    records = (json.loads(path.read_bytes()[CHECKSUM_DIGITS:]) for path in files_of(cache, kind))
    return {field for record in records for field in fields_in(record)}


def fill_cache(make, folder):
    """Opens a job in a folder of its own, and gives its cache."""
    expected = pytest.raises(headrace.DataError) if make is interrupted else contextlib.nullcontext()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HEADRACE_CACHE", str(folder / "cache"))
        job = make()
        patch.syspath_prepend(folder)
        with expected, headrace.Loader(job) as loader:
            len(loader)
    return folder / "cache"


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    pytest.importorskip("tokenizers")
    return {make.__name__: fill_cache(make, tmp_path_factory.mktemp("keys")) for make in JOBS}


@pytest.mark.parametrize("name", [make.__name__ for make in JOBS])
@pytest.mark.slow
def test_a_job_has_the_keys_it_always_has(name, caches, monkeypatch):
    cache, pinned = caches[name], PINNED["jobs"][name]
    monkeypatch.chdir(cache.parent)
    expected = {kind: pinned["names"].get(kind, []) for kind in NAMED}
    expected |= {kind: sorted(map(key_of, filled(pinned["hashed"].get(kind, []), cache))) for kind in HASHED}
    assert {kind: [path.name for path in files_of(cache, kind)] for kind in expected} == expected


@pytest.mark.parametrize("kind", JSON_RECORDS)
def test_records_keep_their_fields(kind, caches):
    """A release may add a field, but must go on reading and writing these."""
    found = {field for cache in caches.values() for field in fields_of(cache, kind)}
    assert [field for field in PINNED["fields"][kind] if field not in found] == []


@pytest.mark.parametrize("kind", [*JSON_RECORDS, "plans", "spools", "tokenizers"])
def test_a_record_lies_under_its_first_two_digits_and_starts_with_its_checksum(kind, caches):
    paths = [path for cache in caches.values() for path in files_of(cache, kind)]
    assert paths
    for path in paths:
        content = path.read_bytes()
        checksum = xxhash.xxh3_128_hexdigest(content[CHECKSUM_DIGITS:])
        assert (path.parent.name, content[:CHECKSUM_DIGITS].decode()) == (path.name[:2], checksum)
        assert kind != "tokenizers" or path.name == checksum


def test_a_tokenizer_from_the_hub_is_kept_under_its_name(tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    source = text_source(tmp_path, [{"text": "flour"}], {"input_ids": {"text": "text"}})
    with headrace.Loader(job_of(source)) as loader:
        len(loader)
    (record,), key = files_of(cache_folder, "vocabularies"), key_of([1, "mill/bytes@v2"])
    (folder := cache_folder / "v1/vocabularies" / key[:2]).mkdir(exist_ok=True)
    record.rename(folder / key)
    with headrace.Loader(job_of(source | {"tokenizer": "mill/bytes@v2"})) as loader:
        assert list(map(row_ids, loader)) == [[0]]


def test_a_live_run_is_pinned_under_its_job_and_its_fingerprint(tmp_path, cache_folder, monkeypatch):
    """Releases that share a cache join each other's runs by this name, and spare them in a prune."""
    monkeypatch.chdir(tmp_path)
    job = '{"sources":{"data":{"path":["tokens.parquet"]}},"batch":{"max_tokens":256}}'
    with headrace.Loader(job_of({"path": write_tokens(Path("tokens.parquet"), [3, 4])})) as loader:
        len(loader)
        (run,) = files_of(cache_folder, "runs")
        pins = [path.name for path in (cache_folder / "v1/pins").iterdir()]
    assert pins == [f"{key_of([job, 1, str(Path.cwd())])}-{run.name}"]
