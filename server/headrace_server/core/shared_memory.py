"""Memory that a row worker shares with its parent: which row it is on, and the large arrays of its answers.

A socket would copy those arrays twice more. An answer's arrays lie in one slot, which the parent lends for the
request, and which is free again once nothing refers to them. What finds no room goes through the socket.
"""

import contextlib
import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

# Only what is written to takes memory, and the slot that was freed last is lent first.
SLOTS, SLOT_BYTES = 8, 4 * 2**20
SMALLEST_BYTES, ALIGNMENT = 2**12, 64


class Packed(NamedTuple):
    pickled: bytes
    arrays: list[slice | pickle.PickleBuffer]  # each one's place in the slot, or itself


@contextlib.contextmanager
def new_file() -> Iterator[int]:
    in_memory = hasattr(os, "memfd_create")
    with os.fdopen(os.memfd_create("headrace-rows"), "r+b") if in_memory else tempfile.TemporaryFile() as file:
        file.truncate(SLOTS * SLOT_BYTES + 8)
        yield file.fileno()


class SharedMemory:
    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, 0))
        self.position = self._memory[-8:].cast("q")  # still readable after a crash
        self._free = list(range(SLOTS))

    def lend(self) -> int | None:
        """The parent's side. Unpacking the answer gives the slot back."""
        return self._free.pop() if self._free else None

    def pack(self, answer: Any, slot: int | None) -> Packed:
        """The child's side."""
        room, arrays, used = self._room(slot), list[slice | pickle.PickleBuffer](), 0

        def stays_inside(array: pickle.PickleBuffer) -> bool:
            nonlocal used
            if (size := len(content := array.raw())) < SMALLEST_BYTES:
                return True
            if used + size <= len(room):
                arrays.append(place := slice(used, used + size))
                room[place] = content
                used += size + -size % ALIGNMENT
            else:
                arrays.append(array)
            return False

        return Packed(pickle.dumps(answer, 5, buffer_callback=stays_inside), arrays)

    def unpack(self, packed: Packed, slot: int | None) -> Any:
        room = np.frombuffer(self._room(slot), np.uint8)  # the base of every array
        if slot is not None:
            weakref.finalize(room, self._free.append, slot).atexit = False
        return pickle.loads(
            packed.pickled, buffers=[room[own] if isinstance(own, slice) else own for own in packed.arrays]
        )

    def _room(self, slot: int | None) -> memoryview:
        return self._memory[:0] if slot is None else self._memory[slot * SLOT_BYTES :][:SLOT_BYTES]
