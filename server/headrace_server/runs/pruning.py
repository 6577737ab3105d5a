"""Says what the cache holds, and removes what no live run needs.

Blocks are shared between data sets and jobs, so a prune marks what must stay, and removes the rest. Records go before
the files that they name, and whatever is missing is made again, so a prune may be interrupted.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from headrace.errors import CacheError, StaleRunError
from headrace_server.datasets.indexing import BlockIndex
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.ingest.pieces import PreparedPiece
from headrace_server.ingest.recipe import Vocabulary
from headrace_server.ingest.records import Contents
from headrace_server.runs.run import RunRecord
from headrace_server.storage.backend import Lock
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import OPENING, Cache

PARALLEL_READS = 16
KINDS = (
    "runs",
    "revisions",
    "contents",
    "splits",
    "pieces",
    "indexes",
    "vocabularies",
    "plans",
    "spools",
    "tokenizers",
    "blocks",
)


@dataclass(frozen=True)
class DataSet:
    """A source as one recipe prepared it."""

    key: str
    first_file: str
    files: int
    rows: int
    bytes: int  # of its blocks, some of which others may share
    last_used: float
    in_use: bool


@dataclass(frozen=True)
class Holdings:
    bytes: int
    data_sets: list[DataSet]  # the most recently used first


@dataclass(frozen=True)
class Pruned:
    freed_bytes: int
    kept_bytes: int
    removed: list[DataSet]


class _Inventory:
    def __init__(self, cache: Cache, pinned: Callable[[], list[str]]) -> None:
        self.cache = cache
        self.files = {kind: cache.files(kind) for kind in KINDS}
        self.runs: dict[str, RunRecord] = self.records("runs", RunRecord)
        self.contents: dict[str, Contents] = self.records("contents", Contents)
        self.live = set(pinned())

    def records(self, kind: str, schema: type) -> dict[str, Any]:
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            loaded: list[Any] = list(pool.map(lambda key: self.cache.load(kind, key, schema), self.files[kind]))
        return {key: found for key, found in zip(self.files[kind], loaded) if found}

    @property
    def live_runs(self) -> list[RunRecord]:
        return [run for key, run in self.runs.items() if key in self.live]

    def size_of(self, kind: str, keys: Iterable[str]) -> int:
        return sum(self.files[kind][key].size for key in keys if key in self.files[kind])

    def data_sets_of(self, source: PreparedSource) -> list[str]:
        """Measuring audio and comparing columns make other blocks of a data set, which only a run's record names."""
        alike = self._by_files.get(_files_of(source.contents), [])
        return [key for key in alike if self.contents[key] == source.contents] or alike

    @functools.cached_property
    def _by_files(self) -> dict[object, list[str]]:
        found: dict[object, list[str]] = {}
        for key, own in self.contents.items():
            found.setdefault(_files_of(own), []).append(key)
        return found

    @functools.cached_property
    def data_sets(self) -> list[DataSet]:
        served = {key for run in self.live_runs for source in run.all_sources for key in self.data_sets_of(source)}
        found = [
            DataSet(
                key,
                own.first_file,
                len(own.file_rows),
                sum(own.file_rows),
                self.size_of("blocks", _names(own.blocks)),
                time.time() if key in served else self.files["contents"][key].changed,
                key in served,
            )
            for key, own in self.contents.items()
        ]
        return sorted(found, key=lambda each: -each.last_used)


def holdings(cache: Cache) -> Holdings:
    inventory = _Inventory(cache, cache.pinned)
    return Holdings(sum(inventory.size_of(kind, own) for kind, own in inventory.files.items()), inventory.data_sets)


def prune(
    cache: Cache,
    older_than: float | None = None,
    max_bytes: int | None = None,
    dry_run: bool = False,
    on_wait: Callable[[], None] = lambda: None,
) -> Pruned:
    """With neither limit, all goes that is not in use. Otherwise what is too old, then the oldest until it fits."""
    if not cache.backend.exists():
        return Pruned(0, 0, [])
    cache.check_writable("it cannot be pruned")
    with contextlib.nullcontext() if dry_run else _alone(cache, on_wait) as lock:
        inventory = _Inventory(cache, cache.backend.surely_pinned)
        if unknown := inventory.live - inventory.runs.keys():
            raise CacheError(
                f"the record of the live run {min(unknown)} cannot be read, so its blocks are unknown; "
                "prune with the version that serves it, or when it has ended"
            )
        without_age = math.inf if max_bytes is None else -math.inf
        since = without_age if older_than is None else time.time() - older_than
        kept = _to_keep(inventory, since, max_bytes)
        doomed = {kind: own.keys() - kept[kind] for kind, own in inventory.files.items()}
        freed = sum(inventory.size_of(kind, keys) for kind, keys in doomed.items())
        freed += cache.remove_leftovers(dry_run)
        try:
            for kind in () if dry_run else KINDS:
                cache.backend.remove(kind, doomed[kind], under=lock)
        except StaleRunError:
            raise CacheError("the prune was cut off from the cache for too long, and stopped; run it again") from None
    left = sum(inventory.size_of(kind, keys) for kind, keys in kept.items())
    return Pruned(freed, left, [each for each in inventory.data_sets if each.key in doomed["contents"]])


def _to_keep(inventory: _Inventory, since: float, max_bytes: int | None) -> dict[str, set[str]]:
    def recent(kind: str) -> set[str]:
        return {key for key, stored in inventory.files[kind].items() if stored.changed >= since}

    pieces: dict[str, PreparedPiece] = inventory.records("pieces", PreparedPiece)
    blocks = _names(block for run in inventory.live_runs for block in run.all_blocks)
    tokenizers = {source.contents.tokenizer for run in inventory.live_runs for source in run.all_sources}
    contents, size = set(), inventory.size_of("blocks", blocks)
    sources: dict[str, list[PreparedSource]] = {key: [] for key in inventory.contents}
    for source in (source for run in inventory.runs.values() for source in run.all_sources):
        for key in inventory.data_sets_of(source):
            sources[key].append(source)
    for each in inventory.data_sets:
        own = inventory.contents[each.key]
        new = _names(own.blocks).union(*(_names(source.all_blocks) for source in sources[each.key])) - blocks
        size += inventory.size_of("blocks", new)
        if each.in_use or (each.last_used >= since and (max_bytes is None or size <= max_bytes)):
            contents.add(each.key)
            blocks |= new
            tokenizers.add(own.tokenizer)
    unfinished = recent("spools") if max_bytes is None else set()
    if max_bytes is None:  # a preparation that was interrupted lately can still go on
        blocks |= _names(block for key in recent("pieces") & pieces.keys() for block in pieces[key].blocks)
        tokenizers |= recent("tokenizers")

    def whole(own: Iterable[Block]) -> bool:
        return bool(names := _names(own)) and names <= blocks

    entries: dict[str, BlockIndex] = inventory.records("indexes", BlockIndex)
    vocabularies: dict[str, Vocabulary] = inventory.records("vocabularies", Vocabulary)
    # The chunks of token files have a record and no block, so nothing says whose such a record is.
    has_tokens = any(block.origin for key in contents for block in inventory.contents[key].blocks)
    indexes = {key for key, index in entries.items() if has_tokens or (index.entries and whole([index.entries]))}
    # Nor do the records of measuring and comparing, which lie among the indexes.
    if any(source.contents != inventory.contents[key] for key in contents for source in sources[key]):
        indexes |= inventory.files["indexes"].keys() - entries.keys()
    return {
        "runs": {key for key, run in inventory.runs.items() if whole(run.all_blocks)},
        "contents": contents,
        "splits": set(inventory.files["splits"]) if blocks else set(),  # tiny, and a scan is costly
        "revisions": set(inventory.files["revisions"]) if blocks else set(),
        "pieces": {key for key, piece in pieces.items() if whole(piece.blocks)},
        "indexes": indexes,
        "vocabularies": {key for key, own in vocabularies.items() if own.digest in tokenizers},
        # Nothing says which run a plan belongs to. A missing one is made again, but a live run would wait for that.
        "plans": set(inventory.files["plans"]) if inventory.live else recent("plans") if blocks else set(),
        "spools": unfinished,
        "tokenizers": tokenizers,
        "blocks": blocks,
    }


def _alone(cache: Cache, on_wait: Callable[[], None]) -> Lock:
    try:
        return cache.lock(OPENING, wait=False)
    except BlockingIOError:
        on_wait()
        return cache.lock(OPENING)


def _files_of(contents: Contents) -> object:
    return contents.first_file, tuple(contents.file_rows), contents.tokenizer


def _names(blocks: Iterable[Block]) -> set[str]:
    return {block.name for block in blocks}
