"""Where a run stands in each source. A pass that meets new settings goes on with what it has not served."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from headrace_server.core.arrays import Array
from headrace_server.planning.catalog import REFERENCE, PassCatalog, references_to
from headrace_server.planning.passes import Pass
from headrace_server.planning.ranges import Selection


@dataclass(frozen=True)
class Cursor:
    """A place in the stream of one shard."""

    passes: int = 0  # before the one under way
    number: int | None = None  # that pass in the catalog, once it has begun
    round: int = 0
    left: Selection | None = None  # in place of those two: what it has not served, after a change of the entries

    @classmethod
    def after(cls, references: Array) -> "Cursor":
        """These are the first of some shard's coming rounds, in any order."""
        last = references[np.lexsort((references["round"], references["earlier"]))[-1]]
        return cls(int(last["earlier"]), int(last["pass"]), int(last["round"]) + 1)

    @property
    def has_begun(self) -> bool:
        return self.number is not None or self.left is not None

    def unserved(self, catalog: PassCatalog) -> Selection:
        if self.left:
            return self.left
        assert self.number is not None
        return catalog.unserved(self.number, self.round)

    def coming(self, catalog: PassCatalog, whole: Pass) -> Array:
        """The references of the rest of the pass, under the settings of `whole`."""
        number, start = self.number, self.round
        if not self.has_begun:
            (number,) = catalog.numbers([whole])
        elif number is None or catalog.passes[number].plan.settings != whole.settings:
            if number is not None and catalog.keeps_share:
                before, (number,) = len(catalog.rounds(number)), catalog.numbers([whole])
                start = start * len(catalog.rounds(number)) // before
            elif (left := self.unserved(catalog)).entries.count:
                (number,), start = catalog.numbers([whole.over(left)], may_be_empty=True), 0
            else:
                return np.empty(0, REFERENCE)
        assert number is not None
        return references_to(number, self.passes, start, len(catalog.rounds(number)))


Cursors = Mapping[tuple[int, int], Cursor]  # by source and shard


@dataclass(frozen=True)
class Progress:
    """How far one source has come in an epoch."""

    shard: int
    served: int  # references
    began: int | None  # the pass that it began the epoch with, unless that was under way
    # Otherwise the epoch is sized by a whole pass, of which so many references are still to come, out of so many.
    coming: int = 0
    whole: int = 1


@dataclass(frozen=True)
class Position:
    """All that a mixer needs to go on between two steps, under any settings."""

    epoch: int = 0
    cursors: Cursors = field(default_factory=dict)
    progress: list[Progress] = field(default_factory=list)  # by source; none at the start of an epoch
    parts: int = 1  # of the catalog in which that was counted
    leads: list[float] = field(default_factory=list)  # by source: how far ahead of its weighted share it is

    def all_cursors(self) -> defaultdict[tuple[int, int], Cursor]:
        return defaultdict(Cursor, self.cursors)
