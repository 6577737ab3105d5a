"""Finds the files that a resumed run had before a change of `path`, once the job's earlier paths no longer name them.

A shard may be gone, or a folder may have gained some. The cache's record of the run still lists the files as they were,
and its blocks still hold the rows' lengths, which is all that later steps need of them.
"""

from collections.abc import Iterator, Mapping

from headrace.job import Job
from headrace_server.ingest.records import Listing
from headrace_server.runs.identity import Identity
from headrace_server.runs.records import RunRecord, records_with
from headrace_server.runs.uses import START, Listings, Use, listed_uses
from headrace_server.storage.cache import Cache

SavedData = Mapping[str, Mapping[int, str]]  # by source and change: a digest of the data that a state was saved with


def saved_data(job: Job, saved: Identity, step: int) -> SavedData:
    """Of the sources whose `path` some change sets."""
    seen, moved = set(job.sources), set[str]()
    for change in job.changes:
        moved |= {name for name, own in change.sources.items() if own.path and name in seen}
        seen |= set(change.sources)
    found = {name: {START: own.data} for name, own in saved.sources.items() if name in moved}
    for number, past in enumerate(saved.changes):
        for name in moved.intersection(past.data) if past.step < step else ():
            found.setdefault(name, {})[number] = past.data[name]
    return found


def has_data(record: RunRecord, saved: SavedData) -> bool:
    return all(
        name in record.sources
        and digest == (record.sources[name].data_digest if change == START else record.data_at(name, change))
        for name, own in saved.items()
        for change, digest in own.items()
    )


def listings_of(record: RunRecord, job: Job) -> Listings:
    return [
        own.listing for own in (*map(record.sources.__getitem__, job.sources), *record.eval.values())
    ] + record.listings


def recalled_listings(cache: Cache, user: str, job: Job, saved: SavedData) -> dict[int, Listing]:
    """By their place among the job's listings. The latest run with that data has them, if the cache has one."""

    def past(uses: list[Use]) -> Iterator[tuple[int, Use]]:
        for place, use in enumerate(uses):
            if use.usage.training and use.change <= max(saved.get(use.name, [START - 1])):
                yield place, use

    wanted = {(use.name, use.change, *use.source.path): place for place, use in past(listed_uses(job))}
    for record in records_with(cache, user, [own[START] for own in saved.values() if START in own]):
        if has_data(record, saved):
            earlier = Job.from_json(record.job)
            listings = listings_of(record, earlier)
            found = {(use.name, use.change, *use.source.path): listings[at] for at, use in past(listed_uses(earlier))}
            if wanted.keys() <= found.keys():
                return {place: found[own] for own, place in wanted.items()}
    return {}
