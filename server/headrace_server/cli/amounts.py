"""Sizes and ages, as flags take them."""

import re
from collections.abc import Callable

import click

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def amount(units: dict[str, int], example: str) -> Callable[[click.Context, click.Parameter, str | None], int | None]:
    """pydantic's ByteSize would read `1,5GB` as one byte and `500` as bytes, and a prune would then take all."""

    def parse(context: click.Context, parameter: click.Parameter, given: str | None) -> int | None:
        if given is None:
            return None
        found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]+)", given.strip().lower())
        if not found or found[2] not in units:
            raise click.BadParameter(f"expected a number and a unit, as in {example}, and found {given!r}")
        return int(float(found[1]) * units[found[2]])

    return parse
