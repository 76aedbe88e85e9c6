"""Builds Cisco's, Huawei's and gNMI's messages from plain Python values."""

import json
import re
from typing import Any

from pbtwist.wire.vendors import CiscoTelemetry, HuaweiTelemetry, SubscribeResponse

NOW_MS = 1_800_000_000_000


class U32(int):
    """A number that Cisco sends as a uint32."""


def kv_nodes(members: dict[str, Any]) -> list[dict[str, Any]]:
    """A dict is a container, a list is siblings of one name, and a tuple holds the fields of a node as they are."""
    nodes = []
    for name, values in members.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                fields = {"fields": kv_nodes(value)}
            elif isinstance(value, tuple):
                fields = dict(value)
            else:
                kinds = {U32: "uint32", int: "uint64", str: "string", bool: "bool", float: "double", bytes: "bytes"}
                fields = {f"{'sint64' if type(value) is int and value < 0 else kinds[type(value)]}_value": value}
            nodes.append({"name": name, **fields})
    return nodes


def kv_row(keys: dict[str, Any], content: dict[str, Any] | None, **fields: Any) -> dict[str, Any]:
    return {"fields": kv_nodes({"keys": keys} | ({} if content is None else {"content": content})), **fields}


def cisco(path: str, *rows: dict[str, Any], time: int = NOW_MS, node: str = "r1", compact: bool = False) -> bytes:
    data = {"data_gpb": {"row": rows}} if compact else {"data_gpbkv": rows}
    return CiscoTelemetry(node_id_str=node, encoding_path=path, msg_timestamp=time, **data).SerializeToString()


def huawei(sensor_path: str, *rows: dict[str, Any], deletes: Any = (), time: int = NOW_MS, **fields: Any) -> bytes:
    table = {"row": rows, "delete": deletes}
    fields = {"node_id_str": "pe1", "except_desc": "OK"} | fields
    return HuaweiTelemetry(sensor_path=sensor_path, msg_timestamp=time, data_gpb=table, **fields).SerializeToString()


def elements(path: str) -> list[dict[str, Any]]:
    """Parse a path such as "interfaces/interface[name=xe-0/0/0]/state"."""
    return [
        {"name": step.partition("[")[0], "key": dict(re.findall(r"\[([^=]*)=([^\]]*)\]", step))}
        for step in re.findall(r"(?:[^/\[]|\[[^\]]*\])+", path)
    ]


def as_json(value: object) -> dict[str, bytes]:
    return {"json_ietf_val": json.dumps(value).encode()}


def gnmi(
    prefix: str, updates: dict[str, Any], *deletes: str, time: int = NOW_MS * 10**6, target: str = "", **fields: Any
) -> bytes:
    """A value is a number, a text, or the fields of a TypedValue."""
    kinds = {int: "uint_val", str: "string_val"}
    notification = {
        "timestamp": time,
        "prefix": {"elem": elements(prefix), "target": target},
        "update": [
            {"path": {"elem": elements(path)}, "val": value if isinstance(value, dict) else {kinds[type(value)]: value}}
            for path, value in updates.items()
        ],
        "delete": [{"elem": elements(path)} for path in deletes],
    }
    return SubscribeResponse(update=notification, **fields).SerializeToString()


COMPACT_SCHEMA = """syntax = "proto3"; package m.a;
message Row_KEYS { string name = 1; Row inner = 2; }
message Row { string text = 1; uint32 id = 2; repeated sint64 list = 3; repeated Row rows = 4; Row one = 5; }
"""
"""The Cisco path `m:a` leads to this package, and Huawei's messages can name `m.a.Row`."""


def examples() -> dict[str, list[bytes]]:
    """For each format, return messages that use most of what it can say. The first of each is a plain one."""
    timed = (("sint32_value", -1), ("timestamp", NOW_MS + 1))
    content = {
        "s": "x",
        "n": [U32(1), 2, "3"],
        "t": timed,
        "e": [{"id": 1, "f": 0.5}, {"": {"attributes": {"dn": "d"}}}],
    }
    row = bytes.fromhex("0a0178 1001 1a020102 22050a01792a00 2a021002")
    subtree = {"m:a": [{"name": "1", "b": {"c": "1.50", "d": [None], "e": [1, -2]}}]}
    values = {
        "b[k=1]/[j=2]/c": 1,
        "d": as_json(subtree),
        "e": {"leaflist_val": {"element": [{"decimal_val": {"digits": 5, "precision": 1}}, {"json_val": b"1"}]}},
        "f": {"any_val": {"type_url": "x", "value": b"y"}},
        "power-supply/state/capacity": {"bytes_val": b"abcd"},
    }
    junos = [{"registered_ext": {"id": 1, "msg": b"\x0a\x01r\x10\x01\x3a\x01c"}}]
    old = {"prefix": {"element": ["a[k=1]"]}, "update": [{"path": {"element": ["b"]}, "val": {"bool_val": True}}]}
    return {
        "cisco": [
            cisco("m:a", kv_row({"s": "k"}, {"n": 1})),
            cisco("m:a", kv_row({"s": ["k", "l"], "o": {"p": 1}}, content, timestamp=1), kv_row({}, None, delete=True)),
            cisco("m:a", {"keys": b"\x0a\x01k\x12\x02\x10\x01", "content": row}, {"delete": True}, compact=True),
        ],
        "huawei": [
            huawei("m:a", {"content": row, "timestamp": 1}, proto_path="m.a.Row"),
            huawei(
                "m:a", deletes=[{"timestamp": 1, "path": {"node": elements("m:a/rows[text=x]")}}], proto_path="m.a.Row"
            ),
        ],
        "gnmi": [
            gnmi("a", {"n": 1}),
            gnmi("a[k=v]", values, "b[k=2]", "c", target="r", extension=junos),
            SubscribeResponse(update=old).SerializeToString(),
        ],
    }
