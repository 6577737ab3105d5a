"""Installs entry points as a user's package would."""

import os
from pathlib import Path


def install(folder, name, group, entries):
    """Gives the variables with which another process finds them."""
    (info := Path(folder, f"{name}-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = "".join(f"{key} = {target}\n" for key, target in entries.items())
    (info / "entry_points.txt").write_text(f"[{group}]\n{lines}")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
