"""Brings a source's files into the cache, preparing only the pieces that are not there yet."""

import itertools
from dataclasses import replace

from headrace.errors import DataError
from headrace_server.core.columns import ColumnType
from headrace_server.core.digests import key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.formats.base import in_groups
from headrace_server.ingest.pieces import PieceTask, prepare_piece, split_file
from headrace_server.ingest.raw_batch import Findings, listed, merge
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.records import Contents, Listing
from headrace_server.ingest.schema_unification import Prepared, common_types, dtypes_to_unify
from headrace_server.ingest.tokens.scanning import scan_files, served_types
from headrace_server.storage.blocks import Block, all_present, empty_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import absences_in

SMALL_PIECES, MOST_SMALL_PIECES = (2**18, 2**21), 4096
FEWEST_PIECES = 16


def contents_key(listing: Listing) -> str:
    return key_of(replace(listing, notes=[], commits={}))


def prepare_contents(cache: Cache, name: str, listing: Listing, runner: TaskRunner) -> Contents:
    key = contents_key(listing)
    # Only the pieces can tell whether the files that their rows name are still the same.
    if (found := cache.load("contents", key, Contents)) and not found.named_files and all_present(cache, found.blocks):
        cache.touch("contents", key)
        return found
    files = listing.files
    if listing.recipe.tokens:
        prepared, types = scan_files(cache, name, listing, runner), served_types(listing.recipe)
        findings = merge([piece for file in files for piece in prepared[file]])
    else:
        prepared, types, findings = _convert(cache, name, listing, runner)
    blocks = [
        [_typed(cache, types, block) if block.broken == block.rows else block for block in own]
        for own in ([block for piece in prepared[file] for block in piece.blocks] for file in files)
    ]
    counts = iter(map(len, blocks))
    contents = Contents(
        [block for own in blocks for block in own],
        [sum(block.rows for block in own) for own in blocks],
        [sum(itertools.islice(counts, len(shard))) for shard in listing.shards],
        types,
        first_file=files[0].name,
        tokenizer=listing.recipe.vocabulary.digest if listing.recipe.vocabulary else "",
        **vars(findings),
    )
    cache.save("contents", key, contents)
    return contents


def _convert(
    cache: Cache, name: str, listing: Listing, runner: TaskRunner
) -> tuple[Prepared, dict[str, ColumnType], Findings]:
    files, recipe = listing.files, listing.recipe.for_blocks()
    recipes = _by_file(recipe, files)
    split_bytes = _split_bytes(recipe, sum(file.size for file in files))
    tasks = [PieceTask(cache, file, own, split_bytes=split_bytes) for file, own in recipes.items()]
    prepared = _prepare(tasks, name, runner)
    left_out = sorted({field for pieces in prepared.values() for piece in pieces for field in piece.left_out})
    dtypes: dict[File, dict[str, str]] = {}
    for _ in "text or numbers", "which numbers":
        again = dtypes_to_unify(prepared, recipe, left_out)
        dtypes |= {file: dtypes.get(file, {}) | own for file, own in again.items()}
        tasks = [PieceTask(cache, file, replace(recipes[file], settled=dtypes[file])) for file in again]
        prepared |= _prepare(tasks, name, runner)
    types = common_types(prepared, left_out)
    findings = replace(merge([piece for file in files for piece in prepared[file]]), left_out=left_out)
    rows = sum(block.rows for own in prepared.values() for piece in own for block in piece.blocks)
    if recipe.where and rows and (findings.filled or not findings.first_fault):
        for unseen in recipe.where.keys() - findings.filled:
            raise DataError(f"no row has a value in the field {unseen!r}; check its name in `where`")
        if not types:
            broken = f" but broken ones ({findings.first_fault})" * bool(findings.first_fault)
            raise DataError(f"`where` leaves none of the {rows:,} rows{broken}; check its {listed(recipe.where)}")
    if findings.first_fault and not types:
        raise DataError(f"every row is broken. The first is {findings.first_fault}")
    return prepared, types, findings


def _by_file(recipe: Recipe, files: list[File]) -> dict[File, Recipe]:
    """A transform may open a file for each row, so it gets smaller pieces, unless that would make too many."""
    total = sum(file.size for file in files)
    size = next((own for own in SMALL_PIECES if recipe.transform and total <= MOST_SMALL_PIECES * own), 0)
    small = replace(recipe, reading=replace(recipe.reading, small_pieces=size))
    return {file: small if 0 < size < 4 * file.size else recipe for file in files}


def _split_bytes(recipe: Recipe, total: int) -> int:
    """One core tokenizes a piece, so a small source gets smaller pieces, to keep several at work."""
    is_small = recipe.tokenizes and not (recipe.transform or recipe.media) and total < FEWEST_PIECES * SIZES.piece_bytes
    return max(total // FEWEST_PIECES, 2 * SIZES.batch_bytes) if is_small else 0


def _typed(cache: Cache, types: dict[str, ColumnType], block: Block) -> Block:
    return empty_block(cache, types, absences_in(cache, block))


def _prepare(file_tasks: list[PieceTask], name: str, runner: TaskRunner) -> Prepared:
    """Scans and prepares a group of files at a time, which bounds the copies that wait in the cache."""
    prepared: Prepared = {}
    width = runner.workers.width() if runner.workers else 1
    groups = list(in_groups(file_tasks, lambda task: task.file.size, width * SIZES.scanned_ahead_bytes, least=width))
    for number, group in enumerate(groups, 1):
        label = f"{name} (part {number} of {len(groups)})" if len(groups) > 1 else name
        parts = {each.file: known for each in group if (known := each.known_parts()) is not None}
        unknown = [each for each in group if each.file not in parts]
        for each, pieces in zip(unknown, runner.map(f"scanning {label}", split_file, unknown)):
            parts[each.file] = [replace(each, piece=piece) for piece in pieces]
        tasks = [task for each in group for task in parts[each.file]]
        # A piece whose rows name files looks at each of them, which is work for `prepare_piece`.
        done = {task.key: found for task in tasks if (found := task.stored()) and not found.versions}
        missing = [task for task in tasks if task.key not in done]
        done |= dict(zip((task.key for task in missing), runner.map(f"preparing {label}", prepare_piece, missing)))
        prepared |= {file: [done[task.key] for task in own] for file, own in parts.items()}
    return prepared
