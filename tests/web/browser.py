"""A real Chromium, and what the tests of the page do in it."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlencode, urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.support import need

expect.set_options(timeout=30_000)


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium():
    need(find_chromium(), "Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-quic"])
        yield browser
        browser.close()


@contextmanager
def watched_page(browser, **options):
    """Fail if a script throws, breaks the page's policy, or asks another host for anything."""
    context = browser.new_context(**options)
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: "http://127.0.0.1:" in request.url[:22] or faults.append(request.url))
    try:
        yield page
    finally:
        context.close()
        assert not faults


def visit(page, collector, table="", *columns, **state):
    """Open a view, and wait for its answer. `table` is a path such as "Link" or "Shelf.fan"."""
    if table:
        state |= {
            "table": f"StatTable.{table.split('.')[0]}.{table}",
            "column": [f"{table}.{each}" for each in columns],
        }
    page.goto(f"{collector.api}/#{urlencode(state, doseq=True)}")
    settled(page)


def settled(page):
    """Wait for the answer. A change of the URL is drawn in a task of its own, so the first look is not at once."""
    page.evaluate("""async () => {
        const deadline = Date.now() + 30_000;
        do {
            if (Date.now() > deadline) throw new Error(`There is no answer: ${document.body.innerText}`);
            await new Promise((resolve) => setTimeout(resolve, 15));
        } while (!document.querySelector("main") || document.querySelector(".waiting"));
    }""")


def hurry(page):
    """Have the page refresh four times as often. Its time of day and its patience with the collector stay the same."""
    page.add_init_script("const elapsed = performance.now.bind(performance); performance.now = () => 4 * elapsed();")


def state_of(page):
    return parse_qs(urlsplit(page.evaluate("location.href")).fragment)


def between(start, end):
    return {name: datetime.fromtimestamp(at, UTC).isoformat() for name, at in (("from", start), ("to", end))}


def cells(page, selector):
    """Return a table's rows, each as a dict by the columns' titles."""
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "(rows) => rows.map((row) => Object.fromEntries([...row.cells].map((td) => [td.dataset.title, td.innerText])))"
    )


def names(page):
    return page.locator("#legend td.name")


def figures(page, column):
    """Return that column of the legend with every digit, as its cells' tooltips have it."""
    titles = page.locator(f"#legend td.{column} span").evaluate_all("(cells) => cells.map((cell) => cell.title)")
    return list(map(number, titles))


def number(text):
    return float(text.split()[0].replace(",", ""))


def point_at(page, across, down=0.4):
    """Move the mouse to that share of the first plot's width and height."""
    box = page.locator(".plot > svg").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * across, box["y"] + box["height"] * down)


def copied(page, button):
    page.get_by_role("button", name=button).click()
    return page.evaluate("navigator.clipboard.readText()")


def run(collector, command):
    """Run a command that the page has written, in a shell, as someone who pastes it does."""
    env = os.environ | {"PATH": f"{collector.bin}:/bin"}
    return subprocess.check_output(["bash", "-ec", command], cwd=collector.folder, env=env, text=True)
