"""Runs every benchmark that needs no GPU, one after another. Arguments choose among them."""

import os
import platform
import subprocess
import sys

ALL = [
    "delivery",
    "features",
    "start",
    "scale",
    "feeders",
    "planning",
    "cache_reads",
    "useful_compute",
    "fair_steps",
    "preparation",
    "tokenizing",
    "changes",
    "metrics_cost",
    "training",
    "fair_training",
    "fine_tuning",
    "token_files",
    "speech",
    "sharing",
    "local_cache",
    "findings",
    "chaos",
]

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
failed = []
for name in sys.argv[1:] or ALL:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
