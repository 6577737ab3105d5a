"""What a job does with each source, at its start and after each change, and the files that this names."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from headrace.job import Job, Source
from headrace_server.core.errors import about
from headrace_server.datasets.holdout import Division
from headrace_server.datasets.rules import SourceUsage
from headrace_server.ingest.files import Roots
from headrace_server.ingest.listing import list_source
from headrace_server.ingest.records import Listing
from headrace_server.ingest.stores import is_url
from headrace_server.storage.cache import Cache

START = -1

Listings = list[Listing]  # one for each use that `is_listed`


class Use(NamedTuple):
    kind: str  # what messages call it
    name: str
    source: Source
    usage: SourceUsage
    change: int = START  # its number in the job
    names_files: bool = True  # or else the files stay as they were
    is_listed: bool = True  # also where only the recipe may differ
    division: Division | None = None  # once the source has been prepared as it began

    @property
    def limit(self) -> int | None:
        return self.source.chunk or self.source.max_length or self.usage.batch.widest_row

    @property
    def cutting(self) -> tuple[object, ...]:
        """With the limit and `too_long`, all that a change can alter of the rules for its rows."""
        return self.source.chunk, self.usage.batch.layout, self.usage.batch.has_fixed_shapes

    @property
    def rules(self) -> tuple[object, ...]:
        return self.limit, self.source.too_long, *self.cutting


def uses_of(job: Job) -> list[Use]:
    """Each source, each evaluation set, and then each source whose rows a change may alter."""
    latest = {name: _use(job, "source", name, source, True) for name, source in job.sources.items()}
    uses = [*latest.values(), *(_use(job, "evaluation set", name, own, False) for name, own in job.eval.items())]
    for number, (change, phase) in enumerate(zip(job.changes, job.phases()[1:])):
        for name, source in phase.sources.items():
            use = _use(phase, f"the change at step {change.step:,}: source", name, source, True)
            before, own, latest[name] = latest.get(name), change.sources.get(name), use
            names_files, is_recut = bool(own and (own.path or not before)), before and before.rules != use.rules
            if names_files or is_recut or (own and own.exclude):
                # Some tokenizers cut rows themselves.
                cuts = before and source.tokenizer and "truncate" in (source.too_long, before.source.too_long)
                is_listed = names_files or bool(is_recut and cuts)
                uses.append(use._replace(change=number, names_files=names_files, is_listed=is_listed))
    return uses


def _use(job: Job, kind: str, name: str, source: Source, training: bool) -> Use:
    batch = job.smallest_batch_of(source) if training else job.eval_batch_of(source)
    return Use(kind, name, source, SourceUsage(source.loss or job.loss, batch, training, job.mask_share_of(source)))


def listed_uses(job: Job) -> list[Use]:
    return [use for use in uses_of(job) if use.is_listed]


def list_uses(
    job: Job, roots: Roots, cache: Cache, commits: Mapping[str, str], known: Mapping[int, Listing] | None = None
) -> Listings:
    """`known` has the listings of some uses, by their place."""
    uses, listings, held_out = listed_uses(job), Listings(), dict[str, Listing]()
    for place, (kind, name, source, usage, change, *_) in enumerate(uses):
        if source.holdout and not usage.training:  # from the very same blocks, so that no row is on both sides
            listings.append(replace(held_out[name], notes=[]))
            continue
        if not (listing := (known or {}).get(place)):
            with about(kind, name):
                how = usage.batch.widest_row or 0, usage.training, job.loss, commits
                listing = list_source(source, roots, cache, *how)
            later = [own for own in uses[place:] if own.usage.training and own.name == name]
            listing = _without(listing, set(_joining_later(later, roots))) if usage.training else listing
        listings.append(listing)
        held_out |= dict.fromkeys(source.holdout or (), listing) if change == START else {}
    return listings


def _joining_later(uses: Sequence[Use], roots: Roots) -> Iterator[str]:
    """A file that a change names beside all earlier entries joins there, even if a folder or a glob matches it too."""
    named = set(uses[0].source.path)
    for before, after in itertools.pairwise(uses):
        if set(before.source.path) <= set(after.source.path):
            for path in map(roots.absolute, set(after.source.path) - named):
                yield path if is_url(path) else os.path.normpath(path)
        named.update(after.source.path)


def _without(listing: Listing, names: set[str]) -> Listing:
    def is_named(name: str) -> bool:
        """A pair of token files has three names."""
        stem = name.removesuffix(Path(name).suffix) if listing.recipe.tokens else name
        return name in names or (stem != name and not names.isdisjoint([stem, f"{stem}.bin", f"{stem}.idx"]))

    shards = [[file for file in own if not is_named(file.name)] for own in listing.shards] if names else []
    return replace(listing, shards=shards) if shards and all(shards) else listing
