"""Locks and pins in S3. Each `Cache` stands for a server."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.errors import CacheError, StaleRunError
from headrace_server.runs.pruning import prune
from headrace_server.storage.cache import Cache
from headrace_server.storage.s3.bucket import Bucket
from headrace_server.storage.s3.leases import Terms
from tests.support.s3 import Relay
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow
SHORT = Terms(renewal=0.5, lock=3, pin=3)


def server_at(url, terms=SHORT):
    cache = Cache(url)
    cache.backend = Bucket(url, terms=terms)
    return cache


def is_free(cache, key, shared=False):
    try:
        cache.lock(key, shared, wait=False).close()
    except BlockingIOError:
        return False
    return True


@pytest.fixture
def cut_off(url, relay, seaweed, monkeypatch):
    """A server that goes through `relay`. Those made after it do not."""
    cache = server_at(url)
    cache.pinned()  # it keeps the endpoint of its first request
    with Relay(seaweed) as other:
        monkeypatch.setenv("AWS_ENDPOINT_URL", other.url)
        yield cache
    relay.fault = lambda method, path: None


def test_a_lock_has_one_holder_or_many_sharers(url):
    one, other = Cache(url), Cache(url)
    with one.lock("key", shared=True):
        assert is_free(other, "key", shared=True) and not is_free(other, "key") and is_free(other, "key2")
    with one.lock("key"):
        assert not is_free(other, "key", shared=True) and not is_free(other, "key")
    assert is_free(other, "key")


def test_those_who_race_for_a_lock_never_overlap(url):
    inside, seen = [], []

    def work(shared):
        for _ in range(3):
            with Cache(url).lock("key", shared):
                inside.append(shared)
                time.sleep(0.02)
                seen.append(list(inside))
                inside.remove(shared)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [False, False, True, True]))
    assert len(seen) == 12 and all(len(own) == 1 or all(own) for own in seen)


def test_leases_expire_and_their_holder_finds_out(url, relay, cut_off):
    other = server_at(url)
    with cut_off.lock("a") as alone, cut_off.lock("b", shared=True) as shared, cut_off.pin("job", "run"):
        relay.fault = lambda method, path: "drop"
        wait_until(lambda: is_free(other, "a", shared=True) and is_free(other, "b") and not other.pinned())
        relay.fault = lambda method, path: None
        for lock in alone, shared:
            with pytest.raises(StaleRunError, match="expired"):
                lock.confirm()
        assert wait_until(lambda: other.pinned("job")) == ["run"]


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_machine_s_clock_does_not_matter(url, monkeypatch, skew):
    with Cache(url).lock("key"), Cache(url).pin("job", "run"):
        Cache(url).save_bytes("spools", "key", b"recent")
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + skew)
        assert not is_free(Cache(url), "key") and Cache(url).pinned() == ["run"]
        assert abs(Cache(url).files("spools")["key"].changed - time.time()) < 600


@pytest.mark.parametrize("silent_seconds", [0, 60], ids=["cut", "never answered"])
def test_a_prune_just_after_an_outage_waits_for_pins_to_come_back(url, relay, cut_off, silent_seconds):
    other = server_at(url, SHORT._replace(renewal=5))
    with cut_off.pin("job", "f" * 32):
        relay.fault = lambda method, path: time.sleep(silent_seconds) or "drop"
        wait_until(lambda: not other.pinned())
        threading.Timer(0.5, setattr, [relay, "fault", lambda method, path: None]).start()
        with pytest.raises(CacheError, match="live run"):  # which has no record here
            prune(other)


def test_a_gateways_404_hides_no_pin_and_no_lock_and_loses_no_write(url, relay):
    def fail_once():
        faults = iter(["unrouted"])
        relay.fault = lambda method, path: next(faults, None)

    cache = Cache(url)
    cache.pinned()
    fail_once()
    cache.save_bytes("runs", "key", b"record")
    fail_once()
    assert cache.load_bytes("runs", "key") == b"record"
    with cache.pin("job", "run"), cache.lock("key"):
        relay.fault = lambda method, path: "unrouted"
        threading.Timer(1, setattr, [relay, "fault", lambda method, path: None]).start()
        assert cache.backend.surely_pinned() == ["run"]
        relay.fault = lambda method, path: "unrouted" if method == "HEAD" else None
        assert not is_free(cache, "key", shared=True)


def test_a_lease_that_cannot_be_renewed_is_logged(url, relay, caplog):
    with server_at(url).pin("job", "run"):
        relay.fault = lambda method, path: "refuse"
        wait_until(lambda: "a prune may take" in caplog.text, 20)
        relay.fault = lambda method, path: None


def test_a_prune_that_lost_its_lock_removes_nothing_more(url, relay, cut_off):
    other = server_at(url)
    other.save_bytes("blocks", "needed", b"by a job that opens meanwhile")

    def outage_at_the_first_delete(method, path):
        if method == "POST":
            relay.fault = lambda method, path: "drop"
            return "drop"
        return None

    relay.fault = outage_at_the_first_delete
    with ThreadPoolExecutor(1) as pool:
        pruning = pool.submit(prune, cut_off)
        wait_until(lambda: relay.fault is not outage_at_the_first_delete)
        with other.lock("opening", shared=True):
            relay.fault = lambda method, path: None
            assert "cut off" in str(pruning.exception())
    assert other.has("blocks", "needed")
