"""What a row worker does with a row: it reads its files, decodes them, runs `process`, and checks the result."""

import functools
import io
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace._wire.objects import decode_object, encode_object
from headrace._wire.protocol import IGNORED_LABEL
from headrace.job.roles import is_ids
from headrace_server.core.arrays import Array
from headrace_server.core.columns import NULL_STRING, ColumnType
from headrace_server.core.hashing import generator_of
from headrace_server.core.stages import Stages
from headrace_server.datasets.prepared import AUDIO, Work
from headrace_server.datasets.rules import RowRules
from headrace_server.ingest.failures import may_pass
from headrace_server.ingest.files import SIZES, File, Roots
from headrace_server.ingest.media import audio, fetching
from headrace_server.ingest.media.augment import Row
from headrace_server.ingest.media.references import BrokenFileError, Reference
from headrace_server.ingest.raw_batch import listed
from headrace_server.ingest.transforms import PROCESSORS, function_of, is_built_in

# A list is an array of one or two dimensions, and a scalar an array of none. Strings and objects are as stored.
Values = dict[str, Any]
# A row that holds more of its files goes on to its next stage at once, or all rows' would be in memory together.
WAITING_BYTES = 2**20
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Media(NamedTuple):
    reference: bytes
    place: bytes
    first: int = 0  # of audio, the samples to serve, and how many the row has
    samples: int = 0
    whole: int = 0


class Item(NamedTuple):
    values: Values
    media: dict[str, Media]
    holder: File  # the file that the row is in
    length: int  # as planned
    targets: int
    seed: int


class Fault(NamedTuple):
    reason: str
    is_broken: bool = True  # else the processor broke its contract, which skipping would only hide


class _ContractError(Exception):
    pass


@dataclass(frozen=True)
class RowWork:
    work: Work
    types: dict[str, ColumnType]  # of the columns served
    rules: RowRules
    roots: Roots

    def __call__(self, item: Item) -> Stages[Values | Fault]:
        row = yield from self._processed(item)
        if isinstance(row, Fault) or not self.work.process:
            return row
        if self._is_built_in:  # another may write its next row into the same arrays
            yield
        try:
            return self._checked(row, item)
        except _ContractError as error:
            return Fault(f"the processor {self.work.process.name!r} {error}", is_broken=False)

    def _processed(self, item: Item) -> Stages[Values | Fault]:
        work, values, held = self.work, dict(item.values), 0
        rng = generator_of(item.seed)  # here, as a stage of small jobs runs fastest
        for name, media in item.media.items():
            reference = Reference.decode(media.reference)
            try:
                values[name] = yield from self._read(reference, media, item.holder, work.media[name], held)
            except BrokenFileError as error:
                return Fault(f"{reference.path or repr(name)} cannot be served: {error}")
            held += 0 if work.media[name] else len(values[name])
        if not work.process:
            return values
        if held <= WAITING_BYTES:
            yield
        row = Row(
            (name, values[name] if name in work.media else _given(values[name], own))
            for name, own in work.given.items()
        )
        row.rates, row.training = {name: rate for name, rate in work.media.items() if rate}, work.training
        if not self._is_built_in:
            row.update({name: audio.as_floats(row[name]) for name in row.rates})
        function = self._function  # outside the `try`, as a failed import is no fault of the row's
        try:
            made = function(row, rng)
        except Exception as error:
            paths = [path for own in item.media.values() if (path := Reference.decode(own.reference).path)]
            text = _ADDRESS.sub("", str(error))[:500]  # a retry must give the same bytes
            reason = f"the processor {work.process.name!r} raised {type(error).__name__}: {text}"
            return Fault(f"{reason}{''.join(f', for {path}' for path in paths)}", not may_pass(error))
        if not isinstance(made, Mapping):
            return Fault(f"the processor {work.process.name!r} returned {type(made).__name__}; return a dict", False)
        # A file that is passed on with the rest is not meant for the model.
        return {name: own for name, own in made.items() if not (name in work.media and isinstance(own, bytes))}

    def _read(self, reference: Reference, media: Media, holder: File, rate: int, held: int) -> Stages[Array | bytes]:
        if not rate:
            return fetching.content_of(reference, media.place, holder, self.roots)
        with fetching.opened(reference, media.place, holder, self.roots) as stream:
            if isinstance(stream, io.BytesIO) and held + len(stream.getvalue()) <= WAITING_BYTES:
                yield
            return audio.decode(stream, reference, rate, media.first, media.samples, media.whole)

    def _checked(self, row: Values, item: Item) -> Values:
        if row.keys() != self.types.keys():
            raise _ContractError(f"returned {listed(row)}, and for another row {listed(self.types)}; make them alike")
        row = row | {name: _flat_features(name, row[name], own) for name, own in self.work.shapes.items()}
        made = {
            name: _samples(name, row[name], self._is_built_in)
            if name in self.audio_columns
            else _stored(name, row[name], own)
            for name, own in self.types.items()
        }
        rules, lengths = self.rules, {name: len(made[name]) for name in self.rules.groups}
        length = (sum if rules.summed else max)([0, *(lengths[name] for name in rules.measured)])
        if length > item.length:
            raise _ContractError(
                f"returned a row of length {length:,} in {listed(rules.measured)}, longer than the {item.length:,} "
                "that were planned; raise `headroom`, or correct `length`"
            )
        leaders = {group: name for name, group in reversed(rules.groups.items())}
        for name, group in rules.groups.items():
            if lengths[name] > rules.limits.get(name, lengths[name]):
                raise _ContractError(
                    f"returned {name!r} of length {lengths[name]:,}, longer than the {rules.limits[name]:,} that were "
                    "planned; raise its `max_length`"
                )
            if lengths[name] != lengths[leader := leaders[group]]:
                raise _ContractError(
                    f"returned {name!r} of length {lengths[name]:,} and {leader!r} of {lengths[leader]:,}, which line "
                    "up; change both alike, or set `aligned_with: false`"
                )
        if (targets := targets_in(made, rules)) != item.targets:
            raise _ContractError(
                f"returned {targets:,} targets, and {item.targets:,} were planned; keep their number, on which "
                "every rank's `batch.weight` rests"
            )
        return made

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        assert self.work.process
        return function_of(self.work.process, PROCESSORS)

    @functools.cached_property
    def _is_built_in(self) -> bool:
        return bool(self.work.process and is_built_in(self.work.process))

    @functools.cached_property
    def audio_columns(self) -> list[str]:
        return [name for name, rate in self.work.media.items() if rate and self.types.get(name) == AUDIO]


@dataclass(frozen=True)
class Probe(RowWork):
    """Finds what `process` returns."""

    uses_noise: bool  # in place of audio, so that planning opens no audio file

    def __call__(self, item: Item) -> Stages[Values | Fault]:
        row = yield from self._processed(item)
        if isinstance(row, Fault):
            return row
        try:
            return {name: _described(name, own, self.work.given.get(name)) for name, own in row.items()}
        except _ContractError as error:
            return Fault(f"the processor {error}", is_broken=False)

    def _read(self, reference: Reference, media: Media, holder: File, rate: int, held: int) -> Stages[Array | bytes]:
        if not (rate and self.uses_noise):
            return (yield from super()._read(reference, media, holder, rate, held))
        return np.random.default_rng(0).integers(-(2**12), 2**12, media.samples, np.int16)


def targets_in(row: Values, rules: RowRules) -> int:
    """As the index counts them."""
    count = int(not rules.targets_from)
    for name in rules.targets_from:
        values = row[name][:, 0] if row[name].ndim > 1 else row[name]
        if rules.masking:
            count += int(rules.masking.targets(values, np.array([len(values)]))[0])
        else:
            values = values[int(rules.skips_first(name)) :]
            count += len(values) if is_ids(name) else int(np.count_nonzero(values != np.int16(IGNORED_LABEL)))
    return count


def _given(value: Any, own: ColumnType) -> Any:
    if own.kind == "string":
        return None if value == NULL_STRING else value.decode()
    return decode_object(value) if own.kind == "object" else value.astype(own.dtype)[()]


def _as_numbers(value: Any) -> Array | None:
    try:
        array = None if isinstance(value, str | bytes | Mapping) else np.asarray(value)
    except (ValueError, TypeError):
        return None
    return array if array is not None and array.dtype.kind in "biuf" else None


def _fits(array: Array, own: ColumnType) -> bool:
    shape = () if own.kind == "scalar" else (*array.shape[:1], *filter(None, [own.features]))
    if own.kind == "list" and array.shape == (0,):
        return True
    is_whole = array.dtype.kind in "iu" and "int" in own.dtype
    has_shape = array.shape == shape and (array.ndim > 0) == (own.kind == "list")
    return has_shape and (is_whole or np.can_cast(array.dtype, own.dtype, "same_kind"))


def _described(name: Any, value: Any, given: ColumnType | None) -> tuple[ColumnType, tuple[int, ...]]:
    """The type to serve a value as, and its shape."""
    array = _as_numbers(value)
    if not isinstance(name, str) or not name.isprintable():
        raise _ContractError(f"returned the key {name!r}; name each column with a string")
    if array is None or (given and given.kind == "object"):
        is_text = isinstance(value, str | None) and not (given and given.kind == "object")
        return ColumnType("string" if is_text else "object", "uint8"), ()
    if 0 in array.shape[1:]:
        raise _ContractError(f"returned {name!r} of shape {list(array.shape)}; only its first axis may be empty")
    if given and given.kind in ("scalar", "list") and _fits(array, given):
        return given, array.shape
    kept = "bool", "int8", "int16", "int32", "uint8", "float16"
    dtype = array.dtype.name if array.dtype.name in kept else "float32" if array.dtype.kind == "f" else "int64"
    features = math.prod(array.shape[1:]) if array.ndim > 1 else 0
    return ColumnType("list" if array.ndim else "scalar", dtype, features), array.shape


def _flat_features(name: str, value: Any, shape: list[int]) -> Array:
    if (array := _as_numbers(value)) is None or list(array.shape[1:]) != shape:
        raise _ContractError(
            f"returned {name!r} of shape {[] if array is None else list(array.shape)}, and for another row of "
            f"{['n', *shape]}; only the first axis is padded, so crop images to one size, or cut them into patches"
        )
    return array.reshape(len(array), math.prod(shape))


def _samples(name: str, value: Any, may_keep: bool) -> Array:
    """A processor may return audio as int16 too, on that type's scale."""
    if isinstance(value, np.ndarray) and value.dtype == np.int16 and value.ndim == 1:
        return value if may_keep else value.copy()
    return audio.as_16_bits_if_exact(_stored(name, value, AUDIO))


def _stored(name: str, value: Any, own: ColumnType) -> Any:
    if own.kind == "string" and isinstance(value, str | None):
        return NULL_STRING if value is None else value.encode(errors="replace")
    if own.kind == "object":
        try:
            return encode_object(value)
        except ValueError as error:
            raise _ContractError(f"returned {name!r} with {error}; return NumPy arrays, or what JSON holds") from None
    if (array := _as_numbers(value)) is None or own.kind == "string" or not _fits(array, own):
        found = type(value).__name__ if array is None else f"{array.dtype} of shape {list(array.shape)}"
        hint = ", but for their first axis, which is padded" * (own.kind == "list")
        raise _ContractError(f"returned {name!r} as {found}, and for another row as {own}; make them alike{hint}")
    if array.nbytes > SIZES.max_row_bytes:
        raise _ContractError(f"returned {array.nbytes:,} bytes in {name!r}, above the limit of {SIZES.max_row_bytes:,}")
    cast = array.astype(own.dtype)  # a copy, as the processor may use its array again
    if "int" in own.dtype and cast.dtype != array.dtype and not np.array_equal(cast, array):
        raise _ContractError(f"returned numbers in {name!r} that {own.dtype} cannot hold; give the column a `dtype`")
    return cast.reshape(-1, own.features) if own.features else cast
