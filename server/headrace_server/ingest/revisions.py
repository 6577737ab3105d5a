"""Pins each revision of a hub data set to the commit that it named when it was first opened.

The cache keeps the pin, so every rank and every restart reads the same files. A state keeps it too, for another cache.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace.errors import DataError
from headrace_server.core.digests import key_of
from headrace_server.ingest import hub
from headrace_server.ingest.files import Roots, explained
from headrace_server.storage.cache import Cache


@dataclass
class Revisions:
    roots: Roots
    cache: Cache
    saved: Mapping[str, str]  # the commits that a state names, by `org/name@revision`
    commits: dict[str, str] = field(default_factory=dict)  # those that were used
    notes: list[str] = field(default_factory=list)

    def pinned(self, location: str) -> str:
        """Any other location stays as it is."""
        if not location.lower().startswith(hub.HUB):
            return location
        path = hub.HubPath.of(url := self.roots.absolute(location))
        self.roots.check(url)  # first, or the server's token would tell what exists outside its roots
        if hub.COMMIT.fullmatch(path.revision):
            return url
        if path.reference not in self.commits:
            self.commits[path.reference] = self._commit_of(path, url)
        return path.at(self.commits[path.reference])

    def _commit_of(self, path: hub.HubPath, url: str) -> str:
        key = key_of(hub.endpoint(), path.reference)
        with self.cache.lock(key):
            commit = self.saved.get(path.reference) or (self.cache.load_bytes("revisions", key) or b"").decode()
            if not hub.COMMIT.fullmatch(commit):
                with explained(url):
                    commit = hub.latest_commit(path)
                self.cache.save_bytes("revisions", key, commit.encode())
                return commit
        with contextlib.suppress(DataError), explained(url):  # the branch may be gone, and the commit not
            if (latest := hub.latest_commit(path)) != commit:
                self.notes.append(
                    f"{path.reference} stays at the commit {commit}, as when it was first opened, and the hub has "
                    f"moved on; for the newest files, write `{path.repository}@{latest}` in `path`"
                )
        return commit
