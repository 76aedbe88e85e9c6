"""One counter that is reported under several keys counts once, and two counters count twice. Both go by the truth."""

import itertools
import random

import pytest

from pbtwist.core.ids import ROW_BITS
from pbtwist.core.roles import Role, marker
from pbtwist.core.rows import ID_HIGH, ID_LOW
from pbtwist.series import block_writer, shards
from pbtwist.series.presence import Presence
from tests.query.support import ListStore, S, ask, attribute, row, tag

PORT, COUNT, REQUEST = tag("port"), attribute("n", "uint"), tag("request_id", "uint")
KEYED = marker(frozenset([(Role.KEY, "M.port")]))
END = 4 * 3600


@pytest.fixture(params=["raw", "summarised", "sharded"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(block_writer, "_SUMMARISED_ROWS", 1)
    monkeypatch.setattr(shards, "SHARD_ENTRIES", 1 if request.param == "sharded" else 1 << 16)
    return lambda rows: ListStore(rows) if request.param == "raw" else ListStore(rows).compact(tmp_path)


def port(address_at, count=lambda time: 10**9 + 100 * time, name="p"):
    """It reports every ten seconds, but for the times at which it has no address."""
    times = (time for time in range(10, END + 1, 10) if address_at(time))
    return [row(t, {PORT: name, COUNT: count(t), KEYED: True}, source=f"10.0.0.{address_at(t)}") for t in times]


def moving(*moves):
    """It starts at address 1, and each move has a time and the address from then on."""
    return lambda time: [1, *(address for since, address in moves if since <= time)][-1]


def rates(rows, folder, *select, **more):
    return {round(each["RATE(n)"], 3) for each in ask(rows, folder, *select, "RATE(n)", **more)}


def increase(rows, folder, **more):
    return sum(each["INCREASE(n)"] for each in ask(rows, folder, "INCREASE(n)", **more))


@pytest.mark.parametrize(
    "moves",
    [
        [(4000, 2), (4600, 1)],
        [(4000, 2), (4020, 1)],
        [(1000, 2), (12_000, 1)],
        [(30, 2), (600, 1)],
        [(4000, 2), (4600, 3), (5000, 1), (6000, 2), (7000, 3), (8000, 1)],
        [(4000, 2), (4600, 3), (5000, 2), (6000, 1)],
        [(4000, 2), (4600, 1), (8000, 2), (8500, 1)],
    ],
)
def test_a_router_that_moves_and_comes_back_counts_once(store, tmp_path, moves):
    rows = store(port(moving(*moves)) + port(moving(*moves), name="q"))
    for time in [], ["T"], ["T=60"], ["T=3600"]:
        assert rates(rows, tmp_path, *time) == {200}, time
    cuts = [0, 4010 * S, 4300 * S, 7200 * S, END * S + 1]
    parts = [increase(rows, tmp_path, start_time=a, end_time=b - 1) for a, b in itertools.pairwise(cuts)]
    assert sum(parts) == increase(rows, tmp_path) == 200 * (END - 10)


def test_so_does_one_that_is_back_for_only_two_reports(store, tmp_path):
    rows = store(port(moving((4000, 2), (4600, 1), (4620, 2), (5000, 1), (5500, 2), (6000, 1))))
    assert increase(rows, tmp_path) == 100 * (END - 10)


@pytest.mark.parametrize(
    "moves",
    [
        [(4000, 2), (4010, 1), (4020, 2), (5000, 1)],
        [(4000, 2), (5000, 1), (5010, 2), (5020, 1)],
        [(2000, 2), (3000, 1), (4000, 2), (5000, 1), (6000, 2), (6010, 1), (6020, 2)],
    ],
)
def test_a_hand_over_may_bounce(store, tmp_path, moves):
    """Each address has a step that passes over a single report of the other, and those two overlap by a period."""
    rows = store(port(moving(*moves)))
    assert rates(rows, tmp_path, "T=60", start_time=4200 * S, end_time=4790 * S) == {100}
    assert 0 <= increase(rows, tmp_path) - 100 * (END - 10) <= 100 * 10


def test_two_that_overlap_for_twenty_reports_are_two_routers(store, tmp_path):
    rows = port(moving((4000, None), (8000, 1))) + port(moving((0, None), (3800, 2), (7910, None)))
    assert increase(store(rows), tmp_path) == 100 * (END - 10 + 4100)


def test_a_short_stay_just_after_a_long_one_loses_nothing(store, tmp_path):
    rows = store(port(moving((4000, 2), (6000, 1), (6050, 2), (6100, 1))))
    assert increase(rows, tmp_path) == 100 * (END - 10)


@pytest.mark.parametrize("before", [0, 5])
def test_a_few_errors_at_another_address_count_once(store, tmp_path, before):
    rows = store(port(moving((4000, 2), (4600, 1)), lambda time: before + 7 * (time > 4300)))
    assert increase(rows, tmp_path) == 7


def test_errors_that_are_sent_only_when_they_change_are_not_taken_for_a_move(store, tmp_path):
    """The second router counts from 3 to 4 while the first has nothing to say between its own 3 and 4."""
    rows = [
        row(time, {PORT: "p", COUNT: count, KEYED: True}, source=source)
        for source, counts in [
            ("10.0.0.1", {100: 1, 200: 2, 300: 3, 9000: 4}),
            ("10.0.0.2", {4000: 3, 4100: 4}),
        ]
        for time, count in counts.items()
    ]
    assert increase(store(rows), tmp_path) == 3 + 1


def test_stray_zeros_just_before_a_move_make_no_peak(store, tmp_path):
    rows = port(moving((4000, 2), (4600, 1)), lambda time: (10**9 + 100 * time) * (not 3950 < time < 4000))
    assert increase(store(rows), tmp_path) <= 100 * (END - 10 + 600)


def test_an_address_keeps_only_what_the_other_did_not_report(store, tmp_path):
    rows = store(port(moving((4000, None), (5000, 2), (5600, 1))))
    first = [[{"name": "Source", "op": 1, "value": "10.0.0.1"}]]
    assert increase(rows, tmp_path, where=first) == 100 * (END - 10 - 590)
    assert (increase(rows, tmp_path), rates(rows, tmp_path, "T=60")) == (100 * (END - 10), {100})


@pytest.mark.parametrize("other", [moving((0, 2)), moving((0, 2), (4100, None), (4200, 2), (4300, None), (4400, 2))])
def test_a_router_that_loses_reports_is_not_taken_for_another_with_equal_counts(store, tmp_path, other):
    rows = store(port(moving((4000, None), (4600, 1))) + port(other))
    assert (increase(rows, tmp_path), rates(rows, tmp_path, "T=3600")) == (200 * (END - 10), {200})


def test_nor_is_it_taken_for_a_short_lived_one_with_other_counts(store, tmp_path):
    visitor = port(moving((0, None), (4100, 2), (4510, None)), lambda time: 100 * time)
    assert increase(store(port(moving((4000, None), (4600, 1))) + visitor), tmp_path) == 100 * (END - 10 + 400)


@pytest.mark.parametrize("apart_by", ["address", "tag"])
def test_senders_with_like_counts_and_outages_of_their_own_all_count(store, tmp_path, apart_by):
    """Each gets through for a while when another is cut off."""
    rng, rows, truth = random.Random(1), [], 0
    roles = marker(frozenset([(Role.FIRST, "M.port"), (Role.TAG, "M.worker")]))
    for number in range(6):
        source, worker = (f"10.0.0.{number}", "w") if apart_by == "address" else ("10.0.0.1", f"w{number}")
        silent, counts = 0, []
        for time in range(10, 3000, 10):
            silent = max(0, silent - 1) or (rng.random() < 0.05 and 200 < time < 2000) * rng.choice([4, 10, 60])
            if not silent:
                counts.append(100 * time + 2000 * number)
                rows.append(
                    row(time, {PORT: "p", tag("worker"): worker, COUNT: counts[-1], roles: True}, source=source)
                )
        truth += counts[-1] - counts[0]
    assert increase(store(rows), tmp_path) == truth


def test_like_routers_that_are_all_cut_off_again_and_again_are_not_compared_in_pairs(store, tmp_path, monkeypatch):
    """Each comes back just before all the others' long outage and leaves just after, as in a hand-over that bounces."""
    monkeypatch.delattr(Presence, "side_by_side")
    rows = []
    for number in range(1, 6):
        moves = [(3000, None), (3200, number), (3400, None), (7000, number), (7200, None), (7400, number)]
        rows += port(moving((0, number), *moves))
    assert increase(store(rows), tmp_path) == 5 * 100 * (END - 10)


@pytest.mark.parametrize(("rate", "lost"), [(10**5, 20), (10**7, 0)])
def test_a_narrow_counter_that_wraps_at_another_address_counts_once(store, tmp_path, rate, lost):
    """The two hand-overs are lost if the first address sees a fall. The faster counter has passed its old value."""
    narrow = {marker(frozenset([(Role.KEY, "M.port"), (Role.NARROW, "M.n")])): True}
    rows = port(moving((4000, 2), (4600, 1)), lambda time: rate * (time - 4305) % 2**32)
    rows = store([{column: value for column, value in each.items() if column != KEYED} | narrow for each in rows])
    assert increase(rows, tmp_path) == rate * (END - 10 - lost)


def messages(entries_at, roles):
    return [
        row(time, {PORT: "p", marker(frozenset(roles)): True, ID_HIGH: 1, ID_LOW: time << ROW_BITS | place} | entry)
        for time in range(10, END + 1, 10)
        for place, entry in enumerate(entries_at(time))
    ]


@pytest.mark.parametrize("every", [10, 5000])
def test_entries_that_tie_may_change_places(store, tmp_path, every):
    def entries_at(time):
        counts = [0, 1000 + time, 10**6 + 20 * time, 10**9 + 300 * time]
        return [{COUNT: count} for count in random.Random(time // every).sample(counts, 4)]

    rows = store(messages(entries_at, [(Role.FIRST, "M.port")]))
    assert (rates(rows, tmp_path, "T=60"), rates(rows, tmp_path, "T=3600")) == ({321}, {321})
    assert increase(rows, tmp_path) == 321 * (END - 10)


@pytest.mark.parametrize(("lacks", "lost"), [((), 0), ((5000, 5010), 40)])
def test_large_counters_may_change_places_though_their_width_is_not_known(store, tmp_path, lacks, lost):
    """Any integer in rows that pbtwist 0.1.0 stored may have 32 bits."""

    def entries_at(time):
        counts = [None if time in lacks else 10**6 + 10**5 * time, 10**12 + 10**8 * time]
        return [{COUNT: count} for count in counts[:: -1 if time > 5000 else 1]]

    rows, rate = store(messages(entries_at, [(Role.FIRST, "M.port"), (Role.NARROW, "M.n")])), 10**8 + 10**5
    assert 0 <= rate * (END - 10) - increase(rows, tmp_path) <= rate * lost


@pytest.mark.parametrize("lacking", [None, 0])
@pytest.mark.parametrize("which", [0, 1])
def test_they_make_no_peak_if_one_lacks_the_counter_just_then(tmp_path, lacking, which):
    def entries_at(time):
        counts = [10**6 + time, 10**9 + 300 * time]
        counts[which] = lacking if 4980 <= time <= 5020 else counts[which]
        return [{COUNT: count} for count in counts[:: -1 if time > 5000 else 1]]

    assert 0 <= 301 * (END - 10) - increase(messages(entries_at, [(Role.FIRST, "M.port")]), tmp_path) <= 301 * 60


def test_entries_whose_ids_never_recur_count_once_when_a_tag_of_one_comes_back(store, tmp_path):
    def entries_at(time):
        small = {COUNT: 1000 + time, REQUEST: 2 * time, tag("note"): "ab"[4000 < time < 9000]}
        return [small, {COUNT: 10**9 + 100 * time, REQUEST: 2 * time + 1, tag("note"): "a"}]

    rows = store(messages(entries_at, [(Role.FIRST, "M.port"), (Role.TAG, "M.note"), (Role.ID, "M.request_id")]))
    assert (rates(rows, tmp_path, "T=600"), increase(rows, tmp_path)) == ({101}, 101 * (END - 10))
