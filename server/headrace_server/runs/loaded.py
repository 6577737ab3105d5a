"""The runs that one process has in memory."""

import contextlib
import copy
import weakref
from collections.abc import Iterator

from headrace.errors import StaleRunError
from headrace_server.core.lru import SizedLruCache
from headrace_server.core.tasks import TaskRunner
from headrace_server.core.users import OPERATOR, User
from headrace_server.ingest.files import Roots
from headrace_server.ingest.listing import check_access
from headrace_server.runs.requests import checked_fingerprint
from headrace_server.runs.run import Run, RunRecord
from headrace_server.runs.user_roots import UserRoots
from headrace_server.storage.cache import Cache

DEFAULT_MEMORY = 256 * 2**20


class LoadedRuns:
    """A run that another process opened is planned again from its record, which gives the same steps."""

    def __init__(self, cache: Cache, roots: Roots, memory_bytes: int = DEFAULT_MEMORY) -> None:
        self.cache, self.roots, self.user = cache, roots, OPERATOR
        self.windows = SizedLruCache(memory_bytes)
        self._loaded = SizedLruCache(memory_bytes)
        self._opened: weakref.WeakValueDictionary[tuple[User, str], Run] = weakref.WeakValueDictionary()
        self._views = {OPERATOR: self}

    def of(self, user: User) -> "LoadedRuns":
        """The same memory, with only this user's runs in it, under this user's roots."""
        if user not in self._views:
            view = copy.copy(self)
            view.user, view.roots = user, UserRoots(user)
            self._views.setdefault(user, view)
        return self._views[user]

    @property
    def bytes(self) -> int:
        return self.windows.bytes + self._loaded.bytes

    def add(self, run: Run) -> None:
        """Takes a run that this process opened, for as long as its opener keeps it."""
        self._opened[self.user, run.record.fingerprint] = run

    @contextlib.contextmanager
    def using(self, fingerprint: str) -> Iterator[Run]:
        key = self.user, checked_fingerprint(fingerprint)
        try:
            run = self._opened.get(key)
            yield run or self._loaded.get(key, lambda: self._load(fingerprint), Run.size)
        except StaleRunError:
            self._loaded.forget(key)  # the rebuilt run may have other blocks
            raise

    def release_idle(self, seconds: float) -> None:
        self._loaded.forget_idle(seconds)
        self.windows.forget_idle(seconds)

    def _load(self, fingerprint: str) -> Run:
        record = self.cache.load("runs", fingerprint, RunRecord)
        if record is None or record.user != self.user.name:  # another's run is as good as none
            raise StaleRunError(f"the cache at {self.cache.root} has no run {fingerprint}; open the job again")
        for source in record.all_sources:
            check_access(source.listing, self.roots)
        return Run(self.cache, record, self.windows, TaskRunner())
