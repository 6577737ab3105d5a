"""What more feeders give one rank whose rows are slow to make, and how their number follows the need.

The processor sleeps, so each feeder stands for a machine of its own although all share these cores.
"""

import itertools
import tempfile
import time
from pathlib import Path

import headrace
from tests.support.data import random_lengths, write_tokens
from tests.support.faults import digest_of, feeders_of
from tests.support.processors import SLEEP_SECONDS, install_processors
from tests.support.servers import Server, wait_until

ROWS, WORKERS = 16, 2  # in a step, and in a feeder
WARM_SECONDS, SECONDS = 6, 12
DEMAND = 3.5  # what the paced trainer needs, in feeders
PERIOD_SECONDS, PERIODS = 10, 6


def job_of(folder: Path, process: str) -> dict:
    source = {"path": str(folder / "rows.parquet"), "process": process}
    return {"sources": {"train": source}, "batch": {"max_rows": ROWS}, "normalize": "mean", "epochs": 100}


def take_for(steps, seconds: float, pause: float = 0) -> list[str]:
    digests, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        digests.append(digest_of(next(steps)))
        time.sleep(pause)
    return digests


def rate(server: Server, folder: Path) -> float:
    with headrace.Loader(job_of(folder, "sleep"), server=server.address) as loader:
        steps = iter(loader)
        take_for(steps, WARM_SECONDS)
        began = time.perf_counter()
        return ROWS * len(take_for(steps, SECONDS)) / (time.perf_counter() - began)


def follow(server: Server, folder: Path) -> None:
    print("\n| seconds | feeders | the trainer waits |\n|---|---|---|")
    with headrace.Loader(job_of(folder, "sleep"), server=server.address) as loader:
        steps, digests = iter(loader), []
        for period in range(1, PERIODS + 1):
            before = loader.stats
            digests += take_for(steps, PERIOD_SECONDS, ROWS * SLEEP_SECONDS / WORKERS / DEMAND)
            after = loader.stats
            share = (after.wait_seconds - before.wait_seconds) / (after.active_seconds - before.active_seconds)
            print(f"| {period * PERIOD_SECONDS} | {len(feeders_of(server))} | {share:.1%} |", flush=True)
    ended = time.perf_counter()
    wait_until(lambda: len(feeders_of(server)) == 1, 180, "the idle feeders' end")
    print(f"\nOne feeder is left {time.perf_counter() - ended:.0f} s after the trainer has gone.")
    with headrace.Loader(job_of(folder, "shuffle"), server=server.address) as loader:
        different = sum(one != digest_of(other) for one, other in zip(digests, itertools.islice(loader, len(digests))))
    print(f"Of {len(digests):,} steps, {different} differ from those of a run without scaling.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        env, folder = install_processors(Path(name, "site")), Path(name)
        write_tokens(folder / "rows.parquet", random_lengths(4000))

        def server_of(feeders: int | str) -> Server:
            return Server(folder, "--feeders", feeders, "--row-workers", WORKERS, env=env)

        print("| feeders | rows/s | over one feeder |\n|---|---|---|")
        rates = {}
        for count in 1, 2, 4:
            with server_of(count) as server:
                rates[count] = rate(server, folder)
            print(f"| {count} | {rates[count]:.0f} | {rates[count] / rates[1]:.2f} |", flush=True)
        with server_of("1:8") as server:
            follow(server, folder)


if __name__ == "__main__":
    main()
