"""No vendor's message bears on another's rows, however untidy or hostile it is."""

import random

import numpy as np
import pytest

from pbtwist.core.roles import Role, is_marker, roles_in
from pbtwist.core.rows import ID_LOW
from pbtwist.decoding import groups
from pbtwist.decoding.groups import Budget
from pbtwist.decoding.limits import MAX_COLUMNS, MAX_DEPTH, MAX_LEVELS, MAX_NAME, MAX_NAMES, SENDER_TABLES
from pbtwist.decoding.messages import decode
from pbtwist.decoding.trees import pivot
from testbed.decoder import Decoder, _finish, make_batch
from testbed.vendor_messages import NOW_MS, U32, as_json, cisco, gnmi, kv_row

GOOD = {"cisco": cisco("a", kv_row({}, {"n": 1})), "gnmi": gnmi("a", {"n": 1})}
NAMES = ["name", "id", "state", "a-b", "a_b", "m:c", "octets", "", "dn", "attributes"]


def delimited(tag, data):
    length, size = bytearray(), len(data)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([tag, *length, size]) + data


def deep_kv(depth):
    node = b"\x12\x01n\x38\x01"
    for _ in range(depth):
        node = b"\x12\x01a" + delimited(0x7A, node)
    return cisco("a") + delimited(0x5A, node)


HOSTILE = {
    "deep nodes": ("cisco", "too_deep", lambda: deep_kv(5000)),
    "a deep path": ("gnmi", "too_deep", lambda: gnmi("a/" * MAX_DEPTH, {"n": 1})),
    "deep JSON": ("gnmi", "too_deep", lambda: gnmi("", {"a": {"json_val": b'{"a":' * 99 + b"1" + b"}" * 99}})),
    "deeper JSON": ("gnmi", "too_deep", lambda: gnmi("", {"a": {"json_val": b"[" * 100_000}})),
    "a long name": ("cisco", "name_too_long", lambda: cisco("a", kv_row({}, {"x" * MAX_NAME: {"n": 1}}))),
    "a long key": ("gnmi", "name_too_long", lambda: gnmi(f"a[{'k' * MAX_NAME}=1]", {"n": 1})),
    "names": ("gnmi", "too_many_columns", lambda: gnmi("", {"a": as_json({f"n{n}": 1 for n in range(MAX_NAMES + 1)})})),
    "columns": ("gnmi", "too_many_columns", lambda: gnmi("a", {f"n{n}": 1 for n in range(MAX_COLUMNS + 1)})),
    "tables": ("gnmi", "too_many_tables", lambda: gnmi("a", {f"t{n}/n": 1 for n in range(MAX_LEVELS + 1)})),
    "empty nodes": ("cisco", "too_large", lambda: cisco("a") + b"\x5a\0" * 2_000_001),
    "inherited tags": (
        "cisco",
        "too_large",
        lambda: cisco("a", kv_row({f"k{n}": "v" for n in range(1000)}, {"e": [{"n": 1}] * 2100})),
    ),
    "inherited text": ("gnmi", "too_large", lambda: gnmi(f"a[k={'v' * 200_000}]", {"e": as_json([{"n": 1}] * 700)})),
}


@pytest.fixture(scope="module")
def decoder():
    return Decoder()


@pytest.mark.parametrize("case", HOSTILE)
def test_a_message_past_a_limit_is_refused_alone(decoder, case):
    kind, reason, make = HOSTILE[case]
    result = decoder.decode(GOOD[kind], make(), GOOD[kind], kind=kind)
    assert result.reasons == {1: reason}
    assert [row.message for row in result.rows] == [0, 2]


def test_a_sender_of_endless_tables_runs_out_and_others_go_on(decoder):
    decoder.forget()
    messages = [gnmi(f"t{n}", {"n": 1}) for n in range(SENDER_TABLES + 50)]
    result = decoder.decode(*messages, GOOD["gnmi"], kind="gnmi", senders=["192.0.2.2"] * len(messages) + ["192.0.2.1"])
    assert list(result.reasons.values()) == ["too_many_tables"] * 50
    assert len(messages) not in result.reasons
    decoder.forget()


def test_the_reactor_gets_a_turn_for_each_table_that_is_finished(decoder, monkeypatch):
    finished, made = [], groups.Rows
    monkeypatch.setattr(groups, "Rows", lambda *parts: finished.append(parts) or made(*parts))
    batch = make_batch("gnmi", [gnmi(f"t{n}", {"n": 1}) for n in range(20)])
    work = decode([batch], decoder.schemas, Budget(None, decoder.unknown))
    assert {len(finished) for _ in work} == set(range(21))


@pytest.mark.parametrize("replay", [False, True])
def test_events_with_any_subset_of_their_leaves_share_a_few_versions(decoder, replay):
    """Each row's marker must still tell the truth, though two senders disagree on which leaves are text or narrow."""
    rng, sent = random.Random(1), []
    for _ in range(300):
        narrow, word = rng.choice([(U32, "up"), (int, "5")])
        leaves = {"name": "e"} | {f"n{n}": narrow(n) for n in range(12)} | {f"t{n}": word for n in range(4)}
        sent.append({name: value for name, value in leaves.items() if name == "name" or rng.random() < 0.5})
    decoder.forget()
    messages = [cisco("events", kv_row({}, leaves)) for leaves in sent]
    if replay:
        work = decode([make_batch("cisco", messages)], decoder.schemas, Budget(None, decoder.unknown))
        parts = _finish(work).rows
    else:
        parts = decoder.decode(*messages, kind="cisco").parts
    assert sum(part.size for part in parts) == len(sent)
    assert len({column for part in parts for column in part.columns if is_marker(column)}) < 50
    for part in parts:
        (marker,) = filter(is_marker, part.columns)
        for leaves in (sent[message] for message in part.positions["message"]):
            found = {(role, name[13:]) for role, name in roles_in(marker, [f"cisco.events.{each}" for each in leaves])}
            narrow = {(Role.NARROW, name) for name, value in leaves.items() if type(value) is U32}
            tags = {(Role.TAG, name) for name, value in leaves.items() if value == "up"}
            assert found == {(Role.FIRST, "name"), *narrow, *tags}
    decoder.forget()


def random_members(rng, depth, scalars):
    def value():
        if depth and rng.random() < 0.35:
            return [random_members(rng, depth - 1, scalars) for _ in range(rng.randint(0, 3))]
        return [rng.choice(scalars) for _ in range(2)] if rng.random() < 0.1 else rng.choice(scalars)

    return {name: value() for name in rng.sample(NAMES, rng.randint(0, 4))}


def random_cisco(rng):
    scalars = ["x", "y", "12", 5, U32(6), -1, 0.5, True, b"\xff", (("uint64_value", 9), ("timestamp", NOW_MS + 1))]
    rows = [
        kv_row(random_members(rng, 1, scalars), random_members(rng, 3, scalars), delete=rng.random() < 0.1)
        for _ in range(rng.randint(0, 3))
    ]
    return cisco(rng.choice(["a", "a/state"]), *rows, node=rng.choice("rs"))


def random_gnmi(rng):
    def path():
        steps = [
            rng.choice(NAMES) + rng.choice(["", "", "[name=1]", "[name=2][id=x]"]) for _ in range(rng.randint(0, 3))
        ]
        return "/".join(steps)

    def value():
        return rng.choice([5, "x", as_json(random_members(rng, 2, ["x", "12", "1.5", 5, -1, None, True]))])

    deletes = [path() for _ in range(rng.choice([0, 0, 2]))]
    return gnmi(path(), {path(): value() for _ in range(rng.randint(0, 5))}, *deletes, target=rng.choice(["", "r"]))


def described(result, message):
    """All that is stored of one message, by each row's place in it: its table, time, values and marker."""
    rows = {}
    for part in result.parts:
        for at in np.flatnonzero(part.positions["message"] == message):
            cells = {column.key: values[at].as_py() for column, values in part.columns.items() if column != ID_LOW}
            rows[part.positions["row"][at]] = part.table, {key: cell for key, cell in cells.items() if cell is not None}
    return rows


@pytest.mark.parametrize(("kind", "make"), [("cisco", random_cisco), ("gnmi", random_gnmi)])
def test_a_message_makes_the_same_rows_alone_as_among_others(decoder, monkeypatch, kind, make):
    """A replay groups messages otherwise than the first pass did, and must make the same rows under the same ids."""
    rng = random.Random(kind)
    messages = [make(rng) for _ in range(30)]
    monkeypatch.setattr(pivot, "_MOST_CELLS", 20)
    monkeypatch.setattr(groups, "_EXACT_MARKERS", MAX_COLUMNS)
    together = decoder.decode(*messages, kind=kind)
    assert not together.refusals
    assert len(together.rows) > 60
    for place, message in enumerate(messages):
        assert described(decoder.decode(message, kind=kind), 0) == described(together, place)
