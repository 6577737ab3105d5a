"""Keeps a fault in monitoring from stopping a batch."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:
        logging.getLogger("headrace").exception("monitoring failed")
