"""Measures the memory of a set of processes."""

import contextlib
import threading

import psutil


def memory_of(processes) -> int:
    """Proportional set size: it counts mapped blocks of the cache, and counts shared pages once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def sampling(processes, seconds=0.5):
    """Yields a list that fills with samples. `processes` is called for each."""
    samples, stop = [], threading.Event()

    def sample():
        while not stop.wait(seconds):
            samples.append(memory_of(processes()))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()
        samples.append(memory_of(processes()))
