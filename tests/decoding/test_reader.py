"""ptars reads bytes that upb has only checked, so the two must agree on every way to spell a message."""

import random

import pyarrow as pa
import pytest
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.message import DecodeError

from pbtwist.decoding.reader import Reader, Slot
from tests.support import Proto

INTEGERS = [f"{kind}{bits}" for kind in ("int", "sint", "uint", "fixed", "sfixed") for bits in (32, 64)]


def varint(rng, number, most=10):
    """It may be padded, and its tenth byte may have bits that don't fit."""
    size = max(1, -(-number.bit_length() // 7))
    size = rng.choice([size] * 4 + [rng.randint(size, max(size, most))])
    return bytes(number >> 7 * place & 0x7F | (place < size - 1) << 7 for place in range(size))


def value(rng, wire_type, depth):
    number = rng.choice([0, 1, 2, 2**31, 2**32, 2**32 - 1, 2**64 - 1, 2**64 + 1, rng.getrandbits(rng.randint(1, 70))])
    if wire_type != 2:
        return varint(rng, number) if wire_type == 0 else rng.randbytes(8 if wire_type == 1 else 4)
    packed = b"".join(value(rng, kind, 0) for kind in [rng.choice([0, 0, 1, 5])] * rng.randrange(3))
    data = fields(rng, depth + 1) if rng.random() < 0.5 else packed
    return varint(rng, len(data), 5) + data


def fields(rng, depth=0):
    """Any number may come with any wire type, any number of times."""
    parts = []
    for _ in range(rng.randrange(6 - 2 * depth) if depth < 3 else 0):
        number, wire_type = rng.choice([*range(1, 8), 2**29 - 1]), rng.choice([0, 0, 0, 1, 2, 2, 3, 5])
        parts.append(varint(rng, number << 3 | wire_type, 5))
        group = wire_type == 3
        parts.append(
            fields(rng, depth + 1) + varint(rng, number << 3 | 4, 5) if group else value(rng, wire_type, depth)
        )
    return b"".join(parts)


def expected(message, field):
    if field.is_repeated:
        return list(getattr(message, field.name))
    if not message.HasField(field.name):
        return None
    found = getattr(message, field.name)
    return found.SerializeToString() if field.message_type else found


@pytest.fixture(scope="module")
def proto():
    rng, types = random.Random(1), []
    for number in range(40):
        kinds = [rng.choice([*INTEGERS, "bool", "bytes", "Opaque", "Opaque"]) for _ in range(6)]
        labels = ["optional" if kind == "Opaque" else rng.choice(["optional"] * 3 + ["repeated"]) for kind in kinds]
        plain = " ".join(f"{labels[at]} {kinds[at]} f{at} = {at + 1};" for at in range(4))
        choice = f"oneof choice {{ {kinds[4]} f4 = 5; {kinds[5]} f5 = 6; }}"
        types.append(f"message M{number} {{ {plain} {choice * (number % 2)} }}")
    return Proto(f'syntax = "proto2"; message Opaque {{}} {" ".join(types)}')


@pytest.mark.parametrize("seed", range(40))
def test_odd_spellings_read_as_protobuf_reads_them(proto, seed):
    rng, kind = random.Random(seed), proto[f"M{seed}"]
    declared = kind.DESCRIPTOR.fields
    reader, read = Reader(tuple(map(Slot.of, declared))), 0
    for _ in range(60):
        messages = [fields(rng) for _ in range(3)]
        reading = reader.read(pa.array(messages, pa.binary()))
        for place, data in enumerate(messages):
            try:
                message = kind.FromString(data)
            except DecodeError:
                assert place in reading.malformed
                continue
            assert place not in reading.malformed
            assert [each[place].as_py() for each in reading.columns] == [expected(message, each) for each in declared]
            read += 1
    assert read > 60


def test_inner_fields_come_in_the_order_in_which_they_were_asked_for():
    inner = Slot(2, F.TYPE_SINT32), Slot(1, F.TYPE_BYTES)
    (column,) = Reader((Slot(1, F.TYPE_BYTES, inner=inner),)).read(pa.array([b"\x0a\5\x0a\1a\x10\3"])).columns
    assert [each.to_pylist() for each in column.flatten()] == [[-2], [b"a"]]
