"""Which of a source's rows are used: the conditions of `where`, and the sizes of `holdout`."""

import datetime
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from headrace.job.values import Section

MAX_TERMS = 100_000


def _as_term(given: Any) -> Any:
    """YAML leaves every value as text, so only the field's type can tell what one means."""
    given = given.item() if hasattr(given, "item") else given
    if given is None or given != given:
        raise ValueError("a missing value cannot be named; it meets `not`, and no other condition")
    if isinstance(given, datetime.date):
        return given.isoformat()
    return str(given).lower() if isinstance(given, int | float | Decimal) else given


def _as_terms(given: Any) -> Any:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, set | frozenset):  # sorted, so that every rank has the same job
        return sorted(given, key=str)
    return list(given) if isinstance(given, list | tuple | range) else given if given is None else [given]


Term = Annotated[str, BeforeValidator(_as_term), Field(max_length=10_000)]
Terms = Annotated[Annotated[list[Term], Field(max_length=MAX_TERMS)] | None, BeforeValidator(_as_terms)]


class Condition(Section):
    in_: Terms = Field(None, alias="in", description="One of these values. A bare value or list means this.")
    not_: Terms = Field(None, alias="not", description="None of these values. A missing value meets it.")
    min: Term | None = Field(None, description="At least this number, date or text.")
    max: Term | None = Field(None, description="At most this. A date without a time includes its whole day.")

    @model_validator(mode="before")
    @classmethod
    def _bare_values(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Condition) else {"in": [None] if given is None else given}

    @model_validator(mode="after")
    def _check(self) -> "Condition":
        if not self.stated("in_", "not_", "min", "max"):
            raise ValueError("expected a value, a list, or some of `min`, `max` and `not`")
        if {str(self.min).lower(), str(self.max).lower()} & {"true", "false"}:
            raise ValueError("true and false are no bounds; name the value, as in `flagged: false`")
        return self


def _share_or_rows(given: Any) -> int | float:
    text = str(given).strip()
    try:
        size = Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except (InvalidOperation, ArithmeticError):
        size = Decimal(0)
    if size.is_finite() and 0 < size < 1:
        return float(size)
    # 1.0 and 100% are all rows, and 1.000 may be a thousand.
    if size.is_finite() and 1 <= size < 2**40 and size == int(size) and not {".", "%"} & set(text):
        return int(size)
    raise ValueError(f"expected a share below 1, such as 0.02, or a whole number of rows, found {text[:40]!r}")


HoldoutSize = Annotated[int | float, BeforeValidator(_share_or_rows)]
