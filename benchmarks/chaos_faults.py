"""The faults of `benchmarks.chaos`. Each is a method that returns when it is over, and several may run at once."""

import collections
import contextlib
import os
import threading
import time
from typing import ClassVar

import psutil
from pyarrow.fs import FileSelector

from headrace.errors import CacheError
from headrace_server.runs.pruning import prune
from headrace_server.storage.cache import Cache
from headrace_server.storage.s3.local import FILE_NAME
from tests.support.faults import await_feeders
from tests.support.no_shared_disk import CACHE
from tests.support.s3 import sometimes
from tests.support.servers import survivors, wait_until


class FolderFaults:
    # Faults that take long to repair are drawn less often, so that the run stays short.
    ODDS: ClassVar = {
        "kill a feeder": 30,
        "freeze a feeder": 10,
        "cut the connection": 20,
        "damage a block": 10,
        "close and resume a loader": 12,
        "kill the server": 7,
        "drain the server": 6,
        "kill a worker node": 5,
    }

    def __init__(self, cluster, server, forwarder, prefix=()):
        self.cluster, self.server, self.forwarder, self.prefix, self.trainers = cluster, server, forwarder, prefix, []
        self._processes = threading.Lock()  # a process must be there to be killed

    def strike(self, name, dice):
        time.sleep(dice.uniform(0, 0.03))
        getattr(self, name.lower().replace(" ", "_"))(dice)

    def watch(self):
        """Called all the time."""

    def summary(self):
        return ""

    def kill_a_feeder(self, dice, how=psutil.Process.kill):
        with self._processes:
            feeders = await_feeders(self.server, 1)
            linked = {link.raddr.port for link in psutil.Process().net_connections() if link.raddr}
            feeder = dice.choice([feeder for feeder, port in feeders.items() if port in linked] or list(feeders))
            with contextlib.suppress(psutil.NoSuchProcess):
                how(feeder)
            wait_until(lambda: not survivors([feeder]), 120, "a feeder's end")

    def freeze_a_feeder(self, dice):
        self.kill_a_feeder(dice, psutil.Process.suspend)

    def cut_the_connection(self, dice):
        self.forwarder.cut()

    def damage_a_block(self, dice):
        _scribble(dice.choice(sorted(self.server.cache.glob("*/blocks/*/*"))), dice)

    def close_and_resume_a_loader(self, dice):
        dice.choice(self.trainers).restart = True

    def kill_the_server(self, dice):
        with self._processes:
            self.server.kill()
            self._start_server()

    def drain_the_server(self, dice):
        with self._processes:
            self.server.stop()
            self._start_server()

    def _start_server(self):
        """It refuses to start while S3 is down, and a supervisor tries again."""
        for _ in range(5):
            with contextlib.suppress(AssertionError):
                return self.server.start()
            assert "did not answer in" in self.server.log, self.server.log
        return self.server.start()

    def kill_a_worker_node(self, dice):
        with self._processes:
            dice.choice([node for node in self.cluster.nodes[1:] if node.process.poll() is None]).kill()
            time.sleep(2)
            for _ in range(3):
                with contextlib.suppress(AssertionError):  # Ray gives a node 30 s to start, however busy the machine
                    return self.cluster.add_node(self.prefix)
                self.cluster.nodes[-1].kill()
            return self.cluster.add_node(self.prefix)


class S3Faults(FolderFaults):
    ODDS: ClassVar = {
        "kill a feeder": 7,
        "freeze a feeder": 1,
        "cut the connection": 12,
        "damage a block": 7,
        "remove a block": 3,
        "close and resume a loader": 9,
        "kill the server": 0.6,
        "drain the server": 0.5,
        "kill a worker node": 0.5,
        "S3 is down": 10,
        "S3 is down for 20 s": 0.4,
        "S3 throttles": 14,
        "S3 answers are lost": 8,
        "fill a local disk": 12,
        "damage a local cache": 11,
        "prune": 4,
    }

    def __init__(self, machines, forwarder, relay, store):
        super().__init__(machines.cluster, machines.servers[0], forwarder, machines.prefix)
        self.machines, self.relay, self.store = machines, relay, store
        self.largest, self.failed, self._failures = 0, collections.Counter(), []
        relay.fault = self._failure_of

    def _failure_of(self, method, path):
        failure = next(filter(None, (each(method, path) for each in list(self._failures))), None)
        self.failed[failure] += 1
        return failure

    def _fail(self, kind, share, seconds, dice):
        self._failures.append(failure := sometimes(kind, share, dice.random()))
        time.sleep(seconds)
        self._failures.remove(failure)

    def watch(self):
        self.largest = max([self.largest, *self.machines.local_sizes()])
        assert self.largest <= self.machines.local_bytes, "a local cache outgrew its size"

    def summary(self):
        return (
            f"Of {self.failed.total():,} requests to S3, {self.failed['drop']:,} met an outage, "
            f"{self.failed['throttle']:,} were throttled and {self.failed['lose']:,} lost their answer. "
            f"The largest local cache had {self.largest:,} of its {self.machines.local_bytes:,} bytes."
        )

    def s3_is_down(self, dice):
        self._fail("drop", 1, dice.uniform(0.2, 3), dice)

    def s3_is_down_for_20_s(self, dice):
        """Longer than a lock lasts."""
        self._fail("drop", 1, 20, dice)

    def s3_throttles(self, dice):
        self._fail("throttle", dice.uniform(0.1, 0.6), dice.uniform(1, 4), dice)

    def s3_answers_are_lost(self, dice):
        self._fail("lose", 0.2, dice.uniform(1, 4), dice)

    def _some_block(self, dice):
        blocks = FileSelector(f"{CACHE.removeprefix('s3://')}/v1/blocks", allow_not_found=True)
        found = wait_until(lambda: self.store.get_file_info(blocks), 300, "a block")
        return dice.choice(sorted(each.path for each in found))

    def damage_a_block(self, dice):
        path = self._some_block(dice)
        with contextlib.suppress(OSError):  # another fault has removed it
            with self.store.open_input_file(path) as file:
                content = bytearray(file.read())
            at = dice.randrange(len(content) - 8)
            content[at : at + 8] = dice.randbytes(8)
            with self.store.open_output_stream(path, compression=None) as file:
                file.write(content)

    def remove_a_block(self, dice):
        with contextlib.suppress(FileNotFoundError):
            self.store.delete_file(self._some_block(dice))

    def _some_local_file(self, dice):
        """One that is in use, if there is one."""
        paths = [disk / "local" / FILE_NAME for disk in self.machines.disks()]
        return dice.choice([path for path in paths if os.path.isfile(path)] or paths)  # noqa: PTH113 (never raises)

    def fill_a_local_disk(self, dice):
        """A local cache that has its room already would not notice, so it is emptied first."""
        path = self._some_local_file(dice)
        filler = path.parent.with_name(f"filler-{dice.random()}")
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            path.unlink(missing_ok=True)
            size = file.write(bytes(2 * self.machines.local_bytes))
            file.truncate(max(0, size - dice.choice([0, 10**5, 3 * 10**6])))
        time.sleep(dice.uniform(1, 4))
        with contextlib.suppress(OSError):
            filler.unlink()

    def damage_a_local_cache(self, dice):
        path = self._some_local_file(dice)
        with contextlib.suppress(OSError):  # its machine was killed, or its disk is full
            if not path.exists() or path.stat().st_size < 10**4:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(dice.randbytes(10**4))
            for within in dice.choice([100, 10**4, None]), *[None] * 20:  # its header and extents come first
                _scribble(path, dice, within)

    def prune(self, dice):
        try:
            prune(Cache(CACHE))
        except CacheError as error:
            assert "cut off" in str(error), error


def _scribble(path, dice, within=None):
    with path.open("r+b") as file:
        file.seek(dice.randrange(within or max(1, file.seek(0, os.SEEK_END) - 8)))
        file.write(dice.randbytes(8))
