"""Ordinary ways in which rates go wrong, with real messages, through a real collector on each store.

Each case has a message type of its own, so that all can share one collector.
"""

import time
from typing import NamedTuple

import pytest

from testbed.collector import Collector
from tests.series.fleets import S
from tests.support import proto
from tests.web.support import body, get

START = (int(time.time()) // 3600 - 4) * 3600
KEY = " [(telemetry_options).is_key = true]"
HEAD = """syntax = "proto3";
import "google/protobuf/descriptor.proto";
message Marks { bool is_key = 1; }
extend google.protobuf.FieldOptions { Marks telemetry_options = 50000; }
"""
KEYED, UNKEYED = f"string name = 1{KEY}; uint64 n = 2;", "string name = 1; uint64 n = 2; string status = 3;"
FIELDS = {
    "Staggered": KEYED,
    "Moved": KEYED,
    "Signalled": f"{KEYED} uint32 instance = 3{KEY};",
    "Edited": UNKEYED,
    "Blinking": UNKEYED,
    "Statuses": UNKEYED,
    "Tunnels": "message Tunnel { uint32 tunnel_id = 1; uint64 n = 2; } repeated Tunnel tunnels = 1;",
    "Vlans": "message Vlan { uint32 vlan = 1; uint64 n = 2; } repeated Vlan vlans = 1;",
    "Returned": KEYED,
    "Alike": KEYED,
    "Devices": "uint32 device_id = 1; uint64 n = 2; uint32 sequence_number = 3;",
    "StatusFirst": "string oper_status = 1; uint64 n = 2; string name = 3;",
    "Lossy": KEYED,
    "Twins": KEYED,
    "Workers": f"{KEYED} uint32 pid = 3;",
    "OneLacking": KEYED,
    "TwoLacking": KEYED,
    "Wrapping": f"string name = 1{KEY}; uint32 n = 2;",
    "Hourly": KEYED,
    "Unmarked": f"{KEYED} string site = 3;",
    "Retyped": KEYED,
}
SOURCE = HEAD + "".join(f"message {name} {{ {fields} }}\n" for name, fields in FIELDS.items())
OTHER = f"""{HEAD}message Unmarked {{ string site = 3; string name = 1; uint64 n = 2; }}
message Retyped {{ string name = 1{KEY}; string n = 2; }}"""


class Report(NamedTuple):
    name: str
    seconds: int
    fields: dict
    sender: int = 1
    source: str = SOURCE


def reports():
    for router in range(4):
        for at in range(15 * router, 1200, 60):
            yield Report("Staggered", at, {"name": f"r{router}", "n": 10**6 + 100 * at}, 1 + router)
    for at in range(0, 610, 10):
        yield Report("Moved", at, {"name": "r", "n": 10**6 + 100 * at}, 1 + (at > 310))
        yield Report("Returned", at, {"name": "r", "n": 10**6 + 100 * at}, 1 + (200 < at < 400))
        for sender, is_cut_off in (1, 200 < at < 500), (2, 190 < at < 300 or 400 < at < 510):
            yield from [Report("Alike", at, {"name": "r", "n": 10**6 + 100 * at + sender}, sender)] * (not is_cut_off)
        yield Report("Signalled", at, {"name": "lsp", "instance": 1 + (at > 310), "n": 100 * (at % 320 + 5)})
    for step, at in enumerate(range(0, 130, 10)):
        steady = {"name": "a", "n": 10**6 + 100 * at}
        yield Report("Edited", at, steady | {"status": "old" if step < 6 else "new"})
        yield Report("Blinking", at, steady | {"status": "UP" * (step % 2)})
        yield Report("Statuses", at, {"name": "a", "status": "200", "n": 1000 + 100 * at})
        yield Report("Statuses", at + 1, {"name": "a", "status": "500", "n": 10 + at})
        for n in 1, 2:
            yield Report("Devices", at + n, {"device_id": n, "n": n * (10**6 + at), "sequence_number": 2 * step + n})
        yield Report("StatusFirst", at, steady | {"oper_status": "DOWN" if 3 < step < 9 else "UP"})
        for pair in (1, 2), (3, 4):
            yield Report("Tunnels", at, {"tunnels": [{"tunnel_id": n, "n": n * (10**6 + at)} for n in pair]})
        yield Report(
            "Vlans", at, {"vlans": [{"vlan": n, "n": n * (10**6 + at)} for n in (1, 2)[:: 1 - 2 * (step > 5)]]}
        )
        for pid, count in enumerate([10**9, 10**3]):
            yield Report("Twins", at + 5 * pid, {"name": "a", "n": count + 100 * at})
            yield Report("Workers", at + 5 * pid, {"name": "a", "pid": 70 + pid, "n": count + 100 * at})
        yield Report("OneLacking", at, {"name": "a", "n": (10**12 + 100 * at) * (step != 6)})
        yield Report("TwoLacking", at, {"name": "a", "n": (10**12 + 100 * at) * (step not in (6, 7))})
        yield Report("Wrapping", at, {"name": "a", "n": 125_000_000 * at % 2**32})
        for port, count in ("a", 10), ("b", 10**10):
            yield Report("Unmarked", at + (port == "b"), {"site": f"site {step}", "name": port, "n": count + at})
        yield Report("Retyped", at, {"name": "a", "n": 10 + at})
    for at in range(0, 7200, 60):
        yield Report("Lossy", at, {"name": "a", "n": 10**6 + 100 * at})
        if not 1200 < at <= 1800:
            yield Report("Lossy", at + 20, {"name": "b", "n": 10**6 + 100 * at}, 2)
    for hour in range(4):
        yield Report("Hourly", 3600 * hour, {"name": "a", "n": 3600 * (hour + 1)})
    yield Report("Unmarked", 125, {"site": "ams", "name": "c", "n": 5}, 9, OTHER)
    yield Report("Retyped", 125, {"name": "a", "n": "many"}, 9, OTHER)


@pytest.fixture(scope="module", params=["embedded", "cassandra"])
def collector(request, tmp_path_factory):
    flags = request.getfixturevalue("cassandra").flags() if request.param == "cassandra" else ()
    with Collector(tmp_path_factory.mktemp("rates"), *flags) as collector:
        sent = 0
        for sender in sorted({each.sender for each in reports()}):
            own = [each for each in reports() if each.sender == sender]
            envelopes = [proto(e.source).envelope(e.name, e.fields, (START + e.seconds) * S) for e in own]
            collector.send_tcp(*envelopes, source=f"127.0.0.{sender}")
            collector.settle(sent := sent + len(own), timeout=120)
        yield collector
        assert "Traceback" not in collector.log


@pytest.fixture(scope="class", params=["raw", "compacted"])
def ask(request, collector):
    if request.param == "compacted":
        collector.cli("compact").check_returncode()
        assert collector.cli("compact").stdout == "Nothing was left to compact\n"
    return lambda *query, **more: get(collector, "/analytics/query", body=body(*query, **more))


@pytest.fixture
def rates(ask):
    """Return the rate in each row of an answer that has no warnings."""

    def rates(table, *select, **more):
        answer = ask(table, *select, "RATE(n)", **more)
        assert "warnings" not in answer
        return [round(row["RATE(n)"], 6) for row in answer["value"]]

    return rates


@pytest.fixture
def increase(ask):
    return lambda table, **more: ask(table, "INCREASE(n)", **more)["value"][0]["INCREASE(n)"]


class TestBeforeAndAfterCompaction:
    def test_routers_that_report_in_turn_add_up(self, rates, collector):
        for time_field in [], ["T"], ["T=1"], ["T=15"], ["T=40"], ["T=60"], ["T=3600"]:
            assert set(rates("Staggered", *time_field)) == {400}, time_field
        chart = f"/analytics/series?table=Staggered&select=RATE(n)%20AS%20r&from={START}000&to={START + 1200}000"
        assert {round(point["r"], 6) for point in get(collector, chart)} == {400}

    @pytest.mark.parametrize("table", ["Moved", "Returned", "Signalled"])
    def test_a_series_that_takes_over_from_another_is_not_added_to_it(self, rates, table):
        for time_field in [], ["T"], ["T=7"], ["T=60"], ["T=3600"]:
            assert set(rates(table, *time_field)) == {100}, time_field

    @pytest.mark.parametrize("table", ["Edited", "Blinking", "StatusFirst"])
    def test_a_tag_that_describes_does_not_split_a_series(self, rates, increase, table):
        assert (rates(table), rates(table, "T"), increase(table)) == ([100], [100] * 12, 12_000)

    def test_a_router_that_gets_through_in_an_outage_is_not_taken_for_its_like(self, rates, increase):
        assert (set(rates("Alike", "T=60")), increase("Alike")) == ({200}, 200 * 600)

    def test_a_status_that_comes_first_leaves_no_stale_latest_value(self, ask):
        found = ask("StatusFirst", "oper_status", "LAST(n)")["value"]
        assert found == [{"oper_status": "UP", "LAST(n)": 10**6 + 12_000}]

    def test_series_that_count_side_by_side_stay_apart(self, rates):
        assert (rates("Statuses"), rates("Statuses", "status")) == ([101], [100, 1])

    def test_an_unmarked_id_tells_entries_apart(self, rates):
        assert (rates("tunnels", "tunnel_id"), rates("tunnels")) == ([1, 2, 3, 4], [10])
        assert (rates("vlans", "vlan"), rates("vlans")) == ([1, 2], [3])
        assert (rates("Devices", "device_id"), rates("Devices")) == ([1, 2], [3])

    def test_lost_reports_do_not_lower_a_total(self, rates):
        assert rates("Lossy", "T=3600") == [200, 200]
        assert set(rates("Lossy", "T=60")) == {200}

    @pytest.mark.parametrize(("table", "advice"), [("Twins", "a tag of its own"), ("Workers", "pid would tell them")])
    def test_two_processes_with_equal_tags_give_a_warning_and_no_rate(self, ask, collector, table, advice):
        answer = ask(table, "T=10", "RATE(n)")
        assert answer["value"] == []
        assert advice in answer["warnings"][0]
        assert advice in collector.cli("query", table, "--all", "--select", "RATE(n)").stderr

    @pytest.mark.parametrize(("table", "intervals"), [("OneLacking", 11), ("TwoLacking", 10)])
    def test_a_report_that_lacks_the_counter_makes_no_peak(self, rates, increase, table, intervals):
        assert (rates(table, "T"), increase(table)) == ([100] * intervals, 12_000)

    def test_a_32_bit_counter_wraps(self, rates, increase):
        assert (rates("Wrapping", "T"), increase("Wrapping")) == ([125_000_000] * 12, 15 * 10**9)

    def test_the_parts_of_a_range_add_up_to_the_whole(self, increase):
        cut = (START + 3600) * S
        assert increase("Hourly", start_time=cut + 1, end_time=cut + 7200 * S) == 7200
        assert (increase("Hourly", end_time=cut), increase("Hourly")) == (3600, 10_800)

    def test_the_schema_of_another_sender_changes_nothing(self, rates):
        assert (rates("Unmarked"), rates("Retyped")) == ([2], [1])
