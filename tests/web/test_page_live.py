"""The page while things change: rows arrive, or the collector hangs or ends."""

# ruff: noqa: RUF001 (The page has these very characters.)

import re
import signal
import time

from playwright.sync_api import expect

from tests.web.browser import hurry, names, run, settled, visit
from tests.web.page_data import links, odd

# After every change to the page, this notes its title, its controls and what its legend says.
WITNESS = """() => {
    window.seen = new Set();
    const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent).join();
    new MutationObserver(() => seen.add(["h1", ".measure b", "#legend td.mean"].map(texts).join(" | ")))
        .observe(document.body, { subtree: true, childList: true, characterData: true });
}"""
AGREEING = {
    f"Link › {name} | {name} | {mean}"
    for name, own in (("in_octets", "15 kB/s"), ("out_octets", "45 kB/s"))
    for mean in (own, "")
}


def chart_links(page, collector, **state):
    now = int(time.time())
    collector.send_tcp(*(sent := [each for back in range(20, 120, 10) for each in links(now - back)]))
    collector.settle(len(sent))
    visit(page, collector, "Link", "in_octets", fn="RATE", **state)


def switch_to_outbound(page):
    page.evaluate("location.hash = location.hash.replace('in_octets', 'out_octets')")
    expect(page.locator("h1")).to_have_text("Link › out_octets")


def assert_always_agreed(page):
    assert {"Link › out_octets | out_octets | 45 kB/s"} < set(page.evaluate("[...seen]")) <= AGREEING


def test_from_nothing_to_a_live_chart_in_one_click_on_a_slow_clock(page, start):
    collector = start()
    hurry(page)
    page.add_init_script("const real = Date.now; Date.now = () => real() - 300_000;")
    page.goto(re.search(r"Charts and queries are at (\S+)", collector.log)[1])
    expect(page.get_by_role("heading", name="No rows yet")).to_be_visible()
    run(collector, page.locator("#empty pre").last.inner_text() + f" --to 127.0.0.1:{collector.port}")
    page.get_by_role("button", name="qps").click()
    expect(page.locator("#legend td.mean")).to_have_text(["3"])
    page.get_by_role("link", name="Latest values").click()
    expect(page.locator("td[data-title='Last heard']")).to_have_text(re.compile(r"^[1-9]\d? s ago"))


def test_a_refresh_keeps_the_focus_typed_text_a_selection_and_a_click(page, start):
    collector = start()
    hurry(page)
    chart_links(page, collector, split="Link.name")

    def add_a_busier_link(name, rate):
        now = int(time.time())
        collector.send_tcp(*(odd("Link", {"name": name, "in_octets": at * rate}, at) for at in (now - 9, now - 8)))

    page.get_by_label("Value", exact=True).fill("half a na")
    fra = names(page).get_by_role("button", name="fra1")
    fra.focus()
    add_a_busier_link("lhr1", 10**5)
    expect(names(page).first).to_have_text("lhr1")
    expect(fra).to_be_focused()
    expect(page.get_by_label("Value", exact=True)).to_have_value("half a na")

    fra.hover()
    page.mouse.down()
    add_a_busier_link("nyc1", 10**6)
    while "nyc1" not in page.wait_for_event("requestfinished").response().text():
        pass
    page.wait_for_timeout(200)  # A page that drew the answer now would have moved the line from under the pointer.
    page.mouse.up()
    expect(page.locator("#filters .chip")).to_have_text("name is fra1 ×")

    settled(page)
    page.locator("#subtitle").select_text()
    expect(page.locator(".live")).to_contain_text("waits while text is selected")
    selected = page.evaluate("String(getSelection())")
    page.wait_for_timeout(2000)  # A page that went on would have refreshed by now, and the subtitle has seconds.
    assert page.evaluate("String(getSelection())") == selected != ""


def test_a_collector_that_hangs_gets_a_notice_and_the_page_recovers_in_seconds(page, start):
    collector = start()
    chart_links(page, collector)
    page.evaluate(WITNESS)
    collector.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#away")).to_contain_text("The collector does not answer. Nothing here is newer than")
    expect(page.locator(".stale #legend")).to_be_visible()
    switch_to_outbound(page)
    assert page.locator("#chart, #legend").count() == 0
    collector.process.send_signal(signal.SIGCONT)
    expect(page.locator("#legend td.mean")).to_have_text("45 kB/s")
    expect(page.locator("#away")).to_be_hidden()
    assert_always_agreed(page)


def test_it_asks_for_the_token_and_says_when_the_collector_is_gone(page, start, tmp_path):
    (tmp_path / "token").write_text("sesame")
    collector = start(config='[api]\ntoken_file = "token"')
    page.goto(collector.api)
    for token, text in (("wrong", "That token is wrong"), ("sesame", "No rows yet")):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text(text)).to_be_visible()
    collector.kill()
    expect(page.locator("#away")).to_contain_text("The collector does not answer.")
