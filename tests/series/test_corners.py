"""Corners of the rules that random fleets meet only now and then."""

import random
from decimal import Decimal

import pytest

from pbtwist.core.ids import ROW_BITS
from pbtwist.core.roles import Role, marker
from pbtwist.core.rows import ID_HIGH, ID_LOW, Column
from tests.query.support import ListStore, S, ask, attribute, row, tag

PORT, STATE, NOTE, COUNT = tag("port"), tag("state"), tag("note"), attribute("n", "uint")
ROLES = frozenset([(Role.FIRST, "M.port"), (Role.TAG, "M.state"), (Role.TAG, "M.note")])


def readings(counts, states=None, notes=None, roles=ROLES):
    states, notes = states or "u" * len(counts), notes or "a" * len(counts)
    return [
        row(10 * (1 + step), {PORT: "p", STATE: state.strip(), NOTE: note, COUNT: count, marker(roles): True})
        for step, (count, state, note) in enumerate(zip(counts, states, notes, strict=True))
    ]


def rising(count, lacking=()):
    return [(10**9 + 1000 * step) * (step not in lacking) for step in range(count)]


def increase(rows, folder):
    return sum(each["INCREASE(n)"] for each in ask(rows, folder, "INCREASE(n)"))


def test_a_tag_may_change_while_reports_lack_the_counter(tmp_path):
    assert increase(readings(rising(8, lacking=(3, 4)), "uuuudddd"), tmp_path) == 7000
    assert increase(readings(rising(10, lacking=(5,)), "u " * 5), tmp_path) == 9000


def test_the_first_reports_may_lack_the_counter_but_a_real_start_from_zero_counts(tmp_path):
    assert increase(readings(rising(8, lacking=(0,))), tmp_path) == 6000
    assert increase(readings(rising(8, lacking=(0, 1))), tmp_path) == 5000
    assert increase(readings([0, 5000, 5100]), tmp_path) == 5100
    assert increase(readings([0, 10**9, 10**9]), tmp_path) == 10**9
    assert increase(readings([0, 0, 0, 10**9, 10**9 + 1]), tmp_path) == 10**9 + 1


@pytest.mark.parametrize("compacted", [False, True])
def test_entries_that_go_by_their_order_make_no_peak_when_one_comes_or_goes(tmp_path, compacted):
    """Three entries count 1/s each, from far apart. The first leaves at 100 s, and a new one joins at 200 s."""
    roles, rows = frozenset([(Role.FIRST, "M.port")]), []
    for time in range(10, 310, 10):
        counts = [10**3, 10**6, 10**9][time >= 100 :] + [0] * (time >= 200)
        ids = ({ID_HIGH: 1, ID_LOW: time << ROW_BITS | place} for place in range(3))
        rows += [row(time, {PORT: "p", COUNT: count + time, marker(roles): True}) | next(ids) for count in counts]
    store = ListStore(rows).compact(tmp_path) if compacted else rows
    rates = {found["T="] // S: found["RATE(n)"] for found in ask(store, tmp_path, "T=50", "RATE(n)")}
    assert [rates[start] for start in range(0, 300, 50)] == pytest.approx([3, 3, 2, 2, 3, 3], abs=1e-5)


def test_a_tag_that_comes_back_while_another_changes_counts_nothing_twice(tmp_path):
    assert increase(readings(rising(9), "uuuuuuddd", "aaabbbaaa"), tmp_path) == 8000


def test_a_zero_near_the_top_of_a_32_bit_counter_is_no_wrap(tmp_path):
    counts = [(2**32 - 4500 + 1000 * step) % 2**32 * (step != 3) for step in range(8)]
    assert increase(readings(counts, roles=ROLES | {(Role.NARROW, "M.n")}), tmp_path) == 7000


@pytest.mark.parametrize("states", ["uuuudddddddd", "uuuuduuudduu", "u " * 6])
@pytest.mark.parametrize("step", [1000, 10**9])
def test_a_tag_may_change_just_where_a_32_bit_counter_wraps(tmp_path, states, step):
    counts = [(step * (n - 4) + 1) % 2**32 for n in range(12)]
    assert increase(readings(counts, states, roles=ROLES | {(Role.NARROW, "M.n")}), tmp_path) == 11 * step


def test_a_counter_wraps_though_another_sender_has_it_as_a_duration(tmp_path):
    rows = readings([10**9 * step % 2**32 for step in range(1, 9)], roles=ROLES | {(Role.NARROW, "M.n")})
    rows.append(row(10, {Column("M.n", "decimal"): Decimal(1)}, source="10.0.0.2"))
    assert increase(rows, tmp_path) == 7 * 10**9


def test_a_large_counter_stays_exact_though_another_sender_has_it_as_a_duration(tmp_path):
    rows = readings([2**63 + (10**15 + 1) * step for step in range(4)])
    durations = [Decimal("0.000000001"), Decimal("2.5")]
    rows += [row(t, {Column("M.n", "decimal"): each}, source="10.0.0.2") for t, each in enumerate(durations, 1)]
    found = [each["INCREASE(n)"] for each in ask(rows, tmp_path, "Source", "INCREASE(n)", exact=True)]
    assert found == [3 * 10**15 + 3, Decimal("2.499999999")]


def test_a_tag_and_the_time_have_the_same_increase_once_compacted(tmp_path):
    number, roles = tag("error_number", "uint"), frozenset([(Role.FIRST, "M.port"), (Role.ID, "M.error_number")])
    store = ListStore([row(t, {PORT: "p", number: 1 + t // 30, marker(roles): True}) for t in range(10, 610, 10)])
    expected = [{"INCREASE(error_number)": 20, "INCREASE(T)": 590 * S}]
    assert ask(store, tmp_path, "INCREASE(error_number)", "INCREASE(T)") == expected
    assert ask(store.compact(tmp_path), tmp_path, "INCREASE(error_number)", "INCREASE(T)") == expected


def test_a_delete_ends_a_series(tmp_path):
    """Port p counts 10/s, is deleted at 205 s, and is made anew with a higher count. Port q counts 1/s throughout."""
    gone, roles = attribute("deleted", "bool"), frozenset([(Role.KEY, "M.port")])
    counts = [("q", t, t) for t in range(10, 1000, 10)] + [("p", t, 10 * t) for t in range(10, 201, 10)]
    counts += [("p", t, 10**6 + 10 * t) for t in range(600, 1000, 10)]
    rows = [row(t, {PORT: port, COUNT: count, marker(roles): True}) for port, t, count in counts]
    rows.append(row(205, {PORT: "p", gone: True, marker(roles | {(Role.DELETED, "M.deleted")}): True}))
    for each in (rows, ListStore(rows).compact(tmp_path)):
        assert [found["INCREASE(n)"] for found in ask(each, tmp_path, "port", "INCREASE(n)")] == [1900 + 3900, 980]
        rates = {found["T="] // S: found["RATE(n)"] for found in ask(each, tmp_path, "T=100", "RATE(n)")}
        assert [rates[start] for start in (100, 200, 300, 500, 700)] == pytest.approx([11, 1.5, 1, 1, 11], abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_a_port_that_changes_its_state_is_not_joined_to_one_that_reports_just_before_it(tmp_path, seed):
    rng, rows = random.Random(seed), []
    roles = marker(frozenset([(Role.FIRST, "M.note"), (Role.TAG, "M.port"), (Role.TAG, "M.state")]))
    for place, port in enumerate("abcdefgh"):
        start, down = rng.randrange(10**9, 10**12), rng.choice([(), (19,), (18, 19), (9,), (9, 10, 11)])
        for step in range(20):
            values = {NOTE: "r", PORT: port, STATE: "ud"[step in down], COUNT: start + 1000 * step, roles: True}
            rows.append(row(10 + 10 * step + place + rng.random(), values))
    assert [each["INCREASE(n)"] for each in ask(rows, tmp_path, "port", "INCREASE(n)")] == [19_000] * 8


@pytest.mark.parametrize("spread", [0.05, 10], ids=["in any order", "staggered"])
@pytest.mark.parametrize("compacted", [False, True])
def test_ports_with_like_counts_stay_apart_though_reports_are_lost(tmp_path, spread, compacted):
    """Each port has its own messages, and only a later tag tells them apart. All have counted 100/s from one start."""
    rng, rows, truth = random.Random(3), [], []
    roles = marker(frozenset([(Role.FIRST, "M.note"), (Role.TAG, "M.port")]))
    for port in range(30):
        start = 10 + rng.random() * spread
        times = [start + 10 * step + rng.random() / 20 for step in range(60) if step < 4 or rng.random() > 0.05]
        counts = [round(100 * time) + rng.randrange(50) for time in times]
        rows += [
            row(t, {NOTE: "r", PORT: f"{port:02}", COUNT: n, roles: True}) for t, n in zip(times, counts, strict=True)
        ]
        truth.append(counts[-1] - counts[0])
    store = ListStore(rows).compact(tmp_path) if compacted else rows
    assert [each["INCREASE(n)"] for each in ask(store, tmp_path, "port", "INCREASE(n)")] == truth


def test_a_status_may_alternate_for_a_while(tmp_path):
    assert increase(readings(rising(18), "uuuudududududddddd"), tmp_path) == 17_000


@pytest.mark.parametrize("stages", ["dt", "dti", "dtiac"])
@pytest.mark.parametrize("compacted", [False, True])
def test_a_status_may_pass_through_the_same_stages_each_time(tmp_path, stages, compacted):
    states = stages.join("u" * count for count in (100, 3, 150, 140, 30))
    rows = readings(rising(len(states)), states)
    assert increase(ListStore(rows).compact(tmp_path) if compacted else rows, tmp_path) == 1000 * (len(states) - 1)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_counter_that_is_text_may_be_its_levels_first_tag(tmp_path, compacted):
    text, roles = tag("inner.n"), marker(frozenset([(Role.FIRST, "M.port"), (Role.FIRST, "M.inner.n")]))
    rows = [
        row(10 + 10 * step, {PORT: port, text: str(10**6 + step // 6 * size), roles: True})
        for step in range(61)
        for port, size in (("a", 60), ("b", 120))
    ]
    store = ListStore(rows).compact(tmp_path) if compacted else rows
    assert [each["RATE(n)"] for each in ask(store, tmp_path, "port", "RATE(n)")] == pytest.approx([1, 2])
