"""Structs as JSON, beside the Python values from which they were made."""

import json
import math
import random
import struct

import pyarrow as pa
import pytest
from google.protobuf import struct_pb2

from pbtwist.decoding import structs
from pbtwist.decoding.structs import depths, to_json
from testbed.decoder import Decoder
from tests.support import proto

NUMBERS = [0.0, -0.0, 7.0, 0.1, 1e-4, 9.9e-5, 1e-7, 5e-324, 1e15 + 0.5, 2.0**53 - 1, 2.0**53, -1e16, 1e22, math.inf]
TEXTS = [b"", b"a", b"b", b"B", b'"\\/', bytes(range(33)), b"\x7f", b"\xff", b"\\xff", "é\u2028\uffff😀".encode()]


def field(number, data):
    return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7 & 127 | 128, len(data) >> 14]) + data


def a_value(rng, depth=0):
    """Return a Value's bytes and its meaning. Some have an earlier member of the oneof, or an unknown field."""
    before = rng.choice([b"", b"", b"\x08\0", b"\x78\x01", field(3, b"overwritten")])
    match rng.randrange(7 if depth < 4 else 5):
        case 0:
            return rng.choice([b"", before + b"\x08\0"]), None
        case 1 | 2:
            (any_double,) = struct.unpack("d", rng.randbytes(8))
            number = rng.choice([*NUMBERS, -math.inf, math.nan, any_double, rng.random() * 10 ** rng.randint(-8, 20)])
            shown = json.dumps(number) if not math.isfinite(number) else number
            return before + b"\x11" + struct.pack("<d", number), (
                int(number) if number.is_integer() and abs(number) < 2**53 else shown
            )
        case 3:
            return before + field(3, text := rng.choice(TEXTS)), text.decode(errors="backslashreplace")
        case 4:
            return before + bytes([0x20, truth := rng.randrange(2)]), bool(truth)
        case kind:
            data, meaning = (a_struct if kind == 5 else a_list)(rng, depth + 1)
            return before + field(kind, data) + rng.choice([b"", field(kind, b"")]), meaning


def a_struct(rng, depth=0):
    entries = [(rng.choice(TEXTS), *a_value(rng, depth)) for _ in range(rng.randrange(5))]
    earlier = field(2, b"\x08\0") * rng.randrange(2)  # A value may come in pieces, which merge.
    data = b"".join(field(1, earlier + field(1, k) * bool(k) + field(2, v) * bool(v)) for k, v, _ in entries)
    return data, {key.decode(errors="backslashreplace"): meaning for key, _, meaning in entries}


def a_list(rng, depth=0):
    items = [a_value(rng, depth) for _ in range(rng.randrange(4))]
    return b"".join(field(1, data) for data, _ in items), [meaning for _, meaning in items]


def converted(name, messages):
    malformed = []
    sliced = pa.array([b"before", *messages], pa.binary())[1:]
    return to_json(f"google.protobuf.{name}", sliced, malformed).to_pylist(), malformed


@pytest.mark.parametrize("count", [0, 1, 3, 2000])
@pytest.mark.parametrize(("name", "make"), [("Struct", a_struct), ("ListValue", a_list), ("Value", a_value)])
def test_the_text_is_what_python_would_write(name, make, count):
    rng = random.Random(count)
    made = [make(rng) for _ in range(count)]
    messages = [data for data, _ in made]
    texts = [json.dumps(each, ensure_ascii=False, separators=(",", ":"), sort_keys=True) for _, each in made]
    assert converted(name, messages) == (texts, [])

    deep_fault = field(1, field(2, b"\x11\0")) if name == "Struct" else field(1, b"\x11\0")
    faults = [messages[0] + b"\x0a\x05", field(6, deep_fault) if name == "Value" else deep_fault] if made else []
    expected = [None, *texts, *[None] * len(faults)], list(range(count + 1, count + 1 + len(faults)))
    assert converted(name, [None, *messages, *faults]) == expected


def test_nesting_is_refused_where_protobuf_refuses_it():
    nested = [b""]
    for _ in range(52):
        nested.append(field(1, field(6, nested[-1])))
    struct_pb2.ListValue.FromString(nested[50])
    texts, malformed = converted("ListValue", nested)
    assert texts == ["[" * depth + "]" * depth for depth in range(1, 52)] + [None, None]
    assert malformed == [51, 52]


def test_depths_are_those_of_the_values():
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0

    rng = random.Random(1)
    values = [*(a_value(rng)[1] for _ in range(300)), ["[[\\", '"{', {"]": "\n]"}]]
    texts = pa.array(["[", *(json.dumps(each, ensure_ascii=False) for each in values)])[1:]
    assert depths(texts).tolist() == list(map(depth, values))
    assert depths(pa.array(["1"])).tolist() == [0]


def test_a_message_of_many_deep_structs_is_refused_early_and_one_of_flat_ones_is_not(monkeypatch):
    fields = " ".join(f"repeated google.protobuf.Value v{n} = {n};" for n in range(1, 301))
    schema = proto(f'syntax = "proto3"; import "google/protobuf/struct.proto"; message M {{ {fields} }}')
    deep, steps, containers = b"", [], structs._containers
    for _ in range(45):
        deep = field(6, field(1, deep))
    monkeypatch.setattr(structs, "_containers", lambda *arrays: steps.append(1) or containers(*arrays))

    def message(value):
        made = schema["M"]()
        for n in range(1, 301):
            getattr(made, f"v{n}").add().MergeFromString(value)
        return schema.envelope("M", made.SerializeToString())

    result = Decoder().decode(message(deep), message(field(6, field(1, field(6, b"")) * 60)))
    assert (result.reasons, [each.message for each in result.rows]) == ({0: "too_large"}, [1])
    assert len(steps) < 6000
