"""The engine's rates are those of the traffic that made the counters."""

import math
import random
from collections import Counter
from itertools import pairwise

import pytest

from pbtwist.core.rows import TIME
from tests.series.fleets import COUNTER, S, random_fleet
from tests.series.support import Subject, seeds, shrink_sizes

HARMLESS = ["jitter", "loss", "outages", "zeros", "repeats", "absences", "retypes", "schemas"]
"""These lose nothing: the readings around them still say what passed."""
CHANGING_TAGS = ["edits", "flaps", "blinks"]


def stored(rng, fleet, folder):
    subject = Subject(folder)
    subject.add_in_bundles(rng, fleet.messages)
    subject.compact_some(rng)
    return subject


def passed(fleet, start, end):
    """Return what each router carried between two times."""
    totals = Counter()
    for router, _, since, until, amount in fleet.traffic:
        if max(start, since) < min(end, until):
            totals[router] += amount * (min(end, until) - max(start, since)) / (until - since)
    return totals


def heard(fleet):
    """Return the time of each router's first report, and of its last."""
    spans = {}
    for first, *_ in fleet.messages:
        router = next(value for column, value in first.items() if column.name == "M.name")
        spans[router] = spans.get(router, (first[TIME],))[0], first[TIME]
    return spans


def while_all_report(fleet):
    """Return the time in which every port has had a reading above zero, and has one to come."""
    firsts, lasts = {}, {}
    for rows in fleet.messages:
        ports = [{column.name: value for column, value in row.items()} for row in rows]
        if all(0 < (port[COUNTER] or 0) < math.inf for port in ports):
            firsts.setdefault(kind := (ports[0]["M.name"], ports[0]["M.ports.state"] == "SLOW"), rows[0][TIME])
            lasts[kind] = rows[0][TIME]
    return max(firsts.values()) + 3 * max(fleet.periods), min(lasts.values()) - 3 * max(fleet.periods)


def some(rng, faults):
    return rng.sample(faults, rng.choice([1, 3, len(faults)]))


def harmless(rng):
    """Entries that tie can't be followed through a change of tags, so a fleet has one or the other."""
    return some(rng, HARMLESS + rng.choice([CHANGING_TAGS, CHANGING_TAGS, ["ties"], ["classes"]]))


@pytest.mark.parametrize("seed", seeds(5))
def test_a_steady_total_is_right_in_every_bucket(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    fleet = random_fleet(rng, harmless(rng), [10, 15, 30], 4000, rng.randint(1, 5), 2, 0.005)
    subject, (start, end) = stored(rng, fleet, tmp_path), while_all_report(fleet)
    if end - start < 300 * S:
        pytest.skip("an outage leaves no time in which all routers report")
    total = sum(passed(fleet, start, end).values()) / (end - start) * S
    for time in [], ["T"], ["T=5"], ["T=60"], ["T=3600"]:
        answer = subject.answer([*time, "RATE(n)"], start_time=start, end_time=end)
        assert "warnings" not in answer
        assert answer["value"]
        for row in answer["value"]:
            # Counters are whole numbers, so each of up to 20 may be out by 1 in an interval of 8 s or more.
            assert float(row["RATE(n)"]) == pytest.approx(total, rel=1e-9, abs=20 / 8), (time, row, fleet.faults)


@pytest.mark.parametrize("seed", seeds(5))
def test_a_varying_rate_is_near_the_truth(seed, tmp_path, monkeypatch):
    """A reboot, a move or a wrap that can't be told from a reboot loses an interval, which the others make up for."""
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    faults = some(rng, ["jitter", "loss", "repeats", "absences", "reboots", "moves", "returns", *CHANGING_TAGS])
    fleet = random_fleet(rng, ["varying", *faults], [10, 15], 4000, rng.randint(1, 4), 2, 0.005)
    subject, (start, end) = stored(rng, fleet, tmp_path), while_all_report(fleet)
    truth, rows = passed(fleet, start, end), subject.answer(["name", "RATE(n)"], start_time=start, end_time=end)
    rates = {row["name"]: float(row["RATE(n)"]) for row in rows["value"]}
    assert rates == pytest.approx({name: amount / (end - start) * S for name, amount in truth.items()}, rel=0.03), (
        faults
    )


@pytest.mark.parametrize("seed", seeds(5))
def test_the_parts_of_a_range_add_up_to_all_that_passed(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    faults = rng.choice(
        [
            harmless(rng),
            ["ties", "swaps", "loss", "jitter"],
            ["wraps", *some(rng, ["jitter", "repeats", rng.choice(["ties", "blinks"])])],
        ]
    )
    fleet = random_fleet(rng, ["varying", *faults], [10, 15, 30], 3000, rng.randint(1, 3), 2, 0.005)
    subject, increases = stored(rng, fleet, tmp_path), Counter()
    cuts = [0, *sorted(rng.sample(range(fleet.start, fleet.end), 3)), 2 * fleet.end]
    for start, end in pairwise(cuts):
        for row in subject.answer(["name", "INCREASE(n)"], start_time=start, end_time=end - 1)["value"]:
            increases[row["name"]] += row["INCREASE(n)"]
    for router, span in heard(fleet).items():
        # Only a port whose first or last readings are missing can lose any, and each counter is rounded down.
        truth, loses = passed(fleet, *span)[router], {"zeros", "absences"} & fleet.faults
        least = passed(fleet, *while_all_report(fleet))[router] if loses else truth
        assert least - 4 <= increases[router] <= truth + 4, faults
