"""A real, headless Chromium that opens local files."""

import os
import shutil

import pytest

LAPTOP = {"width": 1280, "height": 800}
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, "--disable-gpu", "--no-first-run"])


@pytest.fixture
def visit(chromium):
    """Opens a file. The test fails on an error in the console, an alert, or a request for anything but a file."""
    context, faults = chromium.new_context(viewport=LAPTOP, offline=True), []
    page = context.new_page()
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda asked: asked.url.startswith(("file:", "data:", "blob:")) or faults.append(asked.url))

    def open_file(path):
        page.goto(path.absolute().as_uri())
        return page

    yield open_file
    context.close()
    assert faults == []
