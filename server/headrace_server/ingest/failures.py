"""Tells failures that may pass from faults of the data."""

import re
import signal
import subprocess

# A run reads its objects for weeks, so it waits out a failure that outlasts the store's own few retries.
RETRY_SECONDS = 0.5, 1, 2, 4, 8, 15, 30
_TRANSIENT = re.compile(r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|UNAVAILABLE|INTERNAL_FAILURE|TIMEOUT|HTTP status 5")
_EXHAUSTED = re.compile(r"can't allocate memory|out of memory|can't start new thread|HTTP Error (429|5)")
_KILLED = -signal.SIGKILL, -signal.SIGTERM


def may_pass(error: BaseException, opens_named_files: bool = False) -> bool:
    """Whether an error of the user's code, or one that led to it, is the machine's fault.

    If the code `opens_named_files`, one that is absent is a fault of the row that names it.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is own for own in chain):
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    # A library that lacks one decoder may have gone on to the next.
    return isinstance(error, ImportError) or any(
        not opens_named_files if _is_absence(own) else _is_of_machine(own) for own in chain
    )


def _is_absence(error: BaseException) -> bool:
    """libsndfile does not say why the system refused a file."""
    return isinstance(error, FileNotFoundError) or bool(re.match(r"Error opening .*: System error", str(error)))


def _is_of_machine(error: BaseException) -> bool:
    """Pillow's OSError for a bad image has no number."""
    return (
        isinstance(error, MemoryError | ConnectionError | TimeoutError | subprocess.TimeoutExpired)
        or (isinstance(error, OSError) and error.errno is not None)
        or (isinstance(error, subprocess.CalledProcessError) and error.returncode in _KILLED)
        or bool(_EXHAUSTED.search(str(error)))
        or is_transient(error)
    )


def is_transient(error: BaseException) -> bool:
    """As object storage words it."""
    return bool(_TRANSIENT.search(str(error)))
