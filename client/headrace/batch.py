"""What a trainer is handed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from headrace._padding.geometry import placement_of
from headrace._wire.frames import Array, SourceRows
from headrace._wire.objects import decode_object
from headrace.errors import UsageError
from headrace.job.roles import LABELS, beside, is_ids

if TYPE_CHECKING:
    import torch

    from headrace_proto.v1 import headrace_pb2 as pb


class Extent(NamedTuple):
    """Where the values of a padded column lie."""

    lengths: Array  # for each line of the tensor
    axis: int = 1
    pads_left: bool = False
    mask: str = ""  # the name that its mask is served under
    rate: int = 0  # of audio


_NONE_MADE: Mapping[str, Extent] = {}


class Batch(MutableMapping[str, Any]):
    """The model's inputs for one forward pass, as in `model(**batch)`.

    It is no dict, as frameworks rebuild those and would lose the attributes.
    """

    __slots__ = ("_inputs", "_made", "_number", "_rows", "is_dummy", "split", "step", "targets", "tokens", "weight")

    def __init__(
        self,
        inputs: dict[str, Any],
        rows: SourceRows,
        number: int,
        split: str,
        tokens: int,
        targets: int,
        weight: float,
        is_dummy: bool,
    ) -> None:
        self._inputs, self._rows, self._number = inputs, rows, number
        self._made = _NONE_MADE  # columns that were made from those served, such as audio's features
        self.step = 0  # the index of its step, which sets it
        self.split = split  # "train", or the evaluation set's name
        self.tokens = tokens  # without padding
        self.targets = targets
        self.weight = weight  # multiply the batch's mean loss by it
        self.is_dummy = is_dummy  # a stand-in with weight 0, so that every rank runs the same forward passes

    def __getitem__(self, name: str) -> Any:
        return self._inputs[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._inputs[name] = value

    def __delitem__(self, name: str) -> None:
        del self._inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def __len__(self) -> int:
        return len(self._inputs)

    def __copy__(self) -> Batch:
        rest = self.split, self.tokens, self.targets, self.weight, self.is_dummy
        own = type(self)(dict(self._inputs), self._rows, self._number, *rest)
        own._made, own.step = self._made, self.step
        return own

    copy = __copy__

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(value.shape)}" for name, value in self.items() if hasattr(value, "shape"))
        return f"Batch(source={self.source!r}, {shapes}, weight={self.weight:.4g}{', dummy' * self.is_dummy})"

    @property
    def source(self) -> str:
        return self._rows.name

    @property
    def tasks(self) -> dict[str, str]:
        """Which label column serves which task."""
        return dict(sorted(self._rows.layout.tasks.items()))

    @property
    def row_ids(self) -> Array:
        """Each row's position in its source. A dummy has none, and neither have the rows that fill a fixed shape."""
        return self._rows.ids[self._own].astype(np.int64)

    @property
    def offsets(self) -> Array:
        """For each of `row_ids`, where this piece starts in its row. It is 0 unless `too_long` is `split`."""
        return self._rows.offsets[self._own].astype(np.int64)

    @property
    def broken(self) -> dict[int, str]:
        """The rows that were found broken as they were served, and so have no targets: by id, each with the reason."""
        return self._rows.broken_in(self._number)

    @property
    def strings(self) -> dict[str, list[str | None]]:
        """The string columns, with a value for each of `row_ids`."""
        return {name: array[self._own].to_pylist() for name, array in self._rows.strings.items()}

    @property
    def objects(self) -> dict[str, list[Any]]:
        """The `dtype: object` columns, with a value for each of `row_ids`. Each use decodes them anew."""
        return {name: list(map(decode_object, own[self._own].to_pylist())) for name, own in self._rows.objects.items()}

    def lengths(self, column: str | None = None, *, device: torch.device | str | None = None) -> torch.Tensor:
        """A list column's length in each row, without padding. The default is the column that rows are measured by.

        The host has these numbers, so `device="cpu"`, which `pack_padded_sequence` needs, never waits for a GPU.
        """
        import torch

        lengths = self._extent(column).lengths.copy()
        return torch.from_numpy(lengths).to(self._device if device is None else device, non_blocking=True)

    def mask(self, column: str | None = None) -> torch.Tensor:
        """True where a column holds a value, and False where it holds padding or a row that fills a fixed shape."""
        import torch

        if column and (made := self._made.get(column)):
            return torch.arange(self[column].shape[made.axis], device=self._device) < self.lengths(column)[:, None]
        if column in self._rows.numbers and self._rows.numbers[column].lengths is None:
            lines = max(self._rows.sizes[self._number], self._rows.shape_rows[self._number])
            return torch.arange(int(lines), device=self._device) < int(self._rows.sizes[self._number])
        layout = self._list_column(column)
        lengths = self.lengths(layout.name)[:, None]
        padded = self._inputs.get(layout.name)
        width = placement_of(self._rows, layout).shapes[self._number][1] if padded is None else padded.shape[1]
        positions = torch.arange(width, device=lengths.device)
        if self._rows.layout.packed:
            return positions[None] < lengths.sum()
        return positions >= width - lengths if layout.pad_left else positions < lengths

    def context_shard(self, index: int, count: int, order: str = "zigzag") -> Batch:
        """The part of every sequence that peer `index` of `count` works on, for context parallelism.

        Its `weight` is right for gradients that are averaged over all peers and ranks.
        """
        from headrace._padding.context import shard_of

        if not 0 <= index < count:
            raise UsageError(f"peer {index} is not among {count}; peers count from 0")
        if order not in ("zigzag", "contiguous"):
            raise UsageError(f"order is {order!r}; use zigzag or contiguous")
        real, layout = self.mask(), self._rows.layout
        if getattr(self.get(LABELS), "shape", None) != real.shape:
            raise UsageError("shards share a loss that has a label for each token; use `loss: causal` or `tokens`")
        # A zigzag gives each peer an early and a late part, so causal attention costs all peers the same.
        parts = [index, 2 * count - 1 - index] if order == "zigzag" else [index]
        shard = shard_of(self, real, layout, parts, count * len(parts))
        if shard.all_targets > self.targets == len(self.row_ids) > 0:
            raise UsageError("this batch counts rows, and shards share a loss with a label for each token; set `loss`")
        tokens, targets = (0, 0) if self.is_dummy else (shard.tokens, shard.targets)
        rest = tokens, targets, self.weight * count * targets / max(1, shard.all_targets), self.is_dummy
        own = _ContextShard(shard.inputs, self._rows, self._number, self.split, *rest)
        own.step = self.step
        return own

    def to(self, *args: Any, **kwargs: Any) -> Batch:
        """Like `Tensor.to`, on a copy that keeps every attribute. A dtype applies to floating-point tensors only."""
        import torch

        whole_args = [arg for arg in args if not isinstance(arg, torch.dtype)]
        whole_kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
        moved = copy.copy(self)
        for name, value in self._inputs.items():
            if isinstance(value, torch.Tensor):
                floating = value.is_floating_point()
                moved[name] = value.to(*args, **kwargs) if floating else value.to(*whole_args, **whole_kwargs)
        return moved

    @property
    def _device(self) -> torch.device | None:
        return next((value.device for value in self._inputs.values() if hasattr(value, "is_cuda")), None)

    @property
    def _own(self) -> slice:
        return slice(0) if self.is_dummy else self._rows.of_batch(self._number)

    def _extent(self, column: str | None) -> Extent:
        if column and column in self._made:
            return self._made[column]
        layout = self._list_column(column)
        own = self._rows.numbers[layout.name].lengths
        assert own is not None
        lengths = np.zeros(max(self._rows.sizes[self._number], self._rows.shape_rows[self._number]), np.int64)
        lengths[: self._rows.sizes[self._number]] = own[self._rows.of_batch(self._number)]
        return Extent(lengths, 1, layout.pad_left, layout.mask, layout.rate)

    def _with_extent(self, column: str, extent: Extent) -> Batch:
        own = copy.copy(self)
        own._made = {**self._made, column: extent}
        return own

    def _list_column(self, name: str | None) -> pb.ColumnLayout:
        layout = self._rows.layout
        lists = {column.name: column for column in layout.columns if column.kind == column.KIND_LIST}
        name = name or layout.length_column
        if name not in lists and layout.causal:  # labels that were made from ids have their shape
            name = next((ids for ids in lists if is_ids(ids) and beside(ids, LABELS) == name), name)
        if name not in lists:
            raise UsageError(f"source {self.source!r} has no list column {name!r}; it has {list(lists)}")
        return lists[name]


class _ContextShard(Batch):
    __slots__ = ()

    def _list_column(self, name: str | None) -> pb.ColumnLayout:
        raise UsageError("a context shard holds parts of rows; ask the whole batch for lengths, masks and shards")


class Step:
    """One optimizer update: this rank's batches, and totals over all ranks."""

    __slots__ = ("_batches", "epoch", "index", "lr_factor", "rows", "targets", "tokens")

    def __init__(
        self, batches: list[Batch], index: int, epoch: int, lr_factor: float, rows: int, tokens: int, targets: int
    ) -> None:
        self._batches = batches
        for batch in batches:
            batch.step = index
        self.index, self.epoch = index, epoch  # both from 0
        self.lr_factor = lr_factor
        self.rows, self.tokens, self.targets = rows, tokens, targets  # tokens are without padding

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    @overload
    def __getitem__(self, position: int) -> Batch: ...
    @overload
    def __getitem__(self, position: slice) -> list[Batch]: ...
    def __getitem__(self, position: int | slice) -> Batch | list[Batch]:
        return self._batches[position]

    def __repr__(self) -> str:
        totals = f"rows={self.rows}, tokens={self.tokens}"
        return f"Step(index={self.index}, epoch={self.epoch}, batches={len(self)}, {totals})"

    def no_sync(self, model: Any) -> Iterator[Batch]:
        """The batches, with gradients averaged over the ranks only in the last one's backward pass.

        It takes a model under DDP or FSDP2, or a plain one. FSDP2 then holds whole gradients until that pass.
        """
        for batch in self._batches[:-1]:
            with _unsynchronised(model):
                yield batch
        yield self._batches[-1]

    def to(self, *args: Any, **kwargs: Any) -> Step:
        return self._mapped(lambda batch: batch.to(*args, **kwargs))

    def _mapped(self, function: Callable[[Batch], Batch]) -> Step:
        """The same step, with what a function makes of each batch."""
        changed = copy.copy(self)
        changed._batches = list(map(function, self._batches))
        for batch in changed._batches:
            if not isinstance(batch, Batch):
                raise UsageError(
                    f"the function gave a {type(batch).__name__}, which has no `weight`; "
                    "set the keys of the batch that it is given, and return that"
                )
        return changed


@contextlib.contextmanager
def _unsynchronised(model: Any) -> Iterator[None]:
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)
    else:
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield
