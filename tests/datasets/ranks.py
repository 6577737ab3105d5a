"""Reads a job as every rank of a world would."""

import warnings

import headrace


def every_rank(job, world_size, read=list, **options):
    """Steps by index, then by rank."""
    by_rank = []
    for rank in range(world_size):
        with headrace.Loader(job, rank=rank, world_size=world_size, **options) as loader:
            by_rank.append(read(loader))
    return list(zip(*by_rank, strict=True))


def batches_of(job, **options):
    """Every batch of a run on one rank."""
    return [batch for (step,) in every_rank(job, 1, **options) for batch in step]


def contents(step):
    """What a step holds over all ranks."""
    return sorted((batch.source, row) for own in step for batch in own for row in batch.row_ids.tolist())


def batches_and_warnings(job, eval_name=None):
    """The warnings are those given before step 0, joined."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with headrace.Loader(job) as loader:
            len(loader)
            told = "\n".join(str(each.message) for each in seen if each.category is headrace.HeadraceWarning)
            return [batch for step in (loader.eval(eval_name) if eval_name else loader) for batch in step], told
