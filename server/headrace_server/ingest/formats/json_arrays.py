"""Cuts a JSON array, or values that follow one another, into one line for each value.

ijson cannot do this, as it parses all that it passes. It refuses a whole file for a NaN or a byte that is not UTF-8,
changes or refuses half of a surrogate pair, crashes on a number of 5,000 digits (3.6), and names no line in its errors.
Here such a value breaks only its own row, and only if the job uses it.
"""

import codecs
import json
import re
from collections.abc import Iterator

from headrace.errors import DataError
from headrace_server.ingest.formats.json_values import end_of_nested
from headrace_server.ingest.formats.streams import TextFile
from headrace_server.ingest.sizes import SIZES

_SPACE = re.compile(r"[ \t\r\n]*")
# Only a value's end is wanted, so numbers are left as they are.
_scan = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode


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
                raise self._invalid(
                    "expected a comma or `]`" if character else "the file ends within the array", self._at
                )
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
