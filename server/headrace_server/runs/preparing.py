"""Prepares all that a job reads. A change prepares only new files, and indexes again only where rows are cut anew."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from headrace.errors import DataError, JobError
from headrace.job import Job
from headrace_server.core.errors import about
from headrace_server.datasets.holdout import Division
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.ingest.files import File
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.records import Listing
from headrace_server.runs.records import FIRST, Revised, RunRecord
from headrace_server.runs.uses import START, Listings, Use, uses_of

Prepare = Callable[[Use, Listing], PreparedSource]
CUTS = {"too_long", "truncated", "split"}


@dataclass
class _History:
    """One source, as far as the changes have been gone through."""

    use: Use
    recipe: Recipe
    division: Division
    groups: list[int] = field(default_factory=lambda: [FIRST])
    removed: list[int] = field(default_factory=list)
    known: dict[tuple[object, ...], list[int]] = field(default_factory=dict)  # its groups, by rules and their count


def prepare_run(job: Job, ranks: int, order: int, listings: Listings, prepare: Prepare) -> RunRecord:
    """The record still lacks its fingerprint."""
    record, coming, histories = (
        RunRecord("", job.to_json(), ranks, {}, {}, order),
        iter(listings),
        dict[str, _History](),
    )
    for use in uses_of(job):
        listing = next(coming) if use.is_listed else None
        if listing and use.change != START:
            record.listings.append(listing)
        with about(use.kind, use.name):
            if listing and not use.usage.training:
                record.eval[use.name] = prepare(use, listing)
                continue
            if listing and use.name not in histories:
                record.sources[use.name] = prepare(use, listing)
                histories[use.name] = _History(use, listing.recipe, Division(listing.recipe, bool(use.source.chunk)))
            if use.change != START:
                before = (history := histories[use.name]).groups, history.removed
                _revise(record, history, use._replace(division=history.division), listing, prepare)
                own = job.changes[use.change].sources.get(use.name)
                if before != (history.groups, history.removed) or (own and own.exclude):
                    record.revised.append(Revised(use.change, use.name, history.groups, history.removed))
    return record


def _revise(record: RunRecord, history: _History, use: Use, listing: Listing | None, prepare: Prepare) -> None:
    def stored(sources: list[PreparedSource]) -> list[int]:
        record.groups.extend(sources)
        return list(range(len(record.groups) - len(sources), len(record.groups)))

    groups = record.groups_of(Revised(use.change, use.name, history.groups, []))
    recipe = listing.recipe if listing and use.rules != history.use.rules else history.recipe
    history.known[history.use.rules, len(groups)] = history.groups
    if recipe != history.recipe or not all(_suits(own, history.use, use) for own in groups):
        if not (numbers := history.known.get((use.rules, len(groups)))):
            made = [prepare(use, replace(own.listing, recipe=recipe)) for own in groups]
            made = [_like(made[0], own) for own in made]
            numbers = history.groups if all(map(_is_same, made, groups)) else stored(made)
        history.groups = numbers
        groups = record.groups_of(Revised(use.change, use.name, numbers, []))
    history.use, history.recipe = use, recipe
    if not (listing and use.names_files):
        return
    files, named = [file for own in groups for file in own.listing.files], set(map(_key, listing.files))
    history.removed = [number for number, file in enumerate(files) if _key(file) not in named]
    if shards := list(_new_files(listing, set(map(_key, files)))):
        if any(isinstance(size, int) for size in (use.source.holdout or {}).values()):
            raise JobError("its `holdout` is a number of rows, chosen from its first files; add others as a new source")
        if listing.recipe.tokens != recipe.tokens:
            raise DataError("token files cannot be joined with files of another kind; add them as a new source")
        history.groups = history.groups + stored([_like(groups[0], prepare(use, replace(listing, shards=shards)))])


def _key(file: File) -> tuple[str, int]:
    return file.location, file.size


def _new_files(listing: Listing, known: set[tuple[str, int]]) -> Iterator[list[File]]:
    return filter(None, ([file for file in own if _key(file) not in known] for own in listing.shards))


def _suits(prepared: PreparedSource, before: Use, now: Use) -> bool:
    """Whether the new rules would give the same index, as no row meets the old limit or the new."""
    if before.rules == now.rules:
        return True
    is_whole = CUTS.isdisjoint(prepared.counts) and not prepared.work
    return is_whole and before.cutting == now.cutting and prepared.longest <= (now.limit or prepared.longest)


def _is_same(new: PreparedSource, old: PreparedSource) -> bool:
    def facts(own: PreparedSource) -> tuple[object, ...]:
        return own.data_digest, own.index_digest, own.entries, own.rules.chunk, own.work

    return facts(new) == facts(old)


def _like(first: PreparedSource, later: PreparedSource) -> PreparedSource:
    """With its columns in the order in which they are sent."""
    if later.types != first.types:
        found, wanted = (", ".join(f"{name!r} ({kind})" for name, kind in own.types.items()) for own in (later, first))
        raise DataError(
            f"{later.listing.files[0].name} gives the columns {found}, and the earlier files gave {wanted}; "
            "write it as those were written, or add it as a new source"
        )
    return replace(later, types=first.types)
