"""The rules of docs/rows.md that random messages don't reach."""

from decimal import Decimal

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.decoding.memory import SETS, USES, Memory
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.framing import PREFIXES
from pbtwist.wire.protofiles import OWN_PROTOS, load_pool, message_class
from testbed.decoder import ARRIVAL, Decoder
from tests.decoding import oracle
from tests.examples import EXAMPLE, example
from tests.support import Proto, proto

V1 = 'syntax = "proto3"; message V { int32 x = 1; }'
V2 = 'syntax = "proto3"; message V { int32 y = 1; }'
V3 = 'syntax = "proto3"; message V { int32 z = 1; }'
KNOWN = """syntax = "proto3"; package k;
import "google/protobuf/any.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/duration.proto";
import "google/protobuf/struct.proto"; import "telemetry_options.proto";
message M { google.protobuf.Any any = 1; google.protobuf.Value value = 2; repeated google.protobuf.Duration spans = 3; }
message Timed { uint64 at = 1 [(pbtwist.telemetry_options).is_timestamp = true]; double real = 2; Head head = 3;
  sint64 signed = 4; }
message Head { google.protobuf.Timestamp stamp = 1; }
message Keyed { string host = 1; repeated Port ports = 2; }
message Port { uint32 index = 1; string note = 2; uint64 octets = 3 [(pbtwist.telemetry_options).is_counter = true]; }
"""


def with_schema(tmp_path, source, **types):
    (tmp_path / "known.proto").write_text(source)
    return Decoder(Config(schemas=(tmp_path,), types=types))


def altered(envelope, **fields):
    message = Envelope.FromString(envelope)
    for name, value in fields.items():
        setattr(message, name, value)
    return message.SerializeToString()


def test_the_published_envelope_is_the_one_that_we_read():
    published = message_class(load_pool([OWN_PROTOS / "envelope.proto"]), "SelfDescribingMessage")
    message = published.FromString(example())
    assert (message.timestamp, message.type_name, len(message.proto_files.file)) == (123456789, "TestMessage", 1)
    assert message.SerializeToString() == example()


@pytest.mark.parametrize(
    ("frame", "reason", "detail"),
    [
        (lambda: b"\0" + example()[1:], "malformed", "not a SelfDescribingMessage"),
        (lambda: b"", "malformed", "lacks `type_name`"),
        (lambda: altered(example(), message_data=b"\0\1"), "malformed", "not a valid TestMessage"),
        (lambda: altered(example(), message_data=b"\x0a\0\x22\1\xff"), "malformed", "TestMessage.tm_inner is not"),
        (lambda: altered(example(), message_data=b"\x0a\0\x22\0"), "missing_required", "tm_inner.tm_inner_name"),
        (lambda: altered(example(), type_name=b"Wrong"), "unknown_type", "'Wrong'"),
        (lambda: altered(example(), type_name=b"TestMessage\0x"), "unknown_type", "TestMessage"),
        (lambda: altered(example(), type_name=b"\xff"), "unknown_type", "xff"),
        (lambda: altered(example(), proto_files=b"\x0a\0"), "bad_schema", "no name"),
        (lambda: altered(example(), proto_files=b"\xff"), "bad_schema", "not a FileDescriptorSet"),
        (
            lambda: altered(example(), proto_files=b"\x0a\6\x0a\1a\x1a\1b"),
            "bad_schema",
            "a imports b, which is missing",
        ),
        (lambda: altered(example(), proto_files=b"\x0a\6\x0a\1a\x1a\1a"), "bad_schema", "imports itself"),
    ],
)
def test_a_bad_message_is_refused_with_its_cause(frame, reason, detail):
    result = Decoder().decode(example(1), frame(), example(2))
    assert result.reasons == {1: reason}
    assert detail in result.refusals[1].detail
    assert [row.message for row in result.rows] == [0, 0, 0, 2, 2, 2]


def test_files_may_come_in_any_order_twice_and_without_googles():
    files = [file for file in proto(KNOWN).files.file if not file.name.startswith("google/")]
    reordered = FileDescriptorSet(file=files[::-1] * 2).SerializeToString()
    (row,) = Decoder().decode(altered(proto(KNOWN).envelope("k.Port", {"index": 4}), proto_files=reordered)).rows
    assert row.values["k.Port.index"] == 4


def fields_of(result):
    return [name for row in result.rows for name in row.values]


def test_a_message_without_a_schema_takes_its_senders_last_then_the_librarys_then_the_only_other(tmp_path):
    one, two, bare = (
        proto(V1).envelope("V", b""),
        proto(V2).envelope("V", b""),
        proto(V1).envelope("V", b"", schema=False),
    )
    a, b, c = "192.0.2.1", "192.0.2.2", "192.0.2.3"
    frames = [(bare, a), (one, a), (bare, b), (bare, a), (two, a), (bare, a), (one, b), (bare, c), (bare, b)]
    result = Decoder().decode(*(frame for frame, _ in frames), senders=[sender for _, sender in frames])
    assert fields_of(result) == ["V.x", "V.x", "V.x", "V.y", "V.y", "V.x", "V.x"]
    assert result.reasons == {0: "unknown_type", 7: "unknown_type"}
    assert "2 versions" in result.refusals[7].detail

    result = with_schema(tmp_path, V3).decode(one, bare, bare, senders=[a, a, b])
    assert fields_of(result) == ["V.x", "V.x", "V.z"]


def test_a_refused_schema_does_not_replace_the_last_good_one():
    good = proto(V1).envelope("V", b"")
    result = Decoder().decode(good, altered(good, proto_files=b"\xff"), proto(V1).envelope("V", b"", schema=False))
    assert fields_of(result) == ["V.x", "V.x"]


def test_a_retried_message_does_not_replace_its_senders_newer_schema():
    old, new = (proto(f'syntax = "proto3"; message M {{ uint32 {name} = 1; }}') for name in ("old", "new"))
    decoder = Decoder()
    decoder.decode(new.envelope("M", {"new": 1}))
    assert decoder.decode(old.envelope("M", {"old": 2}), retried=True).rows[0].values == {"M.old": 2}
    assert decoder.decode(new.envelope("M", {"new": 3}, schema=False)).rows[0].values == {"M.new": 3}


def test_saved_memory_is_the_same_memory():
    memory, saved = Memory({}, {}), {}
    for sender, name, files in [
        ("a", "T", b"1"),
        ("b", "T", b"1"),
        ("a", "T", b"2"),
        ("b", "T", b"2"),
        ("b", "U", b"3"),
    ]:
        memory.remember(sender, name, files)
        saved |= memory.take_changes()
    sets, uses = ({key: value for (of, key), value in saved.items() if of == topic and value} for topic in (SETS, USES))
    again = Memory(sets, uses)
    assert sorted(sets.values()) == [b"2", b"3"]
    assert (again.last("a", "T"), again.versions("T"), again.last("b", "U")) == (b"2", [b"2"], b"3")


def test_bare_messages_never_use_a_senders_schema():
    decoder = Decoder()
    decoder.decode(proto(V1).envelope("V", b""))
    assert decoder.decode(b"", kind="bare:V").reasons == {0: "unknown_type"}


@pytest.mark.parametrize(
    ("sent", "stored"), [(5, 5), (0, ARRIVAL), (1_800_000_000 * 10**9, ARRIVAL), (2**64 - 1, ARRIVAL)]
)
def test_the_envelopes_time(sent, stored):
    assert {row.time for row in Decoder().decode(example(time=sent)).rows} == {stored}


@pytest.mark.parametrize(
    ("settings", "fields", "time"),
    [
        ({}, {"at": 1453141444}, 1453141444_000000),
        ({}, {"at": 1461183212269}, 1461183212_269000),
        ({}, {"at": 1461183212269001}, 1461183212_269001),
        ({}, {"at": 1461183212269001999}, 1461183212_269001),
        ({}, {"at": 12345}, ARRIVAL),
        ({}, {"at": 2**64 - 1}, ARRIVAL),
        ({}, {}, ARRIVAL),
        ({"time_unit": "ms"}, {"at": 12345}, 12_345000),
        ({"time_unit": "s"}, {"at": 1461183212269}, ARRIVAL),
        ({"time": "real"}, {"at": 1453141444, "real": 1700000000.25}, 1700000000_250000),
        ({"time": "real"}, {"real": float("nan")}, ARRIVAL),
        ({"time": "signed", "time_unit": "s"}, {"signed": -4}, ARRIVAL),
        ({"time": "head.stamp"}, {"head": {"stamp": {"seconds": 1749138879, "nanos": 5999}}}, 1749138879_000005),
        ({"time": "head.stamp"}, {"head": {"stamp": {"seconds": 1749138879000}}}, ARRIVAL),
        ({"time": "head.stamp"}, {"head": {"stamp": {"seconds": 253402300799}}}, 253402300799_000000),
        ({"time": "head.stamp"}, {"head": {"stamp": {"seconds": -1}}}, ARRIVAL),
        ({"time": "head.stamp"}, {"head": {"stamp": {"seconds": -62200000000}}}, ARRIVAL),
        ({"time": "head.stamp"}, {"head": {"stamp": {"seconds": -(2**63)}}}, ARRIVAL),
        ({"time": "head.stamp"}, {"head": {}}, ARRIVAL),
    ],
)
def test_a_bare_messages_time(tmp_path, settings, fields, time):
    decoder = with_schema(tmp_path, KNOWN, **{"k.Timed": TypeSettings(**settings)})
    result = decoder.decode(proto(KNOWN)["k.Timed"](**fields).SerializeToString(), kind="bare:k.Timed")
    assert {row.time for row in result.rows} == {time}


def test_declared_keys_make_the_series_at_their_level():
    decoder = Decoder(Config(types={"k.Keyed": TypeSettings(keys=("ports.index",))}))
    columns = decoder.decode(proto(KNOWN).envelope("k.Keyed", {"ports": [{}]})).columns
    flags = {name.removeprefix("k.Keyed."): column[1:] for name, column in columns.items() if "." in name}
    assert flags == {
        "host": ("string", True, True, False),
        "ports.index": ("uint", True, True, False),
        "ports.note": ("string", True, False, False),
        "ports.octets": ("uint", False, False, True),
    }


def test_an_any_opens_with_the_librarys_types_and_around_single_values(tmp_path):
    def holding(name, value):
        return proto(KNOWN).envelope("k.M", {"any": {"type_url": f"x/{name}", "value": value}})

    nested = proto(KNOWN)["google.protobuf.Any"](type_url="x/V", value=b"\x08\x09").SerializeToString()
    result = with_schema(tmp_path, V1).decode(
        holding("V", b"\x08\x07"),
        holding("google.protobuf.Duration", b"\x08\x02\x10\x05"),
        holding("google.protobuf.Any", nested),
        holding("Nobody", b"\xff"),
        holding("V", b"\xff"),
    )
    last = {row.message: row.values for row in result.rows}
    assert last[0] == {"k.M.any.type_url": "x/V", "k.M.any.x": 7}
    assert last[1]["k.M.any.value"] == Decimal("2.000000005")
    assert last[2]["k.M.any.value.x"] == 9
    assert last[3] == {"k.M.any.type_url": "x/Nobody", "k.M.any.value": b"\xff"}
    assert result.reasons == {4: "malformed"}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("1a01ff", '"\\\\xff"'),
        ("11000000000000f87f", '"NaN"'),
        ("110000000000000840", "3"),
        ("", "null"),
        ("3200", "[]"),
    ],
)
def test_a_value_is_json_whatever_it_holds(value, text):
    data = bytes.fromhex(value)
    (row,) = Decoder().decode(proto(KNOWN).envelope("k.M", bytes([0x12, len(data)]) + data)).rows
    assert row.values["k.M.value"] == text


def test_a_malformed_item_of_a_list_refuses_its_own_message():
    frames = [proto(KNOWN).envelope("k.M", data) for data in (b"\x1a\0\x1a\0", b"", b"\x1a\0\x1a\1\xff", b"\x1a\0")]
    assert Decoder().decode(*frames).reasons == {2: "malformed"}


def test_a_field_may_have_the_name_of_a_python_method():
    source = 'syntax = "proto3"; message S { int32 ListFields = 1; string DESCRIPTOR = 2; S items = 3; }'
    (row,) = Decoder().decode(proto(source).envelope("S", b"\x08\x01\x12\x01a")).rows
    assert row.values == {"S.ListFields": 1, "S.DESCRIPTOR": "a"}


def test_unknown_fields_are_counted_by_type_and_number():
    decoder = Decoder()
    newer = proto(EXAMPLE).envelope("TestMessage", b"\x0a\0\x22\4\x0a\0\x48\1")
    assert len(decoder.decode(*[example()] * 50, newer).rows) == 152
    (family,) = decoder.metrics.collect()
    counts = [(each.labels, each.value) for each in family.samples if each.name.endswith("_total")]
    assert counts == [({"type": "TestMessageInner", "number": "9"}, 1)]


def test_unknown_fields_are_laid_only_to_the_senders_whose_messages_have_them():
    decoder, senders = Decoder(), [f"10.0.0.{n}" for n in range(60)]
    messages = [proto(EXAMPLE).envelope("TestMessage", b"\x0a\0\x22\2\x0a\0")] * 60
    for inner in (b"\x48\1", b"\x50\1"):
        messages[3] = proto(EXAMPLE).envelope("TestMessage", b"\xff")
        messages[41] = proto(EXAMPLE).envelope("TestMessage", b"\x0a\0\x22\2\x0a\0\x22\4\x0a\0" + inner)
        assert decoder.decode(*messages, senders=senders).reasons == {3: "malformed"}
    found = [(each.sender, each.reason, each.detail) for each in decoder.losses.of_senders.values()]
    assert found == [("10.0.0.41", "TestMessageInner", "field numbers 9, 10")]


def test_unknown_and_mistyped_fields_change_no_value():
    """These reach ptars as they were sent."""
    kinds = ("double", "float", "int32", "sint64", "fixed32", "sfixed64", "bool", "string", "Each")
    fields = [f"{label} {kind}" for kind in kinds for label in ("optional", "repeated")]
    declared = " ".join(f"{field} f{number} = {number};" for number, field in enumerate(fields, 1))
    source = proto(f'syntax = "proto2"; import "telemetry_options.proto"; message Each {{ {declared} }}')
    values = {0: b"\x81\x01", 1: bytes(8), 2: b"\x08" + b"\x18\x01" * 4, 3: None, 5: bytes(4)}
    payloads = []
    for number in (*range(1, len(fields) + 1), 2**29 - 1):
        for wire, value in values.items():
            tag = PREFIXES["varint"].write
            payloads.append(tag(number << 3 | wire) + (value or b"\x08\x01" + tag(number << 3 | 4)))
    rows = Decoder().decode(*(source.envelope("Each", each) for each in payloads)).rows
    assert [row.values for row in rows] == [
        values for each in payloads for _, values, _ in oracle.flatten(source["Each"].FromString(each))
    ]


@pytest.mark.parametrize("change", [{"number": 43}, {"type": "TYPE_DOUBLE"}, {"type": "TYPE_BYTES"}], ids=str)
def test_a_map_whose_key_protoc_would_refuse(change):
    source = Proto('syntax = "proto3"; message M { map<int32, int32> m = 1; }')
    key = source.files.file[0].message_type[0].nested_type[0].field[0]
    key.MergeFrom(type(key)(**change))
    assert Decoder().decode(example(), source.envelope("M", b"\x0a\0")).reasons == {1: "bad_schema"}
