"""What metrics cost of delivery, while /metrics is scraped every second and the status page is open.

One trainer reads as fast as it can, in turns, from that server and from one whose monitor does nothing. Their speeds
differ by less than they vary, so each part's CPU time is also set against that of delivery, in the trainer and the
feeders. Scrapes and reports go by the clock, so their share grows on a machine that leaves delivery less CPU.
"""

import contextlib
import json
import logging
import statistics
import sys
import tempfile
import threading
import time
import timeit
from collections import Counter

import psutil

import headrace
from benchmarks.corpus import DATA, corpus
from benchmarks.delivery import SLOTS, WARM_TOKENS, consume, dictionary_job
from headrace_server.core.counters import Counts
from tests.support.servers import Server

TURNS, TURN_SECONDS = 12, 2
WITHOUT_MONITOR = """
from headrace_server.cli.main import main
from headrace_server.monitoring.monitor import CacheSize
from headrace_server.monitoring.feeder_stats import FeederStats
from headrace_server.monitoring.monitor import Monitor

CacheSize.measure = Monitor.sample = Monitor.trainer_reported = FeederStats.report = lambda *_: None
main()
"""


def cpu_seconds(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


class Side:
    """A server, and a trainer that reads from it."""

    def __init__(self, server: Server, cleanup: contextlib.ExitStack) -> None:
        self.server, self.rates, self.spent = server, [], Counter()
        before = set(threading.enumerate())
        job = dictionary_job(SLOTS)
        self.loader = cleanup.enter_context(headrace.Loader(job, server=server.address, device="cpu"))
        self.steps = iter(self.loader)
        self.batches = ((batch["input_ids"], batch["attention_mask"].numpy()) for step in self.steps for batch in step)
        consume(self.batches, WARM_TOKENS)
        (self.reporter,) = (each for each in set(threading.enumerate()) - before if each.name == "headrace-report")
        feeders = json.loads(server.get("/status.json"))["feeders"]
        self.coordinator, *self.feeders = (psutil.Process(feeder["pid"]) for feeder in feeders)

    def clocks(self) -> dict[str, float]:
        return {
            "delivery": time.process_time() + cpu_seconds(*self.feeders),
            "coordinator": cpu_seconds(self.coordinator),
            "reporter": time.clock_gettime(time.pthread_getcpuclockid(self.reporter.ident)),
            "wall": time.perf_counter(),
            "steps": self.loader.stats.steps,
        }

    def take_turn(self) -> None:
        self.loader.seek(0)
        consume(self.batches, WARM_TOKENS)
        before = self.clocks()
        self.rates.append(consume(self.batches, seconds=TURN_SECONDS)[0])
        self.spent.update({name: now - before[name] for name, now in self.clocks().items()})


@contextlib.contextmanager
def watched(server: Server):
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            for route in "/metrics", "/status.json", "/metrics":
                server.get(route)
                done.wait(0.5)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def seconds_per_frame() -> float:
    counts = Counts()

    def count_a_frame() -> None:
        for stage in "queue", "frame", "send":
            counts.observe(stage, time.perf_counter() - time.perf_counter())
        counts.add("sent_bytes", 1)

    return timeit.timeit(count_a_frame, timer=time.process_time, number=100_000) / 100_000


def seconds_per_step(side: Side) -> float:
    """The median step needs no new frame. Apart from its padding, handing it out is little more than counting it."""

    def without_padding() -> float:
        before, seconds = side.loader.stats.pad_seconds, timeit.timeit(side.steps.__next__, number=1)
        return seconds - (side.loader.stats.pad_seconds - before)

    return statistics.median(without_padding() for _ in range(2000))


def frames_per_step(side: Side) -> float:
    lines = side.server.get("/metrics").splitlines()
    (frames,) = (line.split()[-1] for line in lines if line.endswith('_count{stage="frame"}', 0, line.rfind(" ")))
    return float(frames) / side.loader.stats.steps


def main() -> None:
    corpus("dictionary")
    logging.getLogger("headrace").setLevel(logging.ERROR)
    with contextlib.ExitStack() as cleanup:

        def side(**options) -> Side:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            return Side(cleanup.enter_context(Server(folder, "--data-root", DATA, **options)), cleanup)

        on, off = side(), side(command=[sys.executable, "-c", WITHOUT_MONITOR])
        for _ in range(TURNS):
            with watched(on.server):
                on.take_turn()
            off.take_turn()
        steps = on.spent["steps"]
        parts = {
            "the server: reports, scrapes and the page": on.spent["coordinator"] - off.spent["coordinator"],
            "the feeders: counting and timing frames": steps * frames_per_step(on) * seconds_per_frame(),
            "the trainer: sending reports": on.spent["reporter"],
            "the trainer: counting and handing out steps": steps * seconds_per_step(on),
        }
    cores = on.spent["delivery"] / on.spent["wall"]
    print(f"| cost of metrics | share of delivery, which used {cores:.1f} cores |\n|---|---|")
    for name, seconds in (parts | {"**all of these**": sum(parts.values())}).items():
        print(f"| CPU time of {name} | {seconds / on.spent['delivery']:.2%} |")
    low, middle, high = statistics.quantiles([1 - one / bare for one, bare in zip(on.rates, off.rates)], n=4)
    print(f"| speed lost: the median of {TURNS} turns, and their quartiles | {middle:.1%} ({low:.1%} to {high:.1%}) |")


if __name__ == "__main__":
    main()
