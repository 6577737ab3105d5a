import os
import shutil
import uuid

import pytest

from headrace_server.storage.s3.client import tally
from tests.support.s3 import Relay, file_system, running_s3


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs an S3 server: put SeaweedFS's `weed` on PATH")
    with running_s3(tmp_path_factory.mktemp("s3")) as variables:
        file_system(variables).create_dir("cache")
        yield variables


@pytest.fixture
def relay(seaweed, monkeypatch):
    """Points this process at the S3 server, through a relay that can make it fail."""
    monkeypatch.setattr(tally, "_warned", {})  # a fault is logged once a minute, and an earlier test may have had it
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Relay(seaweed) as own:
        for name, value in own.variables.items():
            monkeypatch.setenv(name, value)
        yield own


@pytest.fixture
def url(relay):
    """An empty cache in S3."""
    return f"s3://cache/team a/{uuid.uuid4().hex}"
