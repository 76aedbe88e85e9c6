import random
from collections import Counter

import pytest
from google.protobuf.message import DecodeError

from testbed.decoder import Decoder
from tests.decoding import generators, oracle
from tests.support import Proto


def comparable(rows):
    """As text, so that NaN equals NaN, and 0 differs from -0.0 and False."""
    return Counter(repr((table, sorted(values.items()), sorted(tags))) for table, values, tags in rows)


def by_message(result):
    rows = {}
    for row in result.rows:
        rows.setdefault(row.message, []).append((row.table, row.values, row.tags))
    return rows


def random_messages(rng, proto, count):
    """Two serialised messages end to end are one message, with split sub-messages and contested oneofs and keys."""
    for _ in range(count):
        name = f"p.M{rng.randrange(generators.TYPES)}"
        parts = [generators.fill(rng, proto[name]()).SerializeToString() for _ in range(rng.choice([1, 1, 2, 3]))]
        yield name, b"".join(parts) + rng.choice([b"", b"", b"\xe0\x12\x07", b"\xe3\x12\x08\x01\xe4\x12"])


@pytest.mark.parametrize("syntax", ["proto2", "proto3", "2023"])
@pytest.mark.parametrize("seed", range(12))
def test_rows_are_those_of_a_plain_walk(syntax, seed):
    rng = random.Random(f"{syntax} {seed}")
    proto = Proto(generators.schema(rng, syntax))
    messages = list(random_messages(rng, proto, 25))
    frames = [proto.envelope(name, data) for name, data in messages]

    result = Decoder().decode(*frames)

    assert result.refusals == {}
    rows = by_message(result)
    for place, (name, data) in enumerate(messages):
        assert comparable(rows[place]) == comparable(oracle.flatten(proto[name].FromString(data)))
    assert len({row[:2] for row in result.rows}) == len(result.rows)
    alone = Decoder().decode(frames[-1]).rows
    assert repr([row[1:5] for row in alone]) == repr([row[1:5] for row in result.rows[-len(alone) :]])


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_message_reads_as_protobuf_reads_it_and_harms_no_other(seed):
    rng = random.Random(seed)
    proto = Proto(generators.schema(rng, "proto2", plain=True))
    messages = []
    for name, data in random_messages(rng, proto, 80):
        at = rng.randrange(len(data) + 1)
        messages.append((name, rng.choice([data, data[:at], data[:at] + bytes([rng.randrange(128)]) + data[at + 1 :]])))

    result = Decoder().decode(*(proto.envelope(name, data) for name, data in messages))

    rows = by_message(result)
    assert set(rows).isdisjoint(result.refusals)
    assert set(result.reasons.values()) == {"malformed"}
    for place, (name, data) in enumerate(messages):
        try:
            expected = oracle.flatten(proto[name].FromString(data))
        except DecodeError:
            continue  # we may yet read it, if the damage is in a part that a later one replaces
        except UnicodeError:
            assert place in rows
            continue
        assert comparable(rows[place]) == comparable(expected)
