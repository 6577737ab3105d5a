"""The settings that decide what a file's blocks hold. Sources with the same recipe share blocks."""

from dataclasses import dataclass

from headrace.job import Source


@dataclass(frozen=True)
class ColumnRecipe:
    field: str
    dtype: str | None = None


@dataclass(frozen=True)
class Recipe:
    columns: dict[str, ColumnRecipe] | None = None  # None: every field that can be served
    pad_id: int | None = None  # the tokenizer's

    @classmethod
    def of(cls, source: Source) -> "Recipe":
        if source.columns is None:
            return cls()
        return cls({name: ColumnRecipe(column.from_ or name, column.dtype) for name, column in source.columns.items()})

    @property
    def fields(self) -> list[str] | None:
        """The fields to read from a file."""
        return self.columns and list(dict.fromkeys(column.field for column in self.columns.values())) or None
