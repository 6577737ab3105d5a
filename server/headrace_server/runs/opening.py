"""Opens a job: lists its files, prepares them, pins the result and plans it."""

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from headrace.errors import AccessError, CacheError, DataError, JobError, LimitError, StaleRunError, StateError
from headrace.job import Job, Source
from headrace.job.rules import widest_row
from headrace_server.core.keys import key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.prepare import prepare_source
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.datasets.rules import Use
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.contents import check_access, list_source, prepare_contents
from headrace_server.ingest.files import Roots, StatusChangedError
from headrace_server.ingest.records import Listing
from headrace_server.runs.limits import max_step_bytes
from headrace_server.runs.record import RunRecord
from headrace_server.runs.requests import RunSpec, checked_fingerprint
from headrace_server.runs.run import Run
from headrace_server.storage.blocks import Block, all_present, remove_damaged
from headrace_server.storage.cache import OPENING

Listings = tuple[dict[str, Listing], dict[str, Listing]]  # of the sources, and of the evaluation sets
# Attempts that lose only what was lost and made again before. Those that find new damage are not counted.
MOST_FUTILE_ATTEMPTS = 8
BLOCKS_PER_CHECK = 64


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
        self._damaged_jobs: set[str] = set()

    def job_key(self, spec: RunSpec) -> str:
        """Ranks may start in different folders, which matters only if the job has a path that could be relative."""
        sources = [*spec.job.sources.values(), *spec.job.eval.values()]
        paths = [path for each in sources for path in (*each.path, each.tokenizer, each.chat_template) if path]
        relative = any(not path.startswith("/") and "://" not in path for path in paths)
        return key_of(spec.job.to_json(), spec.ranks, relative and str(self.roots.base))

    def is_whole(self, record: RunRecord) -> bool:
        """Whether a feeder would find all of this run in the cache."""
        recorded = self.cache.is_read_only or bool(self.cache.load_bytes("runs", record.fingerprint))
        return recorded and all_present(self.cache, record.all_blocks)

    def open(self, spec: RunSpec, runner: TaskRunner) -> OpenRun:
        lost: set[str] = set()
        futile = 0
        while futile < MOST_FUTILE_ATTEMPTS:
            known = len(lost)
            try:
                return self._open(spec, runner, lost)
            except (StaleRunError, StatusChangedError) as error:
                cause = error
            if len(lost) == known:  # no block is to blame, so the message tells one loss from another
                lost.add(str(cause))
            futile += len(lost) == known
        if isinstance(cause, StatusChangedError):
            raise DataError(str(cause))
        raise CacheError(f"the cache keeps losing data ({cause}); check its disk, and that all machines share it")

    def has_changed(self, spec: RunSpec, record: RunRecord) -> bool:
        """Whether the job's paths now name other files than those of this run."""
        with contextlib.suppress(DataError):
            return self._list_all(spec) != _listings_of(record)
        return True

    def _open(self, spec: RunSpec, runner: TaskRunner, lost: set[str]) -> OpenRun:
        """What it finds lost is added to `lost`."""
        job_key = self.job_key(spec)
        runner.announce("listing files")
        # Listing comes first, as it checks the data roots. A run that is already pinned survives what it finds.
        listings: Listings | DataError
        try:
            listings = self._list_all(spec)
        except DataError as error:
            listings = error
        with self._turn(OPENING, runner, shared=True), self._turn(job_key, runner):
            record, kept = self._pinned(spec, job_key, runner, lost), False
            if record is None:
                if isinstance(listings, DataError):
                    raise listings
                record = self._prepare(spec, listings, runner, lost)
                # The same content may be live in other blocks, which only its record keeps from being pruned.
                if record.fingerprint in self.cache.pinned():
                    live = self.cache.load("runs", record.fingerprint, RunRecord)
                    kept = live is not None and all_present(self.cache, live.all_blocks)
            if spec.fingerprint and record.fingerprint != spec.fingerprint:
                raise StateError(
                    "the data changed after this run began, and the cache no longer holds the old data; "
                    "restore the files, or start a new run"
                )
            if not kept:
                self.cache.save("runs", record.fingerprint, record)
            with contextlib.ExitStack() as on_failure:
                pin = on_failure.enter_context(self.cache.pin(job_key, record.fingerprint))
                try:
                    run = Run(self.cache, record, self.feeder.windows, runner)
                    run.train.largest_step(max_step_bytes(spec.ranks))  # any survey that this takes is made here
                except StaleRunError:
                    lost.update(self._find_damage(spec, record.all_blocks, runner))
                    raise
                on_failure.pop_all()
        self.feeder.adopt(run)
        return OpenRun(run, pin, not spec.fingerprint and listings != _listings_of(record))

    def _find_damage(self, spec: RunSpec, blocks: Iterable[Block], runner: TaskRunner) -> list[str]:
        """A job's first loss is only made good, as checking all of a large job takes long. A second suggests more."""
        if (job_key := self.job_key(spec)) not in self._damaged_jobs:
            self._damaged_jobs.add(job_key)
            return []
        own = list({block.name: block for block in blocks}.values())
        groups = [own[start : start + BLOCKS_PER_CHECK] for start in range(0, len(own), BLOCKS_PER_CHECK)]
        found = runner.map(
            "checking the cache", functools.partial(remove_damaged, self.cache), groups, len(groups) == 1
        )
        return [name for names in found for name in names]

    def _contents_of(self, listings: Listings, runner: TaskRunner) -> Iterator[Block]:
        for own in listings:
            for name, listing in own.items():
                yield from prepare_contents(self.cache, name, listing, runner).blocks

    @contextlib.contextmanager
    def _turn(self, key: str, runner: TaskRunner, shared: bool = False) -> Iterator[None]:
        """The holder keeps touching the lock, so those who wait can tell a long preparation from a frozen process."""
        path, touched, lock = self.cache.path("locks", key), 0, None
        while lock is None:
            try:
                lock = self.cache.lock(key, shared, wait=False)
            except BlockingIOError:
                with contextlib.suppress(OSError):
                    before, touched = touched, path.stat().st_mtime_ns
                    runner.announce("waiting for another process that is using the cache", blocked=touched == before)
                time.sleep(0.02)
        with lock:
            if not shared and not self.cache.is_read_only:
                runner.on_pulse = lambda: os.utime(lock.fileno())
            try:
                yield
            finally:
                runner.on_pulse = lambda: None

    def _list_all(self, spec: RunSpec) -> Listings:
        job = spec.job
        return self._list(job, training=True), self._list(job, training=False)

    def _list(self, job: Job, training: bool) -> dict[str, Listing]:
        listings = {}
        for name, source in (job.sources if training else job.eval).items():
            widest = widest_row(job.smallest_batch_of(source) if training else job.eval_batch_of(source))
            with about("source" if training else "evaluation set", name):
                listings[name] = list_source(source, self.roots, self.cache, widest, training, job.loss)
        return listings

    def _pinned(self, spec: RunSpec, job_key: str, runner: TaskRunner, lost: set[str]) -> RunRecord | None:
        """The run that this trainer was reading, or that the job's other ranks are."""
        wanted = [spec.fingerprint] if spec.fingerprint else [] if spec.alone else self.cache.pinned(job_key)
        record = self.cache.load("runs", checked_fingerprint(wanted[0]), RunRecord) if wanted else None
        if record is None or (record.job, record.ranks) != (spec.job.to_json(), spec.ranks):
            return None
        for source in record.all_sources:
            check_access(source.listing, self.roots)
        if all_present(self.cache, record.all_blocks):
            return record
        lost.update(self._find_damage(spec, record.all_blocks, runner))
        try:
            rebuilt = self._prepare(spec, _listings_of(record), runner, lost)
        except DataError:  # the files moved or were written again, perhaps with the same content
            return None
        return rebuilt if rebuilt.fingerprint == record.fingerprint else None

    def _prepare(self, spec: RunSpec, listings: Listings, runner: TaskRunner, lost: set[str]) -> RunRecord:
        job = spec.job

        def prepare(name: str, source: Source, listing: Listing, training: bool) -> PreparedSource:
            batch = job.smallest_batch_of(source) if training else job.eval_batch_of(source)
            use = Use(source.loss or job.loss, batch, training)
            with about("source" if training else "evaluation set", name):
                return prepare_source(self.cache, name, source, use, listing, runner)

        try:
            sources = {name: prepare(name, source, listings[0][name], True) for name, source in job.sources.items()}
            evals = {name: prepare(name, source, listings[1][name], False) for name, source in job.eval.items()}
        except StaleRunError:
            lost.update(self._find_damage(spec, self._contents_of(listings, runner), runner))
            raise
        return RunRecord.of(job.to_json(), spec.ranks, sources, evals)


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
