"""A 64-bit integer keeps every digit on the page, in Chromium and in Firefox.

Playwright can't drive the Firefox that Debian ships, so Mozilla's own client does. Each fixture gives a function that
opens a URL, and returns the result of the body of an async function there.
"""

import json
import random
import shutil
import time
from urllib.parse import urlencode

import pytest
from marionette_driver.marionette import Marionette

from testbed.collector import Collector, free_port
from tests.support import need
from tests.web.page_data import odd

EXTREMES = {"most": 2**64 - 1, "odd": 2**53 + 1, "least": -(2**63) + 1}
FIND = """const find = async (selector) => {
    while (!document.querySelector(selector)) await new Promise((resolve) => setTimeout(resolve, 20));
    return [...document.querySelectorAll(selector)];
};"""
CELLS = "return Object.fromEntries((await find('td')).map((cell) => [cell.dataset.title, cell.innerText]));"
HOVER = """(await find(".plot > svg"))[0].dispatchEvent(new PointerEvent("pointermove", { clientX: 600 }));
    return (await find(".tip b")).map((value) => value.innerText);"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("integers")) as collector:
        up = {"seconds": 10**10, "nanos": 123_456_789}
        collector.send_tcp(odd("Wide", {"name": "w", "up": up, **EXTREMES}, int(time.time()) - 30))
        collector.settle(1)
        yield collector


@pytest.fixture
def in_chromium(page):
    def evaluate(url, script):
        page.goto(url)
        return page.wait_for_function(f"async () => {{ {FIND} {script} }}").json_value()

    return evaluate


@pytest.fixture
def in_firefox(tmp_path):
    need(path := shutil.which("firefox-esr") or shutil.which("firefox"), "Firefox")
    firefox = Marionette(bin=path, port=free_port(), headless=True, gecko_log=str(tmp_path / "firefox.log"))

    def evaluate(url, script):
        firefox.navigate(url)
        return firefox.execute_script(f"return (async () => {{ {FIND} {script} }})()", sandbox=None)

    try:
        firefox.start_session()
        yield evaluate
    finally:
        firefox.cleanup()


@pytest.mark.parametrize("driver", ["in_chromium", "in_firefox"])
def test_every_view_shows_every_digit(collector, driver, request):
    evaluate = request.getfixturevalue(driver)

    def read(script, **state):
        view = urlencode({"table": "StatTable.Wide.Wide", "last": "1h", **state}, doseq=True)
        return evaluate(f"{collector.api}/?{view}#{view}", script)  # The query makes each a new document.

    digits = {name: str(value) for name, value in EXTREMES.items()} | {"up": "10000000000.123456789"}
    for state in ({"show": "rows"}, {"show": "latest"}, {"view": "sql", "sql": "SELECT * FROM Wide"}):
        assert read(CELLS, **state).items() >= digits.items()
    tip = read(HOVER, column=[f"Wide.{name}" for name in EXTREMES], fn=["MAX", "LAST", "MIN"])
    assert tip == [f"{value:,}" for value in EXTREMES.values()]

    rng = random.Random(17)
    numbers = [rng.choice([1, -1]) * rng.getrandbits(rng.randint(45, 127)) for _ in range(300)]
    texts = ["".join(rng.choices(['"', "\\", "\0digits", ":", str(2**64)], k=5)) for _ in range(300)]
    document = json.dumps(json.dumps(texts + numbers))
    parsed = read(f"return (await import('{collector.api}/api.js')).parseExactly({document}).map(String);")
    assert parsed == texts + list(map(str, numbers))
