import contextlib
import functools

import pytest

from tests.monitoring.browsers import find_browser, launch
from tests.monitoring.simulation import SimulatedServer

SCREENS = {
    "desktop": {"viewport": {"width": 1200, "height": 900}},
    "phone": {"viewport": {"width": 390, "height": 800}, "has_touch": True},
}


@pytest.fixture
def simulated(tmp_path, caplog):
    yield SimulatedServer(tmp_path)
    assert "monitoring failed" not in [record.message for record in caplog.get_records("call")]


@pytest.fixture(scope="module")
def browsers():
    """Each is started when it is first wanted. Playwright's event loop must not outlast the module."""
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright, contextlib.ExitStack() as running:
        yield functools.cache(lambda name: running.enter_context(launch(playwright, name)))


@pytest.fixture(params=["chromium-desktop", "chromium-phone", "firefox-desktop", "firefox-phone"])
def screen(request):
    return request.param


@pytest.fixture
def page(browsers, screen):
    """Any script error, broken rule of the page's policy, or page wider than its screen fails the test."""
    name, size = screen.split("-")
    if not find_browser(name):
        pytest.skip(f"{name} is not installed; Debian has it")
    try:
        context = browsers(name).new_context(**SCREENS[size], ignore_https_errors=True)
    except Exception as error:
        if "unknown command" not in str(error):
            raise
        pytest.skip(f"this Playwright sends commands that {name} lacks; 1.60 drives Debian's Firefox")
    with context:
        page, faults = context.new_page(), []
        page.requested, page.is_phone, page.can_touch = [], size == "phone", screen == "chromium-phone"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith("data:") or page.requested.append(request.url))
        yield page
        assert faults == []
        assert page.locator("img").count() == 0
        shown, settings = page.inner_text("main"), "".join(page.locator(".setting").all_inner_texts())
        assert not any(word in shown for word in ("NaN", "undefined", "Infinity", "[object"))
        assert shown.count("null") == settings.count("null")  # in a finding's line of YAML, it removes a key
        assert page.evaluate("document.documentElement.scrollWidth") <= SCREENS[size]["viewport"]["width"]
