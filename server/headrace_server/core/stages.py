"""Takes several rows through one stage of their work before any goes on to the next.

Reading, decoding and processing each push the others' code out of the CPU's caches, so going row by row is slower.
"""

import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
Stages = Generator[None, None, Result]  # it yields between its stages


def in_stages(work: Callable[[Any], Any], items: Sequence[Any], turn_to: Callable[[int], object]) -> list[Any]:
    """`work` gives an item's result, or its `Stages`. `turn_to` is told an item's position before any work on it."""
    results = []
    for position, item in enumerate(items):
        turn_to(position)
        results.append(work(item))
    unfinished = {position: own for position, own in enumerate(results) if inspect.isgenerator(own)}
    while unfinished:
        for position, stages in list(unfinished.items()):
            turn_to(position)
            try:
                next(stages)
            except StopIteration as end:
                results[position] = end.value
                del unfinished[position]
    return results
