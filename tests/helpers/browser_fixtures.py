"""Playwright fixtures for the report and the app."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def page(browser, request):
    """A page that records `response_urls`. FOVEATE_SCREENSHOTS is a directory for screenshots."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.response_urls = []
    page.on("response", lambda response: page.response_urls.append(response.url))
    yield page
    if directory := os.environ.get("FOVEATE_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{request.node.name[5:45]}.png", full_page=True)
    page.close()
