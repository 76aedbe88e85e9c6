"""Each row's marker says what its own schema makes of its columns."""

import pytest

from pbtwist import ves
from pbtwist.config.settings import Config, TypeSettings
from pbtwist.config.ves import Domain, VesSettings
from pbtwist.core.errors import Refusal
from pbtwist.core.roles import Role, is_marker, marker, roles_in
from pbtwist.core.rows import Column, TableName
from pbtwist.decoding.limits import MAX_COLUMNS, MAX_NAME, SENDER_COLUMNS
from pbtwist.decoding.marking import is_id_name, is_id_of_thing, roles_from_flags
from pbtwist.decoding.quota import Quota
from testbed.decoder import Decoder
from tests.support import proto

SOURCE = """syntax = "proto2";
import "google/protobuf/any.proto"; import "google/protobuf/wrappers.proto"; import "telemetry_options.proto";
message M { optional string site = 2; optional string host = 1; optional uint32 boot_id = 3;
  repeated Tunnel tunnels = 4; repeated Lsp lsps = 5; map<string, uint32> counts = 6;
  repeated google.protobuf.Any any = 7; optional Tunnel best = 8; }
message Tunnel { optional uint64 tunnel_id = 1; optional string state = 2; optional uint64 octets = 3;
  optional google.protobuf.UInt32Value drops = 4; repeated uint32 hop_id = 5; optional Empty below = 6; }
message Lsp { optional string note = 1; optional string name = 2 [(pbtwist.telemetry_options).is_key = true];
  optional uint64 run = 3 [(pbtwist.telemetry_options).is_instance = true]; optional uint64 path_id = 4; }
message Empty {}
"""
FULL = {
    "site": "s",
    "host": "h",
    "boot_id": 1,
    "counts": {"a": 1},
    "best": {"tunnel_id": 1, "state": "up"},
    "tunnels": [{"tunnel_id": 1, "state": "up", "octets": 1, "drops": {"value": 1}, "hop_id": [1], "below": {}}],
    "lsps": [{"note": "n", "name": "l", "run": 1, "path_id": 1}],
    "any": [{"type_url": "x/Tunnel", "value": b"\x08\x01\x12\x01u"}],
}
TABLE = TableName("M", "M")


def markers(result):
    found = {}
    for part in result.parts:
        (found[part.table.stat_attr],) = filter(is_marker, part.columns)
        assert part.columns[found[part.table.stat_attr]].to_pylist() == [True] * part.size
    return found


def roles(result, root="M"):
    return {
        table: {f"{role} {name.removeprefix(f'{root}.')}" for role, name in roles_in(column, result.columns)}
        for table, column in markers(result).items()
    }


def test_the_roles_at_each_level():
    result = Decoder().decode(proto(SOURCE).envelope("M", FULL))
    above = {"F host", "T site"}
    assert roles(result) == {
        "M": above | {"N boot_id"},
        "M.tunnels": above | {"I tunnels.tunnel_id", "T tunnels.state", "N tunnels.drops"},
        "M.tunnels.below": above | {"I tunnels.tunnel_id", "T tunnels.state"},
        "M.lsps": above | {"K lsps.name", "K lsps.run"},
        "M.counts": above | {"K counts.key", "N counts.value"},
        "M.any": above | {"K any.type_url", "I any.tunnel_id", "T any.state"},
        "M.best": above | {"F best.tunnel_id", "T best.state"},
    }
    integers = {name: column for name, column in result.columns.items() if column.kind == "uint"}
    assert {name for name, column in integers.items() if column.tag and column.series} == {
        *("M.tunnels.tunnel_id", "M.lsps.run", "M.any.tunnel_id", "M.best.tunnel_id")
    }


def test_neither_settings_nor_unset_fields_change_a_marker():
    full = markers(Decoder().decode(proto(SOURCE).envelope("M", FULL)))
    sparse = markers(Decoder().decode(proto(SOURCE).envelope("M", {"tunnels": [{"below": {}}], "lsps": [{}]})))
    assert len(sparse) == 4
    assert sparse.items() <= full.items()

    decoder = Decoder(Config(types={"M": TypeSettings(keys=("site", "tunnels.octets"))}))
    keyed = decoder.decode(proto(SOURCE).envelope("M", FULL))
    assert markers(keyed) == full
    assert keyed.columns["M.tunnels.tunnel_id"][2:4] == (True, False)


def test_a_row_with_no_roles_and_an_unopened_any_have_markers():
    assert roles(Decoder().decode(proto(SOURCE).envelope("Empty", {}))) == {"Empty": set()}
    result = Decoder().decode(proto(SOURCE).envelope("M", {"any": [{"type_url": "x/Nobody"}]}))
    assert roles(result)["M.any"] == {"K any.type_url"}


def test_the_names_of_ids():
    ids = ["id", "ID", "tunnel_id", "TUNNEL_ID", "tunnelID", "ifIndex", "IFIndex", "ipv4Idx", "queue", "Queue_number"]
    assert all(map(is_id_name, [*ids, "ifindex", "vlan", "Lane"]))
    assert not any(map(is_id_name, ["valid", "VALID", "drops_per_port", "id_count", "queue0", "queues", "_"]))
    assert all(map(is_id_of_thing, ["device_id", "nodeId", "sub_component_id", "ifIndex", "ifindex", "port_number"]))
    assert not any(map(is_id_of_thing, ["id", "request_id", "sequence_number", "port", "device_count", "_"]))


def test_a_dialect_that_gives_no_marker_goes_by_its_flags():
    first, second, value = Column("d.b", "string", tag=True), Column("d.a", "string", tag=True), Column("d.n", "int")
    assert roles_from_flags([value, first, second]) == {(Role.FIRST, "d.b"), (Role.TAG, "d.a")}
    assert roles_from_flags([value, first, second._replace(series=True)]) == {(Role.KEY, "d.a")}


def test_perf3gpp_rows_have_keys_and_their_period():
    event = ves.perf3gpp("gnb", {"cell": {"users": 3}}, period=900, lastEpochMicrosec=10**15, eventId="e7")
    result = Decoder().decode(event.SerializeToString(), kind="ves:perf3gpp")
    tags = ("sourceName", "eventName", "measuredEntityDn", "measInfoId", "measObjInstId", "measType")
    assert roles(result, "perf3gpp") == {"perf3gpp": {f"K {name}" for name in tags}}
    (row,) = result.rows
    assert row.time == 10**15
    assert {name.removeprefix("perf3gpp."): row.values[name] for name in set(row.values) - row.tags} == {
        "value": 3,
        "suspectFlag": False,
        "eventId": "e7",
        "startEpochMicrosec": 10**15 - 900 * 10**6,
        "granularityPeriod": 900,
    }


def test_a_typed_events_header_has_two_keys(tmp_path):
    (tmp_path / "beat.proto").write_text('syntax = "proto3"; message M { string name = 1; }')
    decoder = Decoder(Config(schemas=(tmp_path,), ves=VesSettings(domains={"beat": Domain(type="M")})))
    result = decoder.decode(ves.event("beat", "gnb", eventType="t").SerializeToString(), kind="ves:beat")
    assert roles(result) == {"M": {"F name", "K commonEventHeader.eventName", "K commonEventHeader.sourceName"}}


def version(number, length=0):
    return Column(f"{marker(frozenset()).name}{number}".ljust(length), "bool")


def test_markers_leave_a_table_and_a_sender_all_their_columns():
    quota = Quota(lambda: 0)
    columns = [Column(f"M.f{number}", "int") for number in range(MAX_COLUMNS)]
    for number in range(SENDER_COLUMNS // MAX_COLUMNS):
        quota.admit("a", TableName("M", f"M{number}"), [*columns, version(0)])
    quota.reset([(TABLE, [*columns[1:], version(0)])])
    assert quota.missing(TABLE, [*columns, version(0), version(1)]) == [columns[0], version(1)]
    quota.admit("b", TABLE, [columns[0], version(1)])


def test_markers_are_bounded_for_a_table_and_for_a_sender():
    quota = Quota(lambda: 0)
    quota.admit("a", TABLE, [version(number) for number in range(MAX_COLUMNS)])
    with pytest.raises(Refusal, match="more than 2000 versions"):
        quota.admit("b", TABLE, [version(MAX_COLUMNS)])
    quota.admit("b", TableName("M", "N"), [version(number, 99 * MAX_NAME) for number in range(SENDER_COLUMNS // 100)])
    with pytest.raises(Refusal, match="too many versions"):
        quota.admit("b", TableName("M", "O"), [version(0)])
