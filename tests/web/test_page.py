"""The page, in Chromium."""

import os
import re
import subprocess
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support import need, proto
from tests.web.browser import chromium, find_chromium
from tests.web.support import BASE, MARKUP, RATES, body, get, report

expect.set_options(timeout=30_000)
LINES = "Object.fromEntries(chart.data.map(line => [line.name, line.y]))"


@pytest.fixture(scope="module")
def browser():
    need(find_chromium(), "Chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails a test in which a script throws, breaks the page's policy, or asks another host for anything."""
    context = browser.new_context(timezone_id="Asia/Kolkata", permissions=["clipboard-read", "clipboard-write"])
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    context.close()
    assert not faults


def legend(page):
    return page.locator("#legend span")


def chart_octets(page, collector):
    page.goto(collector.api)
    page.get_by_role("button", name="octets").click()
    expect(legend(page)).to_have_count(3)


def test_from_nothing_to_a_live_chart_in_one_click(page, start):
    collector = start()
    page.goto(re.search(r"Charts and queries are at (\S+)", collector.log)[1])
    expect(page.get_by_role("heading", name="No rows yet")).to_be_visible()
    advice = page.locator("#empty pre").last.inner_text() + f" --to 127.0.0.1:{collector.port}"
    subprocess.run(["bash", "-ec", advice], cwd=collector.folder, env={"PATH": f"{collector.bin}:/bin"}, check=True)

    page.get_by_role("button", name="qps").click()
    expect(legend(page)).to_have_text(["web1"])
    assert page.evaluate(LINES) == {"web1": [3]}
    subprocess.run(
        ["bash", "-ec", advice.replace("web1", "web2")],
        cwd=collector.folder,
        env={"PATH": str(collector.bin) + ":/bin"},
    )
    expect(legend(page)).to_have_text(["web1", "web2"])


def test_a_counter_is_drawn_as_a_rate_and_markup_stays_text(page, filled):
    chart_octets(page, filled)
    assert {value for values in page.evaluate(LINES).values() for value in values} == set(RATES.values())
    expect(legend(page).first).to_have_text(MARKUP)
    newest = page.locator("#rows tbody tr").first.locator("td")
    expect(newest.nth(3)).to_have_text(MARKUP)
    expect(newest.nth(4)).to_have_text(str(BASE + filled.moments[-1] * 2000))

    page.evaluate("Plotly.Fx.hover(chart, [{curveNumber: 0, pointNumber: 5}])")
    expect(page.locator(".hovertext")).to_contain_text("<a href='/x'>a</a> &amp; it's")
    legend(page).first.click()
    expect(legend(page)).to_have_count(1)
    expect(page.locator("#terms")).to_contain_text("onerror")
    assert page.locator("main img, main a").count() == 0
    assert page.evaluate("window.hacked") is None


def test_search_split_filter_and_share(page, filled):
    page.goto(filled.api)
    page.get_by_label("Search").fill("OCT")
    expect(page.locator("#tree button")).to_have_text(["octetscounter"])
    page.locator("#tree button").click()
    page.get_by_label("Function").select_option("BITS")
    page.locator("#split").get_by_text("port").click()
    expect(page.locator("#legend button")).to_have_text(["sw148k"])

    page.get_by_label("Tag").select_option("port")
    page.get_by_label("Comparison").select_option("is not")
    page.get_by_label("Value").focus()
    expect(page.locator("#values option")).to_have_count(3)
    page.get_by_label("Value").fill(MARKUP)
    page.get_by_role("button", name="Add filter").click()
    expect(page.locator("#legend button")).to_have_text(["sw132k"])
    expect(page.locator("#rows")).not_to_contain_text("onerror")

    page.get_by_role("button", name="Copy link").click()
    other = page.context.new_page()
    other.goto(page.evaluate("navigator.clipboard.readText()"))
    expect(other.locator("#legend button")).to_have_text(["sw132k"])
    page.go_back()
    expect(page.locator("#legend button")).to_have_text(["sw148k"])


def test_zoom_and_copy_as_command(page, filled):
    chart_octets(page, filled)
    legend(page).first.click()
    expect(legend(page)).to_have_count(1)
    box = page.locator(".nsewdrag").bounding_box()
    began = time.time()
    page.mouse.move(box["x"] + box["width"] * 0.7, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.85, box["y"] + 50, steps=4)
    page.mouse.up()
    expect(page.locator("#subtitle")).to_contain_text("a point every 1 s")
    expect(page.locator("#plot")).to_have_attribute("aria-busy", "false")
    start = page.evaluate("Date.parse(new URLSearchParams(location.hash.slice(1)).get('from')) / 1000")
    assert start == pytest.approx(began - 180, abs=25)

    page.get_by_role("button", name="Copy as command").click()
    command = page.evaluate("navigator.clipboard.readText()")
    assert command.isprintable()
    env = os.environ | {"PATH": f"{filled.bin}:/bin", "TZ": "IST-5:30"}
    _, *lines = subprocess.check_output(["bash", "-c", command], env=env, text=True).splitlines()
    assert lines
    assert [line[:19] for line in lines] == [moment[:19] for moment in page.evaluate("chart.data[0].x")]
    assert all(line.endswith(" 2000.000") for line in lines)

    page.get_by_role("button", name="Zoom out").click()
    expect(page.locator("#subtitle")).to_contain_text("a point every 2 s")


def test_old_rows_are_a_click_away(page, filled):
    page.goto(filled.api)
    page.get_by_role("button", name="tm_inner_counter").click()
    page.get_by_role("button", name="Show that range").click()
    expect(legend(page)).to_have_count(2)
    expect(page.locator("#rows")).to_contain_text("1970-01-01 05:32:03.456")


def test_senders_and_rejects(page, filled):
    page.goto(filled.api)
    page.get_by_role("button", name="Senders").click()
    expect(page.locator("#status tbody tr")).to_have_text([re.compile(r"127\.0\.0\.1.* ago.*32$")])
    page.get_by_role("button", name="Rejects").click()
    expect(page.locator("#status tbody tr")).to_have_text([re.compile(r"127\.0\.0\.1malformed.*16$")])


def test_it_asks_for_the_token_and_says_when_the_collector_is_gone(page, start, tmp_path):
    (tmp_path / "token").write_text("sesame")
    collector = start(config='[api]\ntoken_file = "token"')
    collector.send_tcp(report(int(time.time())))
    page.goto(collector.api)
    for token, text in (("wrong", "That token is wrong"), ("sesame", "Click a number")):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text(text)).to_be_visible()
    collector.kill()
    expect(page.get_by_role("alert")).to_have_text("The collector does not answer.")


def test_another_sites_page_gets_nothing(page, filled, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
    before = filled.metric("pbtwist_queries_total")
    outcomes = page.evaluate(
        """([api, query]) => Promise.allSettled([
            fetch(`${api}/analytics/tables`),
            fetch(`${api}/analytics/series?table=ports&select=SUM(octets)`, {mode: "no-cors"}),
            fetch(`${api}/analytics/query`, {method: "POST", mode: "no-cors", body: JSON.stringify(query)}),
            fetch(`${api}/analytics/table/StatTable.Switch.Switch`, {method: "DELETE"}),
        ]).then(results => results.map(result => result.status))""",
        [filled.api, body("ports", "T")],
    )
    assert outcomes == ["rejected"] * 4
    assert filled.metric("pbtwist_queries_total") == before
    assert len(get(filled, "/analytics/tables")) == 4


def test_a_rate_of_what_is_not_one_counter_has_a_warning_until_the_function_changes(page, start):
    collector, now = start(), int(time.time())
    workers = proto('syntax = "proto3"; message Worker { string name = 1; uint32 pid = 2; uint64 served = 3; }')
    reports = [{"name": MARKUP, "pid": 1 + n % 2, "served": 10**6 * (n % 2) + n} for n in range(1, 21)]
    collector.send_tcp(*(workers.envelope("Worker", each, (now - 60 + n) * 10**6) for n, each in enumerate(reports)))
    collector.settle(len(reports))
    page.goto(collector.api)
    page.get_by_role("button", name="served").click()
    page.locator("#fn").select_option("RATE")
    expect(page.locator("#warnings")).to_contain_text("pid would tell them apart")
    assert page.locator("#warnings img").count() == 0
    page.locator("#fn").select_option("AVG")
    expect(page.locator("#warnings")).to_be_empty()
