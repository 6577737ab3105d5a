"""Metrics, the status page and the answers to the command line. Nothing here may stop a batch."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        logging.getLogger("headrace").exception("monitoring failed")
