"""Opens a job. `Opener.open` is the whole way, for the server and for a loader in the process alike."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from headrace.errors import DataError, StateError
from headrace.job import Job, Source
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.digests import key_of
from headrace_server.core.errors import about
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.prepare import prepare_source
from headrace_server.datasets.rules import SourceUsage
from headrace_server.ingest.contents import prepare_contents
from headrace_server.ingest.files import File
from headrace_server.ingest.listing import check_access, list_source
from headrace_server.ingest.records import Listing
from headrace_server.runs.identity import check_resume, identity_of, read_state, state_of
from headrace_server.runs.layouts import describe_split
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.repair import Repair
from headrace_server.runs.requests import RunSpec, checked_fingerprint
from headrace_server.runs.run import Run, RunRecord, Sources, check_steps, max_step_bytes
from headrace_server.runs.warnings import OLDER_FILES, warnings_for
from headrace_server.storage.blocks import all_present
from headrace_server.storage.cache import OPENING

Listings = list[Listing]  # in the order of `_uses_of`


class OpenedRun:
    """What is the same for every rank is worked out once. No prune takes the run's blocks until it is closed."""

    def __init__(self, run: Run, pin: IO[bytes], files_changed: bool) -> None:
        self.run, self._pin, self._files_changed = run, pin, files_changed
        self._identity = identity_of(run)
        self._reply = pb.Opened(
            fingerprint=run.record.fingerprint,
            state=state_of(self._identity),
            train=describe_split(run.train),
            eval={name: describe_split(split) for name, split in run.eval.items()},
            warnings=warnings_for(run),
        )

    def with_pin(self, pin: IO[bytes], files_changed: bool) -> "OpenedRun":
        """The same run, to be closed on its own."""
        other = copy.copy(self)
        other._pin, other._files_changed = pin, files_changed
        return other

    def reply_to(self, request: pb.OpenRequest) -> pb.Opened:
        """Refuses a world or a saved state that does not fit this run."""
        check_steps(self.run, request.seat.world_size)
        reply = pb.Opened(protocol=min(PROTOCOL, request.protocol))
        if request.HasField("state"):
            reply.warnings.extend(check_resume(self.run, self._identity, read_state(request.state), request.state.step))
        reply.MergeFrom(self._reply)
        if self._files_changed:
            reply.warnings.append(OLDER_FILES)
        return reply

    def close(self) -> None:
        self._pin.close()


def _listings_of(record: RunRecord) -> Listings:
    return [source.listing for source in record.all_sources]


def _token_files(listings: Listings) -> list[File]:
    return [file for listing in listings if listing.recipe.tokens for file in listing.files]


def _has_its_token_files(record: RunRecord, listings: Listings | DataError) -> bool:
    """The cache has no copy of those, so a run whose token files changed can serve no further rank."""
    present = _token_files([] if isinstance(listings, DataError) else listings)
    return set(_token_files(_listings_of(record))) <= set(present)


def _uses_of(job: Job) -> Iterator[tuple[str, str, Source, SourceUsage]]:
    """Each source and then each evaluation set, as what messages call it, its name, its settings and its usage."""
    for kind, sources, training in ("source", job.sources, True), ("evaluation set", job.eval, False):
        for name, source in sources.items():
            batch = job.smallest_batch_of(source) if training else job.eval_batch_of(source)
            yield kind, name, source, SourceUsage(source.loss or job.loss, batch, training, job.mask_share_of(source))


class Opener:
    def __init__(self, runs: LoadedRuns) -> None:
        self._runs, self._cache, self._roots = runs, runs.cache, runs.roots
        self._damaged_jobs: set[str] = set()

    def open(self, spec: RunSpec, runner: TaskRunner, live: OpenedRun | None = None) -> OpenedRun:
        """`live` is the run that the job's other ranks have open in this process."""
        cache, job_key = self._cache, self.job_key(spec)
        if live and self._is_whole(record := live.run.record):
            listings = _listings_of(record) if spec.fingerprint else self._list(spec)
            if _has_its_token_files(record, listings):
                return live.with_pin(cache.pin(job_key, record.fingerprint), listings != _listings_of(record))
        repair = Repair(cache, runner, job_key, self._damaged_jobs)
        while True:
            with repair.attempt(), contextlib.ExitStack() as on_failure:
                # 1. List the files. This comes first, as it checks the data roots.
                runner.announce("listing files")
                listings = self._list(spec)

                with cache.holding(OPENING, runner, shared=True), cache.holding(job_key, runner):
                    # 2. Join the run that other ranks have pinned, or else prepare what the cache lacks.
                    pinned = self._pinned(spec, job_key, runner, repair)
                    if pinned and not spec.fingerprint and not _has_its_token_files(pinned, listings):
                        pinned = None
                    record = pinned or self._prepare(spec, listings, runner, repair)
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
                opened = OpenedRun(run, pin, not spec.fingerprint and listings != _listings_of(record))
                on_failure.pop_all()
                return opened

    def job_key(self, spec: RunSpec) -> str:
        """Ranks may start in different folders, which matters only if the job has a path that could be relative."""
        sources = spec.job.all_sources
        paths = [path for each in sources for path in (*each.path, each.tokenizer, each.chat_template) if path]
        relative = any(not path.startswith("/") and "://" not in path for path in paths)
        return key_of(spec.job.to_json(), spec.ranks, relative and str(self._roots.base))

    def _list(self, spec: RunSpec) -> Listings | DataError:
        """A missing file is an error only if it is needed, and a pinned run needs none."""
        job, listings, held_out = spec.job, Listings(), dict[str, Listing]()
        if self._roots.is_restricted:
            job.refuse_objects()
        try:
            for kind, name, source, usage in _uses_of(job):
                if source.holdout and not usage.training:  # from the very same blocks, so that no row is on both sides
                    listings.append(replace(held_out[name], notes=[]))
                    continue
                how = usage.batch.widest_row or 0, usage.training, job.loss, spec.commits
                with about(kind, name):
                    listings.append(list_source(source, self._roots, self._cache, *how))
                held_out |= dict.fromkeys(source.holdout or (), listings[-1])
        except DataError as error:
            return error
        return listings

    def _pinned(self, spec: RunSpec, job_key: str, runner: TaskRunner, repair: Repair) -> RunRecord | None:
        """The run that this trainer was reading, or that the job's other ranks are."""
        wanted = [spec.fingerprint] if spec.fingerprint else [] if spec.alone else self._cache.pinned(job_key)
        record = self._cache.load("runs", checked_fingerprint(wanted[0]), RunRecord) if wanted else None
        if record is None or (record.job, record.ranks, record.order) != (spec.job.to_json(), spec.ranks, spec.order):
            return None
        for source in record.all_sources:
            check_access(source.listing, self._roots)
        if all_present(self._cache, record.all_blocks):
            return record
        repair.check(record.all_blocks)
        try:
            rebuilt = self._prepare(spec, _listings_of(record), runner, repair)
        except DataError:  # the files moved or were written again, perhaps with the same content
            return None
        return rebuilt if rebuilt.fingerprint == record.fingerprint else None

    def _prepare(self, spec: RunSpec, listings: Listings | DataError, runner: TaskRunner, repair: Repair) -> RunRecord:
        if isinstance(listings, DataError):
            raise listings
        uses, sources, evals = list(_uses_of(spec.job)), Sources(), Sources()
        contents = (prepare_contents(self._cache, use[1], listing, runner) for use, listing in zip(uses, listings))
        with repair.checking_on_loss(block for own in contents for block in own.blocks):
            for (kind, name, source, usage), listing in zip(uses, listings):
                with about(kind, name):
                    prepared = prepare_source(self._cache, name, source, usage, listing, runner)
                (sources if usage.training else evals)[name] = prepared
        record = RunRecord.of(spec.job.to_json(), spec.ranks, sources, evals, spec.order)
        # Only a sample of a token file is digested, so a live run is tied to the very files that it began with.
        files = _token_files(listings)
        return replace(record, fingerprint=key_of(record.fingerprint, files)) if files else record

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
