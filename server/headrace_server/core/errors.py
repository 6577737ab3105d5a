"""What to do with an error on its way up."""

import contextlib
import logging
from collections.abc import Iterator

from headrace.errors import AccessError, DataError, JobError, LimitError


@contextlib.contextmanager
def about(kind: str, name: str) -> Iterator[None]:
    """Names the source in what is raised."""
    try:
        yield
    except (AccessError, DataError, JobError, LimitError) as error:
        raise type(error)(f"{kind} {name!r}: {error}") from None


@contextlib.contextmanager
def logging_errors() -> Iterator[None]:
    """Keeps a fault in monitoring from stopping a batch."""
    try:
        yield
    except Exception:
        logging.getLogger("headrace").exception("monitoring failed")
