"""Batch arithmetic between a split, a host and the whole job. A division that leaves a remainder is an error.

split    the devices that hold one copy of the model, and so get the same batch; the job's limits are for one split
infeed   what one host takes at once, if one process feeds all its devices
global   all splits together, in one round
"""

import numbers
from dataclasses import dataclass

from headrace.errors import UsageError


@dataclass(frozen=True)
class Topology:
    """`devices` in all, in splits of `split_size`, fed by `hosts` processes."""

    devices: int
    split_size: int = 1
    hosts: int = 1

    def __post_init__(self) -> None:
        for name in ("devices", "split_size", "hosts"):
            _counted(name, getattr(self, name))
        if self.devices % self.split_size:
            raise UsageError(f"split_size {self.split_size} does not divide {self.devices} devices; use one that does")

    @property
    def splits(self) -> int:
        """The data-parallel size: the job's `ranks`."""
        return self.devices // self.split_size

    @property
    def infeed(self) -> int:
        """The splits that each host feeds: the loader's `infeed`."""
        return _share(self.splits, "splits", self.hosts, "hosts")

    def split_to_global(self, rows: int) -> int:
        return _counted("rows", rows) * self.splits

    def split_to_infeed(self, rows: int) -> int:
        return self.global_to_infeed(self.split_to_global(rows))

    def infeed_to_global(self, rows: int) -> int:
        return _counted("rows", rows) * self.hosts

    def global_to_infeed(self, rows: int) -> int:
        return _share(rows, "rows", self.hosts, "hosts")

    def global_to_split(self, rows: int) -> int:
        return _share(rows, "rows", self.splits, "splits")

    def global_to_device(self, rows: int) -> int:
        return _share(rows, "rows", self.devices, "devices")


def _counted(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, found {value!r}")
    return value


def _share(count: int, things: str, among: int, takers: str) -> int:
    share, left = divmod(_counted(things, count), among)
    if left:
        nearest = " or ".join(str(whole * among) for whole in (share, share + 1) if whole)
        raise UsageError(f"{count} {things} do not divide among {among} {takers}; use {nearest} {things} in all")
    return share
