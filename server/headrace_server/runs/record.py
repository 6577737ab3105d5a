"""All that a feeder needs to serve a run."""

from dataclasses import dataclass

from headrace_server.core.keys import key_of
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.storage.blocks import Block

Sources = dict[str, PreparedSource]


@dataclass(frozen=True)
class RunRecord:
    fingerprint: str
    job: str  # as JSON
    ranks: int
    sources: Sources
    eval: Sources
    order: int = 1  # a key of ORDERS; the first release's records lack it

    @classmethod
    def of(cls, job: str, ranks: int, sources: Sources, evals: Sources, order: int) -> "RunRecord":
        content = [
            (source.data_digest, source.index_digest, source.types, source.listing.recipe.pad_id)
            for source in (*sources.values(), *evals.values())
        ]
        return cls(key_of(order, job, ranks, content), job, ranks, sources, evals, order)

    @property
    def all_sources(self) -> list[PreparedSource]:
        return [*self.sources.values(), *self.eval.values()]

    @property
    def all_blocks(self) -> list[Block]:
        return [block for source in self.all_sources for block in source.all_blocks]
