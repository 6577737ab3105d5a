"""One user's data roots. A refusal is the same whatever lies outside them, as that may be another user's."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from headrace.errors import AccessError
from headrace_server.core.users import User
from headrace_server.ingest.files import Roots
from headrace_server.ingest.stores import DirEntry, is_url

MAX_LINKS = 40  # as in Linux


class UserRoots(Roots):
    """A path must stay inside all the way. One that left and came back would tell which links lie outside."""

    def __init__(self, user: User) -> None:
        super().__init__(user.data_roots)
        self._user = user
        folders = [root for root in user.data_roots if not is_url(root)]
        self._on_the_way = {place for folder in folders for place in _places_passed(folder)}
        self.base = Path(folders[0] if folders else "/").resolve()

    def admit(self, name: str, real: str) -> None:
        if not self._admits(name, real):
            self._refuse(name)

    def screened(self, folder: str, entries: dict[str, DirEntry]) -> dict[str, DirEntry]:
        """A link that leads outside passes for a folder, or a pattern would tell whether there is one at its end."""
        return {
            name: entry if self._admits(f"{folder}/{name}", entry.location) else DirEntry(entry.location, True)
            for name, entry in entries.items()
        }

    def _admitted(self, name: str, location: str) -> str:
        try:
            return super()._admitted(name, location)
        except AccessError:
            if self._leaves(location):  # not even a loop of links is told of
                self._refuse(name)
            raise

    def _admits(self, name: str, real: str) -> bool:
        return self._holds(real) and (name == real or not self._leaves(name))

    def _leaves(self, path: str) -> bool:
        places = _places_passed(path) if path.startswith("/") else ()
        return not all(place in self._on_the_way or self._holds(place) for place in places)

    def _refuse(self, name: str) -> NoReturn:
        own = ", ".join(self._user.data_roots) or "none"
        raise AccessError(
            f"{name} lies outside the data roots of {self._user.name} ({own}); move the data, or ask the server's "
            "operator for another root"
        ) from None


def _places_passed(path: str) -> Iterator[str]:
    """Each file, folder and link that resolving an absolute path comes to, before it is looked at."""
    here, ahead, links = "", path.split("/")[::-1], 0
    while ahead and links <= MAX_LINKS:
        if (part := ahead.pop()) == "..":
            here = here.rpartition("/")[0]
        elif part not in ("", "."):
            yield (place := f"{here}/{part}")
            try:
                target = os.readlink(place)  # noqa: PTH115 (a Path costs more)
            except (OSError, ValueError):
                here = place
            else:
                here, links = "" if target.startswith("/") else here, links + 1
                ahead += target.split("/")[::-1]
