"""The planner's entry point: from a job and the lengths of its rows to steps, and to each rank's batches in them."""

import functools
from collections.abc import Mapping, Sequence

from headrace.job import Job
from headrace_server.core.arrays import Array
from headrace_server.planning.catalog import IndexedSource, PassCatalog
from headrace_server.planning.dealing import Dealer, Memoize
from headrace_server.planning.mixers import MIXERS
from headrace_server.planning.passes import WINDOW_ROWS, Pass
from headrace_server.planning.schedule import Schedule
from headrace_server.planning.search import find_servings
from headrace_server.planning.sizes import bound_from_settings, largest_possible_step
from headrace_server.planning.summary import PassSummary, Summarizer, summarize_pass


class Plan:
    """The first version of the order. `summarizer` and `memoize` only save time, and change no step."""

    def __init__(
        self,
        job: Job,
        ranks: int,
        sources: Mapping[str, IndexedSource],
        summarizer: Summarizer | None = None,
        memoize: Memoize = lambda key, make, size_of: make(),
        smallest_window: int = WINDOW_ROWS,
    ) -> None:
        def summarize_here(plans: Sequence[Pass]) -> list[PassSummary]:
            return [summarize_pass(plan, sources[plan.source].index) for plan in plans]

        mixer = MIXERS[job.mix.mode]
        self.catalog = PassCatalog(job, ranks, sources, summarizer or summarize_here, mixer.has_epochs, smallest_window)
        self.schedule = Schedule(self.catalog, mixer)
        self.length = self.schedule.length  # None if the run is endless
        dealer = Dealer(self.schedule, memoize)
        self.deal, self.rounds_of = dealer.deal, dealer.rounds_of
        self.find = functools.partial(find_servings, self.schedule)

    def steps(self, first: int, stop: int) -> Array:
        """The STEP record of each."""
        return self.schedule.through(stop).steps[first:stop]

    def largest_step(self, enough: float) -> float:
        """The bytes of the largest step over all ranks, or some bound on them that is at most `enough`."""
        return self._step_bound if self._step_bound <= enough else self._largest_step

    @functools.cached_property
    def _step_bound(self) -> float:
        return bound_from_settings(self.catalog, self.schedule.mixer)

    @functools.cached_property
    def _largest_step(self) -> float:
        planned = float(self.schedule.through(1).steps["bytes"].max())
        return planned if self.length else max(planned, largest_possible_step(self.catalog, self.schedule.mixer))
