"""Two trainers read from a two-node cluster through 100 random faults. Every step is compared with an undisturbed run.

Then one rank pauses for three minutes. Arguments: the number of faults, and the seconds of the pause.
"""

import collections
import logging
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import headrace
from benchmarks.memory import memory_of
from tests.support.cluster import Cluster
from tests.support.faults import Forwarder, await_feeders, digest_of, feeders_of, write_heavy_job
from tests.support.servers import Server, survivors, wait_until

MOST_SECONDS = 1500
# Faults that take long to repair are drawn less often, so that the run stays short.
ODDS = {
    "kill a feeder": 30,
    "freeze a feeder": 10,
    "cut the connection": 20,
    "damage a block": 10,
    "close and resume a loader": 12,
    "kill the server": 7,
    "drain the server": 6,
    "kill a worker node": 5,
}
# More than a trainer prefetches, so that a fault has shown by then.
STEPS_AFTER_A_FAULT = 2200


class Trainer(threading.Thread):
    """Reads as fast as it can for as many steps as it is allowed, so any wait is a stall."""

    def __init__(self, job, address, rank):
        super().__init__(daemon=True)
        self.options = {"job": job, "server": address, "rank": rank, "world_size": 2}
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
    def __init__(self, cluster, server, forwarder, job):
        self.cluster, self.server, self.forwarder, self.dice = cluster, server, forwarder, random.Random(0)
        # One reads from the feeders, and the other through a port forward.
        self.trainers = [Trainer(job, server.address, 0), Trainer(job, forwarder.address, 1)]

    def read_on(self, steps):
        for trainer in self.trainers:
            trainer.allowed += steps

    def wait(self):
        def caught_up():
            assert all(trainer.is_alive() for trainer in self.trainers), "a trainer failed"
            return all(len(trainer.seen) >= trainer.allowed for trainer in self.trainers)

        wait_until(caught_up, 180, "recovery")

    def busy_feeder(self):
        """One that a trainer is connected to, if there is one."""
        feeders = await_feeders(self.server)
        linked = {link.raddr.port for link in psutil.Process().net_connections() if link.raddr}
        return self.dice.choice([feeder for feeder, port in feeders.items() if port in linked] or list(feeders))

    def strike(self, fault):
        """Returns the longest that a trainer waited for a step."""
        feeder, server = self.busy_feeder(), self.server
        for trainer in self.trainers:
            trainer.stall = 0.0
        self.read_on(STEPS_AFTER_A_FAULT + self.dice.randrange(100))
        time.sleep(self.dice.uniform(0, 0.03))
        if fault in ("kill a feeder", "freeze a feeder"):
            feeder.kill() if fault == "kill a feeder" else feeder.suspend()
            wait_until(lambda: not survivors([feeder]))
        elif fault == "cut the connection":
            self.forwarder.cut()
        elif fault == "damage a block":
            with self.dice.choice(sorted(server.cache.glob("*/blocks/*/*"))).open("r+b") as block:
                block.seek(self.dice.randrange(block.seek(0, os.SEEK_END) - 8))
                block.write(self.dice.randbytes(8))
        elif fault == "close and resume a loader":
            self.dice.choice(self.trainers).restart = True
        elif fault == "kill a worker node":
            self.cluster.nodes[-1].kill()
            self.wait()
            self.cluster.add_node()
        else:
            server.kill() if fault == "kill the server" else server.stop()
            server.start()
        self.wait()
        return max(trainer.stall for trainer in self.trainers)

    def pause(self, seconds):
        """Rank 0 stands still and rank 1 reads on. Returns the service's memory in each third of that time."""
        peaks = []
        for _ in range(3):
            end, samples = time.monotonic() + seconds / 3, []
            while time.monotonic() < end:
                self.trainers[1].allowed += 100
                time.sleep(1)
                samples.append(memory_of([psutil.Process(self.server.process.pid), *feeders_of(self.server)]))
            peaks.append(max(samples))
        self.trainers[0].allowed += STEPS_AFTER_A_FAULT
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


def main(faults=100, pause=180):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name, Cluster() as cluster:
        folder, stalls = Path(name), collections.defaultdict(list)
        os.environ["HEADRACE_CACHE"] = str(folder / "reference")
        job = write_heavy_job(folder, "endless")
        for _ in range(2):
            cluster.add_node()
        flags = "--ray-address", cluster.address, "--data-root", folder
        with Server(folder / "server", *flags, env=cluster.env) as server, Forwarder(server.port) as forwarder:
            chaos, deadline = Chaos(cluster, server, forwarder, job), time.monotonic() + MOST_SECONDS
            chaos.read_on(100)
            chaos.wait()
            for fault in chaos.dice.choices(list(ODDS), list(ODDS.values()), k=faults):
                assert time.monotonic() < deadline, "the faults took too long"
                stalls[fault].append(chaos.strike(fault))
            peaks = chaos.pause(pause)
            for trainer in chaos.trainers:
                trainer.done = True
                trainer.join()
        differing, rows = np.sum([compare(trainer, rank, job) for rank, trainer in enumerate(chaos.trainers)], axis=0)
    print("| fault | times | median stall, s | longest stall, s |\n|---|---|---|---|")
    for fault in filter(stalls.__contains__, ODDS):
        print(f"| {fault} | {len(stalls[fault])} | {statistics.median(stalls[fault]):.2f} | {max(stalls[fault]):.2f} |")
    steps = sum(len(trainer.seen) for trainer in chaos.trainers)
    print(f"\n{faults} faults over {steps:,} batches: {differing} batches differ, {rows} rows lost or repeated.")
    print(f"Peak memory in each third of a {pause} s pause: {', '.join(f'{peak / 1e6:.0f}' for peak in peaks)} MB.")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
