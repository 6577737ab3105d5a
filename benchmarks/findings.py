"""How soon each fault of a real DDP run becomes a finding, and whether a healthy run with pauses gets any.

The server has its default settings. The trainers mostly sleep, so this takes ten minutes and little CPU.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from tests.monitoring import ddp
from tests.support.servers import Server, wait_until

PAUSE_SECONDS, FAULT_SECONDS = 30, 65


def watch(server, seconds):
    """The time and the findings, once a second."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield time.time(), json.loads(server.get("/status.json"))["findings"]
        time.sleep(1)


def faults(server, folder):
    first, others = {}, {name: set() for name in ddp.EXPECTED}
    with ddp.running(server, folder, ddp.EXPECTED, PAUSE_SECONDS):
        for now, findings in watch(server, 600):
            if all(now > min(ddp.events(folder, name), default=now) + FAULT_SECONDS for name in ddp.EXPECTED):
                break
            for own in (own for own in findings if own["job"] in ddp.EXPECTED):
                if (own["kind"], own["rank"]) == (ddp.EXPECTED[own["job"]], 1):
                    first.setdefault(own["job"], now)
                else:
                    others[own["job"]].add(f"{own['kind']} of rank {own['rank']}")
    delays = {name: first[name] - ddp.events(folder, name)[0] for name in first}
    print("| rank 1 | finding | after | other findings |\n|---|---|---|---|")
    for name, kind in ddp.EXPECTED.items():
        delay = f"{delays[name]:.0f} s" if name in delays else "never"
        print(f"| {name} | `{kind}` | {delay} | {', '.join(sorted(others[name])) or 'none'} |", flush=True)
    return len(delays) == len(ddp.EXPECTED) and max(delays.values()) <= 60


def healthy(server, folder, seconds):
    with ddp.running(server, folder, [ddp.HEALTHY], PAUSE_SECONDS):
        wait_until(lambda: f'run="{ddp.HEALTHY}"' in server.get("/metrics"), 300)
        looks = [[own for own in findings if own["job"] == ddp.HEALTHY] for _, findings in watch(server, seconds)]
        step = next(job["step"] for job in json.loads(server.get("/status.json"))["jobs"] if job["name"] == ddp.HEALTHY)
    pauses, alarms = len(ddp.events(folder, ddp.HEALTHY)), [own[0]["text"] for own in looks if own]
    print(
        f"healthy: {step:,} steps and {pauses} pauses in {seconds} s; findings in {len(alarms)} of {len(looks)} looks"
    )
    print(*alarms[:5], sep="\n")
    return not alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy-seconds", type=int, default=600)
    seconds = parser.parse_args().healthy_seconds
    with tempfile.TemporaryDirectory() as name, Server(folder := Path(name), "--feeders", 1) as server:
        passed = [faults(server, folder / "faults"), seconds == 0 or healthy(server, folder / "healthy", seconds)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
