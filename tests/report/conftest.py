import shutil

import pytest

from tests.support import require_installed, require_package


@pytest.fixture(scope="package")
def browser():
    require_package("playwright")
    require_installed(shutil.which("chromium"), "Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline_flags = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-quic",
        ]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_flags)


@pytest.fixture(scope="package")
def tab(browser):
    """One tab for all tests, since opening a tab takes longer than most of the tests."""
    return browser.new_page()


@pytest.fixture
def open_html(tab, tmp_path):
    """A function that opens a page. The test fails if the page requests another resource or logs an error."""
    errors = []

    def check_request(request):
        if not request.url.startswith(tmp_path.as_uri()):
            errors.append(request.url)

    def record_error(message):
        errors.append(str(message))

    def open_page(html, fragment=""):
        path = tmp_path / f"page{len(list(tmp_path.iterdir()))}.html"
        path.write_text(html, "utf-8")
        tab.goto(path.as_uri() + fragment)
        return tab

    listeners = {"request": check_request, "pageerror": record_error, "console": record_error}
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 800})
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert errors == []
