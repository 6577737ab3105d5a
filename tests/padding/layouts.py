"""Random frames of every layout, and what they should become, worked out row by row."""

import numpy as np
import pyarrow as pa
import torch

from headrace._wire.frames import SourceRows
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.columns import Column, ColumnType

LIST, SCALAR = pb.ColumnLayout.KIND_LIST, pb.ColumnLayout.KIND_SCALAR
# The type served, the type on the wire, and pad values: some fit the wire's type and some do not.
INTEGERS = [
    ("int64", "uint16", [0, 50_256, 70_000, -1]),
    ("int64", "uint8", [0, 255, 300]),
    ("int64", "int16", [0, -100, 2**40]),
    ("int64", "int32", [0, 1]),
    ("int64", "int64", [0, -(2**63)]),
    ("int32", "uint16", [0, 9]),
    ("int16", "uint8", [0, -100]),
    ("uint8", "uint8", [0, 7]),
]
OTHERS = [
    ("bool", "bool", [0, 1]),
    ("int8", "int8", [0, -100]),
    ("float16", "float16", [0.0, -11.52]),
    ("float32", "float32", [0.0, -100.0, 0.1]),
    ("float32", "int16", [0.0, 0.1]),  # audio
    ("float64", "float64", [0.0, 1e300]),
]


class Case:
    """One source's part of a frame. `cells[column][row]` holds the values."""

    def __init__(self, seed, most_rows=6, longest=12):
        self._random = random = np.random.default_rng(seed)
        style = self._choose(["padded", "padded", "packed", "buckets"])
        self.sizes = random.integers(1, most_rows + 1, random.integers(1, 7))
        self.shape_rows, self.widths = np.zeros((2, len(self.sizes)), np.int64)
        self.layout = pb.SourceLayout(
            name="source",
            packed=style == "packed",
            causal=self._choose([True, False]),
            pad_multiple=1 if style == "buckets" else self._choose([1, 1, 4, 8]),
            length_column="input_ids",
        )
        if style == "buckets":
            self.shape_rows = self.sizes + random.integers(0, 3, len(self.sizes))
            self.widths = longest + random.integers(0, 5, len(self.sizes))
        self.cells, self._wire = {}, {}
        lengths, left = self._lengths(longest), style != "packed" and self._choose([True, False])
        self._add("input_ids", INTEGERS, lengths, pad_left=left, mask="attention_mask")
        if self._choose([True, False]):
            self._add("labels", INTEGERS, lengths, pad_left=left)
        if self._choose([True, False]):
            self._add("score", INTEGERS + OTHERS, None)
        if style == "packed":
            self._add("extra", INTEGERS + OTHERS, lengths, features=self._choose([0, 3]))
            return
        shape = {"fixed_width": longest + 2, "capped": self._choose([True, False])} if style == "buckets" else {}
        extra = {"features": self._choose([0, 1, 3]), "mask": self._choose(["", "extra_mask"])}
        self._add("extra", INTEGERS + OTHERS, self._lengths(longest), pad_left=self._choose([True, False]), **extra)
        if self._choose([True, False]):
            self._add("chosen_input_ids", INTEGERS, self._lengths(longest), pad_left=left, mask="chosen_mask", **shape)

    def rows(self):
        ids = pa.array(np.arange(self.sizes.sum()))
        batch = pa.record_batch({"\x00id": ids, "\x00offset": ids, **self._wire})
        return SourceRows(self.layout, batch, self.sizes, self.shape_rows, self.widths)

    def expected(self):
        stops = np.cumsum(self.sizes)
        return [self._batch(number, slice(stop - self.sizes[number], stop)) for number, stop in enumerate(stops)]

    def _choose(self, options):
        return options[self._random.integers(len(options))]

    def _lengths(self, longest):
        least, most = self._choose([(0, longest), (1, longest), (1, longest), (longest - 1, longest), (8, 8), (0, 0)])
        return self._random.integers(least, most + 1, self.sizes.sum())

    def _add(self, name, types, lengths, features=0, **settings):
        served, wire, pads = self._choose(types)
        pad = {"pad_float" if served.startswith("float") else "pad_integer": self._choose(pads)}
        kind = SCALAR if lengths is None else LIST
        self.layout.columns.add(name=name, kind=kind, dtype=served, features=features, **pad, **settings)
        shape = (self.sizes.sum() if lengths is None else lengths.sum(), *[features] * bool(features))
        if np.dtype(wire).kind in "iu":
            values = self._random.integers(np.iinfo(wire).min, np.iinfo(wire).max, shape, wire, endpoint=True)
        else:
            values = self._random.normal(size=shape)
            values = values > 0 if wire == "bool" else values.astype(wire)
        cells = values / 32768 if (served, wire) == ("float32", "int16") else values
        self.cells[name] = list(cells) if lengths is None else np.split(cells, np.cumsum(lengths)[:-1])
        own = ColumnType("scalar" if lengths is None else "list", served, features)
        self._wire[name] = Column(own, values.ravel(), lengths).to_arrow()

    def _batch(self, number, rows):
        inputs, layout = {}, self.layout
        for column in layout.columns:
            cells, lines = self.cells[column.name][rows], max(self.sizes[number], self.shape_rows[number])
            pad = column.pad_float if column.dtype.startswith("float") else column.pad_integer
            if column.kind == SCALAR:
                inputs[column.name] = np.array([*cells, *[pad] * (lines - len(cells))], object).astype(column.dtype)
            elif layout.packed:
                total = self._rounded(sum(map(len, cells)))
                starts = np.cumsum([0, *map(len, cells)])
                inputs |= self._lists(column, pad, (1, total), [(0, at, cell) for at, cell in zip(starts, cells)])
                if column.name == "input_ids":
                    inputs |= _packing([*map(len, cells), *[total - starts[-1]] * bool(total - starts[-1])])
            else:
                width = self.widths[number] or self._rounded(max(map(len, cells)))
                if column.fixed_width:
                    width = min(width, column.fixed_width) if column.capped else column.fixed_width
                places = [(line, (width - len(cell)) * column.pad_left, cell) for line, cell in enumerate(cells)]
                inputs |= self._lists(column, pad, (lines, width), places)
        return {name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for name, each in inputs.items()}

    def _rounded(self, width):
        width = max(width, 1)
        while width % self.layout.pad_multiple:
            width += 1
        return width

    def _lists(self, column, pad, shape, places):
        name, layout = column.name, self.layout
        hides = layout.packed or (layout.causal and column.pad_left)
        dtype = "int64" if name == "labels" and hides and column.dtype == "uint8" else column.dtype
        values = np.full((*shape, *[column.features] * bool(column.features)), pad, dtype)
        mask, positions, labels = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, -100)
        for line, start, cell in places:
            for position, value in enumerate(cell):
                at = line, start + position
                values[at], mask[at], positions[at] = value, 1, position
                if name.endswith("input_ids") and not (hides and position == 0):
                    labels[at] = value
                if name == "labels" and hides and position == 0:
                    values[at] = -100
        made, prefix = {name: values}, name.removesuffix("input_ids")
        if column.mask and not layout.packed:
            made[column.mask] = mask
        if prefix != name and column.pad_left:
            made[prefix + "position_ids"] = positions
        if prefix != name and layout.causal and prefix + "labels" not in self.cells:
            made[prefix + "labels"] = labels
        return made


def _packing(lengths):
    ends = np.cumsum([0, *lengths]).astype(np.int32)
    positions = np.array([[position for length in lengths for position in range(length)]])
    longest = {"max_length_q": int(max(lengths)), "max_length_k": int(max(lengths))}
    return {"position_ids": positions, "cu_seq_lens_q": ends, "cu_seq_lens_k": ends, **longest, "use_cache": False}


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        assert set(ours) == set(theirs)
        for name, value in theirs.items():
            if isinstance(value, torch.Tensor):
                assert (ours[name].dtype, ours[name].is_contiguous()) == (value.dtype, True), name
                assert torch.equal(ours[name].cpu(), value), (name, ours[name], value)
            else:
                assert (type(ours[name]), ours[name]) == (type(value), value), name
