"""A source once it is in the cache."""

from dataclasses import dataclass, field

from headrace_server.core.columns import ColumnType
from headrace_server.datasets.rules import RowRules
from headrace_server.ingest.recipe import Transform
from headrace_server.ingest.records import Contents, Listing
from headrace_server.planning.passes import Shard
from headrace_server.storage.blocks import Block

# Reasons for which a row is not served. The other counts are of rows that are served in another form.
SKIP_REASONS = ("too_long", "no_target", "broken", "repeated_header", "filtered", "held_out", "excluded", "removed")
AUDIO = ColumnType("list", "float32")


@dataclass(frozen=True)
class Amount:
    tokens: int = 0  # of each sequence in a row, so both sides of a pair count
    targets: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.targets + other.targets)


@dataclass(frozen=True)
class Work:
    """What lies between a source's blocks and what it serves, if it has `audio`, `file` or `process`."""

    rules: RowRules  # those of the index, whose limits leave the headroom free
    stored: dict[str, ColumnType]
    given: dict[str, ColumnType]  # to `process`
    media: dict[str, int]  # each column's rate, or 0 for a `file`
    process: Transform | None
    skips_broken: bool
    training: bool
    labels: list[str] = field(default_factory=list)  # which in a broken row hold the value that a loss ignores
    usual_lengths: dict[str, int] = field(default_factory=dict)  # of the lists that `process` makes, in one row
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the features that have several axes
    bytes_per_row: float = 0  # of what no block holds
    bytes_per_token: float = 0


@dataclass(frozen=True)
class PreparedSource:
    listing: Listing
    contents: Contents
    types: dict[str, ColumnType]  # of the columns served
    rules: RowRules
    entries: list[Block]  # the index; none if it is worked out as it is read
    entry_blocks: list[int]  # for each of those, the block of data that it describes
    first_ids: list[int]  # and the id of that block's first row or chunk
    shards: list[Shard]
    longest: int
    counts: dict[str, int]  # rows that were skipped or cut, by reason
    data_digest: str
    index_digest: str
    # These are only told to the user, and the first release's records lack them.
    served: Amount | None = field(default=None, compare=False)  # in a pass
    lost: dict[str, Amount] = field(default_factory=dict, compare=False)  # by the reasons of `counts`
    notes: list[str] = field(default_factory=list, compare=False)
    work: Work | None = None
    # For each column of paths, a few files that were there at the start. If all are gone, so is their disk.
    sampled_files: list[list[str]] = field(default_factory=list, compare=False)

    @property
    def stored_rules(self) -> RowRules:
        return self.work.rules if self.work else self.rules

    @property
    def stored_types(self) -> dict[str, ColumnType]:
        return self.work.stored if self.work else self.types

    @property
    def kept_types(self) -> dict[str, ColumnType]:
        """Of the served columns whose values the blocks hold."""
        return {name: own for name, own in self.types.items() if self.stored_types.get(name) == own}

    @property
    def whole(self) -> Amount:
        """What the files hold, apart from broken rows, which have no known size."""
        return sum(self.lost.values(), self.served or Amount())

    @property
    def entry_count(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def all_blocks(self) -> list[Block]:
        return self.contents.blocks + self.entries

    @property
    def skipped(self) -> dict[str, int]:
        return {reason: count for reason, count in self.counts.items() if reason in SKIP_REASONS}
