"""Templates, which make one text of a row's fields. They only name fields: nothing in one is evaluated."""

import re
import reprlib
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from headrace.job.values import Section, as_list

_BRACES = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]")
# Words may have spaces between them, as in a table's header.
_NAME = r"""[^\s.{}\[\]!:"]+(?: +[^\s.{}\[\]!:"]+)*"""
_FIELD = re.compile(rf"\{{({_NAME}(?:\.{_NAME})*)\}}")


def parse_template(template: str) -> tuple[list[str], list[str]]:
    """The literal texts, and the fields that stand between them."""
    texts, fields, done = [""], [], 0
    for found in _BRACES.finditer(template):
        texts[-1] += template[done : found.start()]
        done = found.end()
        if found[0] in ("{{", "}}"):
            texts[-1] += found[0][0]
        elif field := _FIELD.fullmatch(found[0]):
            fields.append(field[1])
            texts.append("")
        else:
            raise ValueError(
                f"{reprlib.repr(found[0])} names no field; write {{field}}, {{a.b}} or {{a.0}}, "
                "and {{ or }} for a brace itself"
            )
    texts[-1] += template[done:]
    return texts, fields


def fields_in(parts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(field for part in parts for field in parse_template(part)[1]))


def _as_parts(given: Any) -> Any:
    if any(isinstance(part, dict) for part in as_list(given)):
        raise ValueError('expected text; YAML reads bare braces as a mapping, so put it in quotes, as in "{question}"')
    return as_list(given)


def _checked(parts: list[str]) -> list[str]:
    fields_in(parts)
    return parts


Template = Annotated[
    list[Annotated[str, Field(max_length=100_000)]],
    BeforeValidator(_as_parts),
    Field(min_length=1, max_length=256),
    AfterValidator(_checked),
]


class Turns(Section):
    system: Template | None = Field(None, description="The template of the system's turn.")
    user: Template = Field(description="The template of the user's turn.")
    assistant: Template | None = Field(None, description="The template of the answer. A prompt has none.")
