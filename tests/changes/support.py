"""Data in which no two tokens are equal, and a run's servings as those tokens."""

import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.job import Job
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.files import Roots
from headrace_server.planning.dealing import RankSpec
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec
from headrace_server.storage.cache import Cache

END = 1


class Files:
    """Writes files, and remembers their rows."""

    def __init__(self, folder):
        self.folder, self.rows, self._next = folder, {}, END + 1

    def write(self, name, lengths, labels=False):
        """A token file ends each row with END, which is left out of every comparison."""
        bounds = self._next + np.cumsum([0, *lengths])
        rows, path = [list(range(a, b)) for a, b in itertools.pairwise(bounds)], self.folder / name
        self._next = int(bounds[-1])
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".npy"):
            rows = [[*row[:-1], END] for row in rows]
            np.save(path, np.concatenate(rows).astype(np.uint32))
        else:
            pq.write_table(pa.table(dict.fromkeys(["input_ids", "labels"][: 1 + labels], rows)), path)
        self.rows[str(path)] = rows
        return str(path)


class Serving(NamedTuple):
    step: int
    epoch: int
    source: str
    earlier_passes: int
    id: int
    tokens: list


def opened(job, ranks=1):
    run = Opener(LoadedRuns(Cache(), Roots())).open(RunSpec(Job.load(job), ranks, alone=True), TaskRunner())
    run.close()
    return run.run


def servings(run, first, stop, world_size=None, eval_name=""):
    """Each entry of these steps, on all ranks of a world, which by default is the one planned for."""
    found, split = [], run.split(eval_name)
    for phase, start, end in split.schedule.in_phases(first, stop) if stop > first else ():
        ranks, names = world_size or phase.catalog.ranks, phase.catalog.names
        for dealt in (split.plan.deal(start, end, RankSpec(rank, ranks)) for rank in range(ranks)):
            steps = np.repeat(np.arange(start, end), dealt.counts)
            by_batch = steps, split.plan.steps(0, end)["epoch"][steps], dealt.dummies
            for source, entries in dealt.rows.items():
                own, (ids, _, columns) = dealt.sources == source, split.datasets[source].take(entries)
                values, bounds = columns["input_ids"].values.tolist(), np.cumsum([0, *entries.lengths]).tolist()
                assert columns["input_ids"].lengths.tolist() == entries.lengths.tolist()
                rows = ([token for token in values[a:b] if token != END] for a, b in itertools.pairwise(bounds))
                facts = (np.repeat(each[own], dealt.sizes[own]).tolist() for each in by_batch)
                found += [
                    Serving(step, epoch, names[source], *others)
                    for step, epoch, is_dummy, *others in zip(
                        *facts, dealt.passes(source).tolist(), ids.tolist(), rows, strict=True
                    )
                    if not is_dummy
                ]
    return sorted(found, key=lambda own: own.step)
