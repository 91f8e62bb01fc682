"""Fixtures for real Chromium. An error in the page, a breach of its policy or a request to elsewhere fails a test."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support import WAIT

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SIZES = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True},
}
POLL_MS = 250


class Chromium(ExitStack):
    """One browser, with a tab for each size. A new one for each test would cost as much as the test."""

    def __init__(self):
        from playwright.sync_api import sync_playwright

        super().__init__()
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        assert program, "these tests need chromium on PATH"
        self._browser = self.enter_context(sync_playwright()).chromium.launch(executable_path=program, args=QUIET)
        self._tabs = {}

    def _new_tab(self, size):
        page = self._browser.new_context(**SIZES[size]).new_page()
        page.urls, page.faults, page.size = [], [], size
        page.set_default_timeout(WAIT * 1000)
        page.add_init_script(f"window.tellaskPollMs = {POLL_MS}")
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda said: said.type == "error" and page.faults.append(said.text))
        page.on("request", lambda request: page.urls.append(request.url))
        return page

    @contextmanager
    def tab(self, size, *, own=False):
        """A test that adds a script, a route or a clock needs its `own`, since those cannot be taken back."""
        page = (not own and self._tabs.pop(size, None)) or self._new_tab(size)
        page.urls, page.faults = [], []
        try:
            yield page
        finally:
            if own or page.viewport_size != SIZES[size]["viewport"]:
                page.context.close()
            else:
                page.evaluate("try { localStorage.clear(); sessionStorage.clear(); } catch {}")
                page.goto("about:blank")
                self._tabs[size] = page
        assert not [fault for fault in page.faults if not str(fault).startswith("Failed to load resource")]
        assert all(url.startswith(("file:", "data:", "http://127.0.0.1:")) for url in page.urls)


_RUNNING = pytest.StashKey[Chromium]()


@pytest.fixture(scope="module")
def browser(request):
    """It stays only if the next module needs it, since Playwright's loop is in the way of `asyncio.run`."""
    stash, items = request.config.stash, request.session.items
    if _RUNNING not in stash:
        stash[_RUNNING] = Chromium()
        request.config.add_cleanup(stash[_RUNNING].close)
    yield stash[_RUNNING]
    last = max(index for index, item in enumerate(items) if item.path == request.path)
    if not any("browser" in item.fixturenames for item in items[last + 1 : last + 2]):
        stash[_RUNNING].close()
        del stash[_RUNNING]


@pytest.fixture
def page(browser, request):
    """At the size of a desktop, unless the test is marked with `at_both_sizes`."""
    with browser.tab(getattr(request, "param", "desktop")) as page:
        yield page


at_both_sizes = pytest.mark.parametrize("page", SIZES, indirect=True)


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
