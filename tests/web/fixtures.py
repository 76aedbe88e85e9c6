import pytest

from testbed.collector import Collector
from tests.web.browser import chromium, watched_page
from tests.web.support import fill


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A module's tests share it, so they only read. Its rows would grow too old for the charts of a later one."""
    with Collector(tmp_path_factory.mktemp("filled")) as collector:
        collector.moments = fill(collector)
        yield collector
        assert "Traceback" not in collector.log


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser, timezone_id="Asia/Kolkata", permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page
