"""The status page in real browsers, on a desktop and on a phone."""

import contextlib
import re
import signal
import time
from concurrent.futures import Future

import pytest

from headrace_server.coordinator.registry import Lease
from headrace_server.core.settings import Settings, holder_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.core.users import User, Users, digest_of
from headrace_server.monitoring.http import HttpServer, Listener
from headrace_server.runs.requests import RunSpec
from tests.monitoring.browsers import accessibility_faults, chart, point_at, scrolled_to_its_end
from tests.monitoring.support import HOSTILE, Training
from tests.support.certificates import Authority
from tests.support.data import random_lengths, write_tokens
from tests.support.servers import Server, own_port

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow
once = pytest.mark.parametrize("screen", ["chromium-desktop"])

LONG_NAME = "llama-3-8b-instruct-sft-mixture-v12-seed3"


def serving(simulated, tokens=(), port=0, tls=None):
    return HttpServer(Listener("127.0.0.1", port), simulated.monitor, list(tokens), tls)


def signed_in(http, password):
    return http.url.replace("//", f"//anyone:{password}@")


def expect_stale(page, why):
    expect(page.locator("header")).to_contain_text(f"Stale: {why}")
    assert page.title() == f"Stale: {why} · Headrace"


def test_a_rank_that_crashes_is_missing_or_hangs_is_named_and_ranks_a_step_apart_are_not(page, simulated):
    apart, crashing, hanging = (simulated.world(2, name=name) for name in ("apart", "crashes", "hangs"))
    simulated.train(apart + crashing + hanging, 2, lambda rank, now: now + rank)
    with serving(simulated) as http:
        page.goto(http.url)
        expect(page.locator("header")).to_contain_text("3 jobs running, no findings")
        simulated.report(crashing[1], 10, leaving=True, error="ValueError")
        alone = simulated.join(simulated.open(name="alone"), 0, 2)
        for _ in range(30):
            simulated.train([crashing[0], alone, *hanging], 1, lambda rank, now: 10 - rank)
            simulated.train(apart, 1, lambda rank, now: now + rank)
        expect(page.locator(".finding .about")).to_have_text(["alone", "hangs", "crashes"])
        expect(page.locator(".finding .what")).to_contain_text(
            ["Rank 1 of 2 has not connected", "Rank 1 (10.0.0.1) has taken no batch", "raised ValueError at step 9"]
        )
        expect(page.locator("header")).to_contain_text("3 jobs need a look")
        assert page.title() == "(3) Headrace"
        expect(page.locator(".job", has_text=re.compile(r"(s|min|h|days) left")).locator("h2")).to_have_text(["apart"])


def test_a_crash_and_refusals_stay_and_count_whatever_follows(page, simulated):
    crashing, small = simulated.open(name="crashes"), simulated.open(name="small")
    simulated.report(simulated.join(crashing), 10, leaving=True, error="ValueError")
    simulated.refuse("typo")
    for number in range(9):
        simulated.report(simulated.join(small), 5000, leaving=True)
        number < 5 and simulated.refuse("retried")
    simulated.report(simulated.join(crashing), 5000, leaving=True)
    simulated.now += 890
    simulated.monitor.sample()
    with serving(simulated) as http:
        page.goto(http.url)
        expect(page.locator("header")).to_contain_text("3 jobs need a look")
        expect(page.locator(".finding .about")).to_have_text(["crashes", "retried", "typo"])
        expect(page.locator(".finding", has_text="retried")).to_contain_text("5 times")
        expect(page.locator(".ended tr:visible", has_text="crashes").locator(".pill")).to_have_text(
            ["finished", "failed"]
        )
        simulated.now += 20
        simulated.monitor.sample()
        expect(page.locator("header")).to_contain_text("No findings")


def test_updates_go_on_and_leave_selection_scrolling_pointing_and_focus_as_they_are(page, simulated):
    trainers = simulated.world(1, name=LONG_NAME)
    simulated.report(*simulated.world(1, name=LONG_NAME, seed=1), leaving=True)

    def advance():
        simulated.train(trainers, 2)
        simulated.monitor.sample()
        simulated.refuse(f"refused-at-{simulated.now}")  # so that the page above grows too
        expect(page.locator(".job .last")).to_contain_text(f"step {simulated.job()['step']} of")

    with serving(simulated) as http:
        page.goto(http.url)
        table, plot = page.locator(".ended .scroll"), chart(page, "Throughput")
        assert scrolled_to_its_end(table)
        scrolled = table.evaluate("(own) => own.scrollLeft")
        assert (scrolled > 0) == page.is_phone
        page.get_by_role("link", name="metrics").evaluate("(own) => own.focus({preventScroll: true})")
        page.evaluate("getSelection().selectAllChildren(document.querySelector('.job .head'))")
        advance()
        assert f"step {simulated.job()['step']} of" in page.evaluate("String(getSelection())")
        expect(page.get_by_role("link", name="metrics")).to_be_focused()
        point_at(page, plot, 0.5)
        expect(plot.locator(".cursor")).to_be_visible()
        simulated.refuse = lambda name: None  # or the chart would move away from the mouse
        advance()
        expect(plot.locator(".cursor")).to_be_visible()
        assert table.evaluate("(own) => own.scrollLeft") == scrolled
        plot.get_by_role("slider").press("Home")
        expect(plot.get_by_role("slider")).to_have_attribute("aria-valuenow", "0")
        page.keyboard.press("ArrowRight")
        expect(plot.get_by_role("slider")).to_have_attribute("aria-valuenow", "1")


def test_a_server_that_stops_leaves_its_jobs_stale_and_another_token_asks_to_sign_in(page, simulated, tmp_path):
    simulated.train(trainers := simulated.world(2), 2)
    port, token = own_port(), tmp_path / "token"
    token.write_text("first")
    with serving(simulated, [holder_of(token)], port) as http:
        page.goto(signed_in(http, "first"))
        simulated.monitor.stop()
        for trainer in trainers:
            simulated.monitor.trainer_left(trainer)
        expect_stale(page, "the server is stopping")
    expect_stale(page, "no answer")
    expect(page.locator(".job .head").first).to_contain_text("was running")
    assert not any(words in page.inner_text("main") for words in ("lost", "No job is running"))
    token.write_text("second")
    with serving(simulated, [holder_of(token)], port):
        expect_stale(page, "sign in again")
        expect(page.get_by_role("link", name="Sign in again")).to_have_attribute("href", f"{http.url}/")
        assert "does not answer" not in page.inner_text("main")


def test_the_page_is_accessible_in_both_themes(page, simulated):
    trainers = simulated.world(2, changes=[{"step": 100, "accumulate": 2}], lr={"schedule": "linear", "steps": 9})
    simulated.train(trainers[:1] + simulated.world(1, name="fine"), 10)
    simulated.monitor.sample()
    simulated.monitor.cache.measure()
    simulated.report(*simulated.world(1, name="crashes"), leaving=True, error="ValueError")
    with serving(simulated) as http:
        page.goto(http.url)
        expect(page.locator(".job tr", has_text="accumulate: 2")).to_contain_text("100")
        assert accessibility_faults(page) == []
    expect_stale(page, "no answer")
    assert accessibility_faults(page) == []


@pytest.mark.parametrize("screen", ["chromium-desktop", "firefox-phone"])
def test_the_page_opens_and_updates_over_tls_with_a_password(page, simulated, tmp_path):
    certificate, key = Authority(tmp_path, "authority").issue("localhost")
    (tmp_path / "token").write_text("secret")
    tls = Settings(tls_cert=certificate, tls_key=key).https()
    with serving(simulated, [holder_of(tmp_path / "token")], tls=tls) as http:
        page.goto(signed_in(http, "secret"))
        expect(page.get_by_text("No job is running")).to_be_visible()
        simulated.world(1)
        expect(page.locator(".job h2")).to_have_text("lm")
        assert page.evaluate("location.protocol") == "https:"


@pytest.mark.parametrize("screen", ["chromium-phone"])
def test_a_real_job_is_followed_through_a_restart_of_its_server(page, tmp_path):
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(1000))
    sources = {"books": {"path": path, "weight": 3}, HOSTILE: path}
    job = {"name": HOSTILE, "sources": sources, "mix": "weighted", "steps": 20_000, "batch": {"max_tokens": 256}}
    with contextlib.ExitStack() as parts:
        server = parts.enter_context(Server(tmp_path, "--feeders", 1))
        page.goto(address := f"http://127.0.0.1:{server.http_port}/")
        expect(page.locator(".feeders")).to_contain_text("feeder-")
        with Training(job, server, 2, lambda rank, step: time.sleep(0.2 if rank else 0.05)):
            expect(page.locator(".finding")).to_contain_text("Rank 1 (127.0.0.1) is")
            expect(page.locator(".job tr", has_text="books")).to_contain_text("75.0%")
            expect(page.locator(".cache")).to_contain_text(str(server.cache))
            page.reload()  # the name now arrives within the page
            assert page.locator(".job h2").text_content() == page.locator(".about").text_content() == HOSTILE
            page.evaluate(WATCH_FOR_FALSE_NEWS)
            server.process.send_signal(signal.SIGTERM)
            expect(page.locator("header")).to_contain_text("Stale")
            server.process.wait(60)
            server.start()
            expect(page.locator("header")).not_to_contain_text("Stale")
            assert page.evaluate("window.falseNews") is None
        expect(page.locator(".ended tr", has_text="onerror")).to_contain_text("stopped")
    assert set(page.requested) == {address, address + "status.json"}


WATCH_FOR_FALSE_NEWS = """() => {
  const look = () => (window.falseNews ??= document.body.innerText.match(/lost|No job is running/)?.[0]);
  new MutationObserver(look).observe(document.body, { subtree: true, childList: true, characterData: true });
}"""


@once
def test_of_many_jobs_those_in_trouble_get_the_charts(page, simulated):
    oldest, *_ = (simulated.world(2, name=f"job-{number}", steps=None, epochs="endless") for number in range(14))
    simulated.monitor.trainer_left(oldest[1])
    opening = Lease(RunSpec(oldest[0].run.opened.run.job, 1), TaskRunner(), Future())
    opening.runner.announce(HOSTILE, 3, 12)
    simulated.monitor.opening_began(opening)
    with serving(simulated) as http:
        page.goto(http.url)
        expect(page.locator(".job")).to_have_count(12)
        expect(page.locator(".job").first).to_contain_text("job-0needs a look: lost")
        expect(page.locator(".others tbody tr")).to_have_count(2)
        assert page.locator(".opening p").text_content() == f"{HOSTILE}, 3 of 12"


@once
def test_a_user_sees_their_own_jobs_and_an_admin_all_with_the_servers_figures(page, simulated):
    users = Users({digest_of(name): User(name, admin=name == "ops") for name in ("ana", "ops")})
    simulated.monitor.users.problem = "line 3 is faulty"
    simulated.monitor.counts.set("local_cache_limit_bytes", 10**9)
    simulated.monitor.sample()
    spec = RunSpec(simulated.open().opened.run.job, 1)
    for name in "ana", "bob":
        simulated.monitor.opening_began(Lease(spec, TaskRunner(), Future(), user=User(name)))
    simulated.refuse("secret", user=User("bob"))
    for viewer, jobs, verdict in (
        ("ana", ["ana/lm"], "No findings"),
        ("ops", ["ana/lm", "bob/lm"], "1 job and the server"),
    ):
        with serving(simulated, [users]) as http:
            page.goto(signed_in(http, viewer))
            expect(page.locator(".opening h2")).to_have_text(jobs)
            expect(page.locator("header")).to_contain_text(verdict)
            for only_for_admins in "Feeders", "Fullest local cache", "line 3", "bob/secret":
                expect(page.get_by_text(only_for_admins)).to_have_count(int(viewer == "ops"))
