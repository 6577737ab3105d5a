"""What a source's settings named, and the blocks that were made of it."""

import bisect
import itertools
from dataclasses import dataclass, field

from headrace_server.core.columns import ColumnType
from headrace_server.ingest.files import File
from headrace_server.ingest.raw_batch import Findings
from headrace_server.ingest.recipe import Recipe
from headrace_server.storage.blocks import Block


@dataclass(frozen=True)
class Listing:
    """What a source's settings named at one moment."""

    shards: list[list[File]]  # one list, or one for each entry of a `path` that rotates
    recipe: Recipe
    tokenizer_files: list[File] = field(default_factory=list)  # those under the data roots
    notes: list[str] = field(default_factory=list, compare=False)  # for the user: surprises among the files
    commits: dict[str, str] = field(default_factory=dict)  # what the revisions of the hub's data sets are pinned to

    @property
    def files(self) -> list[File]:
        return [file for shard in self.shards for file in shard]

    @property
    def lacks_eos(self) -> bool:
        """Whether it has flat token files in which nothing marks where a document ends."""
        tokens = self.recipe.tokens
        return tokens is not None and tokens.eos is None and not all(own.beside for own in self.files)


@dataclass(frozen=True)
class Contents(Findings):
    """The blocks of a listing. Jobs that use the same files in different ways share them."""

    blocks: list[Block]
    file_rows: list[int]
    shard_blocks: list[int]  # how many blocks each shard has
    types: dict[str, ColumnType]
    first_file: str = ""  # names these contents in a listing of the cache
    tokenizer: str = ""  # its key in the cache


def place_of(listing: Listing, contents: Contents, row: int) -> tuple[File, int]:
    """The file that holds a row of the source, and the row's number there."""
    firsts = [0, *itertools.accumulate(contents.file_rows)]
    number = bisect.bisect(firsts, row) - 1
    return listing.files[number], row - firsts[number]
