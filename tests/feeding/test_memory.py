import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace_server.core.lru import OVERDRAFT, SizedLruCache


def fill(kept, keys, made):
    for key in keys:
        kept.get(key, lambda key=key: made.append(key), lambda _: 10)


def test_the_least_recently_used_goes_when_the_budget_is_passed():
    kept, made = SizedLruCache(30, worth_keeping=0), []
    fill(kept, "abcadab", made)
    assert made == list("abcdb") and kept.bytes == 30
    kept.forget_idle(0)
    assert kept.bytes == 0


def test_what_is_not_wanted_again_stays_within_the_budget_however_costly():
    fill(kept := SizedLruCache(30, worth_keeping=1e12), range(100), [])
    assert kept.bytes == 30


def test_what_is_wanted_again_stays_past_the_budget_but_not_without_end():
    kept, made = SizedLruCache(30, worth_keeping=1e12), []
    fill(kept, [*range(10)] * 5, made)
    assert made == [*range(10), *range(7)]
    fill(kept, [*range(100)] * 2, made)
    assert kept.bytes == 30 * OVERDRAFT
    fill(kept, range(200, 600), made)
    assert kept.bytes == 30


def test_callers_share_one_making_and_a_failure_is_not_kept():
    kept, makers = SizedLruCache(100), []

    def make():
        makers.append(threading.get_ident())
        time.sleep(0.1)
        return "window"

    with pytest.raises(ZeroDivisionError):
        kept.get("key", lambda: 1 / 0, len)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: kept.get("key", make, len), range(4))) == ["window"] * 4
    assert len(makers) == 1
