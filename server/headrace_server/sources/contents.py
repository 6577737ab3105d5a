"""Brings a source's files into the cache, preparing only the pieces that are not there yet."""

import itertools

import numpy as np

from headrace.errors import DataError
from headrace.job import Source
from headrace_server.sources.files import File, Roots
from headrace_server.sources.formats import format_of
from headrace_server.sources.formats.base import Piece
from headrace_server.sources.pieces import PieceTask, is_worth_splitting, prepare_piece, split_file
from headrace_server.sources.prepared import Contents, Listing
from headrace_server.sources.recipe import Recipe
from headrace_server.storage.blocks import Block, all_present
from headrace_server.storage.cache import Cache, key_of
from headrace_server.storage.columns import BROKEN, ColumnType
from headrace_server.work import Work


def list_source(source: Source, roots: Roots) -> Listing:
    shards = [roots.find([path]) for path in source.path] if source.rotate else [roots.find(source.path)]
    listing = Listing(shards, Recipe.of(source))
    for file in listing.files:
        format_of(file)
    return listing


def check_access(listing: Listing, roots: Roots) -> None:
    """For a listing that comes from the cache, which a server with other roots may have written."""
    for file in listing.files:
        roots.check(file.location)


def prepare_contents(cache: Cache, name: str, listing: Listing, work: Work) -> Contents:
    key = key_of(listing)
    if (found := cache.load("contents", key, Contents)) and all_present(cache, found.blocks):
        return found
    wholes = [PieceTask(cache, file, listing.recipe) for file in listing.files]
    large = [task for task in wholes if is_worth_splitting(task.file)]
    pieces = dict(zip((task.file for task in large), work.map(f"scanning {name}", split_file, large, len(large) < 4)))
    by_file = [
        [PieceTask(cache, file, listing.recipe, piece) for piece in pieces.get(file, [Piece()])]
        for file in listing.files
    ]
    done = {task.key: task.cached() for tasks in by_file for task in tasks}
    missing = [task for tasks in by_file for task in tasks if not done[task.key]]
    done |= dict(zip((task.key for task in missing), work.map(f"preparing {name}", prepare_piece, missing)))
    prepared = [[piece for task in tasks if (piece := done[task.key])] for tasks in by_file]
    blocks = [[block for piece in own for block in piece.blocks] for own in prepared]
    counts = iter(map(len, blocks))
    contents = Contents(
        [block for own in blocks for block in own],
        [sum(block.rows for block in own) for own in blocks],
        [sum(itertools.islice(counts, len(shard))) for shard in listing.shards],
        _common_types(listing.files, blocks),
        sorted({field for own in prepared for piece in own for field in piece.left_out}),
    )
    cache.save("contents", key, contents)
    return contents


def _common_types(files: list[File], blocks: list[list[Block]]) -> dict[str, ColumnType]:
    types: dict[str, ColumnType] = {}
    first: File | None = None
    for file, block in ((file, block) for file, own in zip(files, blocks) for block in own):
        found = {name: stored.type for name, stored in block.columns.items() if name != BROKEN}
        if first is None:
            first, types = file, found
        for name in sorted(found.keys() ^ types.keys()):
            has, lacks = (file, first) if name in found else (first, file)
            raise DataError(
                f"{has.name} has the column {name!r} and {lacks.name} lacks it; name those to serve in `columns`"
            )
        for name, own in found.items():
            known = types[name]
            if (own.kind, own.features, own.dtype[:3]) != (known.kind, known.features, known.dtype[:3]):
                raise DataError(
                    f"column {name!r} holds {known} in {first.name}, and {own} in {file.name}; "
                    "give it a `dtype`, or leave it out of `columns`"
                )
            if own != known:
                types[name] = ColumnType(own.kind, np.result_type(own.dtype, known.dtype).name, own.features)
    return types
