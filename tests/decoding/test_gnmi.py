import struct
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

from pbtwist.core.roles import Role, is_marker, roles_in
from pbtwist.wire.vendors import GnmiStream, JunosHeader, SubscribeResponse
from testbed import decoder as decoding
from testbed.decoder import Decoder
from testbed.vendor_messages import NOW_MS, as_json, gnmi
from tests.decoding.vendors import roles, tables


@pytest.fixture(scope="module")
def decode():
    decoder = Decoder()
    return lambda *messages: decoder.decode(*messages, kind="gnmi")


def test_a_quoted_decimal_stays_text_if_its_name_is_that_of_a_label(decode):
    inner = {"software-version": "17.10", "name": "1.10", "versions": {"release": ["4.20", "4.2"]}, "volts": "1.10"}
    found = tables(decode(gnmi("a", {"": as_json(inner), "description": as_json("1.50")})))
    assert found["a"] == [{"description": "1.50", "software_version": "17.10", "name": "1.10", "volts": Decimal("1.1")}]
    assert found["a.versions"][0]["release"] == ["4.20", "4.2"]


def leaf_list(*items):
    return {"leaflist_val": {"element": items}}


@pytest.mark.parametrize(
    ("sent", "stored"),
    [
        ({"string_val": "12"}, "12"),
        ({"ascii_val": "up"}, "up"),
        ({"int_val": -(2**63)}, -(2**63)),
        ({"uint_val": 2**64 - 1}, 2**64 - 1),
        ({"uint_val": 0}, 0),
        ({"bool_val": False}, False),
        ({"bytes_val": b"\0\xff"}, b"\0\xff"),
        ({"proto_bytes": b"\x08\1"}, b"\x08\1"),
        ({"float_val": 1.5}, 1.5),
        ({"double_val": 0.1}, 0.1),
        ({"decimal_val": {"digits": -235, "precision": 2}}, Decimal("-2.35")),
        ({"decimal_val": {"digits": 2**63 - 1}}, Decimal(2**63 - 1)),
        ({"decimal_val": {"digits": 15 * 10**10, "precision": 11}}, Decimal("1.5")),
        ({"decimal_val": {"digits": 12, "precision": 12}}, "0.000000000012"),
        ({"decimal_val": {"digits": 1, "precision": 2**32 - 1}}, "1e-4294967295"),
        (leaf_list({"string_val": "a"}, {"string_val": "b"}), ["a", "b"]),
        (leaf_list({"uint_val": 1}, {"int_val": -1}), [1, -1]),
        (leaf_list({"uint_val": 2**64 - 1}, {"int_val": -1}), [Decimal(2**64 - 1), Decimal(-1)]),
        (leaf_list({"uint_val": 10}, {"string_val": "10..20"}), ["10", "10..20"]),
        (leaf_list(), []),
        ({"json_val": b"0"}, 0),
        ({"json_val": b"18446744073709551615"}, 2**64 - 1),
        ({"json_val": b"18446744073709551616"}, "18446744073709551616"),
        (as_json("18446744073709551615"), 2**64 - 1),
        (as_json("-5"), -5),
        (as_json("35.000000"), Decimal(35)),
        (as_json("0.0000000001"), "0.0000000001"),
        (as_json("007"), "007"),
        (as_json("10.0.0.1"), "10.0.0.1"),
        (as_json([None]), True),
        (as_json(["1", "2"]), [1, 2]),
        (as_json(["1", "a"]), ["1", "a"]),
        (as_json([1, 2.5]), [1.0, 2.5]),
        (as_json([[1], {}]), "[[1],{}]"),
    ],
)
def test_each_kind_of_value_is_exact(decode, sent, stored):
    assert repr(_plain(tables(decode(gnmi("a", {"v": sent})))["a"][0]["v"])) == repr(_plain(stored))


def _plain(value):
    """Equal numbers of different types must differ, and equal decimals must not."""
    return (
        list(map(_plain, value))
        if isinstance(value, list)
        else (type(value), str(value + Decimal("0E-9")) if isinstance(value, Decimal) else value)
    )


def test_an_any_keeps_its_type(decode):
    message = gnmi("a", {"v": {"any_val": {"type_url": "x/Y", "value": b"\x08\1"}}})
    assert tables(decode(message)) == {"a": [{"v": b"\x08\1", "v.type_url": "x/Y"}]}


def test_rows_are_the_same_wherever_the_prefix_ends(decode):
    steps = ["oc-ni:instance[name=red]", "protocol[name=bgp][id=1]", "state"]
    messages = [
        gnmi("/".join(steps[:cut]), {"/".join([*steps[cut:], leaf]): 5 for leaf in ("in-octets", "oc:up")}, target="r1")
        for cut in range(4)
    ]
    keys = {"gnmi.target": "r1", "instance.name": "red", "protocol.id": "1", "protocol.name": "bgp"}
    result = decode(*messages)
    assert tables(result) == {"instance.protocol.state": [keys | {"in_octets": 5, "up": 5}] * 4}
    assert roles(result, "instance.protocol.state") == dict.fromkeys(keys, "K")
    assert str(result.parts[0].table) == "StatTable.gnmi.instance.protocol.state"
    assert {row.time for row in result.rows} == {NOW_MS * 1000}


def test_leaves_with_other_keys_or_parents_are_other_rows(decode):
    updates = {
        "p[n=1]/a": 1,
        "p[n=2]/a": 2,
        "p[n=1]/b": 3,
        "p[n=1]/n": 1,
        "p[n=1]/s/a": 4,
        "aa:bb:cc:00/a": 5,
        "top": 6,
    }
    assert tables(decode(gnmi("", updates))) == {
        "p": [{"n": "1", "a": 1, "b": 3}, {"n": "2", "a": 2}],
        "p.s": [{"p.n": "1", "a": 4}],
        "aa.bb.cc.00": [{"a": 5}],
        "gnmi": [{"top": 6}],
    }


def test_the_old_form_of_a_path_gives_the_same_rows(decode):
    update = {"path": {"element": ["state", "n"]}, "val": {"uint_val": 1}}
    old = {"prefix": {"element": ["port[id=1/1][x=a\\]b]"]}, "update": [update]}
    result = decode(SubscribeResponse(update=old).SerializeToString())
    assert tables(result) == {"port.state": [{"port.id": "1/1", "port.x": "a]b", "n": 1}]}


def test_junos_line_cards_and_keys_on_nameless_elements(decode):
    def report(card):
        header = JunosHeader(system_id="mx1", component_id=card, component="PFE").SerializeToString()
        extensions = [{"registered_ext": {"id": 999, "msg": b"\xff"}}, {"registered_ext": {"id": 1, "msg": header}}]
        return gnmi("qmon/[name=xe-0/0/0]", {f"egress/[queue={n}]/bytes": n for n in (0, 1)}, extension=extensions)

    result = decode(report(0), report(1))
    keys = {
        "gnmi.target": "mx1",
        "gnmi.component_id": 1,
        "gnmi.sub_component_id": 0,
        "qmon.name": "xe-0/0/0",
        "queue": "1",
    }
    assert list(tables(result)) == ["qmon.egress"]
    assert tables(result)["qmon.egress"][3] == keys | {"gnmi.component": "PFE", "bytes": 1}
    assert roles(result, "qmon.egress") == dict.fromkeys(keys, "K")


def test_json_subtrees_open_into_the_tables_that_leaves_would_have(decode):
    queues = [{"priority": n, "state": {"oc-qos:sent": str(2**63 + n)}} for n in (3, 4)]
    ports = [{"name": "a", "state": {"description": "x", "counters": {"in": "7"}}, "queue": queues}]
    wrapped = decode(gnmi("", {"ports": as_json({"oc:port": ports})}))
    assert tables(wrapped) == tables(decode(gnmi("ports", {"port": as_json(ports)})))
    assert tables(wrapped)["ports.port.state.counters"] == [{"port.name": "a", "state.description": "x", "in": 7}]
    assert tables(wrapped)["ports.port.queue.state"][1] == {"port.name": "a", "queue.priority": 4, "sent": 2**63 + 4}
    assert roles(wrapped, "ports.port.state.counters") == {"port.name": "F"}
    assert roles(wrapped, "ports.port.queue.state") == {"port.name": "F", "queue.priority": "I"}

    mixed = decode(gnmi("ports/port[name=a]", {"state": as_json({"up": True}), "state/mtu": 9000}))
    assert tables(mixed) == {"ports.port.state": [{"port.name": "a", "up": True, "mtu": 9000}]}


def test_power_readings_in_four_bytes_are_floats(decode):
    updates = {"state": as_json({"psu:capacity": "RDLAAA==", "serial": "RDLAAA=="})}
    updates["state/input-voltage"] = {"bytes_val": struct.pack(">f", 208.5)}
    (row,) = tables(decode(gnmi("power-supply", updates)))["power_supply.state"]
    assert row == {"capacity": 715, "input_voltage": 208.5, "serial": "RDLAAA=="}


def test_deletes_of_an_entry_a_container_and_a_leaf(decode):
    result = decode(gnmi("ports", {}, "port[name=a]", "port[name=b]/state", "port[name=c]/dynamic/oper-status"))
    assert tables(result) == {
        "ports.port": [{"name": "a", "deleted": True}],
        "ports.port.state": [{"port.name": "b", "deleted": True}],
        "ports.port.dynamic": [{"port.name": "c", "oper_status.deleted": True}],
    }
    assert roles(result, "ports.port") == {"name": "K", "deleted": "D"}


def test_what_carries_no_data_is_no_error(decode):
    empty = {"update": [{}, {"path": {"elem": [{"name": "a"}]}}], "delete": [{}]}
    messages = [SubscribeResponse(sync_response=True), SubscribeResponse(update=empty), SubscribeResponse(update={})]
    assert decode(*(each.SerializeToString() for each in messages), gnmi("a", {"b": as_json(None)})) == ([], {})


def test_the_stream_names_the_target_and_says_that_it_reports_changes(decode, monkeypatch):
    def make_batch(*arguments, make=decoding.make_batch):
        batch, streams = make(*arguments), pa.array([GnmiStream("r1:6030", on_change=True).to_metadata(), b""])
        return replace(batch, frames=batch.frames.append_column("metadata", streams))

    monkeypatch.setattr(decoding, "make_batch", make_batch)
    result = decode(*[gnmi("a", {"n": 1}, target="said")] * 2)
    assert [row.values["gnmi.target"] for row in result.rows] == ["r1:6030", "said"]
    for part in result.parts:
        (marker,) = filter(is_marker, part.columns)
        assert ((Role.CHANGES, "T") in roles_in(marker, ["T"])) == (part.positions["message"][0] == 0)


@pytest.mark.parametrize(
    ("message", "reason", "says"),
    [
        (b'{"update": {"timestamp": 1}}', "wrong_encoding", "as protobuf"),
        (SubscribeResponse(error={"code": 5, "message": "no path"}).SerializeToString(), "device_error", "5: no path"),
        (gnmi("a", {"b": {"json_val": b"{up"}}), "malformed", "not valid JSON"),
        (gnmi("a", {"b": {"json_val": b'"\xff"'}}), "malformed", "not valid JSON"),
        (gnmi("a", {"b": leaf_list(leaf_list())}), "malformed", "not a single value"),
        (gnmi("a", {"b": 1})[:-1], "malformed", "SubscribeResponse"),
        (b"\x38\x01", "malformed", "SubscribeResponse"),
    ],
)
def test_a_reject_says_what_is_wrong(decode, message, reason, says):
    result = decode(good := gnmi("a", {"b": 1}), message, good)
    assert result.reasons == {1: reason}
    assert says in result.refusals[1].detail
    assert [row.message for row in result.rows] == [0, 2]


def test_a_deleted_node_is_replaced_if_the_same_notification_fills_it(decode):
    def flags(*messages):
        found = [(row.values, name) for row in decode(*messages).rows for name in row.values]
        return [name.removeprefix("gnmi.ports.") for _, name in found if name.endswith(("deleted", "replaced"))]

    update = {"port[name=a]/state/octets": 5}
    for path in ("port", "port[name=a]", "port[name=a]/state", "port[name=a]/state/octets"):
        (deleted,) = flags(gnmi("ports", {}, path), gnmi("ports", update))
        assert deleted.endswith(".deleted")
        assert flags(gnmi("ports", update, path)) == [deleted.replace("deleted", "replaced")]
    for path in ("port[name=b]", "port[name=b]/state", "port[name=a]/config", "port[name=a]/state/errors", "other"):
        assert flags(gnmi("ports", update, path)) == flags(gnmi("ports", {}, path)) != []
