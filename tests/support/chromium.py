"""Fixtures for real Chromium. An error in the page, a breach of its policy or a request to elsewhere fails a test."""

import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        page, faults = context.new_page(), []
        page.urls = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
    assert not [fault for fault in faults if not str(fault).startswith("Failed to load resource")]
    assert all(url.startswith(("file:", "data:", "http://127.0.0.1:")) for url in page.urls)
