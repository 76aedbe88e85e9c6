"""A 64-bit integer keeps every digit on the page, in Chromium and in Firefox, in which all the views work.

Playwright can't drive the Firefox that Debian ships, so Mozilla's own client does. Each fixture gives a function that
returns the result of the body of an async function on the page.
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
CELLS = "return Object.fromEntries((await find('main td')).map((cell) => [cell.dataset.title, cell.innerText]));"
HOVER = """(await find(".plot > svg"))[0].dispatchEvent(new PointerEvent("pointermove", { clientX: 600 }));
    return (await find(".tip b")).map((value) => value.innerText);"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("integers")) as collector:
        up = {"seconds": 10**10, "nanos": 123_456_789}
        collector.send_tcp(odd("Wide", {"name": "w", "up": up, **EXTREMES}, int(time.time()) - 30))
        collector.send_tcp(b"\xff not protobuf", source="127.0.0.2")
        collector.settle(2)
        yield collector


@pytest.fixture
def in_chromium(page, collector):
    page.goto(collector.api)
    return lambda script: page.evaluate(f"async () => {{ {FIND} {script} }}")


@pytest.fixture
def in_firefox(tmp_path, collector):
    need(path := shutil.which("firefox-esr") or shutil.which("firefox"), "Firefox")
    firefox = Marionette(bin=path, port=free_port(), headless=True, gecko_log=str(tmp_path / "firefox.log"))

    def evaluate(script):
        return firefox.execute_script(f"return (async () => {{ {FIND} {script} }})()", sandbox=None)

    try:
        firefox.start_session()
        firefox.navigate(collector.api)
        yield evaluate
    finally:
        firefox.cleanup()


@pytest.mark.parametrize("driver", ["in_chromium", "in_firefox"])
def test_every_view_shows_every_digit(collector, driver, request):
    evaluate = request.getfixturevalue(driver)

    def read(script, **state):
        view = urlencode({"table": "StatTable.Wide.Wide", "last": "1h", **state}, doseq=True)
        return evaluate(f"location.hash = '{view}'; await new Promise((done) => onhashchange = done); {script}")

    digits = {name: str(value) for name, value in EXTREMES.items()} | {"up": "10000000000.123456789"}
    for state in ({"show": "rows"}, {"show": "latest"}, {"view": "sql", "sql": "SELECT * FROM Wide"}):
        assert read(CELLS, **state).items() >= digits.items()
    tip = read(HOVER, column=[f"Wide.{name}" for name in EXTREMES], fn=["MAX", "LAST", "MIN"])
    assert tip == [f"{value:,}" for value in EXTREMES.values()]

    assert read(CELLS, view="senders", find="127.0.0.2")["Trouble"].strip() == "1 message rejected as malformed"
    assert read(CELLS, view="senders", sender="127.0.0.1").items() >= {"Table": "Wide", "Rows": "1"}.items()
    assert read(CELLS, view="rejects").items() >= {"Sender": "127.0.0.2", "Reason": "malformed"}.items()
    assert "Data is missing: 1 message" in evaluate("return (await find('#banner'))[0].innerText;")

    rng = random.Random(17)
    numbers = [rng.choice([1, -1]) * rng.getrandbits(rng.randint(45, 127)) for _ in range(300)]
    texts = ["".join(rng.choices(['"', "\\", "\0digits", ":", str(2**64)], k=5)) for _ in range(300)]
    document = json.dumps(json.dumps(texts + numbers))
    parsed = evaluate(f"return (await import('{collector.api}/api.js')).parseExactly({document}).map(String);")
    assert parsed == texts + list(map(str, numbers))
