"""`python -m tests.web.screenshots` renews the pictures in docs/."""

import tempfile
from pathlib import Path

from testbed.collector import Collector
from tests.support import ROOT
from tests.web.browser import chromium, point_at, settled, visit, watched_page

PORTS = "demo.Router.ports"
STATEMENT = """SELECT T, site, sum(rate) * 8 AS in_bps
FROM rates('ports', 'in_octets', '1m')
WHERE T > now() - INTERVAL 1 HOUR
GROUP BY ALL ORDER BY ALL"""


def chart(page, collector):
    visit(page, collector, last="1h", top=5, where="port==xe-0/0/2")
    page.get_by_title(f"{PORTS}.in_octets").click()
    page.get_by_title(f"{PORTS}.out_octets").click()
    page.get_by_label("Value", exact=True).fill("ams")
    page.get_by_label("Column", exact=True).select_option("site")
    page.get_by_role("button", name="Add filter").click()
    page.get_by_label("Value", exact=True).fill("fra")
    page.get_by_role("button", name="Add filter").click()
    settled(page)
    point_at(page, 0.62)


def latest_values(page, collector):
    visit(page, collector)
    page.get_by_title(f"StatTable.demo.Router.{PORTS}", exact=True).click()
    page.locator("#latest").get_by_role("button", name="rx_power_dbm").click()
    settled(page)


def sql(page, collector):
    visit(page, collector, view="sql", sql=STATEMENT, **{"as": "chart"})
    page.get_by_role("button", name="Fold or unfold ports").click()


def main():
    with tempfile.TemporaryDirectory() as folder, Collector(Path(folder)) as collector, chromium() as browser:
        options = ("--count", 1, "--history", "1h", "--interval", "10s")
        collector.cli("demo", "--to", f"127.0.0.1:{collector.port}", *options).check_returncode()
        collector.settle(5 * 361)
        for show, scheme, name, height in (
            (chart, "light", "page", 860),
            (latest_values, "light", "page-latest", 560),
            (sql, "dark", "page-sql", 900),
        ):
            with watched_page(browser, color_scheme=scheme, viewport={"width": 1480, "height": height}) as page:
                show(page, collector)
                page.screenshot(path=ROOT / "docs" / f"{name}.png")


if __name__ == "__main__":
    main()
