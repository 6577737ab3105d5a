"""Cuts a JSON array, or values that follow one another, into one line for each value.

ijson cannot do this, as it parses all that it passes. It refuses a whole file for a NaN or a byte that is not UTF-8,
changes or refuses half of a surrogate pair, crashes on a number of 5,000 digits (3.6), and names no line in its errors.
Here such a value breaks only its own row, and only if the job uses it.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.formats.streams import TextFile

_SPACE = re.compile(r"[ \t\r\n]*")
# Only a value's end is wanted, so numbers are left as they are.
_scan = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode
MAX_DEPTH = 190
MAX_DIGITS = 4_299

_TOKEN = re.compile(
    rf'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{{}}]|(?<![\d.eE+-])-?\d{{{MAX_DIGITS + 1},}}[\d.eE+-]*', re.DOTALL
)
_MARK = "\0unreadable\0"
_MARKED = re.compile(re.escape(json.dumps(_MARK)[:-1]) + r'[^"]*"')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Elements:
    """Iterates over the values, and holds few of them at a time."""

    def __init__(self, text: TextFile) -> None:
        self._text = text
        self._blocks = codecs.iterdecode(text.blocks(), "utf-8", "surrogateescape")
        self._held, self._at, self._lines_dropped = "", 0, 0

    def __iter__(self) -> Iterator[bytes]:
        if self._peek() != "[":
            while self._peek():
                yield self._value()
            return
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            if (character := self._peek()) not in (",", "]"):
                reason = "expected a comma or `]`" if character else "the file ends within the array"
                raise self._invalid(reason, self._at)
            self._at += character == ","
        self._at += 1
        if self._peek():
            raise self._invalid("more follows the array; in JSON Lines each row must be an object", self._at)

    def _peek(self) -> str:
        """Passes over white space. At the end of the file it gives the empty string."""
        while True:
            space = _SPACE.match(self._held, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def _value(self) -> bytes:
        while True:
            try:
                end = _scan(self._held, self._at)[1]
                if end < len(self._held) or not self._read_more():  # a number may go on in the next block
                    break
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._held) - 16 or error.msg.startswith("Unterminated")
                if cut_short and len(self._held) - self._at > SIZES.max_line_bytes:
                    raise self._text.too_long(self._line(self._at)) from None
                if not cut_short or not self._read_more():
                    raise self._invalid(error.msg.lower().removesuffix(" at"), error.pos) from None
            except RecursionError:
                if end := end_of_nested(self._held, self._at) or 0:
                    break
                if len(self._held) - self._at > SIZES.max_line_bytes:
                    raise self._text.too_long(self._line(self._at)) from None
                if not self._read_more():
                    raise self._invalid("the file ends within this value", self._at) from None
        value, self._at = self._held[self._at : end], end
        return value.encode(errors="surrogateescape").replace(b"\n", b" ")

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is scanned only a few times."""
        more: list[str] = []
        while sum(map(len, more)) <= len(self._held) - self._at and (block := next(self._blocks, "")):
            more.append(block)
        if more:
            self._lines_dropped = self._line(self._at) - 1
            self._held, self._at = "".join([self._held[self._at :], *more]), 0
        return bool(more)

    def _line(self, position: int) -> int:
        return self._lines_dropped + self._held.count("\n", 0, position) + 1

    def _invalid(self, reason: str, position: int) -> DataError:
        return DataError(f"{self._text.file.name}, line {self._line(position)}: not valid JSON ({reason}); repair it")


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
