"""Brings a source's files into the cache, preparing only the pieces that are not there yet."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from headrace.errors import DataError
from headrace_server.core.keys import key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.files import File
from headrace_server.ingest.pieces import PieceTask, prepare_piece, split_file
from headrace_server.ingest.records import Contents, Listing
from headrace_server.ingest.schema_unification import Prepared, common_types, dtypes_to_unify
from headrace_server.storage.block_writer import broken_block
from headrace_server.storage.blocks import all_present
from headrace_server.storage.cache import Cache

# Compressed files are copied into the cache while they wait for a worker, so only this much for each is scanned ahead.
SCANNED_AHEAD_BYTES = 512 * 2**20


def prepare_contents(cache: Cache, name: str, listing: Listing, runner: TaskRunner) -> Contents:
    key = key_of(replace(listing, notes=[]))
    if (found := cache.load("contents", key, Contents)) and all_present(cache, found.blocks):
        cache.touch("contents", key)
        return found
    files, recipe = listing.files, listing.recipe.for_blocks()
    prepared = _prepare([PieceTask(cache, file, recipe) for file in dict.fromkeys(files)], name, runner)
    left_out = sorted({field for pieces in prepared.values() for piece in pieces for field in piece.left_out})
    settled: dict[File, dict[str, str]] = {}
    for _ in "text or numbers", "which numbers":
        again = dtypes_to_unify(prepared, recipe, left_out)
        settled |= {file: settled.get(file, {}) | dtypes for file, dtypes in again.items()}
        prepared |= _prepare(
            [PieceTask(cache, file, replace(recipe, settled=settled[file])) for file in again], name, runner
        )
    types = common_types(prepared, left_out)
    pieces = [piece for file in files for piece in prepared[file]]
    first_fault = next((piece.first_fault for piece in pieces if piece.first_fault), "")
    if first_fault and not types:
        raise DataError(f"every row is broken. The first is {first_fault}")
    blocks = [
        [broken_block(cache, types, block.rows) if block.broken == block.rows else block for block in own]
        for own in ([block for piece in prepared[file] for block in piece.blocks] for file in files)
    ]
    counts = iter(map(len, blocks))
    contents = Contents(
        [block for own in blocks for block in own],
        [sum(block.rows for block in own) for own in blocks],
        [sum(itertools.islice(counts, len(shard))) for shard in listing.shards],
        types,
        left_out,
        truncated=sum(piece.truncated for piece in pieces),
        truncated_tokens=sum(piece.truncated_tokens for piece in pieces),
        remarks=dict(sum((Counter(piece.remarks) for piece in pieces), Counter())),
        filled=sorted({name for piece in pieces for name in piece.filled}),
        is_corrected=any(piece.is_corrected for piece in pieces),
        first_fault=first_fault,
        repeated_headers=sum(piece.repeated_headers for piece in pieces),
        first_repeat=next((piece.first_repeat for piece in pieces if piece.first_repeat), ""),
        first_file=files[0].name,
        tokenizer=listing.recipe.vocabulary.digest if listing.recipe.vocabulary else "",
    )
    cache.save("contents", key, contents)
    return contents


def _prepare(wholes: list[PieceTask], name: str, runner: TaskRunner) -> Prepared:
    prepared: Prepared = {}
    waves = list(_in_waves(wholes, runner.workers.width() if runner.workers else 1))
    for number, wave in enumerate(waves, 1):
        label = f"{name} (part {number} of {len(waves)})" if len(waves) > 1 else name
        parts = {whole.file: known for whole in wave if (known := whole.known_parts()) is not None}
        unknown = [whole for whole in wave if whole.file not in parts]
        for whole, pieces in zip(unknown, runner.map(f"scanning {label}", split_file, unknown)):
            parts[whole.file] = [replace(whole, piece=piece) for piece in pieces]
        tasks = [task for whole in wave for task in parts[whole.file]]
        done = {task.key: found for task in tasks if (found := task.cached())}
        missing = [task for task in tasks if task.key not in done]
        done |= dict(zip((task.key for task in missing), runner.map(f"preparing {label}", prepare_piece, missing)))
        prepared |= {file: [done[task.key] for task in own] for file, own in parts.items()}
    return prepared


def _in_waves(wholes: list[PieceTask], width: int) -> Iterator[list[PieceTask]]:
    wave: list[PieceTask] = []
    size = 0
    for whole in wholes:
        if size >= width * SCANNED_AHEAD_BYTES and len(wave) >= width:
            yield wave
            wave, size = [], 0
        wave.append(whole)
        size += whole.file.size
    if wave:
        yield wave
