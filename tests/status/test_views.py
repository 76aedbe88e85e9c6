"""The banner and the views of senders and rejects, in a real browser, against what was done to a real collector."""

import re
import time

import pytest
from playwright.sync_api import expect

from testbed.collector import wait_for
from tests.examples import EXAMPLE, example
from tests.status import troubled as t
from tests.web.browser import cells, hurry, run, settled, visit
from tests.web.support import MARKUP, report


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with t.troubled_collector(tmp_path_factory.mktemp("troubled")) as collector:
        yield collector


@pytest.fixture(autouse=True)
def signed_in(page):
    page.add_init_script(f"sessionStorage.token = '{t.READING}'")


def seconds_ago(text):
    count, unit = re.match(r"(\d+) (s|min) ago", text).groups()
    return int(count) * (60 if unit == "min" else 1)


def test_the_banner_names_the_largest_losses_and_unfolds_to_all_with_what_to_do(collector, page):
    visit(page, collector)
    summary = page.locator("#banner summary")
    expect(summary).to_contain_text(f"{collector.drops} datagrams dropped by the kernel on port {collector.small_port}")
    expect(summary).to_contain_text("151 messages rejected as unknown_type; and 6 more")
    expect(page.locator("#banner")).to_contain_text("The collector reports 1 problem")
    summary.click()
    rows = {row["What"]: row for row in cells(page, "#banner")}
    assert len(rows) == 8
    assert "allow" in rows["1 connection refused as not_allowed"]["What to do"]
    assert rows["6 messages missing between sequence numbers"]["Last from"] == t.GAPPY
    page.locator("#banner").get_by_role("link", name=t.NEWER).click()
    expect(page.locator("main")).to_contain_text("field numbers 9, 10")


def test_senders_are_listed_worst_first_by_the_collectors_clock(collector, page):
    heard = t.status(collector, f"/senders/{t.HEALTHY}")["last_seen"] / 1e6
    least = wait_for(lambda: int(time.time() - heard), "a second to have passed")
    page.clock.set_system_time(time.time() - 1200)
    visit(page, collector, view="senders")
    rows = {row["Sender"]: row for row in cells(page, "main")}
    assert [row["State"] for row in rows.values()] == ["Losing data"] * 6 + ["Warning"] * 2 + ["OK"] * 2
    assert (rows[t.FLOODING]["Messages"], rows[t.FLOODING]["Trouble"]) == (
        "151",
        "150 messages rejected as unknown_type",
    )
    assert rows[t.BARRED]["Last message"] == "none taken in"
    assert rows[t.SLOW_CLOCK]["Trouble"] == "rows are dated 3 h before their arrival"
    assert rows["localhost"]["Trouble"] == f"gNMI {collector.dead_target}: failed"
    assert min(least, 120) <= seconds_ago(rows[t.HEALTHY]["Last message"]) <= time.time() - heard


def test_a_search_leads_to_a_sender_and_its_table_to_rows_that_are_dated_hours_ago(collector, page):
    visit(page, collector, view="senders")
    page.get_by_label("Find an address").fill(f" {t.SLOW_CLOCK} ")
    page.keyboard.press("Enter")
    expect(page.locator("main tbody tr")).to_have_count(1)
    page.get_by_role("link", name=t.SLOW_CLOCK).click()
    expect(page.locator("main .warning")).to_contain_text("dated 3 h before their arrival")
    assert [(row["Table"], row["Rows"]) for row in cells(page, "main")] == [("Switch", "1"), ("Switch.ports", "3")]
    page.get_by_role("link", name="Switch.ports").click()
    expect(page.locator("#result tbody tr")).to_have_count(3)
    visit(page, collector, view="senders", sender="10.1.2.3")
    expect(page.locator("main .error")).to_contain_text("Nothing is known of 10.1.2.3")


def test_a_gnmi_target_shows_its_subscription(collector, page):
    for address, state in (("127.0.0.1", "streaming"), ("localhost", "failed")):
        visit(page, collector, view="senders", sender=address)
        (row,) = cells(page, "section:has(> h2:text('gNMI subscriptions'))")
        assert (row["State"], row["Last error"].endswith("unreachable")) == (state, state == "failed")


def test_rejects_are_grouped_and_senders_text_stays_text(collector, page):
    visit(page, collector, view="rejects")
    rows = [(row["Sender"], row["Reason"], row["Rejects"]) for row in cells(page, "main")]
    assert (len(rows), rows[0]) == (4, (t.FLOODING, "unknown_type", "150"))
    page.locator("main tr", has_text=t.GARBLING).get_by_role("link", name="unknown_type").click()
    settled(page)
    assert page.locator("main .detail").all_inner_texts()[-1].count(repr(t.ODD_TYPE)) == 1
    assert page.locator("main img, .detail *").count() == 0
    for view in ("senders", "rejects"):
        visit(page, collector, view=view, sender=MARKUP, reason=MARKUP)
        expect(page.locator("h1")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_on_a_phone_nothing_is_squeezed_or_out_of_reach(collector, page):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, collector)
    page.locator("#banner summary").click()
    measured = "(cells) => cells.map((td) => td.getBoundingClientRect().toJSON())"
    overflowing = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth + 1).length"
    for state in ({"view": "senders"}, {"view": "rejects"}, {"view": "senders", "sender": t.GARBLING}):
        visit(page, collector, **state)
        boxes = page.locator("td:visible").evaluate_all(measured)
        assert len(boxes) > 30
        assert all(box["width"] > 280 and box["right"] <= 360 for box in boxes)
        assert page.locator("html, .scroll").evaluate_all(overflowing) == 0


def test_the_banner_comes_and_goes_with_rejects_and_with_a_backlog(start, page, tmp_path):
    collector = start()
    hurry(page)
    visit(page, collector, live="off")  # A pause must not hide a loss.
    expect(page.locator("#empty")).to_be_visible()
    assert page.locator("#banner").count() == 0
    collector.send_tcp(*[example(schema=False)] * 150)
    expect(page.locator("#banner")).to_contain_text("Data is missing: 150 messages rejected as unknown_type")
    visit(page, collector, view="rejects")
    (tmp_path / "example.proto").write_text(EXAMPLE)
    collector.reload('schemas = ["example.proto"]')
    collector.hold()
    collector.send_tcp(report(int(time.time())))
    assert run(collector, page.locator(".command code").first.inner_text()) == "Fed 150 messages in again\n"
    expect(page.locator("#banner")).to_have_text(re.compile("^The store is 151 messages behind[^:]*$"), timeout=20_000)
    expect(page.locator("main")).to_contain_text("No rejects are kept.")
    collector.release()
    expect(page.locator("#banner")).to_have_count(0)
