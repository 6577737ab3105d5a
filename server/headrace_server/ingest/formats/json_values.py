"""Valid JSON that the parser refuses: half of a surrogate pair, a number of thousands of digits, or deep nesting.

Each such value is replaced by a marked string, so that it breaks its row only if the job uses it.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 190
MAX_DIGITS = 4_299

_TOKEN = re.compile(
    rf'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{{}}]|(?<![\d.eE+-])-?\d{{{MAX_DIGITS + 1},}}[\d.eE+-]*', re.DOTALL
)
_MARK = "\0unreadable\0"
_MARKED = re.compile(re.escape(json.dumps(_MARK)[:-1]) + r'[^"]*"')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def with_marks(text: str) -> str:
    parts: list[str] = []
    done = 0
    for start, stop, what in _unreadable(text):
        parts += text[done:start], json.dumps(_MARK + what)
        done = stop
    return "".join([*parts, text[done:]])


def marked_in(value: Any) -> str | None:
    """What the first marked string within a value stands for."""
    found = _MARKED.search(json.dumps(value))
    return str(json.loads(found[0])).removeprefix(_MARK) if found else None


def end_of_nested(text: str, start: int) -> int | None:
    """Where the array or object at `start` ends, found without recursion."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if not (depth := depth + (token[0] in "[{") - (token[0] in "]}")):
            return token.end()
    return None


def _unreadable(text: str) -> Iterator[tuple[int, int, str]]:
    at = depth = 0
    while token := _TOKEN.search(text, at):
        start, at = token.span()
        if token[0] in "[{" and depth == MAX_DEPTH:
            at = end_of_nested(text, start) or len(text)
            yield start, at, f"values nested over {MAX_DEPTH} deep"
        elif token[0] in "[{]}":
            depth += 1 if token[0] in "[{" else -1
        elif not token[0].startswith('"'):
            yield start, at, f"a number of over {MAX_DIGITS:,} digits"
        elif _SURROGATE_ESCAPE.search(token[0]) and (half := _SURROGATE.search(json.loads(token[0]))):
            yield start, at, f"half of a surrogate pair, {json.dumps(half[0])[1:-1]}, as when an emoji is cut in two"
