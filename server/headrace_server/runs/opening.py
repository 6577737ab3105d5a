"""Opens a job. `Opener.open` is the whole way, for the server and for a loader in the process alike."""

import contextlib
import copy
import itertools
from collections.abc import Mapping
from dataclasses import replace

from headrace.errors import DataError, StateError
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.digests import key_of
from headrace_server.core.row_workers import RowLimits
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.prepare import prepare_source
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.ingest.contents import prepare_contents
from headrace_server.ingest.files import File
from headrace_server.ingest.listing import check_access
from headrace_server.ingest.records import Listing
from headrace_server.runs.identity import identity_of, state_of
from headrace_server.runs.layouts import describe_split
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.preparing import prepare_run
from headrace_server.runs.recalling import has_data, listings_of, recalled_listings
from headrace_server.runs.repair import Repair
from headrace_server.runs.requests import RunSpec, checked_fingerprint
from headrace_server.runs.resuming import check_state
from headrace_server.runs.run import Run, RunRecord, Split, check_steps, max_step_bytes
from headrace_server.runs.uses import Listings, Use, list_uses, listed_uses
from headrace_server.runs.warnings import OLDER_FILES, warnings_for
from headrace_server.storage.backend import Lock
from headrace_server.storage.blocks import all_present
from headrace_server.storage.cache import OPENING, Cache


class OpenedRun:
    """What is the same for every rank is worked out once. No prune takes the run's blocks until it is closed."""

    def __init__(self, cache: Cache, run: Run, pin: Lock, files_changed: bool) -> None:
        self._cache, self.run, self._pin, self._files_changed = cache, run, pin, files_changed
        self._identity = identity_of(run)
        self._reply = pb.Opened(
            fingerprint=run.record.fingerprint,
            state=state_of(self._identity),
            train=_describe_phases(run.train),
            eval={name: describe_split(split) for name, split in run.eval.items()},
            warnings=[own.message for own in warnings_for(run)],
        )

    def with_pin(self, pin: Lock, files_changed: bool) -> "OpenedRun":
        """The same run, to be closed on its own."""
        other = copy.copy(self)
        other._pin, other._files_changed = pin, files_changed
        return other

    def reply_to(self, request: pb.OpenRequest) -> pb.Opened:
        """Refuses a world or a saved state that does not fit this run."""
        check_steps(self.run, request.seat.world_size)
        reply = pb.Opened(protocol=min(PROTOCOL, request.protocol))
        if request.HasField("state"):
            reply.warnings.extend(check_state(self._cache, self.run, self._identity, request.state))
        reply.MergeFrom(self._reply)
        if self._files_changed:
            reply.warnings.append(OLDER_FILES)
        return reply

    def close(self) -> None:
        self._pin.close()


def _describe_phases(split: Split) -> pb.Split:
    described, *later = map(describe_split, split.by_layout())
    described.sources.extend(layout for own in later for layout in own.sources)
    for before, phase in itertools.pairwise(split.schedule.phases):
        if phase.start > before.start:
            described.changes.add(step=phase.start, steps_before=before.length or 0)
    return described


def _files_changed(spec: RunSpec, record: RunRecord, listings: Listings | DataError) -> bool:
    """A run that changed a `path` may be served files that its earlier paths no longer name."""
    return not spec.fingerprint and not spec.saved_data and listings != listings_of(record, spec.job)


def _token_files(listings: Listings) -> list[File]:
    return [file for listing in listings if listing.recipe.tokens for file in listing.files]


def _has_its_token_files(spec: RunSpec, record: RunRecord, listings: Listings | DataError) -> bool:
    """The cache has no copy of those, so a run whose token files changed can serve no further rank."""
    present = _token_files([] if isinstance(listings, DataError) else listings)
    return set(_token_files(listings_of(record, spec.job))) <= set(present)


class Opener:
    def __init__(self, runs: LoadedRuns, rows: RowLimits | None = None) -> None:
        self._runs, self._cache, self._roots, self._rows = runs, runs.cache, runs.roots, rows
        self._damaged_jobs: set[str] = set()

    def open(self, spec: RunSpec, runner: TaskRunner, live: OpenedRun | None = None) -> OpenedRun:
        """`live` is the run that the job's other ranks have open in this process."""
        cache, job_key = self._cache, self.job_key(spec)
        if live and self._is_whole(record := live.run.record):
            listings = listings_of(record, spec.job) if spec.fingerprint else self._list(spec)
            if _has_its_token_files(spec, record, listings):
                return live.with_pin(cache.pin(job_key, record.fingerprint), _files_changed(spec, record, listings))
        repair = Repair(cache, runner, job_key, self._damaged_jobs)
        while True:
            with repair.attempt(), contextlib.ExitStack() as on_failure:
                # 1. List the files. This comes first, as it checks the data roots.
                runner.announce("listing files")
                listings = self._list(spec)

                with cache.holding(OPENING, runner, shared=True), cache.holding(job_key, runner):
                    # 2. Join the run that other ranks have pinned, or else prepare what the cache lacks.
                    pinned = self._pinned(spec, job_key, runner, repair)
                    if pinned and not spec.fingerprint and not _has_its_token_files(spec, pinned, listings):
                        pinned = None
                    record = pinned or self._prepare_or_recall(spec, listings, runner, repair)
                    if spec.fingerprint and record.fingerprint != spec.fingerprint:
                        raise StateError(
                            "the data changed after this run began, and the cache no longer holds the old data; "
                            "restore the files, or start a new run"
                        )

                    # 3. Save the record, from which any feeder can serve the run, and pin it against pruning.
                    if pinned or not self._is_live_in_other_blocks(record):
                        cache.save("runs", record.fingerprint, record)
                    pin = on_failure.enter_context(cache.pin(job_key, record.fingerprint))

                    # 4. Plan the steps.
                    with repair.checking_on_loss(record.all_blocks):
                        run = Run(cache, record, self._runs.windows, runner)
                        run.train.largest_step(max_step_bytes(spec.ranks))  # it may need workers, which are here

                # 5. Describe the run for its trainers.
                self._runs.add(run)
                opened = OpenedRun(cache, run, pin, _files_changed(spec, record, listings))
                on_failure.pop_all()
                return opened

    def job_key(self, spec: RunSpec) -> str:
        """Ranks may start in different folders, which matters only if the job has a path that could be relative."""
        sources = [*spec.job.all_sources, *(own for change in spec.job.changes for own in change.sources.values())]
        paths = [path for each in sources for path in (*each.path, each.tokenizer, each.chat_template) if path]
        relative = any(not path.startswith("/") and "://" not in path for path in paths)
        return self._runs.user.own_key(key_of(spec.job.to_json(), spec.ranks, relative and str(self._roots.base)))

    def _list(self, spec: RunSpec, known: Mapping[int, Listing] | None = None) -> Listings | DataError:
        """A missing file is an error only if it is needed, and a pinned run needs none."""
        if self._roots.is_restricted:
            spec.job.refuse_objects()
        try:
            return list_uses(spec.job, self._roots, self._cache, spec.commits, known)
        except DataError as error:
            return error

    def _pinned(self, spec: RunSpec, job_key: str, runner: TaskRunner, repair: Repair) -> RunRecord | None:
        """The run that this trainer was reading, or that the job's other ranks are."""
        wanted = [spec.fingerprint] if spec.fingerprint else [] if spec.alone else self._cache.pinned(job_key)
        record = self._cache.load("runs", checked_fingerprint(wanted[0]), RunRecord) if wanted else None
        if record is None or record.user != self._runs.user.name:
            return None
        if spec.fingerprint:  # it may have begun before an upgrade
            spec = replace(spec, saved_order=record.order)
        if (record.job, record.ranks, record.order) != (spec.job.to_json(), spec.ranks, spec.order):
            return None
        for source in record.all_sources:
            check_access(source.listing, self._roots)
        if all_present(self._cache, record.all_blocks):
            return record
        repair.check(record.all_blocks)
        try:
            rebuilt = self._prepare(spec, listings_of(record, spec.job), runner, repair)
        except DataError:  # the files moved or were written again, perhaps with the same content
            return None
        return rebuilt if rebuilt.fingerprint == record.fingerprint else None

    def _prepare_or_recall(
        self, spec: RunSpec, listings: Listings | DataError, runner: TaskRunner, repair: Repair
    ) -> RunRecord:
        """The files as they are now, unless a state was saved with others that a change of `path` left behind."""
        try:
            found: RunRecord | DataError = self._prepare(spec, listings, runner, repair)
        except DataError as error:
            found = error
        if spec.saved_data and (isinstance(found, DataError) or not has_data(found, spec.saved_data)):
            known = recalled_listings(self._cache, self._runs.user.name, spec.job, spec.saved_data)
            for listing in known.values():
                check_access(listing, self._roots)
            if known:
                return self._prepare(spec, self._list(spec, known), runner, repair)
        if isinstance(found, DataError):
            raise found
        return found

    def _prepare(self, spec: RunSpec, listings: Listings | DataError, runner: TaskRunner, repair: Repair) -> RunRecord:
        if isinstance(listings, DataError):
            raise listings

        def prepare(use: Use, listing: Listing) -> PreparedSource:
            return prepare_source(
                self._cache, use.name, use.source, use.usage, listing, runner, self._roots, self._rows, use.division
            )

        uses = zip(listed_uses(spec.job), listings)
        contents = (prepare_contents(self._cache, use.name, listing, runner) for use, listing in uses)
        with repair.checking_on_loss(block for own in contents for block in own.blocks):
            record = prepare_run(spec.job, spec.ranks, spec.order, listings, prepare)
        # Only a sample of a token file is digested, so a live run is tied to the very files that it began with.
        # So it is to those that hold audio, or whose folder its paths start in.
        files = _token_files(listings) + [file for own in listings if own.recipe.media for file in own.files]
        fingerprint, user = key_of(record.content_key, files) if files else record.content_key, self._runs.user
        return replace(record, fingerprint=user.own_key(fingerprint), user=user.name)

    def _is_whole(self, record: RunRecord) -> bool:
        """Whether a feeder would find all of this run in the cache."""
        recorded = self._cache.is_read_only or bool(self._cache.load_bytes("runs", record.fingerprint))
        return recorded and all_present(self._cache, record.all_blocks)

    def _is_live_in_other_blocks(self, record: RunRecord) -> bool:
        """Only the saved record keeps those blocks from being pruned, so it must stay."""
        if record.fingerprint not in self._cache.pinned():
            return False
        live = self._cache.load("runs", record.fingerprint, RunRecord)
        return live is not None and all_present(self._cache, live.all_blocks)
