"""The limit on the bytes of one step, which must fit in a message."""

from headrace._wire.protocol import MAX_FRAME_BYTES
from headrace.errors import LimitError
from headrace_server.runs.run import Run


def max_step_bytes(world_size: int) -> float:
    """Half of what a message holds, as a step's rows may be larger than the mean, and ranks get unequal parts."""
    return MAX_FRAME_BYTES / 2 * world_size


def check_steps(run: Run, world_size: int) -> None:
    """Refuses before step 0 a run that would come to a step too large to send."""
    limit = max_step_bytes(world_size)
    for name, split in [("", run.train), *run.eval.items()]:
        if (largest := split.largest_step(limit)) > limit:
            sizes, where = split.schedule.through(1).steps["bytes"], f" of evaluation set {name!r}" * bool(name)
            step = int((sizes > limit).argmax())
            if sizes[step] > limit:
                raise too_large(f"step {step:,}{where} holds", sizes[step], world_size)
            raise too_large("a later step of this endless run can hold", largest, world_size)


def too_large(what: str, size: float, world_size: int) -> LimitError:
    return LimitError(
        f"{what} about {size / world_size / 2**20:,.0f} MiB for each rank in a world of {world_size:,}, past the limit "
        f"of {max_step_bytes(1) / 2**20:,.0f} MiB; use more ranks, smaller batches or a lower `accumulate`"
    )
