"""Text that a template can write, trim and join to other text, but cannot look into.

If a template renders a chat of such texts, it writes the same around any other texts that are not blank.
"""

from typing import Any, NoReturn


class Opened(BaseException):
    """A template asked about sealed text. Jinja and its filters would swallow an `Exception`."""


class Sealed:
    """It is no `str`, so that code in C fails on it instead of reading it. But `isinstance` takes it for one."""

    __slots__ = ("_placeholder", "_trimmed")  # the sandbox hides names like these

    def __init__(self, placeholder: str, trimmed: str | None = None) -> None:
        self._placeholder, self._trimmed = placeholder, trimmed

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def __add__(self, other: Any) -> "Sealed":
        return Sealed(self._placeholder + (other if type(other) is str else placeholder_of(other)))

    def __radd__(self, other: Any) -> "Sealed":
        return Sealed((other if type(other) is str else placeholder_of(other)) + self._placeholder)

    def __bool__(self) -> bool:
        return True

    def strip(self, characters: str | None = None, /) -> "Sealed":
        if characters is not None or self._trimmed is None:
            raise Opened
        return Sealed(self._trimmed, self._trimmed)

    def _open(self, *_: Any) -> NoReturn:
        raise Opened

    __str__ = __repr__ = __format__ = __hash__ = __len__ = __iter__ = __reversed__ = __contains__ = _open
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = __getitem__ = __getattr__ = _open


def placeholder_of(value: Any) -> str:
    if type(value) is not Sealed:
        raise Opened
    return value._placeholder
