"""The page while its store is away. This has a file to itself, as all of a file's tests wait for its Cassandra."""

import re

from playwright.sync_api import expect

from tests.web.test_page_live import WITNESS, assert_always_agreed, chart_links, switch_to_outbound


def test_no_data_is_under_the_wrong_title_while_cassandra_goes_away_and_returns(page, start, cassandra):
    collector = start(*cassandra.flags())
    chart_links(page, collector)
    page.evaluate(WITNESS)
    cassandra.kill()
    try:
        expect(page.locator("#result .error")).to_contain_text(re.compile("store is away.*What follows is from", re.S))
        expect(page.locator(".stale #legend td.mean")).to_have_text("15 kB/s")
        switch_to_outbound(page)
        expect(page.locator("#result .error")).to_contain_text("store is away")
        assert page.locator("#chart, #legend").count() == 0
    finally:
        cassandra.start()
    expect(page.locator("#legend td.mean")).to_have_text("45 kB/s", timeout=120_000)
    expect(page.locator("#result .error")).to_be_hidden()
    assert_always_agreed(page)
