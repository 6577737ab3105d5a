"""A dataset's rows as the protocol sends them."""

import numpy as np
import pyarrow as pa

from headrace_server.core.arrays import offsets_of
from headrace_server.core.columns import NULL_STRING, Column, ColumnType
from headrace_server.datasets.dataset import Dataset
from headrace_server.planning.passes import Entries

INTEGER = ColumnType("scalar", "int64")


def encode(dataset: Dataset, rows: Entries) -> pa.RecordBatch:
    ids, offsets, columns = dataset.take(rows)
    head = {"headrace:id": Column(INTEGER, ids), "headrace:offset": Column(INTEGER, offsets.astype(np.int32))}
    return pa.RecordBatch.from_arrays(list(map(_for_wire, (head | columns).values())), [*head, *columns])


def _for_wire(column: Column) -> pa.Array:
    array = column.to_arrow()
    if column.type.kind != "string" or column.lengths is None:
        return array
    present = column.lengths != 1
    present[~present] = column.values[offsets_of(column.lengths)[:-1][~present]] != NULL_STRING[0]
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.large_string(), len(array), [validity, *array.buffers()[1:]])
