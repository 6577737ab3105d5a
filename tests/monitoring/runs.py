"""Opens a run as `plan` and `rows` do, so that a test can put its questions with a budget of its own."""

from headrace_server.core.lru import SizedLruCache
from headrace_server.core.tasks import TaskRunner
from headrace_server.runs.run import Run, RunRecord
from headrace_server.storage.cache import Cache
from tests.monitoring.support import ask


def run_of(path, *flags):
    record = Cache().load("runs", ask("plan", path, *flags)["fingerprint"], RunRecord)
    return Run(Cache(), record, SizedLruCache(2**26), TaskRunner())
