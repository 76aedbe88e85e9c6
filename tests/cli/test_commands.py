"""`pbtwist query`, `tables`, `export` and `drop`."""

import csv
import io
import json
import os
import pty
import signal
import subprocess
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from pbtwist.cli.api_client import ApiClient
from pbtwist.cli.export import _writing
from pbtwist.cli.export import export as export_command
from testbed.collector import free_port
from tests.examples import example
from tests.support import proto
from tests.web.support import BASE, MARKUP, RATES, REPORTS


def run(collector, *words, **env):
    env = os.environ | {"PBTWIST_API": collector.api, "TZ": "EET-2"} | env
    return subprocess.run(
        [collector.bin / "pbtwist", *words], env=env, capture_output=True, text=True, cwd=collector.folder
    )


def on_a_terminal(collector, stream, *words):
    screen, terminal = pty.openpty()
    command, shown = [collector.bin / "pbtwist", *words, "--api", collector.api], b""
    with subprocess.Popen(command, env={"TERM": "xterm"}, **{stream: terminal}), suppress(OSError):
        os.close(terminal)
        while data := os.read(screen, 4096):
            shown += data
    os.close(screen)
    return shown


def rows(collector, *words):
    result = run(collector, "query", *words, "--format", "json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_table_is_aligned_and_in_local_time(filled):
    result = run(filled, "query", "tm_inner", "--all", "-s", "T", "tm_inner_name AS name", "AVG(tm_inner_counter)")
    assert result.stdout.splitlines() == [
        "T                                 name               AVG(tm_inner_counter)",
        "1970-01-01 02:02:03.456789+02:00  TestMessageInner1                  1.000",
        "1970-01-01 02:02:03.456789+02:00  TestMessageInner2                  2.000",
    ]


@pytest.mark.parametrize("words", ["query ports", "query ports -f CSV", "export ports -o -"])
def test_a_senders_text_can_not_drive_the_terminal(filled, words):
    shown = on_a_terminal(filled, "stdout", *words.split())
    assert b"\x1b[31m" not in shown
    assert shown.count(rb"\x1b[31m") == REPORTS


def test_parquet_is_kept_from_the_terminal(filled):
    assert on_a_terminal(filled, "stdout", "export", "ports", "-o", "-", "-f", "parquet") == b""


def test_everyday_spellings(filled):
    words = "ports", "-s", "port", "LAST(octets) - MIN(octets) AS rise", "--start-time=-10m"
    rises = [{"port": port, "rise": RATES[port] * 10 * (REPORTS - 1)} for port in ("eth0", "eth1")]
    assert rows(filled, *words, "-w", "port==eth0", "OR", "port", "=", "eth1", "Source=127.0.0.0/8") == rises
    assert rows(filled, *words, "-w", "(name|port=sw1|eth1)") == rises[1:]
    local = "--from", "1970-01-01", "--to", "1970-01-01", "-w", "T=1970-01-01 02:02<1970-01-01 02:03"
    assert rows(filled, "tm_inner", "-s", "COUNT(*)", *local) == [{"COUNT(*)": 2}]


def test_contrail_stats_command_lines_work(filled):
    address = "--analytics-api-ip", "127.0.0.1", "--analytics-api-port", str(filled.api_port), "--api", "unused"
    select = "--select", "tm_inner.tm_inner_name", "SUM(tm_inner.tm_inner_counter)"
    where = "--where", "tm_name=Test*", "tm_inner.tm_inner_status=2<5", "--sort", "tm_inner.tm_inner_name"
    times = "--start-time", "1970 Jan 01 02:02:03.000000", "--end-time", "1970-01-01T00:02:04Z"
    for table in (("--dtable", "TestMessage.tm_inner"), ("--table", "StatTable.TestMessage.TestMessage.tm_inner")):
        assert rows(filled, *address, *table, *select, *where, *times) == [
            {"tm_inner.tm_inner_name": "TestMessageInner2", "SUM(tm_inner.tm_inner_counter)": 2}
        ]


def test_json_and_csv_have_every_digit(filled):
    last = filled.moments[-1]
    words = "ports", "-s", "port,octets", "-w", f"port=={MARKUP}", "--from", str(last)
    assert rows(filled, *words) == [{"port": MARKUP, "octets": BASE + last * 2000}]
    text = run(filled, "query", *words, "-f", "csv").stdout
    assert list(csv.reader(io.StringIO(text))) == [["port", "octets"], [MARKUP, str(BASE + last * 2000)]]


def test_ranking_options(filled):
    rate = "ports", "-s", "port", "RATE(octets) AS r"
    assert [each["r"] for each in rows(filled, *rate, "--top", "2")] == [3000, 2000]
    assert [each["r"] for each in rows(filled, *rate, "--filter", "r<=2000", "--sort", "r", "-r", "-n", "1")] == [2000]
    assert len(rows(filled, "Switch.Switch", "--last", "25s", "--to", str(filled.moments[-1]))) == 3


def test_an_empty_answer_says_when_there_are_rows(filled):
    result = run(filled, "query", "tm_inner")
    assert (result.returncode, result.stdout) == (0, "")
    assert "from 1970-01-01T00:02:03Z" in result.stderr
    assert "see --last" in result.stderr


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (
            "-w name=sw1 port=ETH1",
            'meet port=ETH1, of those that meet name=sw1. The nearest values of port are "eth1", "eth0"',
        ),
        ("-w port=eth0,eth1", "join terms with OR"),
        ("-w octets<5", f"octets runs from {BASE // 10**14}"),
        ("-s port SUM(octets) --filter SUM(octets)<5", "No rows meet the filter SUM(octets)<5"),
        ("-s RATE(name)", "a rate needs two readings of name"),
        ("-s SUM(name)", "SUM(name) is empty"),
    ],
)
def test_an_empty_answer_names_its_cause(filled, words, text):
    assert text in run(filled, "query", "ports", *words.split()).stderr


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("query", "name one table"),
        ("query ports -s octts", "the nearest are:\n  Switch.ports.octets"),
        ("query ports -w port", "'port' is not a condition"),
        ("query ports --last 10", "such as 90s"),
        ("query ports --last 1h --all", "give one of"),
        ("query ports --from 01/02/2026", "YYYY-MM-DD"),
        ("query ports --api ftp://localhost", "http://HOST:PORT"),
        (f"tables --api {free_port()}", "no collector answers"),
        ("tables nonsense", "no table or column has 'nonsense'"),
        ("export ports -o rows.xls", ".parquet or .csv"),
        ("export ports -o pbtwist.toml -f csv", "give --force"),
        ("export ports -o missing/rows.csv", "can't write missing/rows.csv"),
        ("export ports -s octts -o failed.csv", "no column"),
        ("drop prots", "no table 'prots'"),
    ],
    ids=lambda value: value.rstrip("0123456789"),
)
def test_mistakes_get_a_message(filled, words, text):
    result = run(filled, *words.split())
    assert result.returncode
    assert text in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(filled.folder.glob("failed.*"))


def test_tables_shows_columns_tags_and_span(filled):
    first, last = (datetime.fromtimestamp(filled.moments[end], UTC) for end in (0, -1))
    assert run(filled, "tables", "OCTETS", TZ="UTC").stdout.splitlines() == [
        "StatTable.Switch.Switch.ports",
        f"  from {first} to {last}",
        "  a series is Source, name, port",
        "  column  type",
        "  Source  string  tag",
        "  name    string  tag",
        "  port    string  tag",
        "  octets  uint    counter",
    ]
    assert len(run(filled, "tables", "-f", "names").stdout.splitlines()) == 4


def test_export_to_parquet_with_a_progress_bar(filled, tmp_path):
    shown = on_a_terminal(filled, "stderr", "export", "ports", "-o", tmp_path / "rows.parquet")
    assert b"90/90" in shown
    table = pq.read_table(tmp_path / "rows.parquet").to_pylist()
    assert sorted((each["T"].timestamp(), each["port"], each["octets"]) for each in table) == sorted(
        (moment, port, BASE + moment * rate) for moment in filled.moments for port, rate in RATES.items()
    )


def test_an_export_of_nothing_still_has_its_columns(filled):
    result = run(filled, "export", "ports", "-s", "port", "-w", "port=none", "-o", "none.parquet")
    assert "meet port=none. The nearest values" in result.stderr
    assert pq.read_table(filled.folder / "none.parquet").to_pydict() == {"port": []}


def test_times_lengths_and_floats_are_compared_and_exported_as_such(start):
    source = """syntax = "proto3"; import "google/protobuf/duration.proto"; import "google/protobuf/timestamp.proto";
        message Call {
          string name = 1; google.protobuf.Timestamp due = 2; google.protobuf.Duration took = 3; float gain = 4; }"""
    noon, collector = 1_779_019_200, start()
    calls = [
        {"name": "a", "due": {"seconds": noon, "nanos": 1}, "took": {"nanos": 499_999_999}, "gain": -2.3},
        {"name": "b", "due": {"seconds": noon + 11 * 3600}, "took": {"seconds": 2}, "gain": 0.1},
    ]
    collector.send_tcp(*(proto(source).envelope("Call", call, 1_000_000) for call in calls))
    collector.settle(2)
    terms = {"due=2026-05-17": "a", "due=2026-05-18 01:00": "b", "took>=500ms": "b", "gain=-2.3": "a", "gain>=0.1": "b"}
    for term, name in terms.items():
        assert rows(collector, "Call", "--all", "-s", "name", "-w", term) == [{"name": name}], term
    run(collector, "export", "Call", "-w", "name=a", "-o", "calls.parquet")
    table = pq.read_table(collector.folder / "calls.parquet").select(["due", "took"])
    assert list(map(str, table.schema.types)) == ["timestamp[ns, tz=UTC]", "duration[ns]"]
    assert [each[0].value for each in table.columns] == [noon * 10**9 + 1, 499_999_999]


def test_drop_asks_first(start):
    collector = start()
    assert "pbtwist demo" in collector.cli("tables").stderr
    collector.send_tcp(example())
    collector.settle(1)
    for reply, left in (("n\n", 2), ("", 2), ("y\n", 1)):
        assert (
            "Drop StatTable.TestMessage.TestMessage.tm_inner" in collector.cli("drop", "tm_inner", input=reply).stderr
        )
        assert len(collector.cli("tables", "-f", "names").stdout.splitlines()) == left


@pytest.mark.parametrize(
    ("typed", "offered"), [("query tm_", "tm_inner"), ("query ports --select port oc", "octets"), ("drop por", "ports")]
)
def test_the_shell_completes_names(filled, typed, offered):
    words = {"COMP_WORDS": f"pbtwist {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert run(filled, _PBTWIST_COMPLETE="bash_complete", **words).stdout.split() == [f"plain,{offered}"]


@pytest.mark.parametrize("words", ["tables", "query ports", "export ports -o -", "drop ports --help"])
def test_commands_start_without_the_heavy_libraries(filled, words):
    result = run(filled, *words.split(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "click" in imported
    assert not imported & {"pyarrow", "duckdb", "twisted", "numpy", "google"}


def test_an_export_through_a_link_replaces_the_file_and_keeps_the_link(filled, tmp_path):
    (link := tmp_path / "latest.csv").symlink_to(file := tmp_path / "today.csv")
    file.write_text("old")
    file.chmod(0o600)
    run(filled, "export", "ports", "-s", "port", "-o", link, "--force")
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o600
    assert file.read_text().startswith("port\n")


def test_an_export_keeps_the_owner_and_group_of_the_file_that_it_replaces(filled, tmp_path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (file := tmp_path / "ports.csv").write_text("old")
    os.chown(file, 4001, 4002)
    file.chmod(0o640)
    run(filled, "export", "ports", "-s", "port", "-o", file, "--force")
    assert file.read_text().startswith("port\n")
    assert ((new := file.stat()).st_uid, new.st_gid, new.st_mode & 0o777) == (4001, 4002, 0o640)


def test_exports_to_one_name_that_overlap_each_leave_a_whole_file(tmp_path):
    with _writing(file := tmp_path / "ports.csv") as slow:
        slow.write(b"the slow export, which has more rows")
        slow.flush()
        with _writing(file) as quick:
            quick.write(b"the quick one")
        slow.write(b" and goes on")
        slow.flush()
        assert file.read_text() == "the quick one"
    assert file.read_text() == "the slow export, which has more rows and goes on"
    assert list(tmp_path.iterdir()) == [file]


def test_an_export_says_that_a_rate_has_left_intervals_out(start):
    """The counter is sound until some time into its second day. Then two programs report under one name."""
    collector, schema = start(), proto('syntax = "proto3"; message Worker { string name = 1; uint64 jobs = 2; }')
    readings = [(86_400 + n * 2000, n + (n % 2 * 10**6 if n > 60 else 0)) for n in range(80)]
    collector.send_tcp(*(schema.envelope("Worker", {"name": "w", "jobs": n}, at * 10**6) for at, n in readings))
    collector.settle(80)

    def export(file, *more):
        result = run(collector, "export", "Worker", "-s", "T=1h", "RATE(jobs)", "-o", file, *more)
        assert result.returncode == 0
        return result.stderr

    for file in ("all.csv", "all.parquet"):
        assert "falls too often to be one counter" in export(file)
    assert "Warning" not in export("sound.csv", "--start-time", "1970-01-02", "--end-time", "1970-01-02")


def test_an_export_succeeds_although_its_warnings_are_asked_of_another_collector(filled, start, tmp_path, monkeypatch):
    other, get = ApiClient(defaultdict(str, api=start().api)), ApiClient.get
    monkeypatch.setattr(ApiClient, "get", lambda _, path: get(other, path))  # A balancing proxy does this.
    words = ["ports", "-s", "COUNT(*)", "-o", str(tmp_path / "n.csv"), "--api", filled.api]
    handler = signal.getsignal(signal.SIGTERM)
    result = CliRunner().invoke(export_command, words)
    signal.signal(signal.SIGTERM, handler)
    assert (result.exit_code, "could not be fetched" in result.stderr) == (0, True)
    assert (tmp_path / "n.csv").read_text().startswith("COUNT(*)")
