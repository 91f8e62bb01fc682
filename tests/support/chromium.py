"""Fixtures for real Chromium. An error in the page, a breach of its policy or a request to elsewhere fails a test."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import WAIT

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SIZES = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser, request):
    """At the size of a desktop, unless the test is marked with `at_both_sizes`."""
    with opened(browser, getattr(request, "param", "desktop")) as page:
        yield page


at_both_sizes = pytest.mark.parametrize("page", SIZES, indirect=True)


@contextmanager
def opened(browser, size):
    with browser.new_context(**SIZES[size]) as context:
        page, faults = context.new_page(), []
        page.urls, page.size = [], size
        page.set_default_timeout(WAIT * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
    assert not [fault for fault in faults if not str(fault).startswith("Failed to load resource")]
    assert all(url.startswith(("file:", "data:", "http://127.0.0.1:")) for url in page.urls)


def expect(locator):
    from playwright.sync_api import expect  # Only `make test-browser` installs it.

    expect.set_options(timeout=WAIT * 1000)
    return expect(locator)


def check_layout(page, name):
    """Nothing sticks out of the window, and a phone's controls fit a finger. $TELLASK_TEST_SHOTS gets a screenshot."""
    if folder := os.environ.get("TELLASK_TEST_SHOTS"):
        page.screenshot(path=Path(folder, f"{name}-{page.size}.png"))
    faults = page.evaluate(
        """([width, least]) => [...document.querySelectorAll("body *:not(svg, svg *)")].flatMap((element) => {
          if (!element.checkVisibility()) return [];
          const box = element.getBoundingClientRect();
          const isControl = element.matches("a, button, select, textarea, summary, .check, input:not(.check *), .row");
          const isSmall = isControl && Math.min(box.width, box.height) < least - 0.5;
          return isSmall || box.right > width + 0.5 ? [element.outerHTML.slice(0, 120)] : [];
        })""",
        [page.viewport_size["width"], 44 if page.size == "phone" else 0],
    )
    assert not faults
