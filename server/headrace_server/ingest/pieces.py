"""Cuts a file into pieces, and prepares one piece. These are the tasks that workers run."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from headrace.errors import DataError, StaleRunError
from headrace.job.memory import MEMORY
from headrace_server.core.arrays import Array
from headrace_server.core.columns import ABSENCES
from headrace_server.core.digests import key_of
from headrace_server.ingest.conversion import Converted, convert
from headrace_server.ingest.files import File
from headrace_server.ingest.filters import matching
from headrace_server.ingest.formats import format_of
from headrace_server.ingest.formats.base import Piece
from headrace_server.ingest.formats.streams import NOT_UTF8, READ_ERRORS
from headrace_server.ingest.named_files import Versions, are_unchanged, versions_of_named
from headrace_server.ingest.raw_batch import ColumnError, Findings, RawBatch, RowError, merge
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.tokenizing import Encoder
from headrace_server.ingest.transforms import transformed
from headrace_server.storage.blocks import Block, BlockWriter, all_present
from headrace_server.storage.cache import Cache

Result = TypeVar("Result")


@dataclass(frozen=True)
class PreparedPiece(Findings):
    blocks: list[Block]  # none of them empty
    leanings: dict[str, int] = field(default_factory=dict)  # by how many a column's numbers outnumber its strings
    versions: Versions = field(default_factory=dict)  # of the named files


@dataclass(frozen=True)
class _Pieces:
    pieces: list[Piece]


@dataclass(frozen=True)
class PieceTask:
    cache: Cache
    file: File
    recipe: Recipe
    piece: Piece = field(default_factory=Piece)
    split_bytes: int = 0  # for smaller pieces than the recipe's. It is no part of the key, as any cut of a file will do

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.file, self.recipe.key, self.piece)

    def stored(self) -> PreparedPiece | None:
        found = self.cache.load("pieces", self.key, PreparedPiece)
        return found if found and all_present(self.cache, found.blocks) else None

    def cached(self) -> PreparedPiece | None:
        """What is stored, unless a file that its rows name has changed."""
        return found if (found := self.stored()) and are_unchanged(found.versions) else None

    def known_parts(self) -> list["PieceTask"] | None:
        """The tasks of a whole file, unless it must be scanned first."""
        if self.file.size <= self.recipe.reading.piece_bytes // 4:
            return [self]
        if not (found := self.cache.load("splits", self.key, _Pieces)):
            return None
        tasks = [replace(self, piece=piece) for piece in found.pieces]
        # In this order, as a piece is recorded before its copy is removed.
        copied = (task for task in tasks if task.piece.spooled)
        return tasks if all(self.cache.has("spools", task.key) or task.cached() for task in copied) else None


def split_file(file_task: PieceTask) -> list[Piece]:
    """Scans a file for its pieces, and copies into the cache those that cannot be reached in it."""
    cache, file, recipe, pieces = file_task.cache, file_task.file, file_task.recipe, []
    if file_task.split_bytes:
        recipe = replace(recipe, reading=replace(recipe.reading, small_pieces=file_task.split_bytes))
    with cache.lock(key_of("split", file_task.key)):
        if (known := file_task.known_parts()) is not None:
            return [task.piece for task in known]
        with _explained(file):
            for piece, copy in format_of(file, recipe.reading).split(file, recipe):
                if copy is not None and file_task.split_bytes:
                    pieces.append(replace(piece, copy_digest=xxhash.xxh3_128_hexdigest(copy)))
                else:
                    pieces.append(piece)
                if copy is not None and not (task := replace(file_task, piece=pieces[-1])).cached():
                    packed = pa.compress(copy, "zstd", asbytes=True)
                    cache.save_bytes("spools", task.key, len(copy).to_bytes(8, "little") + packed)
        file.check_unchanged()
        cache.save("splits", file_task.key, _Pieces(pieces))
        return pieces


def prepare_piece(task: PieceTask) -> PreparedPiece:
    # Whoever else wants this piece waits here, and then finds it done.
    with task.cache.lock(task.key):
        if found := task.cached():
            return found
        prepared = convert_piece(task)
        task.file.check_unchanged()
        task.cache.save("pieces", task.key, prepared)
        if task.piece.spooled:
            task.cache.remove("spools", task.key)
        return prepared


def convert_piece(task: PieceTask) -> PreparedPiece:
    """Reads the piece's rows, and writes them as blocks."""
    vocabulary = task.recipe.vocabulary
    encoder = Encoder(task.cache, vocabulary) if vocabulary and task.recipe.tokenizes else None
    writer, findings, number_margins = BlockWriter(task.cache), list[Findings](), Counter[str]()
    versions: Versions = {}
    with _explained(task.file):
        for rows in filter(len, _read(task, findings, versions)):
            converted, absences = _convert_valid_rows(task, rows, encoder, findings)
            writer.add(converted.columns, absences)
            findings.append(converted.findings)
            number_margins.update(converted.number_margins)
    findings.append(Findings(named_files=key_of(versions) if versions else ""))
    return PreparedPiece(writer.finish(), dict(number_margins), versions, **vars(merge(findings)))


def _read(task: PieceTask, findings: list[Findings], versions: Versions) -> Iterator[RawBatch]:
    file, recipe, copy = task.file, task.recipe, None
    if not any(each.size for each in (file, *file.beside)):
        return
    if task.piece.spooled:
        if (packed := task.cache.load_bytes("spools", task.key)) is None:
            task.cache.remove("spools", task.key)
            raise StaleRunError(f"the cache lost a part of {file.name} before it was prepared; open the job again")
        copy = pa.decompress(packed[8:], int.from_bytes(packed[:8], "little"), "zstd", asbytes=True)
        del packed
    for rows in format_of(file, recipe.reading).read(file, task.piece, recipe, copy):
        findings.append(rows.findings)
        if recipe.transform and len(rows):
            is_reused = not recipe.transform.target.startswith(MEMORY)
            named, remarks = versions_of_named(rows, file) if is_reused else ({}, {})
            versions |= {location: own for location, own in named.items() if location not in versions}
            findings.append(Findings(remarks={} if recipe.media else remarks))
            yield from transformed(rows, recipe.transform, file.name, recipe.skip_broken)
        else:
            yield rows


def _convert_valid_rows(
    task: PieceTask, rows: RawBatch, encoder: Encoder | None, findings: list[Findings]
) -> tuple[Converted, Array]:
    """Also says why each of the other rows is absent."""
    recipe, absences = task.recipe, np.full(len(rows), ABSENCES["filtered"] * rows.is_filtered, np.uint8)

    def skip(positions: Array, reason: str) -> None:
        fault = f"{task.file.name}, {rows.place(positions[0])}: {reason}"
        if not recipe.skip_broken:
            # In a file of another encoding, skipping would drop every row that has an accent.
            raise DataError(fault + ". `on_error: skip` would skip and count such rows" * (NOT_UTF8 not in reason))
        findings.append(Findings(first_fault=fault))
        absences[positions] = ABSENCES["broken"]

    def skip_all(reasons: dict[int, str]) -> None:
        if positions := sorted(at for at in reasons if not absences[at]):
            skip(np.array(positions), reasons[positions[0]])

    def on_valid_rows(work: Callable[[RawBatch], Result]) -> Result | None:
        """After each kind of fault, the work is done again without those rows."""
        while len(valid := np.flatnonzero(absences == 0)):
            try:
                return work(rows.only(valid))
            except RowError as error:
                skip(valid[error.rows], error.reason)
            except ColumnError as error:
                raise DataError(f"{task.file.name}, from {rows.place(valid[0])} on: {error}") from None
        return None

    skip_all(rows.unread)
    if recipe.where and (found := on_valid_rows(lambda own: matching(own, recipe.where, recipe.reading.decimal))):
        absences[np.flatnonzero(absences == 0)[~found[0]]] = ABSENCES["filtered"]
        findings.append(found[1])
    skip_all(rows.incomplete)
    converted = on_valid_rows(lambda own: convert(own, recipe, encoder))
    if converted and not converted.columns:
        raise DataError(
            f"{task.file.name} has no column of numbers, lists of numbers or strings; "
            "say in `columns` what to make of its fields"
        )
    return converted or Converted({}, Findings(), {}), absences


@contextlib.contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (DataError, *READ_ERRORS, UnicodeDecodeError) as error:
        file.check_unchanged()  # a writer that is still at work explains any fault
        if isinstance(error, DataError):
            raise
        names = " or ".join(each.name for each in (file, *file.beside))
        reason = str(error).strip()
        raise DataError(f"cannot read {names} ({reason}); check that it is whole and of that format") from None
