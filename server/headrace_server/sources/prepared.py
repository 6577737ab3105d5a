"""A source once it is in the cache."""

import bisect
import itertools
from dataclasses import dataclass, field

from headrace_server.planning.passes import Shard
from headrace_server.sources.files import File
from headrace_server.sources.recipe import Recipe
from headrace_server.sources.rules import RowRules
from headrace_server.storage.blocks import Block
from headrace_server.storage.columns import ColumnType

# Reasons for which a row is not served. The other counts are of rows that are served in another form.
SKIP_REASONS = ("too_long", "no_target", "broken", "repeated_header")


@dataclass(frozen=True)
class Listing:
    """What a source's settings named at one moment."""

    shards: list[list[File]]  # one list, or one for each entry of a `path` that rotates
    recipe: Recipe
    tokenizer_files: list[File] = field(default_factory=list)  # those under the data roots
    notes: list[str] = field(default_factory=list, compare=False)  # for the user: surprises among the files

    @property
    def files(self) -> list[File]:
        return [file for shard in self.shards for file in shard]


@dataclass(frozen=True)
class Contents:
    """The blocks of a listing. Jobs that use the same files in different ways share them."""

    blocks: list[Block]
    file_rows: list[int]
    shard_blocks: list[int]  # how many blocks each shard has
    types: dict[str, ColumnType]
    left_out: list[str]
    truncated: int = 0  # rows that the tokenizer cut
    first_fault: str = ""  # why the first broken row was skipped
    first_file: str = ""  # names these contents in a listing of the cache
    tokenizer: str = ""  # its key in the cache
    truncated_tokens: int = 0  # what the tokenizer cut from those rows
    remarks: dict[str, int] = field(default_factory=dict)  # warnings, each with the rows that it is about
    filled: list[str] = field(default_factory=list)  # the optional fields in which some row has a value
    is_corrected: bool = False  # the first reader may have tokenized or masked these rows otherwise
    repeated_headers: int = 0  # lines of tables that equal their header
    first_repeat: str = ""  # where, and the remedy


@dataclass(frozen=True)
class Amount:
    tokens: int = 0  # of each sequence in a row, so both sides of a pair count
    targets: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.targets + other.targets)


@dataclass(frozen=True)
class PreparedSource:
    listing: Listing
    contents: Contents
    types: dict[str, ColumnType]  # of the columns served
    rules: RowRules
    entries: list[Block]  # the index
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

    @property
    def whole(self) -> Amount:
        """What the files hold, apart from broken rows, which have no known size."""
        return sum(self.lost.values(), self.served or Amount())

    @property
    def all_blocks(self) -> list[Block]:
        return self.contents.blocks + self.entries

    @property
    def skipped(self) -> dict[str, int]:
        return {reason: count for reason, count in self.counts.items() if reason in SKIP_REASONS}


def place_of(listing: Listing, contents: Contents, row: int) -> tuple[File, int]:
    """The file that holds a row of the source, and the row's number there."""
    firsts = [0, *itertools.accumulate(contents.file_rows)]
    number = bisect.bisect(firsts, row) - 1
    return listing.files[number], row - firsts[number]
