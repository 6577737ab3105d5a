"""Headrace's client: batches of sequences of unequal length, planned centrally and padded on the trainer's device."""

import importlib
from typing import TYPE_CHECKING

from headrace._runtime.epochs import Epoch
from headrace._transport.channels import Tls
from headrace.batch import Batch, Step
from headrace.errors import (
    AccessError,
    CacheError,
    DataError,
    EndlessError,
    HeadraceError,
    HeadraceWarning,
    JobError,
    LimitError,
    StateError,
    UnavailableError,
    UsageError,
    VersionError,
)
from headrace.job import Job
from headrace.loader import Evaluation, Loader
from headrace.stats import Stats
from headrace.topology import Topology
from headrace.version import VERSION as __version__

if TYPE_CHECKING:
    from headrace import audio as audio
    from headrace import integrations as integrations
    from headrace import optim as optim

__all__ = [
    "AccessError",
    "Batch",
    "CacheError",
    "DataError",
    "EndlessError",
    "Epoch",
    "Evaluation",
    "HeadraceError",
    "HeadraceWarning",
    "Job",
    "JobError",
    "LimitError",
    "Loader",
    "StateError",
    "Stats",
    "Step",
    "Tls",
    "Topology",
    "UnavailableError",
    "UsageError",
    "VersionError",
    "__version__",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # These need torch, which the server does not have.
        if name in ("audio", "optim", "integrations"):
            return importlib.import_module(f"headrace.{name}")
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
