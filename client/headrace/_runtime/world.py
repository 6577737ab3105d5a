"""Works out where a loader runs: which rank it is, and whether a DataLoader has wrapped it."""

import operator
import os
import re
import sys
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import xxhash

from headrace.errors import UsageError

INSIDE_DATA_LOADER = (
    "a Loader is inside a DataLoader, which would shard and batch its steps again; loop over the Loader itself, "
    "which already prefetches. For Hugging Face's Trainer, use `HeadraceTrainer`. For one step, call `loader.step(i)`"
)
_HANDLE = re.compile(r"memory://\w+")


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    alone: bool  # no other process reads the run, not even a model-parallel peer
    process: int  # the rank, if model-parallel peers are counted too


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number < 2**63:
        raise UsageError(f"{name} is {value!r}; it must be a whole number from {least} up")
    return number


@dataclass(frozen=True)
class WorldConfig:
    """What the user said. The rest is looked up when the loader opens, as the process group may not exist before."""

    rank: int | None = None
    world_size: int | None = None
    group: Any = None
    split_size: int = 1

    def __post_init__(self) -> None:
        whole_number("split_size", self.split_size, 1)
        if self.group is not None and self.split_size > 1:
            raise UsageError("`group` and `split_size` both say which processes share batches; give one of them")
        if self.world_size is not None:
            whole_number("world_size", self.world_size, 1)
        if self.rank is not None and self.world_size is not None:
            _check_rank(self.rank, self.world_size)

    def resolve(self) -> RankInfo:
        known = self._from_torch()
        if known and self.world_size not in (None, known[1]):
            raise UsageError(
                f"world_size is {self.world_size}, but the process group has {known[1]} ranks; leave it out, or "
                "pass the data-parallel group as `group`"
            )
        found_rank, found_size = known or _from_torchrun()
        size = self.world_size or found_size
        if self.rank is None and size not in (1, found_size):
            raise UsageError(f"world_size is {size}, and nothing says which rank this is; pass `rank` too")
        rank = self.rank if self.rank is not None else found_rank if size > 1 else 0
        _check_rank(rank, size)
        if size % self.split_size:
            raise UsageError(f"split_size {self.split_size} does not divide the world of {size}; change one of them")
        alone = size == 1 and found_size == 1 and self.group is None
        process = int(rank) if self.group is None else sys.modules["torch.distributed"].get_rank()
        return RankInfo(int(rank) // self.split_size, int(size) // self.split_size, alone, process)

    def _from_torch(self) -> tuple[int, int] | None:
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            if self.group is not None:
                raise UsageError("`group` was given, and torch.distributed is not initialised; initialise it first")
            return None
        group = self.group
        if hasattr(group, "get_group"):  # a DeviceMesh
            if group.ndim != 1:
                raise UsageError("`group` is a mesh of several dimensions; pass the data-parallel one, as mesh['dp']")
            group = group.get_group()
        if (rank := distributed.get_rank(group)) < 0:
            raise UsageError("this process is not in `group`; pass its own data-parallel group")
        return rank, distributed.get_world_size(group)


def _from_torchrun() -> tuple[int, int]:
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE") or "1"
    if not size.isdecimal() or not (rank or "0").isdecimal():
        raise UsageError(f"RANK is {rank!r} and WORLD_SIZE is {size!r}; set both to whole numbers, or neither")
    return int(rank) if rank else 0 if size == "1" else -1, int(size)


def _check_rank(rank: Any, size: int) -> None:
    if isinstance(rank, int) and not 0 <= rank < size:
        raise UsageError(
            f"rank {rank} is outside a world of {size}; ranks count from 0, and come from `rank` or the variable RANK"
        )
    whole_number("rank", rank)


_identities: dict[str, list[str]] = {}  # those that this process has opened, by the settings of their jobs


def check_same_on_all_ranks(job: str, identity: str) -> None:
    """Ranks that make their own rows, as by an unseeded shuffle, would plan different steps and then hang.

    The first rank leaves its hash in torch's store, so none has to wait for another.
    """
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return
    settings, own = (xxhash.xxh3_64_hexdigest(text.encode()) for text in (_HANDLE.sub("", job), identity))
    known = _identities.setdefault(settings, [])
    known += [own] * (own not in known)
    store = distributed.distributed_c10d._get_default_store()
    if store.compare_set(f"headrace/{settings}/{known.index(own)}", "", own).decode() != own:
        raise UsageError(
            "this rank has other rows than another one, and all must plan from the same; pass the whole data set on "
            "every rank, and give `shuffle` and `train_test_split` a `seed`"
        )


def refuse_data_loader() -> None:
    """Finds a DataLoader's worker, or the fetcher of one without workers among the callers."""
    if (data := sys.modules.get("torch.utils.data")) is None:
        return
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if data.get_worker_info() is not None or "torch.utils.data._utils.fetch" in callers:
        raise UsageError(INSIDE_DATA_LOADER)


class NotADataset:
    """A DataLoader indexes what it is given, which is the chance to tell the user what is wrong."""

    def __getitem__(self, _: object) -> NoReturn:
        raise UsageError(INSIDE_DATA_LOADER)
