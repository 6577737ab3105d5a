"""Processors that are slow or that fail, installed for a server as a user's package would be."""

import os
from pathlib import Path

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
    (info := Path(folder, "faulty-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1.0\n")
    entries = "".join(f"{name} = faulty:{name}\n" for name in ("shuffle", "sleep", "crash", "hang"))
    (info / "entry_points.txt").write_text(f"[headrace.processors]\n{entries}")
    Path(folder, "faulty.py").write_text(CODE)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
