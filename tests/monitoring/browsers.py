"""Headless Chromium and Firefox, kept off the network."""

import contextlib
import json
import shutil

from tests.support.servers import own_port

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PREFERENCES = {
    "toolkit.telemetry.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.trr.mode": 5,
    # Whatever else it wants goes to a proxy on loopback, where nothing listens.
    "network.dns.forceResolve": "127.0.0.1",
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
}
PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}


def find_browser(name):
    return next(filter(None, map(shutil.which, PROGRAMS[name])), None)


def launch(playwright, name):
    if name == "chromium":
        return playwright.chromium.launch(executable_path=find_browser(name), args=FLAGS)
    preferences = PREFERENCES | dict.fromkeys(("network.proxy.http_port", "network.proxy.ssl_port"), own_port())
    # This channel drives a stock Firefox, by WebDriver BiDi.
    options = {"executable_path": find_browser(name), "firefox_user_prefs": preferences}
    return playwright.firefox.launch(channel="moz-firefox", **options)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, launch(playwright, "chromium") as browser:
        yield browser


def accessibility_faults(page):
    """What axe-core finds, in either theme. Playwright can switch the theme only in Chromium."""
    from axe_playwright_python.base import AXE_SCRIPT

    page.evaluate(AXE_SCRIPT)
    faults = []
    for theme in "light", "dark":
        page.emulate_media(color_scheme=theme)
        found = page.evaluate("axe.run().then((result) => JSON.stringify(result.violations))")
        faults += [(theme, own["id"], node["html"]) for own in json.loads(found) for node in own["nodes"]]
    return faults


def chart(page, title):
    return page.locator("headrace-chart", has=page.get_by_role("slider", name=title, exact=True)).first


def point_at(page, chart, share):
    """This far along the axis, with a finger on a phone. Playwright cannot touch in Firefox, which gets the mouse."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".u-over").bounding_box()
    place = box["x"] + share * box["width"], box["y"] + 50
    page.touchscreen.tap(*place) if page.can_touch else page.mouse.move(*place)


def ticks(chart, axis):
    return chart.evaluate("(own, axis) => own.plot.axes[axis]._values", "xy".index(axis))


def scrolled_to_its_end(table):
    """Whether its names are then still in view, beside at least as much room for figures."""
    table.evaluate("(own) => { own.scrollLeft = 1e4 }")
    box, name = table.bounding_box(), table.locator("tbody th").last.bounding_box()
    return abs(name["x"] - box["x"]) < 2 and name["width"] <= box["width"] / 2
