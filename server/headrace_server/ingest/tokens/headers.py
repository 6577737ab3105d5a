"""How a token file is laid out, by its header or that of its index. All numbers in them are little-endian.

An index has nine magic bytes, a version (8 bytes), a code for the dtype (1) and the count n of sequences (8).
Megatron's then has a count d (8), which fairseq's lacks. Both go on with n lengths (int32) and n byte offsets
(int64). Megatron's ends with the d bounds of its documents (int64), and a multimodal one with a byte for each sequence.
Nothing but the size tells the two apart.
"""

import io
import math
import struct
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from headrace.errors import DataError
from headrace_server.ingest.files import File, explained
from headrace_server.ingest.formats.base import check_is_data
from headrace_server.ingest.recipe import TokenRecipe

INDEX_MAGIC, TORCHNET_MAGIC = b"MMIDIDX\x00\x00", b"TNTIDX\x00\x00"
FAIRSEQ_HEADER, MEGATRON_HEADER = struct.Struct("<9sQBQ"), struct.Struct("<9sQBQQ")
LENGTH, POINTER = np.dtype("<i4"), np.dtype("<i8")
INDEX_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}
FLOAT_CODES = 6, 7
# llm.c's header is 256 int32, of which the first three are a magic number, a version and the count of tokens.
LLMC_HEADER, LLMC_BYTES = struct.Struct("<iii"), 1024
LLMC_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
LLMC_OTHERS = {20240326: "a model", 20240327: "a state for debugging", 20240328: "a tokenizer", 20240522: "questions"}
HEAD_BYTES = 2**14  # NumPy reads no longer header
COPY_AGAIN = "copy or write the file again"


class Layout(NamedTuple):
    dtype: str
    start: int  # the byte at which the tokens begin
    tokens: int
    sequences: int = 0  # of the index
    lengths_at: int = 0  # in the index; the offsets follow
    documents: int = 0  # that the index groups its sequences into


def layout_of(file: File, recipe: TokenRecipe) -> Layout:
    if file.beside:
        return _indexed(file, file.beside[0])
    head = read_at(file, 0, min(file.size, HEAD_BYTES))
    check_is_data(file.name, head)
    layout = _numpy(file, head) if head.startswith(npy.MAGIC_PREFIX) else _llmc(file, head) or _raw(file, recipe)
    if recipe.dtype not in (None, layout.dtype):
        raise DataError(f"{file.name} says that it holds {layout.dtype}; remove `dtype: {recipe.dtype}` from `flat`")
    if (size := layout.start + layout.tokens * np.dtype(layout.dtype).itemsize) != file.size:
        raise DataError(
            f"{file.name} {'is cut off' if file.size < size else 'is too long'}: its header's {layout.tokens:,} tokens "
            f"need {size:,} bytes, and it has {file.size:,}; {COPY_AGAIN}"
        )
    if recipe.eos is not None and recipe.eos > np.iinfo(layout.dtype).max:
        raise DataError(f"{file.name} holds {layout.dtype}, which cannot be `eos: {recipe.eos}`; correct one of them")
    return layout


def read_at(file: File, start: int, size: int) -> bytes:
    with explained(file.name), file.open() as stream:
        content: bytes = stream.read_at(size, start) if size else b""
    if len(content) < size:
        raise DataError(f"{file.name} changed while the job was using it; start again once it is written")
    return content


def dtype_in_index(index: File) -> str | None:
    head = read_at(index, 0, min(index.size, FAIRSEQ_HEADER.size)).ljust(FAIRSEQ_HEADER.size, b"\0")
    magic, _, code, _ = FAIRSEQ_HEADER.unpack(head)
    return INDEX_DTYPES.get(code) if magic == INDEX_MAGIC else None


def _indexed(file: File, index: File) -> Layout:
    head = read_at(index, 0, min(index.size, MEGATRON_HEADER.size))
    if head.startswith(TORCHNET_MAGIC):
        raise DataError(f"{index.name} is of the old `lazy` or `cached` kind; binarize with `--dataset-impl mmap`")
    if not INDEX_MAGIC.startswith(head[: len(INDEX_MAGIC)]):
        raise DataError(f"{index.name} is no Megatron or fairseq index; to read {file.name} without it, set `flat`")
    _, version, code, count, bounds = MEGATRON_HEADER.unpack(head.ljust(MEGATRON_HEADER.size, b"\0"))
    body = count * (LENGTH.itemsize + POINTER.itemsize)
    is_fairseq = index.size == FAIRSEQ_HEADER.size + body
    if not is_fairseq and index.size - MEGATRON_HEADER.size - body - 8 * bounds not in (0, count):
        raise DataError(
            f"{index.name} is cut off or damaged: its {index.size:,} bytes fit neither Megatron's nor fairseq's index "
            f"of {count:,} sequences; {COPY_AGAIN}"
        )
    if version != 1:
        raise DataError(f"{index.name} has version {version}, and only version 1 is known; {COPY_AGAIN}")
    if code not in INDEX_DTYPES:
        what = "floats" if code in FLOAT_CODES else f"the unknown dtype {code}"
        raise DataError(f"{index.name} describes {what}, and token ids are integers; write the pair with such a dtype")
    dtype, lengths_at = INDEX_DTYPES[code], (FAIRSEQ_HEADER if is_fairseq else MEGATRON_HEADER).size
    width, size = np.dtype(dtype).itemsize, 0
    if count:
        (length,) = struct.unpack("<i", read_at(index, lengths_at + (count - 1) * LENGTH.itemsize, LENGTH.itemsize))
        (pointer,) = struct.unpack("<q", read_at(index, lengths_at + body - POINTER.itemsize, POINTER.itemsize))
        size = pointer + length * width
    if size != file.size:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, and {index.name} describes {size:,}, so one is cut off or they "
            "do not match; copy or write the pair again"
        )
    return Layout(dtype, 0, size // width, count, lengths_at, 0 if is_fairseq else max(0, bounds - 1))


def _numpy(file: File, head: bytes) -> Layout:
    stream = io.BytesIO(head)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception:  # it parses the header as a Python literal, and passes on whatever that raises
        raise DataError(f"{file.name} has a NumPy header that is cut off or damaged; {COPY_AGAIN}") from None
    if dtype.kind not in "iu" or not dtype.isnative:
        what = "pickled objects, which are never read" if dtype.hasobject else f"values of type {dtype}"
        raise DataError(f"{file.name} holds {what}; save the ids end to end as little-endian integers, such as uint32")
    if sum(size != 1 for size in shape) > 1:
        raise DataError(
            f"{file.name} has the shape {shape}, and flat tokens lie end to end; "
            f"save `array.ravel()`, and set `chunk: {shape[-1]}` to get the same rows"
        )
    return Layout(dtype.name, stream.tell(), math.prod(shape))


def _llmc(file: File, head: bytes) -> Layout | None:
    magic, version, count = LLMC_HEADER.unpack_from(head.ljust(LLMC_HEADER.size, b"\0"))
    if magic in LLMC_OTHERS and 0 < version < 16:
        raise DataError(f"{file.name} holds {LLMC_OTHERS[magic]} of llm.c, not tokens; name the others with a glob")
    if magic not in (own for own, _ in LLMC_DTYPES):
        return None
    if (magic, version) not in LLMC_DTYPES:
        raise DataError(f"{file.name} has an llm.c header of the unknown version {version}; {COPY_AGAIN}")
    return Layout(LLMC_DTYPES[magic, version], LLMC_BYTES, count)


def _raw(file: File, recipe: TokenRecipe) -> Layout:
    if not recipe.dtype:
        index = "put its .idx beside it, or " * (not recipe.is_flat and file.name.lower().endswith(".bin"))
        raise DataError(
            f"{file.name} has no header that gives its `dtype`; {index}state it, as in `flat: {{dtype: uint16}}`"
        )
    tokens, rest = divmod(file.size, np.dtype(recipe.dtype).itemsize)
    if rest:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which is no whole number of {recipe.dtype}, so it is cut off or "
            "has another type; copy it again, or correct `dtype`"
        )
    return Layout(recipe.dtype, 0, tokens)
