"""Every error that Headrace raises. A message gives the cause and the remedy."""


class HeadraceError(Exception):
    """The base of every error."""


class JobError(HeadraceError):
    """The job is malformed, or asks for something with no meaning."""


class DataError(HeadraceError):
    """A file is missing, broken, or does not fit the job."""


class StateError(HeadraceError):
    """A saved state is malformed, or belongs to other data or another past."""


class UsageError(HeadraceError):
    """A call cannot work as made: a rank outside the world, a step past the end, a loader after a fork."""


class AccessError(HeadraceError):
    """A token is missing or wrong, or a path lies outside the data roots."""


class LimitError(HeadraceError):
    """A request is past one of the stated limits."""


class CacheError(HeadraceError):
    """The cache cannot be read or written."""


class UnavailableError(HeadraceError):
    """The server cannot be reached, or cannot start."""


class VersionError(HeadraceError):
    """The client, the server or a stored format is too old or too new for the other."""


class StaleRunError(HeadraceError):
    """The server lost a run or a block of it. Opening the job again rebuilds both, and the loader does so itself."""


class EndlessError(UsageError, TypeError):
    """An endless run has no length. It is a TypeError too, which is how tqdm and `list` learn that."""


class HeadraceWarning(UserWarning):
    """The job runs, but probably not as its author hoped."""


def error_named(name: str) -> type[HeadraceError]:
    """The class that a server named, or the base class if this client is too old to know it."""
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, HeadraceError) else HeadraceError
