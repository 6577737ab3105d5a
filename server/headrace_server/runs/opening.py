"""Opens a job: lists its files, prepares them, pins the result and plans it."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

from headrace.errors import AccessError, CacheError, DataError, JobError, LimitError, StaleRunError, StateError
from headrace.job import Batching, Job, Source
from headrace.job.rules import widest_row
from headrace_server.feeding.feeder import Feeder, checked_fingerprint
from headrace_server.runs.record import RunRecord
from headrace_server.runs.run import Run
from headrace_server.sources.contents import check_access, list_source
from headrace_server.sources.files import Roots
from headrace_server.sources.prepare import prepare_source
from headrace_server.sources.prepared import Listing, PreparedSource
from headrace_server.sources.rules import Use
from headrace_server.storage.blocks import all_present
from headrace_server.storage.cache import OPENING, key_of
from headrace_server.work import Work

Listings = tuple[dict[str, Listing], dict[str, Listing]]  # of the sources, and of the evaluation sets
# Each attempt removes one damaged block, and the next rebuilds it.
MOST_REPAIRS = 20


@dataclass(frozen=True)
class Wish:
    """Which run a trainer wants."""

    job: Job
    ranks: int
    fingerprint: str = ""  # set when reconnecting
    alone: bool = False  # no other rank must be joined


@dataclass(frozen=True)
class OpenRun:
    run: Run
    pin: IO[bytes]
    joined_older_files: bool

    def close(self) -> None:
        self.pin.close()


class Opener:
    def __init__(self, feeder: Feeder, roots: Roots) -> None:
        self.feeder, self.cache, self.roots = feeder, feeder.cache, roots

    def job_key(self, wish: Wish) -> str:
        """Ranks may start in different folders, which matters only if the job has a path that could be relative."""
        sources = [*wish.job.sources.values(), *wish.job.eval.values()]
        paths = [path for each in sources for path in (*each.path, each.tokenizer, each.chat_template) if path]
        relative = any(not path.startswith("/") and "://" not in path for path in paths)
        return key_of(wish.job.to_json(), wish.ranks, relative and str(self.roots.base))

    def is_whole(self, record: RunRecord) -> bool:
        """Whether a feeder would find all of this run in the cache."""
        return bool(self.cache.load_bytes("runs", record.fingerprint)) and all_present(self.cache, record.all_blocks)

    def open(self, wish: Wish, work: Work) -> OpenRun:
        for _ in range(MOST_REPAIRS):
            try:
                return self._open(wish, work)
            except StaleRunError as error:
                cause = error
        raise CacheError(f"the cache keeps losing data ({cause}); check its disk, and that all machines share it")

    def has_changed(self, wish: Wish, record: RunRecord) -> bool:
        """Whether the job's paths now name other files than those of this run."""
        with contextlib.suppress(DataError):
            return self._list_all(wish) != _listings_of(record)
        return True

    def _open(self, wish: Wish, work: Work) -> OpenRun:
        job_key = self.job_key(wish)
        work.announce("listing files")
        # Listing comes first, as it checks the data roots. A run that is already pinned survives what it finds.
        listings: Listings | DataError
        try:
            listings = self._list_all(wish)
        except DataError as error:
            listings = error
        with self._turn(OPENING, work, shared=True), self._turn(job_key, work):
            record, kept = self._pinned(wish, job_key, work), False
            if record is None:
                if isinstance(listings, DataError):
                    raise listings
                record = self._prepare(wish, listings, work)
                # The same content may be live in other blocks, which only its record keeps from being pruned.
                if record.fingerprint in self.cache.pinned():
                    live = self.cache.load("runs", record.fingerprint, RunRecord)
                    kept = live is not None and all_present(self.cache, live.all_blocks)
            if wish.fingerprint and record.fingerprint != wish.fingerprint:
                raise StateError(
                    "the data changed after this run began, and the cache no longer holds the old data; "
                    "restore the files, or start a new run"
                )
            if not kept:
                self.cache.save("runs", record.fingerprint, record)
            with contextlib.ExitStack() as on_failure:
                pin = on_failure.enter_context(self.cache.pin(job_key, record.fingerprint))
                run = Run(self.cache, record, self.feeder.windows, work)
                on_failure.pop_all()
        self.feeder.adopt(run)
        return OpenRun(run, pin, not wish.fingerprint and listings != _listings_of(record))

    @contextlib.contextmanager
    def _turn(self, key: str, work: Work, shared: bool = False) -> Iterator[None]:
        """The holder keeps touching the lock, so those who wait can tell a long preparation from a frozen process."""
        path, touched, lock = self.cache.path("locks", key), 0, None
        while lock is None:
            try:
                lock = self.cache.lock(key, shared, wait=False)
            except BlockingIOError:
                with contextlib.suppress(OSError):
                    before, touched = touched, path.stat().st_mtime_ns
                    work.announce("waiting for another process that is using the cache", blocked=touched == before)
                time.sleep(0.02)
        with lock:
            if not shared:
                work.on_pulse = lambda: os.utime(lock.fileno())
            try:
                yield
            finally:
                work.on_pulse = lambda: None

    def _list_all(self, wish: Wish) -> Listings:
        job = wish.job
        sources = self._list(job.sources, True, job.smallest_batch_of)
        return sources, self._list(job.eval, False, job.eval_batch_of)

    def _list(
        self, sources: Mapping[str, Source], training: bool, batch_of: Callable[[Source], Batching]
    ) -> dict[str, Listing]:
        listings = {}
        for name, source in sources.items():
            with about("source" if training else "evaluation set", name):
                listings[name] = list_source(source, self.roots, self.cache, widest_row(batch_of(source)), training)
        return listings

    def _pinned(self, wish: Wish, job_key: str, work: Work) -> RunRecord | None:
        """The run that this trainer was reading, or that the job's other ranks are."""
        wanted = [wish.fingerprint] if wish.fingerprint else [] if wish.alone else self.cache.pinned(job_key)
        record = self.cache.load("runs", checked_fingerprint(wanted[0]), RunRecord) if wanted else None
        if record is None or (record.job, record.ranks) != (wish.job.to_json(), wish.ranks):
            return None
        for source in record.all_sources:
            check_access(source.listing, self.roots)
        if all_present(self.cache, record.all_blocks):
            return record
        try:
            rebuilt = self._prepare(wish, _listings_of(record), work)
        except DataError:  # the files moved or were written again, perhaps with the same content
            return None
        return rebuilt if rebuilt.fingerprint == record.fingerprint else None

    def _prepare(self, wish: Wish, listings: Listings, work: Work) -> RunRecord:
        job = wish.job

        def prepare(name: str, source: Source, listing: Listing, training: bool) -> PreparedSource:
            batch = job.smallest_batch_of(source) if training else job.eval_batch_of(source)
            use = Use(source.loss or job.loss, batch, training)
            with about("source" if training else "evaluation set", name):
                return prepare_source(self.cache, name, source, use, listing, work)

        sources = {name: prepare(name, source, listings[0][name], True) for name, source in job.sources.items()}
        evals = {name: prepare(name, source, listings[1][name], False) for name, source in job.eval.items()}
        return RunRecord.of(job.to_json(), wish.ranks, sources, evals)


def _listings_of(record: RunRecord) -> Listings:
    sources, evals = ({name: source.listing for name, source in own.items()} for own in (record.sources, record.eval))
    return sources, evals


@contextlib.contextmanager
def about(kind: str, name: str) -> Iterator[None]:
    """Names the source in what is raised."""
    try:
        yield
    except (AccessError, DataError, JobError, LimitError) as error:
        raise type(error)(f"{kind} {name!r}: {error}") from None
