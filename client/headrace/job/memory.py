"""Rows, tokenizers and functions that a job holds as Python objects.

A job travels as JSON, so each object becomes a URL, and a loader without a server reads it like a folder of files.
The URL of rows or of a tokenizer is a hash of its content, which lets a second run find them in the cache.
"""

import datetime
import itertools
import json
import sys
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pydantic_core import to_jsonable_python

MEMORY = "memory://"
TABLE_FILE, JSON_FILE, FUNCTION_FILE = "rows.table", "rows.json", "function"
FEATURES = b"huggingface"  # the key of a schema's metadata under which `datasets` keeps the names of classes
# The rows of a shuffled data set lie in all of its record batches, so many are gathered at once.
PART_BYTES = 32 * 2**20


class File(NamedTuple):
    content: Any  # bytes, TableRows or a function
    size: int


class Folder(dict[str, File]):
    """It lives for as long as a job holds its handle."""


folders: weakref.WeakValueDictionary[str, Folder] = weakref.WeakValueDictionary()


class Handle(str):
    """The URL of a folder, or of a file in it."""

    folder: Folder

    def __new__(cls, key: str, files: Mapping[str, File], name: str = "") -> "Handle":
        handle = super().__new__(cls, f"{MEMORY}{key}/{name}".rstrip("/"))
        handle.folder = folders.setdefault(key, Folder())
        handle.folder.update(files)  # an older table with this hash may have been changed since
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        key, _, name = self.removeprefix(MEMORY).partition("/")
        return Handle, (key, dict(self.folder), name)

    def __deepcopy__(self, _: object) -> "Handle":
        return self


class TableRows:
    """The rows of an Arrow table, or those at some indices, as `datasets` keeps a `select`, `filter` or `shuffle`."""

    def __init__(self, table: pa.Table, indices: Any = None) -> None:
        features = (table.schema.metadata or {}).get(FEATURES)
        self.table, self._indices = table.replace_schema_metadata(features and {FEATURES: features}), indices
        self.count = len(table if indices is None else indices)
        # A power of two, so that equal rows in other record batches mostly give the same hash.
        self.part_rows = 1 << max(1, PART_BYTES * len(table) // max(1, table.nbytes)).bit_length() - 1

    def batches(self, start: int, stop: int, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        table = self.table if columns is None else self.table.select(columns)
        for first in range(start, stop, self.part_rows):
            own = slice(first, min(stop, first + self.part_rows))
            part = table[own] if self._indices is None else _gathered(table, self._indices[own])
            yield from part.combine_chunks().to_batches()

    def digest(self) -> tuple[str, int]:
        """A hash of the rows, and about their size."""
        # Reading all of a table in order is faster than gathering a large part of it.
        is_large_part = self._indices is not None and 0 < len(self.table) <= 8 * self.count
        rows, sink = TableRows(self.table) if is_large_part else self, _HashingFile()
        with pa.ipc.new_stream(sink, rows.table.schema) as writer:
            for batch in rows.batches(0, rows.count):
                writer.write_batch(batch)
        if is_large_part:
            sink.hash.update(self._indices.tobytes())
        return sink.hash.hexdigest(), sink.size * max(1, self.count) // max(1, rows.count)


def is_data(given: Any) -> bool:
    """As opposed to paths, or to a source's keys."""
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], Mapping)
    library = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    is_arrow = isinstance(given, pa.Table | pa.RecordBatch)
    return is_arrow or _is(given, "pandas", "DataFrame") or _is(given, "datasets", *library)


def data_handle(given: Any) -> Handle:
    if isinstance(given, list | tuple) and is_data(given):
        content = b"[" + b",\n".join(itertools.starmap(_as_json, enumerate(given))) + b"]"
        return Handle(xxhash.xxh3_128_hexdigest(content), {JSON_FILE: File(content, len(content))}, JSON_FILE)
    key, size = (rows := _table_rows(given)).digest()
    return Handle(key, {TABLE_FILE: File(rows, size)}, TABLE_FILE)


def tokenizer_handle(given: Any) -> Handle:
    """The two files that `save_pretrained` would write."""
    given = getattr(given, "tokenizer", given) if _is(given, "transformers", "ProcessorMixin") else given
    if _is(given, "transformers", "Wav2Vec2CTCTokenizer"):
        return _ctc_handle(given)
    backend = getattr(given, "backend_tokenizer", given)
    if not _is(backend, "tokenizers", "Tokenizer") and not _is(backend, "tokenizers.implementations", "BaseTokenizer"):
        raise ValueError(
            f"expected a name, a folder, or a tokenizer that `tokenizers` runs, found a {type(given).__name__}; "
            "for another kind, tokenize with a `transform`"
        )
    if getattr(backend, "encode_special_tokens", False) or getattr(given, "split_special_tokens", False):
        raise ValueError("a tokenizer with `split_special_tokens` would cut its chat template apart; turn that off")
    settings: dict[str, Any] = {"pad_token": backend.padding["pad_token"]} if backend.padding else {}
    if backend is not given:
        template = given.chat_template
        named = [{"name": name, "template": own} for name, own in template.items()] if type(template) is dict else None
        settings = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | dict(given.special_tokens_map)
        settings |= {"chat_template": named or template, "model_input_names": given.model_input_names}
    texts = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings, default=str)}
    return _texts_handle(texts)


def _ctc_handle(given: Any) -> Handle:
    added = {number: own.__getstate__() for number, own in given.added_tokens_decoder.items()}
    settings = dict(given.special_tokens_map) | {"tokenizer_class": "Wav2Vec2CTCTokenizer"}
    settings |= {key: getattr(given, key) for key in ("do_lower_case", "word_delimiter_token")}
    settings |= {"added_tokens_decoder": added}
    return _texts_handle({"vocab.json": json.dumps(given.encoder), "tokenizer_config.json": json.dumps(settings)})


def _texts_handle(texts: Mapping[str, str]) -> Handle:
    files = {name: File(content := text.encode(), len(content)) for name, text in texts.items()}
    return Handle(xxhash.xxh3_128_hexdigest(b"".join(file.content for file in files.values())), files)


def function_handle(given: Any) -> Handle:
    """Nothing can tell whether a function still does what it did, so its results are never taken from the cache."""
    if not callable(given):
        raise ValueError(f"expected the name of an entry point, or a function, found a {type(given).__name__}")
    return Handle(uuid.uuid4().hex, {FUNCTION_FILE: File(given, 0)}, FUNCTION_FILE)


def _is(given: Any, module: str, *classes: str) -> bool:
    """Imports nothing: whoever has such an object has imported its library."""
    library = sys.modules.get(module)
    return library is not None and isinstance(given, tuple(getattr(library, name) for name in classes))


def _table_rows(given: Any) -> TableRows:
    if isinstance(given, pa.Table | pa.RecordBatch):
        return TableRows(pa.table(given))
    if _is(given, "pandas", "DataFrame"):
        try:
            return TableRows(pa.Table.from_pandas(given.copy()))  # Arrow would share memory that pandas may change
        except (pa.ArrowException, OverflowError, ValueError) as error:
            reason = "; ".join(map(str, error.args))[:300]
            raise ValueError(f"Arrow cannot hold the DataFrame ({reason}); pass `frame.to_dict('records')`") from None
    if _is(given, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise ValueError(f"this holds the splits {list(given)}; pass one, as in `dataset['train']`")
    if _is(given, "datasets", "IterableDataset"):
        raise ValueError("planning needs every row's length, so load the data set without `streaming`, or use `path`")
    if not _is(given, "datasets", "Dataset"):
        found = f"a {type(given).__name__}"
        if isinstance(given, list):
            found = f"a list of {type(given[0]).__name__}" if given else "an empty list"
        raise ValueError(f"expected a Dataset, a Table, a DataFrame or a list of dicts, found {found}; or use `path`")
    if given.format["type"] == "custom":
        raise ValueError("the data set has a `set_transform`, which its stored rows lack; apply that with `map`")
    names = given.column_names if given.format["output_all_columns"] else given.format["columns"]
    indices = None if given._indices is None else given._indices.column(0).to_numpy().astype(np.int64)
    table = given.data.table.select([name for name in given.column_names if name in names])
    return TableRows(table.replace_schema_metadata(given.features.arrow_schema.metadata), indices)


def _gathered(table: pa.Table, indices: Any) -> pa.Table:
    """`Table.take` would first join all the table's record batches."""
    batches = table.to_batches()
    firsts = np.cumsum([0, *map(len, batches)])
    order = np.argsort(indices, kind="stable")
    parts = np.split(indices[order], indices[order].searchsorted(firsts[1:-1]))
    taken = [batch.take(own - first) for batch, first, own in zip(batches, firsts, parts) if len(own)]
    return pa.Table.from_batches(taken).take(np.argsort(order))


def _as_json(number: int, row: Any) -> bytes:
    try:
        return _encode(row).encode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"row {number} holds what JSON cannot ({error}); convert or remove that field") from None


def _as_plain(value: Any) -> Any:
    if _is(value, "pandas.api.typing", "NAType", "NaTType"):
        return None
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.floating):
        return float(str(value))  # 0.7, and not 0.699999988
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, bytes | bytearray):
        raise TypeError("bytes")
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)


_encode = json.JSONEncoder(default=_as_plain, separators=(",", ":")).encode


class _HashingFile:
    closed = False

    def __init__(self) -> None:
        self.hash, self.size = xxhash.xxh3_128(), 0

    def write(self, content: Any) -> None:
        self.hash.update(content)
        self.size += len(content)
