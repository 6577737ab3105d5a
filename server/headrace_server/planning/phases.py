"""A phase is the steps from one of a job's changes to the next. This file makes the catalog of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.job import Change, Job
from headrace_server.core.arrays import Array
from headrace_server.planning.catalog import IndexedSource, PassCatalog
from headrace_server.planning.cursors import Cursor, Position
from headrace_server.planning.learning_rate import Curve
from headrace_server.planning.ranges import Selection
from headrace_server.planning.shapes import with_same_shapes, with_shapes


@dataclass
class Phase:
    start: int
    change: Change | None  # None before the first
    catalog: PassCatalog
    skipped: Array  # the references of the steps that its change passed over
    curve: Curve
    length: int | None = None  # of the run if no further change came; a phase with no step has the one before


class Revision(NamedTuple):
    """A source whose entries a change alters. Its index only grows, so earlier entries keep their numbers."""

    source: IndexedSource
    left: Mapping[int, Selection]  # by shard: what the pass under way has yet to serve


Rests = Mapping[int, tuple[int, Selection]]  # by shard: the number of the pass under way, and what it has not served
# Gives the revisions that the change with this number makes, by source. It is called once for each change, in order,
# and can ask for a source's rests by its name.
Revise = Callable[[int, Callable[[str], Rests]], Mapping[str, Revision]]


class Changes:
    """Takes a run through a job's changes."""

    def __init__(
        self, job: Job, sources: Mapping[str, IndexedSource], eval_longest: Mapping[str, int], revise: Revise
    ) -> None:
        self.all, self._jobs = job.changes, job.phases()
        self._sources, self._eval_longest, self._revise = dict(sources), eval_longest, revise

    def first_job(self, ranks: int) -> Job:
        return with_shapes(self._jobs[0], ranks, self._sources, self._eval_longest)

    def apply(self, number: int, before: PassCatalog, position: Position) -> tuple[PassCatalog, Position]:
        change, job, cursors = self.all[number], self._jobs[number + 1], dict(position.cursors)
        ranks = change.ranks or before.ranks

        def rests(name: str) -> Rests:
            begun = {shard: own for (at, shard), own in cursors.items() if before.names[at] == name and own.has_begun}
            return {shard: (own.passes, own.unserved(before)) for shard, own in sorted(begun.items())}

        for name, revision in self._revise(number, rests).items():
            self._sources[name] = revision.source
            for shard, left in revision.left.items():
                key = before.names.index(name), shard
                cursors[key] = Cursor(cursors[key].passes, left=left)
        if change.cuts_anew:
            fitting = {name: own for name, own in self._eval_longest.items() if fits_set(job, name, own)}
            job = with_shapes(job, ranks, self._sources, fitting)
        else:
            job = with_same_shapes(job, before.job)
        catalog = before.followed_by(job, ranks, self._sources, position.epoch, change.cuts_anew)
        return catalog, replace(position, cursors=cursors)


def fits_set(job: Job, name: str, longest: int) -> bool:
    """Whether the batches hold an evaluation set's longest row."""
    batch = job.eval_batch_of(job.eval[name])
    return longest <= batch.widest_row if batch.widest_row else bool(batch.max_rows)
