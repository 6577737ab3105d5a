"""Parquet, in pieces of whole row groups."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.filters import may_match
from headrace_server.ingest.formats import base, concatenation, parquet_pages
from headrace_server.ingest.formats.base import Piece, Pieces, StoredBatch
from headrace_server.ingest.media.references import Place
from headrace_server.ingest.raw_batch import Findings, RawBatch, paths_in
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.stores import READ_AHEAD_BYTES, is_url

IS_TEXT = False


def split(file: File, recipe: Recipe) -> Pieces:
    with _opened(file, recipe, check_concatenation=True) as reader:
        groups = range(reader.parquet.num_row_groups)
        units = (StoredBatch(*reader.measure(at), at + 1, reader.batches([at])) for at in groups)
        yield from base.split_at_batches(units, recipe)


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    if copy is not None:
        yield from base.numbered(pa.ipc.open_stream(copy), piece.before)
        return
    with _opened(file, recipe, check_concatenation=piece.stop is None) as reader:
        first_row = piece.before
        for may_match_any, numbers in reader.runs(range(reader.parquet.num_row_groups)[piece.start : piece.stop]):
            stop = first_row + sum(reader.measure(number)[0] for number in numbers)
            if may_match_any:
                place_of = reader.finder(numbers[0])
                for rows in base.numbered(reader.batches(numbers), first_row):
                    yield replace(rows, place_of=place_of, why_copied=parquet_pages.WHY_COPIED)
            else:
                seen = Findings(filled=list(recipe.where))
                for start in range(first_row, stop, base.BATCH_ROWS):
                    places = np.arange(start, min(stop, start + base.BATCH_ROWS))
                    yield RawBatch({}, places, findings=seen, is_filtered=True)
            first_row = stop


class _Reader:
    def __init__(self, file: File, stream: pa.NativeFile, parquet: pq.ParquetFile, recipe: Recipe) -> None:
        self.parquet, self._metadata, self._stream = parquet, parquet.metadata, stream
        self._measures: dict[int, tuple[int, int]] = {}
        self._media = tuple(
            f"{own.fields[0].partition('.')[0]}." for own in (recipe.columns or {}).values() if own.media
        )
        found = list(paths_in(parquet.schema_arrow))
        if parquet.metadata.num_rows:  # an empty shard may have any columns, or none
            base.check_fields(file.name, recipe.fields, found)
        self._fields = recipe.fields and recipe.fields + [name for name in recipe.optional if name in found]
        wanted = tuple(f"{name}." for name in self._fields or ()) or ""
        self._leaves = [at for at, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(wanted)]
        where = {} if recipe.transform else recipe.where  # the conditions are about a transform's results
        paths = enumerate(leaf.path for leaf in parquet.schema)
        self._conditions = {at: where[path] for at, path in paths if path in where and found.count(path) == 1}

    def runs(self, numbers: range) -> Iterator[tuple[bool, list[int]]]:
        """Small row groups are read together. Each run comes with whether its groups `may_match`."""
        # Files are found by their row group, and Arrow cannot read a nested dictionary across groups.
        stay_apart = self._media or any("dictionary<" in str(own)[1:] for own in self.parquet.schema_arrow.types)
        for matches, alike in itertools.groupby(numbers, self.may_match):
            parts = [(at, *self.measure(at)) for at in alike]
            runs = ([at] for at, _, _ in parts) if stay_apart else base.runs_of(parts)
            yield from ((matches, run) for run in runs)

    def may_match(self, number: int) -> bool:
        """Whether the statistics of a row group leave room for a row that meets `where`."""
        for leaf, condition in self._conditions.items():
            if (found := self._metadata.row_group(number).column(leaf).statistics) and found.has_min_max:
                # Python cannot hold every time, nor a text that the writer cut within a character.
                with contextlib.suppress(ValueError, OverflowError):
                    kind = pa.float32() if found.physical_type == "FLOAT" else None
                    if not may_match(condition, pa.array([found.min, found.max], kind), found.null_count != 0):
                        return False
        return True

    def finder(self, number: int) -> Callable[[str], Place | None]:
        """Finds the files that a row group holds. Its pages are walked only if it has any."""

        @functools.cache
        def places() -> dict[str, Place]:
            group, found = self.parquet.metadata.row_group(number), dict[str, Place]()
            for at, leaf in enumerate(self.parquet.schema):
                if (
                    f"{leaf.path}.".startswith(self._media)
                    and leaf.physical_type == "BYTE_ARRAY"
                    and leaf.logical_type.type != "STRING"
                ):
                    found |= parquet_pages.places_in(self._stream, group.column(at), leaf)
            return found

        return lambda digest: places().get(digest)

    def measure(self, number: int) -> tuple[int, int]:
        """A row group's rows, and about how many bytes its wanted columns decode to."""
        if number not in self._measures:
            group = self._metadata.row_group(number)
            chunks = map(group.column, self._leaves if self.may_match(number) else ())
            size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
            self._measures[number] = group.num_rows, size
        return self._measures[number]

    def batches(self, numbers: list[int]) -> Iterator[pa.RecordBatch]:
        rows, size = map(sum, zip(*map(self.measure, numbers)))
        if not rows:
            return
        batch_rows = max(1, min(base.BATCH_ROWS, SIZES.batch_bytes * rows // max(1, size)))
        yield from self.parquet.iter_batches(batch_rows, numbers, self._fields, use_threads=False)


@contextlib.contextmanager
def _opened(file: File, recipe: Recipe, check_concatenation: bool) -> Iterator[_Reader]:
    """Only one task checks for concatenated files: the one that splits this file, or reads all of it."""
    with file.open() as stream:
        base.check_is_data(file.name, stream.read_at(min(32, file.size), 0))
        buffer = READ_AHEAD_BYTES if is_url(file.location) else 2**20
        parquet = pq.ParquetFile(stream, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True)
        if check_concatenation:
            concatenation.check_parquet(file.name, stream, parquet.metadata)
        yield _Reader(file, stream, parquet, recipe)
