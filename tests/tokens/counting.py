"""Counts what this process reads from a store."""

from typing import NamedTuple


class CountingStore:
    def __init__(self, store):
        self._store, self.reads = store, []  # the size of each, which is one request

    def __getattr__(self, name):
        return getattr(self._store, name)

    def open(self, location):
        return _Stream(self._store.open(location), self.reads)


class _Stream(NamedTuple):
    stream: object
    reads: list

    def read_at(self, size, start):
        self.reads.append(size)
        return self.stream.read_at(size, start)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
