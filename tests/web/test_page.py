"""The views Explore and SQL, in Chromium, on one collector that the tests only read."""

# ruff: noqa: RUF001 (The page has these very characters.)

import csv
import json
import math
import re
import threading
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from urllib.parse import parse_qsl

import pytest
from playwright.sync_api import expect

from tests.web.browser import (
    between,
    cells,
    copied,
    figures,
    names,
    number,
    point_at,
    run,
    settled,
    state_of,
    visit,
    watched_page,
)
from tests.web.page_data import CLOCKS_GO_BACK, INGRESS, LINKS, LONG_TEXT, PORTS, QUEUES, ROUTERS, network, true_bits
from tests.web.support import MARKUP, body, get

SYSTEM = "TelemetryStream.system_id"
INTERFACE = INGRESS.replace("ingress_stats", "if_name")
SHOWN_MARKUP = json.dumps(MARKUP)  # It has a control character, so it is shown in quotes.
LOOKS = "(marks) => marks.map((mark) => [getComputedStyle(mark).stroke, getComputedStyle(mark).strokeDasharray])"


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with network(tmp_path_factory.mktemp("network")) as collector:
        yield collector
        assert "Traceback" not in collector.log


def click(page, name):
    """Click a column or a table in the tree."""
    page.locator(f"#tree button[title$='{name}']").click()
    settled(page)


def chart_links(page, collector, **state):
    visit(page, collector, "Link", "in_octets", **{"fn": "RATE", "split": "Link.name", "last": "1h"} | state)


def add_filter(page, value):
    page.get_by_label("Value", exact=True).fill(value)
    page.get_by_role("button", name="Add filter").click()
    settled(page)


def run_sql(page, text):
    page.get_by_label("SQL").fill(text)
    page.keyboard.press("Control+Enter")
    settled(page)


# Charts.


def test_inbound_and_outbound_share_a_chart_and_a_named_unit(page, collector):
    visit(page, collector, last="1h", where="name==ams1")
    click(page, "Link.in_octets")
    click(page, "Link.out_octets")
    assert [(row["Line"], row["Mean"]) for row in cells(page, "#legend")] == [
        ("in_octets", "8 kb/s"),
        ("out_octets", "24 kb/s"),
    ]
    expect(page.locator(".values text")).to_have_text(["0 b/s", *(f"{n} kb/s" for n in range(5, 30, 5))])
    point_at(page, 0.95, 0.05)
    expect(page.locator(".tip b")).to_have_text(["24,000 b/s", "8000 b/s"])

    page.get_by_role("button", name="Add speed_mbps to the chart").click()
    expect(page.locator(".plot h2")).to_have_text(["in_octets, out_octets", "speed_mbps"])
    click(page, "Link.in_octets")
    expect(names(page)).to_have_text(["out_octets", "speed_mbps"])
    click(page, "Worker.pid")
    expect(page.locator("h1")).to_have_text("Worker › pid")


def test_junos_has_inbound_and_outbound_in_two_tables(page, collector):
    visit(
        page, collector, where=["if_name==xe-0/0/2", "Source==127.0.0.2"], **between(collector.now - 900, collector.now)
    )
    click(page, ".ingress_stats.if_octets")
    click(page, ".egress_stats.if_octets")
    expect(names(page)).to_have_text(["ingress_stats › if_octets", "egress_stats › if_octets"])
    inbound = true_bits([1], [2], collector.now - 900, collector.now)
    assert figures(page, "mean") == pytest.approx([inbound, 2 * inbound], rel=0.01)
    click(page, ".ingress_stats.if_octets")
    expect(page.locator("h1")).to_have_text("egress_stats › if_octets")
    expect(page.locator(".path")).to_have_text(re.compile("egress_stats$"))
    assert figures(page, "mean") == [pytest.approx(2 * inbound, rel=0.01)]


@pytest.mark.parametrize(
    ("column", "ports", "zooms"),
    [
        (".ingress_stats.if_octets", range(len(PORTS)), ["5 min", "30 s", "10 s", "2 s", "1 s"]),
        (".bytes_received", (0, 1), ["5 min"]),
        (".counters.in_octets", (0, 1), ["5 min"]),
    ],
    ids=["junos", "cisco", "gnmi"],
)
def test_the_total_of_staggered_routers_is_the_true_traffic_at_every_zoom(page, collector, column, ports, zooms):
    visit(page, collector, zone="utc", **between(collector.now - 4 * 3600, collector.now + 60))
    click(page, column)
    while (chips := page.locator("#split [aria-pressed=true]")).count():
        chips.first.click()
        settled(page)

    def check(across):
        point_at(page, across)
        day, start = page.locator(".tip p").first.inner_text().split()[:2]
        at = datetime.fromisoformat(f"{day}T{start}Z").timestamp()
        truth = true_bits(range(len(ROUTERS)), ports, at, at + 1)
        assert number(page.locator(".tip b").inner_text()) == pytest.approx(truth, rel=0.01)

    for bucket in zooms:
        if bucket != zooms[0]:
            point_at(page, 0.6)
            page.mouse.down()
            point_at(page, 0.8)
            page.mouse.up()
            settled(page)
        assert page.locator("#subtitle").inner_text().endswith(f"every {bucket}")
        for across in (0.1, 0.6, 0.99):
            check(across)
        start, end = (datetime.fromisoformat(state_of(page)[name][0]).timestamp() for name in ("from", "to"))
        mean = true_bits(range(len(ROUTERS)), ports, max(start, collector.now - 3 * 3600), end)
        assert figures(page, "mean") == [pytest.approx(mean, rel=0.01)]


def test_the_legend_is_ranked_and_its_figures_are_the_commands(page, collector):
    start, end = collector.now - 3600, collector.now
    visit(page, collector, INGRESS, "if_octets", fn="BITS", split=[SYSTEM, INTERFACE], top=50, **between(start, end))
    command, field = copied(page, "Copy as command") + " --format json", "RATE(if_octets) * 8"
    points, totals = (
        list(map(json.loads, run(collector, each).splitlines())) for each in (command, command.replace("T=30 ", ""))
    )
    assert len(totals) == 50
    expect(names(page)).to_have_text([f"{row['system_id']} · {row['if_name']}" for row in totals])
    assert figures(page, "mean") == [row[field] for row in totals] == sorted(figures(page, "mean"), reverse=True)
    whole = [point for point in points if start <= point["T="] / 1e6 <= end - 30]
    lines = [
        [each[field] for each in whole if (each["system_id"], each["if_name"]) == (row["system_id"], row["if_name"])]
        for row in totals
    ]
    assert figures(page, "max") == list(map(max, lines))
    assert figures(page, "p95") == [sorted(line)[math.ceil(len(line) * 0.95) - 1] for line in lines]
    assert figures(page, "last") == [line[-1] for line in lines]
    expect(page.locator("#legend > p")).to_contain_text("top 50 by if_octets; there are more")

    assert len(set(map(tuple, page.locator("#legend .swatch path").evaluate_all(LOOKS)))) == 50
    assert not names(page).evaluate_all("(cells) => cells.some((cell) => cell.scrollWidth > cell.clientWidth)")
    names(page).nth(3).hover()
    expect(page.locator(".highlighting .line.strong")).to_have_count(1)
    page.get_by_role("button", name="Max", exact=True).click()
    page.get_by_role("button", name="Max", exact=True).click()
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Max")
    assert figures(page, "max") == sorted(map(max, lines))


def test_an_unfinished_bucket_is_marked_and_left_out_of_the_legend(page, collector):
    end = collector.now // 60 * 60 - 35
    chart_links(page, collector, fn="INCREASE", where="name==ams1", points=5, **between(end - 205, end))
    expect(page.locator("#subtitle")).to_contain_text("every 1 min")
    assert figures(page, "last") == figures(page, "mean") == [60 * LINKS["ams1"]]
    point_at(page, 0.98)
    expect(page.locator(".tip")).to_contain_text("part of a bucket")
    assert number(page.locator(".tip b").inner_text()) <= 30 * LINKS["ams1"]
    expect(page.locator(".line .faint")).to_have_count(1)


def test_the_legend_says_what_all_lines_share_and_keeps_large_numbers_short(page, collector):
    visit(page, collector, last="1h", top=5)
    click(page, f"{QUEUES}.tail_drop_packets")
    expect(page.locator("#legend > p")).to_contain_text("All these lines have queue_number = 3.")
    assert cells(page, "#legend")[0]["Mean"] == "13 packets/s"
    click(page, "Wide.huge")
    assert cells(page, "#legend")[0]["Max"] == "1e300"
    assert max(map(len, page.locator(".values text").all_text_contents())) < 10


def test_a_name_that_leaves_doubt_gets_no_unit_and_a_level_is_no_counter(page, collector):
    visit(page, collector, last="1h")
    for column, mean in (("temperature.instant", "35.5"), ("Wide.up", "90 s")):
        click(page, column)
        assert cells(page, "#legend")[0]["Mean"] == mean
    kinds = {
        ("B", True): "ifHCInOctets bytes_received tail_drop_bytes red_drop_bytes_color_0 ipv4_rx_bytes egress.bytes",
        ("B", False): "bytes_in_use bytes_in_flight rx_buffer_bytes mtu_octets peak_in_bytes memory.bytes",
        ("packets", True): "if_pkts etherStatsPkts64Octets pkts65to127_octets rx_packets_64_octets",
        ("packets", False): "packets_in_queue queue_depth_packets buffer_occupancy_pkts threshold_packets",
        ("drops", True): "in_discards rx_no_buffer_drops",
        ("errors", True): "rx_length_errors crc_errors",
        ("B/s", False): "if_1sec_octets",
        ("Mb/s", False): "speed_mbps linkMbps",
        ("ms", False): "latency_p99_ms",
        ("dBm", False): "lane_0_power_dbm",
        ("dB", False): "osnr_db",
        ("", False): "five_seconds uptimeMilliSeconds latency_micro_secs under_10_ms errors_last_30_seconds rx_Bps "
        "diskMBps rx_k_bps power_milli_watts power_0_01_dbm load_x100_percent octets_65_to_127 in_bytes_sec "
        "dropped_packets_bytes bytes_in_kb input_packets_5min rows_in_db bytes_per_packet input_data_rate",
    }
    expected = {name: list(kind) for kind, names in kinds.items() for name in names.split()}
    guess = """async (names) => {
        const { unitOf, isCounter } = await import("./units.js");
        const columns = names.map((name) => ({ name: `M.${name}`, kinds: ["uint"] }));
        return columns.map((column) => [unitOf(column), isCounter(column)]);
    }"""
    assert dict(zip(expected, page.evaluate(guess, list(expected)), strict=True)) == expected


def test_last_values_percentiles_and_a_typed_expression(page, collector):
    visit(page, collector, "Night", "minute", "minute", fn=["P95", "LAST"], split="Night.name", last="all")
    expect(names(page)).to_have_text(["minute (p95)", "minute (last)"])
    assert figures(page, "overall") == [226, 238]  # Of 0, 2, ... 238, the 114th is 226.
    expect(page.get_by_role("status").filter(has_text="not their sum")).to_contain_text("split by Source")

    chart_links(page, collector)
    suggestion = page.locator("#formulas option").first.get_attribute("value")
    for text, error in (("in_octets * 8", "needs a function"), ("RATE(in_octet)", "nearest are"), (suggestion, None)):
        page.get_by_label(re.compile("^(New e|E)xpression")).first.fill(text)
        page.keyboard.press("Enter")
        if error:
            expect(page.locator("#result .error")).to_contain_text(error)
    page.get_by_role("button", name="Remove in_octets").click()
    expect(page.locator("#legend td.mean")).to_have_text(["6.4 %", "3.2 %", "1.6 %", "0.8 %"])


def test_a_function_that_does_not_suit_its_column_has_a_warning(page, collector):
    visit(page, collector, "Worker", "served", fn="RATE", last="1h")
    expect(page.locator("#warnings")).to_contain_text("pid would tell them apart")
    page.get_by_label("Function of served").select_option("AVG")
    expect(page.locator("#warnings")).to_be_empty()
    visit(page, collector, "Link", "speed_mbps", fn="SUM", last="1h")
    expect(page.locator("#warnings")).to_contain_text("is not the total at any moment")


def test_markup_stays_text_and_a_click_on_a_line_keeps_only_that(page, collector):
    chart_links(page, collector)
    point_at(page, 0.95, 0.05)
    expect(page.locator(".tip .nearest span")).to_have_text(SHOWN_MARKUP)
    names(page).first.get_by_role("button").click()
    expect(page.locator("#legend td.mean")).to_have_text(["8 kB/s"])
    expect(page.locator("#filters .chip")).to_contain_text("onerror")
    command = copied(page, "Copy as command")
    assert command.isprintable()
    assert {json.loads(line)["name"] for line in run(collector, f"{command} -f json").splitlines()} == {MARKUP}
    assert page.locator("main img, main a[href='/x']").count() == 0
    assert page.evaluate("window.hacked") is None


def test_a_failed_query_leaves_no_old_chart_under_the_new_title(page, collector):
    chart_links(page, collector)
    page.get_by_label("Comparison").select_option("matches regex")
    add_filter(page, "ams(")
    expect(page.locator("#result .error")).to_contain_text("regular expression")
    assert page.locator("#chart, #legend").count() == 0
    page.go_back()
    expect(names(page)).to_have_count(4)


def test_a_link_that_makes_no_sense_says_so_and_keeps_its_controls(page, collector):
    for wrong in ("last=soon", "where=what", "top=x", "from=a&to=b", "fn=NO", "split=x"):
        chart_links(page, collector, **dict(parse_qsl(wrong)))
        expect(page.locator("#result .error")).to_contain_text(re.compile("makes no sense|here is no"))
        expect(page.get_by_label("Time range")).to_be_visible()


def test_the_last_value_of_a_line_that_has_stopped_has_its_time(page, collector):
    visit(page, collector, "Night", "minute", zone="utc", **between(CLOCKS_GO_BACK, CLOCKS_GO_BACK + 4 * 3600))
    expect(page.locator("#legend td.last")).to_have_text("238at 2025-10-26 02:58:00")


# Time.


def test_a_link_from_a_paused_view_gives_the_same_chart(page, collector):
    visit(page, collector, INGRESS, "if_octets", fn="BITS", split=[SYSTEM, INTERFACE], top=20, last="1h")
    page.get_by_label("Lines").select_option("10")
    page.get_by_label("Live").uncheck()
    settled(page)
    other = page.context.new_page()
    other.clock.set_fixed_time(collector.now + 86400)
    other.goto(copied(page, "Copy link"))
    expect(other.locator(".line")).to_have_count(10)
    for part in ("#subtitle", "#chart", "#legend"):
        assert other.locator(part).inner_html() == page.locator(part).inner_html()


def test_typed_times_are_one_step_and_must_be_in_order(page, collector):
    chart_links(page, collector, zone="utc", **between(CLOCKS_GO_BACK, CLOCKS_GO_BACK + 3600))
    start, end = page.get_by_label("From", exact=True), page.get_by_label("To", exact=True)
    start.fill("2025-10-27T01:00")
    end.fill("2025-10-26T05:00")
    page.keyboard.press("Enter")
    expect(page.locator("#result")).to_have_text("From must be before To.")
    end.fill("2025-10-28T05:00")
    page.go_back()
    expect(page.locator("#subtitle")).to_contain_text("2025-10-26 01:00:00 to 02:00:00 UTC")
    assert (start.input_value(), end.input_value()) == ("2025-10-26T01:00", "2025-10-26T02:00")
    page.get_by_role("button", name="Zoom out").click()
    expect(page.locator("#subtitle")).to_contain_text("00:30:00 to 02:30:00 UTC")
    page.get_by_role("button", name="Show that range").click()
    expect(names(page)).to_have_count(4)


def test_the_line_runs_on_through_the_night_that_clocks_go_back(browser, collector):
    with watched_page(browser, timezone_id="Europe/Amsterdam") as page:
        visit(page, collector, "Night", "minute", **between(CLOCKS_GO_BACK - 5400, CLOCKS_GO_BACK + 5400))
        across = [float(x) for x in re.findall(r"[ML]([\d.]+)", page.locator(".line .solid").get_attribute("d"))]
        assert len(across) > 80
        assert all(before < after for before, after in pairwise(across))
        labels = " ".join(page.locator(".times text").all_text_contents())
        assert labels == "01:30 2025-10-26 UTC+02:00 02:00 02:30 02:00 UTC+01:00 02:30 03:00 03:30"
        page.get_by_title("Switch between your time zone and UTC").click()
        expect(page.locator(".times text").first).to_have_text("23:30")


# Filters and search.


def test_a_filter_means_what_was_meant(page, collector):
    chart_links(page, collector)
    means = page.locator("#legend td.mean")
    for empty in ("", "  "):
        add_filter(page, empty)
        assert "where" not in state_of(page)
    expect(page.locator("#values option")).to_have_count(len(LINKS))
    add_filter(page, "ams1 ")
    expect(means).to_have_text(["1 kB/s"])
    add_filter(page, "fra1")
    expect(means).to_have_text(["4 kB/s", "1 kB/s"])
    page.get_by_role("button", name="name is ams1").click()
    add_filter(page, "ams*")
    expect(means).to_have_text(["4 kB/s", "2 kB/s", "1 kB/s"])
    page.get_by_label("Comparison").select_option("is not")
    add_filter(page, "*1")
    expect(means).to_have_text(["2 kB/s"])
    chart_links(page, collector, where="state==up")
    expect(page.locator("#nothing")).to_contain_text('The nearest values of state are "UP"')


def test_any_text_can_be_a_filter(page, collector):
    for n, text in ((1, ""), (3, "ams1  "), (5, 'say "x" OR text=y')):
        visit(page, collector, "Note", show="rows", last="1h", where=f"text=={text}")
        assert [row["n"] for row in cells(page, "#rows")] == [str(n)]


def test_the_tree_lists_every_table_and_search_finds_words_and_routers(page, collector):
    visit(page, collector, last="1h")
    listed = page.locator("#tree [title^=StatTable]").evaluate_all("(buttons) => buttons.map((each) => each.title)")
    assert sorted(listed) == [table["name"] for table in get(collector, "/analytics/tables")]
    expect(page.locator("#tree [title$='state.counters']")).to_have_text("interfaces › interface › state › counters")
    click(page, "StatTable.Shelf.Shelf")
    assert cells(page, "#latest")[0]["label"] == "top"

    search, leaves = page.get_by_label("Search"), page.locator("#tree [aria-pressed] span")
    search.fill("packet drops")
    expect(leaves).to_have_text(["tail_drop_packets"])
    search.fill("ingress packets")
    expect(leaves).to_have_text(["if_pkts"])
    search.fill("Core-Router-3")
    expect(page.locator("#tree .value span")).to_have_text([ROUTERS[2]] * 3)
    page.locator("#tree .value", has_text="system_id").click()
    click(page, ".ingress_stats.if_octets")
    expect(page.locator("#legend > p")).to_contain_text(f"system_id = {ROUTERS[2]}")
    for text, values in (("leaf9", ["lab-leaf9"]), ("127.0.0.4", ["127.0.0.4"] * 3)):
        search.fill(text)
        expect(page.locator("#tree .value span")).to_have_text(values)
    search.fill("zebra")
    expect(page.locator("#tree")).to_have_text("Nothing matches.")


# Tables.


def test_every_value_can_be_read_exactly(page, collector):
    visit(page, collector, "Note", show="rows", last="1h")
    for summary in page.locator("#rows summary").all():
        summary.click()
    rows = [(row["text"].strip(), row["words"], row["bins"].strip()) for row in cells(page, "#rows")]
    assert [text for text, _, _ in rows] == [LONG_TEXT, '""', "–", '"ams1  "', SHOWN_MARKUP, 'say "x" OR text=y']
    assert rows[1][1] == '["a, b", "c"]'
    assert rows[2][1:] == ('["a", "b", "c"]', str(list(range(200))))

    visit(page, collector, "Night", show="rows", last="all")
    expect(page.locator("#rows tbody tr")).to_have_count(100)
    page.locator("#rows tbody tr").last.scroll_into_view_if_needed()
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#rows tbody tr")).to_have_count(120)
    expect(page.locator("#rows tbody tr").nth(99)).to_be_in_viewport()
    assert [row["minute"] for row in cells(page, "#rows")] == [str(n) for n in range(238, -1, -2)]


def test_latest_values_have_every_series_with_its_state(page, collector):
    visit(page, collector, "Link", show="latest", last="1h", where="state==DOWN")
    (row,) = cells(page, "#latest")
    assert (row["name"], row["state"], row["in_octets"]) == ("fra1", "DOWN", str(collector.now * LINKS["fra1"]))

    visit(page, collector, INGRESS, show="latest", last="1h")
    assert [(row["system_id"], row["if_name"]) for row in cells(page, "#latest")] == [
        (router, port) for router in ROUTERS for port in PORTS
    ]
    visit(page, collector, INGRESS, show="latest", last="1h", rows=5, sort="-LAST(if_octets)")
    answer = map(json.loads, run(collector, copied(page, "Copy as command") + " -f json -n 5").splitlines())
    expect(page.locator("#latest td[data-title=if_octets]")).to_have_text(
        [str(row["LAST(if_octets)"]) for row in answer]
    )
    assert [row["if_name"] for row in cells(page, "#latest")] == PORTS[:-6:-1]


# SQL.


def test_sql_gives_errors_in_place_a_table_a_file_and_a_link(page, collector):
    visit(page, collector, view="sql")
    run_sql(page, "SELECT name,\n  max(in_octet) FROM Link")
    expect(page.locator("#result .error")).to_contain_text("in_octet")
    run_sql(page, "SELECT name, max(T) AS heard, max(in_octets) AS top FROM Link GROUP BY ALL ORDER BY top")
    expected = [(name, str(collector.now * rate)) for name, rate in LINKS.items()]
    assert [(row["name"], row["top"]) for row in cells(page, "#rows")] == [
        *expected[:3],
        (SHOWN_MARKUP, expected[3][1]),
    ]
    assert datetime.fromisoformat(cells(page, "#rows")[0]["heard"] + "+05:30").timestamp() == collector.now
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with download.value.path().open(newline="") as file:
        assert [(row["name"], row["top"]) for row in csv.DictReader(file)] == expected
    assert expected[0][1] in run(collector, copied(page, "Copy as command"))

    page.get_by_role("link", name="Chart").click()
    expect(page.locator("#bars i")).to_have_count(4)
    other = page.context.new_page()
    other.goto(copied(page, "Copy link"))
    expect(other.locator("#bars i")).to_have_count(4)
    page.get_by_label("SQL").fill("SELECT 1")
    expect(page.locator("#edited")).to_be_visible()


def test_sql_draws_lines_and_its_examples_run(page, collector):
    visit(page, collector, QUEUES, view="sql")
    for label, count in (("newest rows", 100), ("95th percentile", 20), ("The rate of", 100)):
        page.get_by_role("button", name=label).click()
        settled(page)
        expect(page.locator("#rows tbody tr")).to_have_count(count)
    page.get_by_role("link", name="Chart").click()
    run_sql(page, "SELECT T, name, rate * 8 AS in_bps FROM rates('Link', 'in_octets', '1m')")
    expect(page.locator("#legend td.mean")).to_have_text(["64 kb/s", "32 kb/s", "16 kb/s", "8 kb/s"])
    run_sql(page, "SELECT T, rate FROM rates('Link', 'in_octets', '1m')")
    expect(page.locator("#result")).to_contain_text("Select what tells them apart")


def test_sql_shows_the_start_of_an_answer_that_is_too_large(page, collector):
    visit(page, collector, view="sql", sql="SELECT range AS n, repeat('x', 1000) AS text FROM range(12000)")
    expect(page.locator("#result")).to_contain_text("this is only its start")
    assert [row["n"] for row in cells(page, "#rows")] == list(map(str, range(100)))


# Browsers.


def test_a_phone_scrolls_past_the_chart_and_nothing_is_too_wide(browser, collector):
    with watched_page(browser, viewport={"width": 375, "height": 700}, is_mobile=True, has_touch=True) as page:
        visit(page, collector, last="1h")
        click(page, ".ingress_stats.if_octets")
        expect(page.locator("#tree")).to_be_hidden()
        page.locator(".plot > svg").tap()
        expect(page.locator(".tip")).to_be_visible()
        box, before, url = page.locator(".plot > svg").bounding_box(), page.evaluate("scrollY"), page.url
        touch = partial(page.context.new_cdp_session(page).send, "Input.dispatchTouchEvent")
        for step, kind in enumerate(["touchStart", *["touchMove"] * 5]):
            touch({"type": kind, "touchPoints": [{"x": 200 + step, "y": box["y"] + 180 - 30 * step}]})
        touch({"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("(before) => scrollY > before + 50", arg=before)
        assert page.url == url
        for link in ("Chart", "Latest values", "Rows", "SQL"):
            page.get_by_role("link", name=link).dispatch_event("click")
            settled(page)
            assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_another_sites_page_gets_nothing(page, collector, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
    before, tables = collector.metric("pbtwist_queries_total"), get(collector, "/analytics/tables")
    outcomes = page.evaluate(
        """([api, query]) => Promise.allSettled([
            fetch(`${api}/analytics/tables`),
            fetch(`${api}/analytics/series?table=Link&select=SUM(in_octets)`, {mode: "no-cors"}),
            fetch(`${api}/analytics/query`, {method: "POST", mode: "no-cors", body: JSON.stringify(query)}),
            fetch(`${api}/analytics/table/StatTable.Link.Link`, {method: "DELETE"}),
        ]).then(results => results.map(result => result.status))""",
        [collector.api, body("Link", "T")],
    )
    assert outcomes == ["rejected"] * 4
    assert collector.metric("pbtwist_queries_total") == before
    assert get(collector, "/analytics/tables") == tables
