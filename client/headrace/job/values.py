"""The kinds of value a job holds, and their limits."""

import os
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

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
Tokens = Annotated[Whole, Field(ge=1, le=MAX_BATCH_TOKENS)]
Rows = Annotated[Whole, Field(ge=1, le=MAX_BATCH_ROWS)]
Weight = Annotated[float, Field(ge=0, le=1e18)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Names = Annotated[list[Name], BeforeValidator(as_list), Field(min_length=1)]


class Section(BaseModel):
    """A part of a job. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        populate_by_name=True,
        defer_build=True,
    )

    def stated(self, *keys: str) -> list[str]:
        """Those of the keys whose value is not the default."""
        fields = type(self).model_fields
        return [key for key in keys if getattr(self, key) != fields[key].get_default(call_default_factory=True)]
