import os

import pytest

from tests.support.servers import Server

# Nothing that a test starts may ask a cloud's metadata address, or report on its use.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")
for name in [name for name in os.environ if name.startswith("HEADRACE_") or name in ("RANK", "WORLD_SIZE")]:
    del os.environ[name]

SLOW_FOLDERS = {"deploy", "integrations", "server"}  # all their tests start processes or import a training framework


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        address = getattr(item, "callspec", None) and item.callspec.params.get("address")
        if item.path.parent.name in SLOW_FOLDERS or "server" in item.fixturenames or address == "server":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test's loaders in the process have a cache of their own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HEADRACE_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real `headrace serve`, shared by all tests that leave it unharmed. It may read any `tmp_path`."""
    with Server(tmp_path_factory.mktemp("server"), "--data-root", tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture(params=["in-process", "server"])
def address(request):
    """Runs a test both ways. Pass it as `server=`."""
    return request.getfixturevalue("server").address if request.param == "server" else None
