"""Things to break a run with, and a way to tell that it came out the same."""

import contextlib
import re
import socket
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

import headrace
from tests.support.packages import install
from tests.support.servers import survivors, wait_until

FEEDERS = 2


def write_heavy_job(folder, epochs):
    """Each epoch is 24 MB on the wire, so that a few are more than a trainer prefetches with usual reads."""
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *random.integers(50, 950, 12_000)])
    ids = pa.ListArray.from_arrays(offsets, random.integers(1, 200_000, offsets[-1], dtype=np.int32))
    pq.write_table(pa.table({"input_ids": ids}), folder / "heavy.parquet", use_dictionary=False)
    return {"sources": str(folder / "heavy.parquet"), "batch": {"max_tokens": 16_384}, "epochs": epochs}


def write_short_rows(folder, rows, files, longest=40):
    """Rows like sentences, whose tokens take two bytes."""
    random = np.random.default_rng(0)
    for number in range(files):
        offsets = np.append(0, random.integers(4, longest + 1, rows // files).cumsum()).astype(np.int32)
        ids = pa.ListArray.from_arrays(offsets, random.integers(1, 50_000, offsets[-1], dtype=np.int32))
        pq.write_table(pa.table({"input_ids": ids}), Path(folder, f"{number:02}.parquet"), use_dictionary=False)


def digest_of(step):
    digest = xxhash.xxh3_64(repr((step.index, step.epoch, step.lr_factor, step.targets)).encode())
    for batch in step:
        digest.update(repr((batch.weight, batch.is_dummy, [own.shape for own in batch.values()])).encode())
        for array in batch.row_ids, *(tensor.numpy() for tensor in batch.values()):
            digest.update(array)
    return digest.hexdigest()


def undisturbed(job, rank, world_size=2):
    with headrace.Loader(job, rank=rank, world_size=world_size) as loader:
        return list(map(digest_of, loader))


def feeders_of(server):
    """The living feeders' processes, with their ports."""
    found = {}
    for pid, port in re.findall(r"feeder-\d+ is process (\d+) on .*, at port (\d+)", server.log):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if survivors([process]) and process.status() != psutil.STATUS_STOPPED:
                found[process] = int(port)
    return found


def await_feeders(server, count=FEEDERS):
    return wait_until(lambda: len(found := feeders_of(server)) >= count and found, 90, "the feeders' return")


class Forwarder:
    """A port forward on another loopback address. Behind it, as behind Docker's, the feeders' ports are closed."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.2", 0))
        self.address = f"127.0.0.2:{self._listener.getsockname()[1]}"
        self._port, self._links = port, []
        self.carried = 0
        self.cut_after = None  # a count of bytes, to cut in the middle of a frame
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._links.append(self._listener)
        self.cut()

    def cut(self):
        while self._links:
            with contextlib.suppress(OSError, IndexError), self._links.pop() as link:
                link.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                for end in near, far:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._links += [near, far]  # only now, as a cut closes them, and an error here would end the loop
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                self.carried += len(data)
                if self.cut_after is not None and self.carried > self.cut_after:
                    self.cut_after = None
                    self.cut()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


GATE = '''
import os, pathlib, time

def hold(batch):
    """The first process to come says who it is and waits for the gate. The others pass, and leave their CPUs free."""
    folder = pathlib.Path(__file__).parent
    try:
        (folder / "holder").symlink_to(str(os.getpid()))
    except FileExistsError:
        return batch
    deadline = time.monotonic() + 120
    while not (folder / "open").exists():
        if time.monotonic() > deadline:
            raise TimeoutError("the gate never opened")
        time.sleep(0.05)
    return batch
'''


class Gate:
    """An installed transform, `gate`, that holds a preparation for as long as a test wants."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.env = install(self.folder, "gate", "headrace.transforms", {"gate": "gate:hold"})
        (self.folder / "gate.py").write_text(GATE)

    @contextlib.contextmanager
    def shut(self):
        for path in [self.folder / "holder", self.folder / "open"]:
            path.unlink(missing_ok=True)
        try:
            yield
        finally:
            (self.folder / "open").touch()

    def waiting_process(self):
        wait_until((self.folder / "holder").is_symlink, 60, "a preparation")
        return psutil.Process(int((self.folder / "holder").readlink().name))


def timed(steps):
    """Each step, with the seconds that it was waited for."""
    start = time.perf_counter()
    for step in steps:
        yield step, time.perf_counter() - start
        start = time.perf_counter()
