"""File formats. A new one is a module here and a line in FORMATS: see `base.Format`."""

from headrace.errors import DataError, JobError
from headrace.job.memory import MEMORY, TABLE_FILE
from headrace_server.ingest.files import File
from headrace_server.ingest.formats import arrow, delimited, json_rows, parquet, tables, tar, text
from headrace_server.ingest.formats.base import Format
from headrace_server.ingest.formats.streams import SAVE_AS_CSV
from headrace_server.ingest.media.references import AUDIO_PATH
from headrace_server.ingest.recipe import Reading

# By the endings of their files. The job's `format` is one of these too.
FORMATS: dict[str, Format] = {
    **dict.fromkeys(("parquet", "parq", "pq"), parquet),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), arrow),
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "json"), json_rows),
    **dict.fromkeys(("csv", "tsv", "tab"), delimited),
    **dict.fromkeys(("txt", "text"), text),
    **dict.fromkeys(("tar", "tgz"), tar),
}
COMPRESSED = ("gz", "gzip", "zst", "zstd", "bz2", "xz")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def format_of(file: File, reading: Reading) -> Format:
    if file.name.startswith(MEMORY) and file.name.endswith(TABLE_FILE):
        return tables
    if not reading.format and file.name.lower().endswith(WORKBOOKS):
        raise DataError(f"{file.name} is a workbook; {SAVE_AS_CSV}, or leave it out with a glob")
    if reading.aligned or reading.format:
        if not (stated := FORMATS.get(reading.format or "text")):
            raise JobError(f"`format` is {reading.format!r}; use one of {', '.join(FORMATS)}")
        return stated
    *_, inner, ending = ["", "", *file.name.rpartition("/")[2].lower().split(".")[1:]]
    if not (found := FORMATS.get(inner if ending in COMPRESSED else ending)):
        if AUDIO_PATH.fullmatch(file.name):
            raise DataError(f"{file.name} is audio, not a table of rows; let `path` name a manifest that lists it")
        known = ", ".join(FORMATS)
        raise DataError(f"{file.name} has no known ending ({known}); set `format`, or leave it out with a glob")
    tabular = reading.delimiter or reading.column_names or reading.quotes is not None or reading.header
    return delimited if found is text and tabular else found
