"""The kinds of value a job holds, and their limits."""

import os
from collections import Counter
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from headrace.errors import JobError
from headrace.job.reading import explain

MAX_RANKS = 65_536
MAX_STEPS = 50_000_000
MAX_EPOCHS = 100_000
MAX_SOURCES = 1_000
MAX_ACCUMULATE = 65_536
MAX_BATCH_TOKENS = 2**30
MAX_BATCH_ROWS = 2**24
MAX_STAGES = 10_000


def _whole_number(value: Any) -> Any:
    """Accepts 1e9 and 16_384 as people type them, and refuses `true`, which Python would take for 1."""
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if value.count(".") == 1 and value.endswith(".000"):
            raise ValueError("the dot could be a decimal point or separate thousands; write the number without it")
        if number.is_finite() and number.adjusted() < 30 and number == number.to_integral_value():
            return int(number)
    return value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


AnyCase = BeforeValidator(_lower_case)
Whole = Annotated[int, BeforeValidator(_whole_number)]
Position = Annotated[Whole, Field(ge=0, le=2**60)]
TokenCount = Annotated[Whole, Field(ge=1, le=MAX_BATCH_TOKENS)]
RowCount = Annotated[Whole, Field(ge=1, le=MAX_BATCH_ROWS)]
StepCount = Annotated[Whole, Field(ge=1, le=MAX_STEPS)]
Weight = Annotated[float, Field(ge=0, le=1e18)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Names = Annotated[list[Name], BeforeValidator(as_list), Field(min_length=1)]


class Section(BaseModel):
    """A part of a job. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True, defer_build=True)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise JobError(explain(error, type(self))) from None

    # Keeps pydantic from calling it for a section inside a job, whose refusal should give the whole way to the key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _distinct_stages(cls, given: Any) -> Any:
        """Two spellings of one position, such as 1000 and 1e3, would silently become one stage."""
        for key in ("stages", "weight"):
            if isinstance(given, dict) and isinstance(stages := given.get(key), dict):
                for start, count in Counter(map(_whole_number, stages)).items():
                    if count > 1:
                        raise ValueError(f"two stages begin at {start} in `{key}`; keep one")
        return given

    def stated(self, *keys: str) -> list[str]:
        """Those of the keys whose value is not the default."""
        fields = type(self).model_fields
        return [key for key in keys if getattr(self, key) != fields[key].get_default(call_default_factory=True)]
