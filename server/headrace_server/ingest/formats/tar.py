"""WebDataset: a tar file, in which neighbours that share a stem are a row, and their endings its fields."""

import contextlib
import io
import json
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.formats.base import BATCH_ROWS, Piece, Pieces, check_is_data, in_groups
from headrace_server.ingest.formats.streams import NOT_UTF8, decompressed, is_compressed
from headrace_server.ingest.media.references import Place, digest_of
from headrace_server.ingest.raw_batch import RawBatch, listed
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.stores import READ_AHEAD_BYTES, is_url

IS_TEXT = True
KEY = "__key__"
# Finding the rows of a shard costs nearly as much as reading it, so only one of many pieces' size is cut.
PIECES_PER_TASK = 32
# As the `webdataset` library decodes them. Other members stay bytes.
TEXTS, INTEGERS, OBJECTS = (
    ("txt", "text", "transcript"),
    ("cls", "cls2", "class", "index", "inx", "id"),
    ("json", "jsn"),
)
COMPRESSED = "a compressed shard cannot be read in place; unpack it to a plain .tar"


class _Row(NamedTuple):
    key: str
    start: int  # of its first header
    members: dict[str, tuple[tarfile.TarInfo, bytes | None]]  # by field, with the content of those that are wanted
    faults: list[str]


def split(file: File, recipe: Recipe) -> Pieces:
    size = recipe.reading.piece_bytes * (1 if recipe.transform else PIECES_PER_TASK)
    if file.size <= size or is_compressed(file):
        yield Piece(), None
        return
    start = before = 0
    for count, row in enumerate(_rows(file, Piece(), set())):
        if row.start - start >= size:
            yield Piece(start, row.start, before), None
            start, before = row.start, count
    yield Piece(start, file.size, before), None


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    named = None if recipe.fields is None else recipe.fields + recipe.optional
    wanted = named and {name.rsplit(".", dots)[0] for name in named for dots in range(name.count(".") + 1)}
    verbatim = {own.fields[0] for own in (recipe.columns or {}).values() if own.media}
    in_place, before = not is_compressed(file), piece.before

    def size_of(row: _Row) -> int:
        return sum(len(content or b"") for _, content in row.members.values())

    for rows in in_groups(
        _rows(file, piece, None if wanted is None else set(wanted)), size_of, SIZES.batch_bytes, BATCH_ROWS
    ):
        yield _batch(rows, before, recipe, verbatim, in_place)
        before += len(rows)


def _batch(rows: list[_Row], before: int, recipe: Recipe, verbatim: set[str], in_place: bool) -> RawBatch:
    fields: dict[str, list[Any]] = {KEY: [row.key for row in rows]}
    places, unread, incomplete = {}, {}, dict[int, str]()
    for at, row in enumerate(rows):
        for field, (member, content) in row.members.items():
            if content is None:
                continue
            value = content if field in verbatim else _decoded(field, member.name, content, row.faults)
            (fields.get(field) or fields.setdefault(field, [None] * len(rows)))[at] = value
            if in_place and isinstance(value, bytes) and not member.issparse():
                places[digest_of(value)] = Place(member.offset_data, member.size)
        if row.faults:
            unread[at] = row.faults[0]
        for name in recipe.fields or ():
            if not any(f"{name}.".startswith(f"{field}.") for field in (KEY, *row.members)):
                if recipe.may_lack(name):
                    fields.setdefault(name, [None] * len(rows))
                else:
                    (incomplete if recipe.where else unread).setdefault(
                        at,
                        f"{row.key!r} has no field {name!r}, only {listed(row.members)}; correct `columns`, "
                        "or pack the shard with a row's files side by side, as `tar --sort=name` does",
                    )
    return RawBatch(
        dict(fields),
        np.arange(before, before + len(rows)),
        unread=unread,
        is_sparse=True,
        incomplete=incomplete,
        place_of=places.get,
        why_copied="" if in_place else COMPRESSED,
    )


def _decoded(field: str, name: str, content: bytes, faults: list[str]) -> Any:
    ending = field.rpartition(".")[2]
    try:
        if ending in TEXTS:  # an editor ends a file with a line end, which is no part of the text
            return content.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
        return int(content) if ending in INTEGERS else json.loads(content) if ending in OBJECTS else content
    except UnicodeDecodeError:
        faults.append(f"{name} {NOT_UTF8.partition(', or')[0]}")
    except (ValueError, RecursionError):
        faults.append(f"{name} holds no {'whole number' if ending in INTEGERS else 'valid JSON'}; repair it")
    return None


def _rows(file: File, piece: Piece, wanted: set[str] | None) -> Iterator[_Row]:
    row = None
    with _opened(file, piece.start) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if piece.stop is not None and member.offset >= piece.stop:
                break
            folder, slash, name = member.name.rpartition("/")
            stem, _, field = name.partition(".")
            # Hidden files include those that macOS adds. `webdataset` keeps names like __this__ for itself.
            if member.isdir() or not stem or not field or (stem.startswith("__") and stem.endswith("__")):
                continue
            if row is None or row.key != folder + slash + stem:
                if row:
                    yield row
                row = _Row(folder + slash + stem, member.offset, {}, [])
            field, content = field.lower(), None
            if field in row.members:
                row.faults.append(f"{member.name} is there twice; remove one")
            elif wanted is None or field in wanted:
                if not member.isfile():
                    row.faults.append(f"{member.name} is a link; pack the files, as `tar -h --hard-dereference` does")
                elif member.size > SIZES.max_row_bytes:
                    row.faults.append(f"{member.name} has {member.size:,} bytes, above {SIZES.max_row_bytes:,}; cut it")
                elif stream := archive.extractfile(member):
                    content = stream.read()
            row.members[field] = member, content
    if row:
        yield row


class _Member(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end, which would lose the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Member":
        start = archive.offset
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            if archive.fileobj and archive.fileobj.read(2**20).strip(b"\0"):
                raise tarfile.ReadError("it goes on after its end, as joined files do") from None
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {start:,}") from None


@contextlib.contextmanager
def _opened(file: File, start: int) -> Iterator[tarfile.TarFile]:
    is_stream = is_compressed(file)
    with decompressed(file) if is_stream else file.open() as raw:
        stream = raw
        if not is_stream:
            check_is_data(file.name, raw.read(32))
            stream = io.BufferedReader(raw, READ_AHEAD_BYTES if is_url(file.location) else 2**16)
            stream.seek(start)
        try:
            with tarfile.open(None, "r|" if is_stream else "r:", stream, tarinfo=_Member, errors="replace") as archive:
                yield archive
        except tarfile.TarError as error:
            raise DataError(f"cannot read {file.name} ({error}); check that it is one whole tar file") from None
