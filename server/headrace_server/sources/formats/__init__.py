"""File formats. A new one is a module here and a line in FORMATS."""

from headrace.errors import DataError
from headrace_server.sources.files import File
from headrace_server.sources.formats import arrow, parquet
from headrace_server.sources.formats.base import Format

FORMATS: dict[tuple[str, ...], Format] = {
    (".parquet", ".pq"): parquet,
    (".arrow", ".arrows", ".feather", ".ipc"): arrow,
}


def format_of(file: File) -> Format:
    for endings, found in FORMATS.items():
        if file.name.lower().endswith(endings):
            return found
    known = ", ".join(ending for endings in FORMATS for ending in endings)
    raise DataError(f"{file.name} has no known ending ({known}); rename it, or leave it out with a glob")
