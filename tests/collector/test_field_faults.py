"""Faults that other collectors' users have met, each with the right result, on both stores.

Those that are Cassandra's alone are with its store's tests, and a slow broker is with the VES tests.
"""

import json
import socket
from itertools import count

import pytest

from testbed.collector import Collector, http, len32
from tests.support import Proto, proto, samples

SOURCE = """syntax = "proto3";
import "google/protobuf/any.proto"; import "google/protobuf/struct.proto"; import "google/protobuf/timestamp.proto";
enum S {UNKNOWN = 0; UP = 1;}
message Q {uint32 queue = 1; uint64 drops = 2;}
message M {string name = 1; uint64 n = 2; double d = 3; S state = 4; bytes addr = 5; map<string, int64> m = 6;
  oneof v {int64 i = 7; string s = 8;} repeated Q q = 9; google.protobuf.Any any = 10;
  google.protobuf.Struct st = 11; repeated uint32 bins = 12; google.protobuf.Timestamp at = 13;}
"""
PROTO2 = """syntax = "proto2"; enum S {UNKNOWN = 0; UP = 1;}
message M {optional string name = 1; optional uint64 n = 2; optional S state = 4;}"""
T0 = 1_800_000_000_000_000


class Station:
    """One collector for many tests. Each test sends from its own address, and sees only its own rows."""

    def __init__(self, collector):
        self.collector = collector
        self._addresses = (f"127.0.7.{number}" for number in count(1))
        self._sent = 0

    def next_sender(self):
        self.source = next(self._addresses)

    def send(self, *frames):
        self.collector.send_tcp(*frames, source=self.source)
        self.wait(len(frames))

    def wait(self, messages):
        self._sent += messages
        self.collector.settle(self._sent)

    def send_hex(self, *texts, source=SOURCE):
        self.send(*(proto(source).envelope("M", bytes.fromhex(text)) for text in texts))

    def ask(self, *select, table="M.M", where=(), **more):
        terms = [{"name": name, "value": value, "op": 1} for name, value in [("Source", self.source), *where]]
        return self.collector.query(table, *select, where=[terms], **more)

    def rows(self, *select, **more):
        return sorted(self.ask("UUID", *select, **more), key=lambda row: row.pop("UUID"))


@pytest.fixture(scope="module", params=["embedded", "cassandra"])
def shared(request, tmp_path_factory):
    flags = request.getfixturevalue("cassandra").flags() if request.param == "cassandra" else []
    with Collector(tmp_path_factory.mktemp("faults"), *flags, config='[types.M]\nkeys = ["q.queue"]') as collector:
        yield Station(collector)


@pytest.fixture
def station(shared):
    shared.next_sender()
    return shared


def test_values_are_exact(station):
    cases = [
        (SOURCE, "1001", {"n": 1}),
        (SOURCE, "109c82cdfdffffffffff01", {"n": 18446744073704522012}),
        (SOURCE, "19000000000000f0ff", {"d": "-Infinity"}),
        (SOURCE, "0a0161", {"name": "a", "n": 0}),
        (SOURCE, "3800", {"i": 0, "s": None}),
        (SOURCE, "38ffffffffffffffffff01", {"i": -1}),
        (SOURCE, "2007", {"state": "7"}),
        (PROTO2, "2007", {"state": "7", "n": None}),
        (SOURCE, "2a04c0a80001", {"addr": "wKgAAQ=="}),
        (SOURCE, "0a0261ae1005", {"name": "a\\xae", "n": 5}),
        (PROTO2, "0a0261ae1005", {"name": "a\\xae", "n": 5}),
        (SOURCE, "5a0a0a080a016b12031a0178", {"st": '{"k":"x"}'}),
        (SOURCE, "6a0808bffb86c2061005", {"at": "2025-06-05T15:54:39.000000005Z"}),
        (SOURCE, "6203030005", {"bins": [3, 0, 5]}),
        (SOURCE, "420178", {"s": "x", "i": None}),
    ]
    station.send(*(proto(source).envelope("M", bytes.fromhex(text)) for source, text, _ in cases))
    rows = station.rows(*{name for *_, values in cases for name in values})
    assert [{name: row.get(name) for name in case[2]} for row, case in zip(rows, cases, strict=True)] == [
        case[2] for case in cases
    ]


def test_one_nan_stops_nothing(station):
    good = [proto(SOURCE)["M"](d=d).SerializeToString().hex() for d in range(1, 101)]
    station.send_hex(*good[:50], "19000000000000f87f", *good[50:])
    assert station.ask("COUNT(M)", "AVG(d)", "MIN(d)", "MAX(d)") == [
        {"COUNT(M)": 101, "AVG(d)": 50.5, "MIN(d)": 1, "MAX(d)": 100}
    ]


def test_a_wrong_root_type_or_an_unknown_sensor_is_named(station):
    junos = Proto((samples("junos") / "ports.proto").read_text())
    station.send(
        junos.envelope("Port", (samples("junos") / "ifd_seconds.bin").read_bytes()),
        junos.envelope("TelemetryStream", (samples("junos") / "ifl_millis.bin").read_bytes()),
    )
    assert station.collector.metric("pbtwist_unknown_fields_total", type="Port", number="101") == 1
    assert station.collector.metric("pbtwist_unknown_fields_total", type="Sensors", number="7") == 1
    assert "Port has unknown fields" in station.collector.log
    assert len(station.rows("system_id", table="TelemetryStream.TelemetryStream")) == 1


def test_googles_files_may_be_left_out_but_no_others(station):
    without = Proto(SOURCE)
    del without.files.file[:-1]
    lacking = Proto(SOURCE)
    lacking.files.file[-1].dependency.append("acme/private.proto")
    station.send(without.envelope("M", b"\x10\x01"), lacking.envelope("M", b"\x10\x02"))
    assert station.rows("n") == [{"n": 1}]
    assert "imports acme/private.proto" in station.collector.cli("rejects", "--sender", station.source).stdout


def test_two_versions_of_a_type_go_on_side_by_side(station):
    old = proto('syntax = "proto3"; message V {int32 x = 1;}')
    new = proto('syntax = "proto3"; message V {double x = 1; string added = 2;}')
    station.send(old.envelope("V", {"x": 1}))
    station.next_sender()
    station.send(new.envelope("V", {"x": 0.5, "added": "a"}), old.envelope("V", {"x": 0}))
    assert station.rows("x", "added", table="V.V") == [{"x": 0.5, "added": "a"}, {"x": 0}]
    assert station.collector.query("V.V", "SUM(x)") == [{"SUM(x)": 1.5}]


def test_names_that_differ_in_case_are_separate(station):
    cased = proto(
        'syntax = "proto2"; message Foo {optional int32 rx = 1; optional int32 RX = 2;}'
        "message foo {optional int32 rx = 1;}"
    )
    station.send(cased.envelope("Foo", {"rx": 1, "RX": 2}), cased.envelope("foo", {"rx": 3}))
    assert station.rows("rx", "RX", table="Foo.Foo") == [{"rx": 1, "RX": 2}]
    assert station.rows("rx", table="foo.foo") == [{"rx": 3}]


def test_an_integer_key_is_a_tag(station):
    station.send_hex("0a01654a0210054a0408011007")
    assert station.rows("queue", "drops", table="M.M.q") == [{"queue": 0, "drops": 5}, {"queue": 1, "drops": 7}]
    assert station.rows("drops", table="M.M.q", where=[("queue", 1)]) == [{"drops": 7}]
    columns = json.loads(http(f"{station.collector.api}/analytics/table/StatTable.M.M.q/schema")[1])["columns"]
    assert [each["index"] for each in columns if each["name"] == "M.q.queue"] == [True]


def test_equal_rows_never_replace_each_other(station):
    station.send_hex("1001", "1002", "4a00" * 48)
    assert station.rows("n") == [{"n": 1}, {"n": 2}, {"n": 0}]
    assert len(station.rows(table="M.M.q")) == 48


def test_a_counter_reset_gives_no_rate(station):
    station.send(*(proto(SOURCE).envelope("M", {"n": n}, T0 + i * 10**7) for i, n in enumerate([100, 200, 10, 110])))
    rates = {row["T="] - T0: row["RATE(n)"] for row in station.ask("T=10", "RATE(n)") if "RATE(n)" in row}
    assert rates == {10**7: 10, 3 * 10**7: 10}


def test_how_a_stream_is_cut_makes_no_difference(station):
    frames = [proto(PROTO2).envelope("M", {"n": n}) for n in range(3)]
    with station.collector.connect(source=station.source) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.sendall(len32(frames[:2]))
        for byte in len32(frames[2:]):
            sock.sendall(bytes([byte]))
    station.wait(3)
    assert station.rows("n") == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_a_bad_message_is_tried_once(station):
    station.send_hex("1001", "0a0561", "1002")
    assert station.rows("n") == [{"n": 1}, {"n": 2}]
    assert len(station.collector.cli("rejects", "--json", "--sender", station.source).stdout.splitlines()) == 1
