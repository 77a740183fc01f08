import os
import shutil
from contextlib import ExitStack

import pytest
from support.browser import chromium

from rollmill.viewer import Viewer


@pytest.fixture
def serve():
    """Starts a viewer, and gives its address."""
    with ExitStack() as viewers:
        yield lambda url, **options: viewers.enter_context(Viewer(url, port=0, **options)).url


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails the test if a script raises, the security policy is broken, or a request leaves loopback."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []
