"""The status page and the report, in headless Chromium."""

import time
from concurrent.futures import Future

import pytest

from headrace_server.coordinator.registry import Lease
from headrace_server.core.settings import Token
from headrace_server.core.tasks import TaskRunner
from headrace_server.monitoring.http import HttpServer, Listener
from headrace_server.runs.requests import RunSpec
from tests.monitoring.browsers import chromium, find_chromium
from tests.monitoring.simulation import SimulatedServer
from tests.monitoring.support import HOSTILE, Training, ask, run_command, saved
from tests.support.byte_tokens import text_source
from tests.support.data import random_lengths, write_tokens
from tests.support.servers import Server, own_port

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_chromium(), reason="chromium is not installed; Debian has it"),
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """Any script error, broken rule of the page's policy or malformed drawing fails the test."""
    page, faults = browser.new_page(), []
    page.requested = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
    page.on("request", lambda request: page.requested.append(request.url))
    yield page
    assert page.locator("img").count() == 0
    assert not any(word in page.inner_text("main") for word in ("NaN", "undefined", "Infinity", "null"))
    page.close()
    assert faults == []


@pytest.fixture
def server(tmp_path):
    """Not the shared one, whose page quotes the refusals of whichever tests ran before."""
    with Server(tmp_path) as running:
        yield running


@pytest.fixture
def job(tmp_path):
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(1000))
    sources = {"books": {"path": path, "weight": 3}, HOSTILE: path}
    return {"name": HOSTILE, "sources": sources, "mix": "weighted", "steps": 20_000, "batch": {"max_tokens": 256}}


def fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_timeout(100)
    return page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_status_page_follows_a_job_by_itself(server, page, job):
    address = f"http://127.0.0.1:{server.http_port}/"
    page.goto(address)
    expect(page.locator(".feeders")).to_contain_text("feeder-")
    card = page.locator(".job", has_text="onerror")
    with Training(job, server, 2, lambda rank, step: time.sleep(0.2 if rank else 0.02)):
        expect(card.locator(".note", has_text="behind")).to_contain_text("Rank 1 (127.0.0.1) is")
        assert card.locator("h2").text_content() == HOSTILE
        expect(card.locator("tr", has_text="books")).to_contain_text("75.0%")
        expect(card.locator("svg[aria-label=Throughput] polyline")).to_be_visible()
        expect(page.locator(".cache")).to_contain_text(str(server.cache))
        assert page.title().startswith("(") and fits_a_phone(page)
        page.reload()  # the name now arrives within the page
        assert card.locator("h2").text_content() == HOSTILE
    expect(page.locator(".ended tr", has_text="onerror")).to_contain_text("stopped")
    assert set(page.requested) == {address, address + "status.json"}


def test_a_guarded_page_shows_many_jobs_and_outlasts_its_server(page, tmp_path):
    simulated = SimulatedServer(tmp_path)
    (tmp_path / "token").write_text("secret")
    port, guard = own_port(), (simulated.monitor, [Token.read(tmp_path / "token")], None)
    with HttpServer(Listener("127.0.0.1", port), *guard) as http:
        page.goto(http.url.replace("//", "//anyone:secret@"))
        expect(page.get_by_text("No job is running")).to_be_visible()
    expect(page.get_by_text("The server does not answer")).to_be_visible()

    oldest, *_ = (simulated.world(2, name=f"job-{number}", steps=None, epochs="endless") for number in range(14))
    simulated.monitor.trainer_left(oldest[1])
    opening = Lease(RunSpec(oldest[0].run.opened.run.job, 1), TaskRunner(), Future())
    opening.runner.announce(HOSTILE, 3, 12)
    simulated.monitor.opening_began(opening)
    with HttpServer(Listener("127.0.0.1", port), *guard):
        expect(page.locator(".job")).to_have_count(12)
        expect(page.locator(".job").first).to_contain_text("Rank 1 (10.0.0.1) lost its connection")
        expect(page.locator(".others tbody tr")).to_have_count(2)
        assert page.locator(".opening p").text_content() == f"{HOSTILE}, 3 of 12"
        expect(page.get_by_text("The server does not answer")).to_have_count(0)


def report_of(page, folder, job, *flags):
    run_command("plan", saved(folder, job), "--html", folder / "report.html", *flags)
    page.goto((folder / "report.html").as_uri())
    expect(page.locator("svg")).to_have_count(5)
    assert page.requested == [(folder / "report.html").as_uri()]


def test_the_report_is_one_file_that_plots_the_run(page, tmp_path, job):
    job |= {"steps": 400, "lr": {"schedule": "linear"}}
    report_of(page, tmp_path, job, "--buckets", 3)
    titles = [chart.get_attribute("aria-label") for chart in page.locator("svg").all()]
    assert titles == ["Batch size in tokens", "Batch size in rows", "Learning rate", "Mixture", "Row lengths"]
    assert page.locator("h1").text_content() == HOSTILE
    useful = ask("plan", saved(tmp_path, job))["useful_compute"]
    expect(page.locator(".compared").first).to_contain_text(f"{useful:.1%}")
    expect(page.locator("pre")).to_contain_text("{length: 60, rows: 4}")
    rate = page.locator("svg[aria-label='Learning rate']")
    rate.hover(position={"x": 46 + (rate.bounding_box()["width"] - 54) / 2, "y": 50})
    expect(page.locator(".tip:visible")).to_have_text("step 200factor: 0.5")
    assert fits_a_phone(page)


def test_the_report_shows_losses_and_on_request_rows_as_text_with_their_marks(page, tmp_path):
    rows = [{"ask": HOSTILE, "reply": "水車 turns"}, {"ask": "long " * 99, "reply": "no"}]
    source = text_source(tmp_path, rows, {"input_ids": {"text": ["ask", "reply"], "train_on": "last"}})
    job = {"sources": {"qa": source | {"too_long": "skip"}}, "loss": "causal", "batch": {"max_tokens": 128}}
    report_of(page, tmp_path, job, "--html-rows")
    assert page.locator("mark").all_text_contents() == ["水車 turns"]
    assert '</script><img src=x onerror="document.title=1">[bold red]\\u001b' in page.locator(".row").text_content()
    expect(page.locator("tr", has_text="skipped (too long)")).to_contain_text("497 (")
    assert fits_a_phone(page)


@pytest.mark.parametrize("keys", [{"epochs": 1}, {"epochs": "endless"}])
def test_the_report_draws_a_run_of_one_row_in_each_of_many_sources(page, tmp_path, keys):
    path = write_tokens(tmp_path / "row.parquet", [1])
    sources = {f"source-{number}": path for number in range(12)}
    report_of(
        page, tmp_path, {"sources": sources, "eval": {"v": path}, "batch": {"max_rows": 1}, "accumulate": 12} | keys
    )
    expect(page.get_by_text("5 others").first).to_be_visible()
