"""Writes files, and reads back what a loader serves from them."""

import csv
import functools
import json
import random
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.job import Source
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.contents import prepare_contents
from headrace_server.ingest.files import Roots
from headrace_server.ingest.listing import list_source
from headrace_server.storage.cache import Cache

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
ROBERTA = "FacebookAI/roberta-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

WORDS = "the river turns a wheel, and Müller's mill grinds; naïve café 水車 🙂 (x) don't WATER e.g. 42".split()  # noqa: SIM905


def sentences(count, longest=20, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]


@functools.cache
def reference(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def rows_in(batch):
    """Each row without its padding, by id."""
    columns = dict(batch.strings)
    for name, tensor in batch.items():
        if not name.endswith(("attention_mask", "position_ids")):
            values = tensor.tolist()
            columns[name] = values if tensor.ndim == 1 else [v[:n] for v, n in zip(values, batch.lengths(name))]
    return {row: {name: own[at] for name, own in columns.items()} for at, row in enumerate(batch.row_ids.tolist())}


def job_of(path, loss="rows", **source):
    return {"sources": {"data": {"path": path, **source}}, "loss": loss, "batch": {"max_rows": 512}}


def served_by_id(path, **source):
    with headrace.Loader(job_of(path, **source)) as loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*broken rows? (is|are) skipped")
        found = [item for step in loader for batch in step for item in rows_in(batch).items()]
    assert len(found) == len(dict(found))
    return dict(sorted(found))


def served(path, **source):
    found = served_by_id(path, **source)
    assert list(found) == list(range(len(found)))
    return list(found.values())


def column(name, path, **source):
    return [row[name] for row in served(path, **source)]


def warnings_of(job):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with headrace.Loader(job) as loader:
            list(loader)
    return " ".join(str(each.message) for each in seen if issubclass(each.category, headrace.HeadraceWarning))


def refusal(path, **source):
    with pytest.raises(headrace.HeadraceError) as caught:
        served_by_id(path, **source)
    return str(caught.value)


def contents_of(path, runner=None, roots=None, **source):
    listing = list_source(Source(path=path, **source), Roots(roots), Cache())
    return prepare_contents(Cache(), "data", listing, runner or TaskRunner())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_jsonl(path, rows):
    return write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table), path, **options)
    return path


def write_arrow(path, table, new=pa.ipc.new_stream, rows=None, **options):
    table = pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table)
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def compressed(path, codec, ending):
    packed = path.with_name(f"{path.name}.{ending}")
    with pa.CompressedOutputStream(str(packed), codec) as stream:
        stream.write(path.read_bytes())
    path.unlink()
    return packed
