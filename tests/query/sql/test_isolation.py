"""SQL runs in a child process, so a statement that asks for too much harms nothing else."""

import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import duckdb  # noqa: F401 (A test puts a damaged one on the path, which only a child should get.)
import pytest

from pbtwist.query.engine import Job, Limits
from pbtwist.query.errors import BadField, CannotStart, QueryTooLarge, TooSlow
from pbtwist.query.isolation import children
from testbed.collector import Collector, http, wait_for
from tests.query.sql.support import Asker, column, table
from tests.query.support import row

LIMITS = Limits(memory=64_000_000)
GIGABYTE = "replace(" * 2 + "repeat({}, 1000)" + ", 'x', repeat('x', 1000))" * 2
DOUBLING = "WITH c0 AS (FROM t), " + ", ".join(f"c{n + 1} AS (FROM c{n} UNION FROM c{n})" for n in range(40))
UNINTERRUPTIBLE = "SELECT levenshtein(repeat('a', 900_000), repeat('b', 900_000))"


@pytest.fixture
def ask(tmp_path):
    name = column("name", "string", tag=True, series=True)
    return Asker(tmp_path, table("t", [row(n, {name: "x", column("n"): n}) for n in (1, 2)]), limits=LIMITS)


def process_of(ask):
    with ask.child() as child:
        return child.process


def peak_memory():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("SELECT max(repeat(range::VARCHAR || repeat('x', 1000), 300)) FROM range(2048)", "query_memory"),
        ("FROM t WHERE T > to_timestamp(len(range(100_000_000)))", "query_memory"),
        (f"FROM rates('t', 'n') WHERE md5({GIGABYTE.format('name')}) > ''", "query_memory"),
        ("SELECT repeat('x', 17_000_000)", "16,000,000 bytes"),
        ("SELECT 1 AS a0, " + ", ".join(f"(a{n}, a{n}) AS a{n + 1}" for n in range(13)), "1,000,000 bytes"),
    ],
    ids=["many values", "a constant", "a condition on tags", "a row of the answer", "its types"],
)
def test_a_statement_that_asks_for_too_much_is_refused(ask, text, words):
    Path("/proc/self/clear_refs").write_text("5")  # That resets the peak.
    before = peak_memory()
    with pytest.raises(QueryTooLarge, match=words):
        ask.raw(text, "arrow")
    assert peak_memory() - before < 100_000_000
    assert ask("SELECT sum(n) AS n FROM t") == [{"n": 3}]


def test_large_values_that_fit_are_answered(ask):
    assert ask("SELECT len(repeat(name, 5_000_000)) + len(range(n)) AS n FROM t WHERE n = 2") == [{"n": 5_000_002}]
    assert ask("SELECT repeat('x', 10_000) AS x FROM range(1700)") == [{"x": "x" * 10_000}] * 1700


def test_a_chain_of_ctes_that_doubles_is_not_written_out_in_the_collector(ask):
    with pytest.raises(BadField, match="no column 'missing'"):
        ask(f"{DOUBLING} SELECT missing, * FROM c40")


def test_a_statement_that_duckdb_cannot_interrupt_is_stopped(ask):
    process, job = process_of(ask), Job()
    threading.Timer(0.2, job.stop, [TooSlow("enough")]).start()
    with pytest.raises(TooSlow):
        ask.raw(UNINTERRUPTIBLE, job=job)
    assert process.returncode == -signal.SIGKILL


def test_a_child_that_dies_fails_only_its_own_statement(ask):
    threading.Timer(0.1, process_of(ask).kill).start()
    with pytest.raises(QueryTooLarge, match="has ended, with status -9"):
        ask(UNINTERRUPTIBLE)
    (idle := process_of(ask)).kill()
    os.waitid(os.P_PID, idle.pid, os.WEXITED | os.WNOWAIT)
    assert ask("SELECT 1 AS n") == [{"n": 1}]


@pytest.mark.parametrize(
    ("broken", "words"),
    [("python", "Permission denied: .*python"), ("msgspec.py", "ImportError: damaged"), ("duckdb.py", "damaged")],
)
def test_a_child_that_cannot_start_says_why(tmp_path, monkeypatch, broken, words):
    (tmp_path / broken).write_text("raise ImportError('damaged')")
    ask = Asker(tmp_path, limits=Limits(memory=66_000_000))
    monkeypatch.syspath_prepend(tmp_path)
    if broken == "python":
        monkeypatch.setattr(sys, "executable", str(tmp_path / broken))
    with pytest.raises(CannotStart, match=words) as caught:
        ask("SELECT 1")
    assert caught.value.status == 500


def test_a_child_inherits_nothing_is_reused_and_ends_when_idle(tmp_path, monkeypatch):
    monkeypatch.setenv("PBTWIST_TOKEN", "hidden")
    monkeypatch.setattr(children, "IDLE_SECONDS", 0.25)
    ask = Asker(tmp_path, limits=Limits(memory=65_000_000))
    with socket.socket() as ours, ask.child() as child:
        ours.set_inheritable(True)
        folder = Path(f"/proc/{child.process.pid}")
        time.sleep(0.3)
        assert child.rows("SELECT 1") == [[1]]
        assert b"hidden" not in (folder / "environ").read_bytes()
        assert sum(each.readlink().name.startswith("socket:") for each in (folder / "fd").iterdir()) == 1
    assert process_of(ask) is child.process
    wait_for(lambda: not folder.exists(), "the idle child to end")


def test_a_busy_child_ends_with_a_collector_that_is_killed(tmp_path):
    def state():
        try:
            return Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return "Z"

    with Collector(tmp_path, config='[api]\nquery_memory = "64MB"') as collector:
        url = f"{collector.api}/analytics/sql"
        assert http(url, {"sql": "SELECT md5(" + GIGABYTE.format("'x'") + ")"})[0] == 403
        assert http(url, {"sql": "SELECT 1"})[0] == 200
        listed = Path(f"/proc/{collector.process.pid}").glob("task/*/children")
        (child,) = "".join(each.read_text() for each in listed).split()
        with closing(HTTPConnection("127.0.0.1", collector.api_port)) as client:
            client.request("POST", "/analytics/sql", json.dumps({"sql": UNINTERRUPTIBLE}))
            wait_for(lambda: collector.metric("pbtwist_queries_in_progress"), "the statement to begin")
            time.sleep(0.2)
            assert state() != "Z"
            collector.kill()
        wait_for(lambda: state() == "Z", "the child to end")
