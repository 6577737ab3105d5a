"""Keeps glibc from returning large buffers to the system only to fault their pages in again."""

import numpy as np

# Once a block has been freed, even untouched, glibc keeps up to twice its size. It takes no hint past 32 MiB.
HINT_BYTES = 31 * 2**20


def keep_freed_memory() -> None:
    """It does what freeing any tensor of this size does, and sets nothing."""
    np.empty(HINT_BYTES, np.uint8)
