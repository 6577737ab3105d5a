"""Cuts a file into pieces, and prepares one piece. These are the tasks that workers run."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from headrace.errors import DataError, StaleRunError
from headrace_server.core.keys import key_of
from headrace_server.ingest.conversion import convert
from headrace_server.ingest.files import File
from headrace_server.ingest.formats import base, format_of
from headrace_server.ingest.formats.base import Piece
from headrace_server.ingest.formats.streams import NOT_UTF8, READ_ERRORS
from headrace_server.ingest.raw_batch import ColumnError, RawBatch, RowError
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.tokenizing import Encoder
from headrace_server.ingest.transforms import transformed
from headrace_server.storage.block_writer import BlockWriter
from headrace_server.storage.blocks import Block, all_present
from headrace_server.storage.cache import Cache


@dataclass(frozen=True)
class PreparedPiece:
    blocks: list[Block]  # none of them empty
    left_out: list[str] = field(default_factory=list)
    truncated: int = 0
    first_fault: str = ""
    leanings: dict[str, int] = field(default_factory=dict)
    truncated_tokens: int = 0
    repeated_headers: int = 0
    first_repeat: str = ""
    remarks: dict[str, int] = field(default_factory=dict)
    filled: list[str] = field(default_factory=list)
    is_corrected: bool = False


@dataclass(frozen=True)
class _Pieces:
    pieces: list[Piece]


@dataclass(frozen=True)
class PieceTask:
    cache: Cache
    file: File
    recipe: Recipe
    piece: Piece = field(default_factory=Piece)

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.file, self.recipe.key, self.piece)

    @property
    def is_worth_splitting(self) -> bool:
        return self.file.size > base.PIECE_BYTES // 4

    def cached(self) -> PreparedPiece | None:
        found = self.cache.load("pieces", self.key, PreparedPiece)
        return found if found and all_present(self.cache, found.blocks) else None

    def known_parts(self) -> list["PieceTask"] | None:
        """The tasks of a whole file, unless it must be scanned first."""
        if not self.is_worth_splitting:
            return [self]
        if not (found := self.cache.load("splits", self.key, _Pieces)):
            return None
        tasks = [replace(self, piece=piece) for piece in found.pieces]
        # In this order, as a piece is recorded before its copy is removed.
        spooled = (task for task in tasks if task.piece.spooled)
        return tasks if all(self.cache.has("spools", task.key) or task.cached() for task in spooled) else None


def split_file(whole: PieceTask) -> list[Piece]:
    cache, pieces = whole.cache, []
    with cache.lock(key_of("split", whole.key)):
        if (known := whole.known_parts()) is not None:
            return [task.piece for task in known]
        with _explained(whole.file):
            for piece, content in format_of(whole.file, whole.recipe.reading).split(whole.file, whole.recipe):
                pieces.append(piece)
                if content is not None and not (task := replace(whole, piece=piece)).cached():
                    packed = pa.compress(content, "zstd", asbytes=True)
                    cache.save_bytes("spools", task.key, len(content).to_bytes(8, "little") + packed)
        whole.file.check_unchanged()
        cache.save("splits", whole.key, _Pieces(pieces))
        return pieces


def prepare_piece(task: PieceTask) -> PreparedPiece:
    # Whoever else wants this piece waits here, and then finds it done.
    with task.cache.lock(task.key):
        if found := task.cached():
            return found
        prepared = _Preparation(task).run()
        task.file.check_unchanged()
        task.cache.save("pieces", task.key, prepared)
        if task.piece.spooled:
            task.cache.remove("spools", task.key)
        return prepared


class _Preparation:
    def __init__(self, task: PieceTask) -> None:
        self._task, self._file, self._recipe = task, task.file, task.recipe
        vocabulary = task.recipe.vocabulary
        self._encoder = Encoder(task.cache, vocabulary) if vocabulary and task.recipe.tokenizes else None
        self._writer = BlockWriter(task.cache)
        self._left_out: set[str] = set()
        self._filled: set[str] = set()
        self._is_corrected = False
        self._leanings, self._remarks = Counter[str](), Counter[str]()
        self._truncated, self._truncated_tokens, self._first_fault = 0, 0, ""
        self._repeated_headers, self._first_repeat = 0, ""

    def run(self) -> PreparedPiece:
        with _explained(self._file):
            for rows in self._batches():
                if len(rows):
                    self._add(rows)
        blocks = self._writer.finish()
        return PreparedPiece(
            blocks,
            sorted(self._left_out),
            self._truncated,
            self._first_fault,
            dict(self._leanings),
            self._truncated_tokens,
            self._repeated_headers,
            self._first_repeat,
            dict(self._remarks),
            sorted(self._filled),
            self._is_corrected,
        )

    def _batches(self) -> Iterator[RawBatch]:
        file, recipe, piece = self._file, self._recipe, self._task.piece
        if not any(each.size for each in (file, *file.beside)):
            return
        for rows in format_of(file, recipe.reading).read(
            file, piece, recipe, self._spooled() if piece.spooled else None
        ):
            self._repeated_headers += rows.repeated_headers
            self._first_repeat = self._first_repeat or rows.first_repeat
            yield from transformed(rows, recipe.transform, file.name) if recipe.transform and len(rows) else [rows]

    def _spooled(self) -> bytes:
        cache, key = self._task.cache, self._task.key
        if (packed := cache.load_bytes("spools", key)) is None:
            cache.remove("spools", key)
            raise StaleRunError(
                f"the cache lost a part of {self._file.name} before it was prepared; open the job again"
            )
        return bytes(pa.decompress(packed[8:], int.from_bytes(packed[:8], "little"), "zstd", asbytes=True))

    def _add(self, rows: RawBatch) -> None:
        broken = np.zeros(len(rows), bool)
        if rows.unread:
            self._note(rows.place(first := min(rows.unread)), rows.unread[first])
            broken[list(rows.unread)] = True
        while len(sound := np.flatnonzero(~broken)):
            try:
                converted = convert(rows.only(sound), self._recipe, self._encoder)
            except RowError as error:
                self._note(rows.place(sound[error.rows[0]]), error.reason)
                broken[sound[error.rows]] = True
                continue
            except ColumnError as error:
                raise DataError(f"{self._file.name}, from {rows.place(sound[0])} on: {error}") from None
            if not converted.columns:
                raise DataError(
                    f"{self._file.name} has no column of numbers, lists of numbers or strings; "
                    "say in `columns` what to make of its fields"
                )
            self._left_out.update(converted.left_out)
            self._leanings.update(converted.leanings)
            self._remarks.update(converted.remarks)
            self._filled.update(converted.filled)
            self._is_corrected |= converted.is_corrected
            self._truncated += int(np.count_nonzero(converted.truncated))
            self._truncated_tokens += int(converted.truncated.sum())
            self._writer.add(converted.columns, broken)
            return
        self._writer.add({}, broken)

    def _note(self, place: str, reason: str) -> None:
        fault = f"{self._file.name}, {place}: {reason}"
        if not self._recipe.skip_broken:
            if NOT_UTF8 in reason:  # skipping would drop every row that has an accent
                raise DataError(fault)
            raise DataError(f"{fault}. `on_error: skip` would skip and count such rows")
        self._first_fault = self._first_fault or fault


@contextlib.contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (DataError, *READ_ERRORS, UnicodeDecodeError) as error:
        file.check_unchanged()  # a writer that is still at work explains any fault
        if isinstance(error, DataError):
            raise
        names = " or ".join(each.name for each in (file, *file.beside))
        raise DataError(
            f"cannot read {names} ({str(error).strip()}); check that it is whole and of that format"
        ) from None
