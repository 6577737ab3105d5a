"""Measures the memory and the CPU time of a set of processes."""

import contextlib
import threading

import psutil


def cpu_seconds(processes) -> float:
    """With that of their children that have ended."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_of(processes) -> int:
    """Proportional set size: it counts mapped blocks of the cache, and counts shared pages once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def own_memory_of(processes) -> int:
    """Without mapped files, whose pages belong to the page cache and are the kernel's to take back."""
    return sum(info.rss - info.shared for info in (process.memory_info() for process in processes))


@contextlib.contextmanager
def sampling(measure, seconds=0.5):
    """Yields a list that fills with samples."""
    samples, stop = [], threading.Event()

    def sample():
        while not stop.wait(seconds):
            samples.append(measure())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()
        samples.append(measure())
