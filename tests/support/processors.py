"""Processors that are slow or that fail, installed for a server as a user's package would be."""

from pathlib import Path

from tests.support.packages import install

SLEEP_SECONDS = 0.02
BAD_LENGTH = 37
CODE = f"""
import ctypes, time

def shuffle(row, rng):
    return row | {{"input_ids": rng.permutation(row["input_ids"])}}

def sleep(row, rng):
    time.sleep({SLEEP_SECONDS})
    return shuffle(row, rng)

def crash(row, rng):
    return ctypes.string_at(0) if len(row["input_ids"]) == {BAD_LENGTH} else row

def hang(row, rng):
    return sum(range(10**15)) if len(row["input_ids"]) == {BAD_LENGTH} else row
"""


def install_processors(folder):
    """Gives the variables with which a process finds them."""
    entries = {name: f"faulty:{name}" for name in ("shuffle", "sleep", "crash", "hang")}
    variables = install(folder, "faulty", "headrace.processors", entries)
    Path(folder, "faulty.py").write_text(CODE)
    return variables
