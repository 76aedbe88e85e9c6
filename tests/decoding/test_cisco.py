import pytest

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.wire.protofiles import load_pool, message_class
from pbtwist.wire.vendors import CiscoTelemetry
from testbed.decoder import Decoder
from testbed.vendor_messages import NOW_MS, U32, cisco, kv_row
from tests.decoding.vendors import roles, tables

PATH, TABLE = "Cisco-IOS-XR-qos-oper:qos/interface", "Cisco_IOS_XR_qos_oper.qos.interface"
NODE = {"cisco.node": "r1"}
SCHEMA = """syntax = "proto3";
package cisco_ios_xr_qos_oper.qos.interface;
message stats_KEYS { string interface_name = 1; uint32 slot = 2; }
message stats {
  string policy = 50; uint64 octets = 51; uint32 drops = 52; repeated uint64 bins = 53; repeated class classes = 54;
  sint32 offset = 55; rates rates = 56;
}
message class { string class_name = 1; uint32 queue_id = 2; uint64 matched = 3; }
message rates { double load = 1; bool busy = 2; }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("xr")).joinpath("qos.proto").write_text(SCHEMA)
    (folder / "urib.proto").write_text('syntax = "proto3"; message Route { string address = 1; uint32 metric = 2; }')
    return folder


@pytest.fixture(scope="module")
def decode(folder):
    decoder = Decoder(Config(schemas=(folder,), types={"Route": TypeSettings(path="rib")}))
    return lambda *messages: decoder.decode(*messages, kind="cisco")


def test_every_kind_of_value_is_exact(decode):
    content = {
        "big": 2**64 - 1,
        "low": -(2**63),
        "zero": U32(0),
        "real": 0.1,
        "no": False,
        "raw": b"\xff",
        "empty": "",
        "single": (("float_value", 1.5),),
        "small": (("sint32_value", -3),),
        "caps": ["A", "B", "A"],
        "union": [1, "x"],
    }
    expected = content | {"single": 1.5, "small": -3, "union": ["1", "x"]}
    assert tables(decode(cisco("a", kv_row({}, content)))) == {"a": [NODE | expected]}


def test_kv_and_compact_give_the_same_rows_and_roles(decode, folder):
    classes = [{"class-name": name, "queue-id": U32(n), "matched": n * 5} for n, name in enumerate(["voice", "data"])]
    content = {
        "policy": "gold",
        "octets": 2**63,
        "drops": U32(0),
        "bins": [0, 7],
        "classes": classes,
        "offset": (("sint32_value", -1),),
        "rates": {"load": 0.5, "busy": False},
    }
    keys = {"interface-name": "Gi0", "slot": U32(0)}
    kv = decode(cisco(PATH, kv_row(keys, content, timestamp=NOW_MS + 5), kv_row(keys, None, delete=True)))

    pool = load_pool([folder])
    stats, key = (message_class(pool, f"{TABLE.lower()}.{name}") for name in ("stats", "stats_KEYS"))
    classes = [{name.replace("-", "_"): value for name, value in each.items()} for each in classes]
    data = stats(**content | {"classes": classes, "offset": -1}).SerializeToString()
    keys = key(interface_name="Gi0").SerializeToString()
    rows = {"keys": keys, "content": data, "timestamp": NOW_MS + 5}, {"keys": keys, "delete": True}
    compact = decode(cisco(PATH, *rows, compact=True))

    assert compact.rows == kv.rows
    assert [(row.time - NOW_MS * 1000) for row in kv.rows] == [5000, 0, 5000, 5000, 5000]
    assert tables(kv)[TABLE][1] == NODE | {"interface_name": "Gi0", "slot": 0, "deleted": True}
    above = {"cisco.node": "K", "interface.interface_name": "K", "interface.slot": "K"}
    for result in (kv, compact):
        assert roles(result, f"{TABLE}.classes") == above | {"class_name": "F", "queue_id": "I"}
        assert roles(result, TABLE) == {
            "cisco.node": "K",
            "interface_name": "K",
            "slot": "K",
            "drops": "N",
            "offset": "N",
        }
        assert tables(result)[f"{TABLE}.rates"][0]["interface.policy"] == "gold"


def test_a_compact_row_of_zeros_has_its_zeros(decode):
    (row,) = tables(decode(cisco(PATH, {"keys": b"\x0a\x05Null0"}, compact=True)))[TABLE]
    assert (row["interface_name"], row["octets"], row["drops"]) == ("Null0", 0, 0)


def test_the_settings_name_the_type_of_an_nx_os_path(decode):
    message = cisco("rib", {"content": b"\x0a\x0310/\x10\x05"}, compact=True)
    assert tables(decode(message)) == {"rib": [NODE | {"address": "10/", "metric": 5}]}


def test_a_row_without_keys_goes_by_its_own_tags(decode):
    rows = [kv_row({}, {"interface": {"name": name, "state": {"oper-status": "UP", "in": 5}}}) for name in "ab"]
    result = decode(cisco("oc:interfaces", *rows))
    state = {"oper_status": "UP", "in": 5}
    assert tables(result)["oc.interfaces.interface.state"] == [NODE | {"interface.name": n} | state for n in "ab"]
    assert roles(result, "oc.interfaces.interface.state") == {
        "cisco.node": "K",
        "interface.name": "F",
        "oper_status": "T",
    }


def test_a_name_that_comes_twice_loses_nothing(decode):
    rows = [kv_row({"name": ["red", "bgp"]}, {"n": 1}), kv_row({"name": "a"}, {"name": "a", "n": 2})]
    found = tables(decode(cisco("a", *rows, kv_row({"name": "a"}, {"name": "other", "n": 3}))))["a"]
    assert sorted(found, key=lambda row: row["n"]) == [
        NODE | {"name": "red", "name_2": "bgp", "n": 1},
        NODE | {"name": "a", "n": 2},
        NODE | {"name": "a", "name_2": "other", "n": 3},
    ]


def test_a_leaf_with_its_own_time_has_its_own_row(decode):
    late = (("uint64_value", 2), ("timestamp", NOW_MS + 7))
    result = decode(cisco("a", kv_row({"name": "x"}, {"early": 1, "late": late})))
    assert [(row.time - NOW_MS * 1000, row.values) for row in result.rows] == [
        (0, NODE | {"cisco.a.name": "x", "cisco.a.early": 1}),
        (7000, NODE | {"cisco.a.name": "x", "cisco.a.late": 2}),
    ]


def test_nx_api_tables_lose_their_wrappers_and_numbers_in_text_are_no_tags(decode):
    entries = [{"interface": name, "state": "up", "eth_inbytes": "123"} for name in ("eth1/1", "eth1/2")]
    content = {"": {"TABLE_interface": {"": {"ROW_interface": {"": entries}}}}}
    result = decode(cisco("show interface", kv_row({"show interface": "show interface"}, content)))
    table = "show_interface.TABLE_interface.ROW_interface"
    assert tables(result) == {table: [NODE | entry for entry in entries]}
    assert roles(result, table) == {"cisco.node": "K", "interface": "F", "state": "T"}


def test_dme_objects_are_told_apart_by_their_names_and_their_parents(decode):
    def thing(attributes, **children):
        return {"": {"attributes": {"": attributes}, **({"children": {"": children}} if children else {})}}

    ports = [
        {"l1PhysIf": thing({"adminSt": "up", "rn": f"phys-{n}"}, rmonIfIn=thing({"rn": "dbgIfIn", "octets": n}))}
        for n in (1, 2)
    ]
    result = decode(cisco("sys/intf", kv_row({"sys/intf": "sys/intf"}, {"": {"children": {"": ports}}})))
    own = "cisco.sys.intf.children.l1PhysIf"
    counters = [row for row in result.rows if row.table.endswith("rmonIfIn.attributes")]
    assert [(row.values[f"{own}.attributes.rn"], len(row.values)) for row in counters] == [("phys-1", 4), ("phys-2", 4)]
    assert roles(result, "sys.intf.children.l1PhysIf.attributes") == {"cisco.node": "K", "rn": "K"}


def test_messages_and_rows_that_hold_only_a_time_are_no_error(decode):
    result = decode(CiscoTelemetry(collection_end_time=NOW_MS).SerializeToString(), cisco("a", {"timestamp": NOW_MS}))
    assert result == ([], {})


def test_an_entry_that_has_only_keys_is_a_row(decode):
    assert tables(decode(cisco("a", kv_row({"vrf": "red"}, {})))) == {"a": [NODE | {"vrf": "red"}]}


def test_the_settings_can_make_any_leaf_a_key():
    decoder = Decoder(Config(types={"cisco": TypeSettings(keys=("a.level.priority",))}))
    content = {"level": [{"priority": n, "counters": {"n": 5}} for n in (1, 2)]}
    rows = tables(decoder.decode(cisco("a", kv_row({}, content)), kind="cisco"))["a.level.counters"]
    assert [row["level.priority"] for row in rows] == [1, 2]


@pytest.mark.parametrize(
    ("message", "reason", "says"),
    [
        (b'{"node_id_str": "r1", "data_json": []}', "wrong_encoding", "self-describing-gpb"),
        (b'\n{\n  "node_id_str": "r1"\n}', "wrong_encoding", "self-describing-gpb"),
        (cisco("Cisco-IOS-XR-new:a/b", {"content": b"\x08\1"}, compact=True), "unknown_type", "cisco_ios_xr_new.a.b"),
        (cisco(PATH, {"content": b"\xff"}, compact=True), "malformed", "the device's release"),
        (b"\x0a\x05ab", "malformed", "not Cisco's Telemetry"),
        (b"\x0a\x02r1\x10\x05", "malformed", "not Cisco's Telemetry"),
    ],
)
def test_a_reject_says_what_to_change(decode, message, reason, says):
    good = cisco("a", kv_row({}, {"n": 1}))
    result = decode(good, message, good)
    assert result.reasons == {1: reason}
    assert says in result.refusals[1].detail
    assert [row.message for row in result.rows] == [0, 2]
