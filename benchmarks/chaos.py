"""Two trainers read from a cluster through random faults. Every step is compared with an undisturbed run.

Three nodes with separate disks keep the cache and the data in S3, which is SeaweedFS. With `--cache folder`, two nodes
share a folder. After the faults, one rank pauses.
"""

import argparse
import collections
import contextlib
import json
import logging
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import headrace
from benchmarks.chaos_faults import FolderFaults, S3Faults
from benchmarks.usage import memory_of
from headrace._transport.tuning import Tuning
from tests.support.cluster import Cluster
from tests.support.faults import Forwarder, digest_of, feeders_of, write_heavy_job, write_short_rows
from tests.support.no_shared_disk import DATA, SeparateDisks, upload
from tests.support.s3 import Relay, file_system, running_s3
from tests.support.servers import Server, wait_until
from tests.support.speech import prompts

# A feeder keeps a few windows in memory, so with fewer it would never come back to S3.
ROWS, FILES, LOCAL_BYTES = 8 * 2**18, 16, 12 * 10**6
# The steps after each fault are more than a trainer prefetches, so that the fault has shown by then.
SHORT_READS = Tuning(usual_read_bytes=2**18, stripe_bytes=2**21)
STEPS_AFTER_A_FAULT = {"folder": 2200, "s3": 150, "audio": 40}


class Trainer(threading.Thread):
    """Reads as fast as it can for as many steps as it is allowed, so any wait is a stall."""

    def __init__(self, job, address, rank, tuning):
        super().__init__(daemon=True)
        self.options = {"job": job, "server": address, "rank": rank, "world_size": 2, "_tuning": tuning}
        self.options["timeout"] = 300  # or one that resumes while the server is down would give up after 10 s
        self.seen, self.allowed, self.stall, self.restart, self.done = [], 0, 0.0, False, False
        self.start()

    def run(self):
        loader = headrace.Loader(**self.options)
        steps = iter(loader)
        while not self.done:
            if len(self.seen) >= self.allowed:
                time.sleep(0.02)
                continue
            start = time.perf_counter()
            if self.restart:
                state, self.restart = loader.state_dict(), False
                loader.close()
                steps = iter(loader := headrace.Loader(**self.options, state=state))
            step = next(steps)
            self.stall = max(self.stall, time.perf_counter() - start)
            self.seen.append((digest_of(step), np.concatenate([batch.row_ids for batch in step])))
        loader.close()


class Chaos:
    def __init__(self, faults, job, steps, tuning):
        self.faults, self.steps, self.dice = faults, steps, random.Random(0)
        # One reads from the feeders, and the other through a port forward.
        addresses = faults.server.address, faults.forwarder.address
        self.trainers = faults.trainers = [Trainer(job, own, rank, tuning) for rank, own in enumerate(addresses)]

    def read_on(self, steps):
        for trainer in self.trainers:
            trainer.allowed += steps

    def wait(self):
        def caught_up():
            assert all(trainer.is_alive() for trainer in self.trainers), "a trainer failed"
            self.faults.watch()
            return all(len(trainer.seen) >= trainer.allowed for trainer in self.trainers)

        wait_until(caught_up, 300, "recovery")

    def strike(self, names):
        """These faults overlap. Returns the longest that a trainer waited for a step."""
        for trainer in self.trainers:
            trainer.stall = 0.0
        self.read_on(self.steps * max(1, len(names) // 10) + self.dice.randrange(self.steps // 20))
        with ThreadPoolExecutor(len(names)) as pool:
            striking = [pool.submit(self.faults.strike, name, random.Random(self.dice.random())) for name in names]
            self.wait()
        for each in striking:
            each.result()
        return max(trainer.stall for trainer in self.trainers)

    def pause(self, seconds):
        """Rank 0 stands still and rank 1 reads on. Returns the service's memory in each third of that time."""
        peaks, server = [], self.faults.server
        for _ in range(3):
            end, samples = time.monotonic() + seconds / 3, []
            while not samples or time.monotonic() < end:
                self.trainers[1].allowed += self.steps // 20
                time.sleep(1)
                samples.append(memory_of([psutil.Process(server.process.pid), *feeders_of(server)]))
            peaks.append(max(samples))
        self.trainers[0].allowed += self.steps
        self.wait()
        return peaks


def compare(trainer, rank, job):
    """Steps that differ in any byte, and rows lost or repeated."""
    differing = rows = 0
    with headrace.Loader(job, rank=rank, world_size=2) as reference:
        for (digest, ids), step in zip(trainer.seen, reference):
            if digest != digest_of(step):
                ours, theirs = (collections.Counter(each.tolist()) for each in (ids, step[0].row_ids))
                differing, rows = differing + 1, rows + ((ours - theirs) + (theirs - ours)).total()
    return differing, rows


def write_job(folder, options):
    """Gives a function from where the folder's files lie to the job."""
    if options.audio:
        rows = prompts(300)
        for number, row in enumerate(rows):
            path = Path(row["audio_filepath"])
            row["audio_filepath"] = f"{number}{path.suffix}"
            (folder / row["audio_filepath"]).write_bytes(path.read_bytes())
        (folder / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
        columns = {"input_values": {"audio": "audio_filepath", "rate": 16_000, "duration": "duration"}}
        source, job = {"columns": columns, "process": "augment"}, {"batch": {"max_seconds": 8}, "epochs": "endless"}
        return lambda place: job | {"sources": {"speech": source | {"path": f"{place}/manifest.jsonl"}}}
    if options.cache == "folder":
        job = write_heavy_job(folder, "endless")
    else:
        write_short_rows(folder, ROWS, FILES)
        job = {"batch": {"max_tokens": 16_384}, "epochs": "endless"}
    return lambda place: job | {"sources": str(place)}


def start(folder, options, parts):
    """The faults of a running service, and where that finds the data."""
    if options.cache == "folder":
        cluster = parts.enter_context(Cluster())
        for _ in range(2):
            cluster.add_node()
        flags = "--ray-address", cluster.address, "--data-root", folder
        server = parts.enter_context(Server(folder / "server", *flags, env=cluster.env))
        return FolderFaults(cluster, server, parts.enter_context(Forwarder(server.port))), folder / "data"
    (folder / "s3").mkdir()
    variables = parts.enter_context(running_s3(folder / "s3", 1024))
    upload((folder / "data").iterdir(), store := file_system(variables))
    relay = parts.enter_context(Relay(variables))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(relay.variables)
    machines = parts.enter_context(SeparateDisks(folder, relay.variables, LOCAL_BYTES))
    return S3Faults(machines, parts.enter_context(Forwarder(machines.start().port)), relay, store), DATA


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--overlap", type=int, help="faults at a time; 10 with S3, and 1 with a folder")
    parser.add_argument("--cache", choices=["s3", "folder"], default="s3")
    parser.add_argument("--audio", action="store_true", help="speech with `process: augment`, in place of tokens")
    parser.add_argument("--pause", type=int, default=30, help="seconds for which one rank stands still")
    parser.add_argument("--minutes", type=float, default=25, help="fail if the faults take longer")
    options = parser.parse_args()
    overlap, kind = options.overlap or (10 if options.cache == "s3" else 1), "audio" if options.audio else options.cache
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder, stalls = Path(name), collections.defaultdict(list)
        os.environ["HEADRACE_CACHE"] = str(folder / "reference")
        (folder / "data").mkdir()
        job_at = write_job(folder / "data", options)
        with contextlib.ExitStack() as parts:
            faults, place = start(folder, options, parts)
            parts.push(lambda failure, *_: failure and print(faults.server.log[-6000:], file=sys.stderr))
            chaos = Chaos(faults, job_at(place), STEPS_AFTER_A_FAULT[kind], None if kind == "folder" else SHORT_READS)
            chaos.read_on(chaos.steps // 20)
            chaos.wait()
            names, began = (
                chaos.dice.choices(list(faults.ODDS), list(faults.ODDS.values()), k=options.faults),
                time.time(),
            )
            for done in range(0, len(names), overlap):
                if time.time() - began > 60 * options.minutes:
                    break
                stall = chaos.strike(together := names[done : done + overlap])
                for fault in together:
                    stalls[fault].append(stall)
                print(
                    f"{done + len(together)} faults in {time.time() - began:.0f} s; stall {stall:.1f} s: {together}",
                    file=sys.stderr,
                )
            peaks = chaos.pause(options.pause)
            for trainer in chaos.trainers:
                trainer.done = True
                trainer.join()
        compared = [compare(trainer, rank, job_at(folder / "data")) for rank, trainer in enumerate(chaos.trainers)]
    (differing, rows), count = np.sum(compared, axis=0), sum(map(len, stalls.values()))
    print("| fault | times | median stall, s | longest stall, s |\n|---|---|---|---|")
    for fault in filter(stalls.__contains__, faults.ODDS):
        print(f"| {fault} | {len(stalls[fault])} | {statistics.median(stalls[fault]):.2f} | {max(stalls[fault]):.2f} |")
    steps = sum(len(trainer.seen) for trainer in chaos.trainers)
    print(f"\n{count:,} faults, {overlap} at a time, over {steps:,} batches: ", end="")
    print(f"{differing} batches differ, {rows} rows lost or repeated.")
    print(
        f"Peak memory in each third of a {options.pause} s pause: {', '.join(f'{own / 1e6:.0f}' for own in peaks)} MB."
    )
    print(faults.summary())
    sys.exit("the faults took too long" if count < options.faults else bool(differing))


if __name__ == "__main__":
    main()
