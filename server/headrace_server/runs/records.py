"""A run's record, which is all that a feeder needs to serve it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from headrace_server.core.digests import key_of
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.ingest.records import Listing
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache

Sources = dict[str, PreparedSource]
FIRST = -1  # among `Revised.groups`, the source as it began


@dataclass(frozen=True)
class Revised:
    """A source whose rows a change alters. Its files are in groups, as they joined it."""

    change: int
    name: str
    groups: list[int]  # places in the record's `groups`
    removed: list[int]  # files, counted through all groups


@dataclass(frozen=True)
class RunRecord:
    fingerprint: str
    job: str  # as JSON
    ranks: int
    sources: Sources  # also those that changes add, each as it began
    eval: Sources
    order: int = 1  # a key of ORDERS; the first release's records lack it
    user: str = ""  # the only one who may read it, on a server with --users
    groups: list[PreparedSource] = field(default_factory=list)
    revised: list[Revised] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)  # that changes led to

    @property
    def content_key(self) -> str:
        content = [
            (source.data_digest, source.index_digest, source.types, source.listing.recipe.pad_id)
            for source in self.all_sources
        ]
        return key_of(self.order, self.job, self.ranks, content, *filter(None, [self.revised]))

    @property
    def all_sources(self) -> list[PreparedSource]:
        return [*self.sources.values(), *self.eval.values(), *self.groups]

    @property
    def all_blocks(self) -> list[Block]:
        return [block for source in self.all_sources for block in source.all_blocks]

    def groups_of(self, revised: Revised) -> list[PreparedSource]:
        return [self.sources[revised.name] if own == FIRST else self.groups[own] for own in revised.groups]

    def data_at(self, name: str, change: int) -> str:
        """A digest of a source's files and their values, after the change with this number."""
        earlier = [own for own in self.revised if own.name == name and own.change <= change]
        groups = self.groups_of(earlier[-1]) if earlier else [self.sources[name]]
        return key_of([own.data_digest for own in groups], earlier[-1].removed if earlier else [])


def records_with(cache: Cache, user: str, digests: Sequence[str]) -> Iterator[RunRecord]:
    """A user's runs whose records mention all these digests, the latest first. The others are not parsed."""
    for key, _ in sorted(cache.files("runs").items(), key=lambda item: -item[1].changed):
        content = cache.load_bytes("runs", key) or b""
        record = cache.load("runs", key, RunRecord) if all(own.encode() in content for own in digests) else None
        if record and record.user == user:
            yield record
