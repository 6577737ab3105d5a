"""A real server with processors that are slow, that crash and that hang."""

import itertools
import json
import re

import pytest

import headrace
from tests.support.data import random_lengths, write_tokens
from tests.support.faults import digest_of, feeders_of
from tests.support.processors import BAD_LENGTH, install_processors
from tests.support.servers import Server, wait_until


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costly")
    flags = "--data-root", folder, "--feeders", "1:3", "--row-workers", 1, "--row-timeout", 2
    with Server(folder, *flags, env=install_processors(folder / "site")) as running:
        yield running


def job_of(service, process, lengths, **more):
    path = write_tokens(service.folder / f"{len(lengths)}.parquet", lengths)
    return {"sources": {"train": {"path": path, "process": process}}, "batch": {"max_rows": 8}} | more


@pytest.mark.parametrize(("process", "words"), [("crash", "crashed .signal 11"), ("hang", "did not end in 2 s")])
def test_a_processor_that_fails_names_its_row_and_the_service_goes_on(service, process, words):
    lengths, feeders = [5] * 90 + [BAD_LENGTH] + [5] * 9, feeders_of(service)
    failing = headrace.Loader(job_of(service, process, lengths), server=service.address)
    with failing, pytest.raises(headrace.DataError, match=rf"100\.parquet, row 90: .*{words}"):
        list(failing)
    with headrace.Loader(job_of(service, "shuffle", lengths), server=service.address) as loader:
        assert sum(step.rows for step in loader) == 100
    assert set(feeders) <= set(feeders_of(service))


def test_feeders_grow_while_a_trainer_waits_and_go_afterwards_with_the_same_batches(service):
    def sent():
        return [own["sent_bytes"] for own in json.loads(service.get("/status.json"))["feeders"][1:]]

    lengths, digests = random_lengths(400), []
    with headrace.Loader(job_of(service, "sleep", lengths, epochs=40), server=service.address) as loader:
        for step in loader:
            digests.append(digest_of(step))
            if step.index % 10 == 0 and len(totals := sent()) == 3 and all(totals):
                break
    assert len(digests) < len(loader)
    wait_until(lambda: len(feeders_of(service)) == 1, 120, "the idle feeders' end")
    assert len(re.findall("it is no longer needed", service.log)) >= 2
    with headrace.Loader(job_of(service, "shuffle", lengths, epochs=40), server=service.address) as loader:
        assert list(map(digest_of, itertools.islice(loader, len(digests)))) == digests
