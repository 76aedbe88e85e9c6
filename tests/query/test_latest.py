"""LAST: which row is a series' latest, from raw rows and from blocks."""

import random

import pytest

from pbtwist.core.roles import Role, marker
from pbtwist.core.rows import TIME
from pbtwist.query.engine import Job, Limits
from pbtwist.series import shards, succession
from testbed.collector import free_port
from testbed.vendor_messages import gnmi
from tests.query.support import NOW, ListStore, S, attribute, row, tag

MAY = 1_779_019_200
ROUTER, PORT, STATE, GONE = tag("router"), tag("port"), tag("state"), attribute("deleted", "bool")
OCTETS, HEAT = attribute("octets", "uint"), attribute("heat", "double")


def schema(**roles):
    pairs = ((Role[role], column.name) for role, columns in roles.items() for column in columns)
    return {marker(frozenset(pairs)): True}


KEYED = schema(KEY=[ROUTER, PORT])
UNKEYED = schema(FIRST=[ROUTER], TAG=[PORT, STATE])
ON_CHANGE = schema(KEY=[ROUTER, PORT], CHANGES=[TIME])
DELETE = schema(KEY=[ROUTER, PORT], DELETED=[GONE]) | {GONE: True}


@pytest.fixture(params=["raw", "blocks", "mixed"])
def stored(request, tmp_path):
    def stored(rows):
        store = ListStore(sorted(rows, key=lambda each: each[TIME]), bundle=len(rows) // 3 + 1)
        for bundle in list(store.bundles)[: {"raw": 0, "mixed": 2, "blocks": 3}[request.param]]:
            store.compact(tmp_path, [bundle])
        return store

    return stored


def values(answer):
    return [tuple(each.values()) for each in answer]


def flapping(roles, stagger, rng):
    """Port a is down in the middle, b at the end, c for one report near the end, and d never."""
    down = {"a": range(20, 25), "b": range(57, 60), "c": [58], "d": []}
    return [
        row(
            1000 + 10 * n + place * stagger * (1 + rng.random() / 10),
            roles | {ROUTER: "r", PORT: port, STATE: "DOWN" if n in down[port] else "UP"} | {HEAT: 40 + n % 7},
        )
        for n in range(60)
        for place, port in enumerate(down)
    ]


@pytest.mark.parametrize("roles", [KEYED, UNKEYED], ids=["keys", "no keys"])
@pytest.mark.parametrize("stagger", [0, 0.01, 2.5])
def test_a_port_that_flapped_has_one_latest_state(ask, stored, roles, stagger):
    store, now = (
        stored(flapping(roles, stagger, random.Random(1))),
        [("a", "UP"), ("b", "DOWN"), ("c", "UP"), ("d", "UP")],
    )
    assert values(ask(store, "port", "LAST(state)")) == now
    assert values(ask(store, "port", "state", "LAST(heat)")) == [(*each, 43) for each in now]
    assert values(ask(store, "port", "LAST(state)", where=[{"name": "state", "op": 1, "value": "DOWN"}])) == now[1:2]
    assert values(ask(store, "port", "LAST(state)", end_time=1229 * S))[0] == ("a", "DOWN")


@pytest.mark.parametrize("most_rows", [500, 1_000_000])
@pytest.mark.parametrize("seconds", [45, 10_000])
def test_a_port_without_keys_has_one_state_despite_jitter_and_loss(ask, stored, monkeypatch, most_rows, seconds):
    monkeypatch.setattr(succession, "_MOST_ROWS", most_rows)
    rng, rows, now = random.Random(3), [], []
    for router in "rs":
        for place, port in enumerate("abcdef"):
            down = rng.choice([range(50, 55), [149], range(147, 150), [148], range(140, 148)])
            for n in (n for n in range(150) if n == 149 or n in down or rng.random() > 0.05):
                tags = {ROUTER: router, PORT: port, STATE: "DOWN" if n in down else "UP"}
                rows.append(row(100 + 60 * n + place + rng.uniform(-5, 5), UNKEYED | tags | {HEAT: n}))
            now.append((router, port, tags[STATE], 149))
    start = max(0, 9055 - 2 * seconds) * S
    assert values(ask(stored(rows), "router", "port", "state", "LAST(heat)", start_time=start)) == now


def test_a_state_that_is_its_levels_first_tag_tells_no_series_apart(ask, stored):
    store = stored(flapping(schema(KEY=[ROUTER, PORT], FIRST=[STATE]), 0, random.Random(1)))
    assert values(ask(store, "port", "LAST(state)", where="state=DOWN")) == [("b", "DOWN")]


def test_things_that_report_side_by_side_all_have_a_latest_value(ask, stored):
    rng, rows, latest = random.Random(2), [], {}
    for router in map(str, range(10)):
        for port, period in (("a", 10), ("b", 60), ("c", None), ("d", None)):
            time = 1000 + rng.random() * 10
            while (time := time + (period or rng.expovariate(0.1))) < 1600:
                latest[router, port] = heat = rng.randint(0, 50)
                rows.append(row(time, UNKEYED | {ROUTER: router, PORT: port, STATE: "UP", HEAT: heat}))
    assert values(ask(stored(rows), "router", "port", "LAST(heat)")) == [(*key, heat) for key, heat in latest.items()]


def test_a_group_has_the_newest_value_of_its_series(ask, stored):
    rows = [row(10 * n + late, KEYED | {ROUTER: "r", PORT: port, OCTETS: base + n}) for n in range(1, 99)
            for port, late, base in (("a", 0, 900), ("b", 1, 100), ("c", 1, 200))]  # fmt: skip
    assert values(ask(stored(rows), "LAST(octets)", "LAST(T)")) == [(298, 981 * S)]


def test_a_deleted_series_is_left_out_until_it_reports_again(ask, stored):
    def port(name):
        return {ROUTER: "r", PORT: name}

    rows = [row(t, KEYED | port(name) | {OCTETS: t}) for name in "abcd" for t in range(10, 101, 10)]
    rows += [row(105, DELETE | port("a")), row(55, DELETE | port("b")), row(100, DELETE | port("c"))]
    store = stored([*rows, row(110, DELETE | port("d"), source="10.9.9.9")])
    assert values(ask(store, "port", "LAST(octets)")) == [("b", 100), ("c", 100), ("d", 100)]
    assert values(ask(store, "port", "LAST(octets)", end_time=59 * S)) == [("a", 50), ("c", 50), ("d", 50)]
    assert ask(stored([*rows, row(110, DELETE | {ROUTER: "r"})]), "port", "LAST(octets)") == []


def test_a_devices_deletes_of_an_entry_a_container_and_a_leaf(start):
    port = free_port()
    collector = start(config=f'[[listen]]\nudp = {port}\nformat = "gnmi"')
    leaves = {"octets": 5, "oper-status": "UP"}
    sent = [
        gnmi(f"ports/port[name={name}]/state", leaves, time=time * 10**9) for name in "abcd" for time in (MAY, MAY + 9)
    ]
    deleted = "port[name=a]", "port[name=b]/state", "port[name=c]/state/oper-status"
    collector.send_udp(*sent, gnmi("ports", {}, *deleted, time=(MAY + 20) * 10**9), port=port)
    collector.settle(9)
    for _ in ("raw", "compacted"):
        for column in ("T", "name"):
            assert [each["name"] for each in collector.query("port.state", "name", f"LAST({column})")] == ["c", "d"]
        answer = collector.query("port.state", "name", "LAST(octets)", "LAST(oper_status)")
        assert values(answer) == [("c", 5), ("d", 5, "UP")]
        collector.cli("compact").check_returncode()


@pytest.mark.parametrize("window_rows", [2, 10_000])
def test_a_value_that_is_reported_on_change_holds_until_the_next(ask, stored, window_rows):
    changes = [
        (10, "a", "UP"),
        (20, "b", "UP"),
        (30, "b", "DOWN"),
        (1070, "a", "DOWN"),
        (40, "c", "UP"),
        (50, "d", "UP"),
    ]
    rows = [row(t, ON_CHANGE | {ROUTER: "r", PORT: port, STATE: state}) for t, port, state in changes]
    rows += [row(t, DELETE | {ROUTER: "r", PORT: port}) for t, port in ((60, "c"), (1150, "d"))]
    store = stored([*rows, row(70, KEYED | {ROUTER: "r", PORT: "sampled", STATE: "UP"})])
    more = {"start_time": 1000 * S, "end_time": 1199 * S, "limits": Limits(window_rows=window_rows)}
    assert values(ask(store, "port", "LAST(state)", **more)) == [("a", "DOWN"), ("b", "DOWN")]
    by_time = [(time // S, *rest) for time, *rest in values(ask(store, "T=1m", "port", "LAST(state)", **more))]
    assert by_time == [
        *((960, "a", "UP"), (960, "b", "DOWN"), (960, "d", "UP")),
        *((1020, "a", "DOWN"), (1020, "b", "DOWN"), (1020, "d", "UP")),
        *((1080, "a", "DOWN"), (1080, "b", "DOWN"), (1080, "d", "UP")),
        *((1140, "a", "DOWN"), (1140, "b", "DOWN")),
    ]
    assert len(ask(store, "T=1h", "LAST(state)", start_time="now-2h", end_time=2**62)) == 3


def test_expired_rows_of_a_block_are_not_the_latest(ask, stored):
    store = stored([row(t, KEYED | {ROUTER: "r", PORT: "a", OCTETS: t}) for t in range(1, 50)])
    store.expired_until = NOW + 1
    assert ask(store, "LAST(octets)") == []


def test_blocks_give_the_latest_values_without_their_rows(ask, tmp_path, monkeypatch):
    rows = [
        row(60 * n, KEYED | {ROUTER: "r", PORT: port, STATE: "UP", OCTETS: n, HEAT: n % 7})
        for n in range(1, 2000)
        for port in "abc"
    ]
    store, read = ListStore(rows).compact(tmp_path), []
    monkeypatch.setattr(Job, "has_read", lambda _, count: read.append(count))
    answer = ask(store, "port", "LAST(octets)", "LAST(heat)", "LAST(state)")
    assert values(answer) == [(port, 1999, 4, "UP") for port in "abc"]
    assert sum(read) <= 3 * 3 * 2


def plainly(rows, start, end, width):
    """Return each bucket's ports and their octets, by going through all the rows for each."""
    found = []
    for bucket in range(start // width, end // width + 1):
        low, high = max(start, bucket * width), min(end, (bucket + 1) * width - 1)
        for port in "abc":
            own = [each for each in rows if each[PORT] == port and each[TIME] <= high]
            if readings := [
                (each[TIME], each[OCTETS], ON_CHANGE.keys() <= each.keys()) for each in own if OCTETS in each
            ]:
                time, octets, lasts = max(readings)
                if (lasts or time >= low) and not any(GONE in each and each[TIME] > time for each in own):
                    found.append((bucket * width, port, octets))
    return found


@pytest.mark.parametrize("seed", range(15))
def test_random_changes_deletes_and_late_rows(ask, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shards, "SHARD_ENTRIES", 1 + 100 * (seed % 2))
    rng, rows = random.Random(seed), []
    for port in "abc":
        schema, octets = rng.choice([KEYED, ON_CHANGE]), 0
        for time in sorted(rng.choices(range(1, 600), k=rng.choice([3, 40, 300]))):
            octets += rng.randint(-1 * (port == "c"), 9) + 1
            given = rng.choices([schema | {OCTETS: octets}, schema, DELETE], [20, 2, 1])[0]
            rows.append(row(time, given | {ROUTER: port.upper(), PORT: port}))
    rows.sort(key=lambda each: each[TIME] + rng.choice([0] * 9 + [200 * S]))
    rows.append(row(600, KEYED | {ROUTER: "A", PORT: "a", OCTETS: 1}))
    store = ListStore(rows, bundle=len(rows) // 4 + 1)
    for bundle in rng.sample(list(store.bundles), rng.randint(0, 3)):
        store.compact(tmp_path, [bundle])
    for seconds in (7, 60, 10**6):
        start, end = sorted(rng.choices([0, 600 * S, *(rng.randrange(600 * S) for _ in range(3))], k=2))
        more = {"start_time": start, "end_time": end, "limits": Limits(window_rows=rng.choice([40, 10_000]))}
        wanted = plainly(rows, start, end, seconds * S)
        assert values(ask(store, f"T={seconds}", "port", "LAST(octets)", **more)) == wanted
    assert values(ask(store, "port", "LAST(octets)", **more)) == [each[1:] for each in wanted]
