"""The engine's rates equal the oracle's, for random fleets and questions, however the rows are stored."""

import random

import pytest

from tests.series.fleets import FAULTS, random_fleet
from tests.series.support import check_rates, random_question, seeds, shrink_sizes, stored_somehow


def some_faults(rng):
    return ["varying", *rng.sample(FAULTS, rng.choice([1, 2, 4, 8, len(FAULTS)]))]


def check_fleet(rng, fleet, folder, widths):
    for subject in stored_somehow(rng, fleet, folder):
        for _ in range(2):
            check_rates(subject, random_question(rng, fleet, widths))


@pytest.mark.parametrize("seed", seeds(16))
def test_a_short_time_with_many_faults(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    fleet = random_fleet(rng, some_faults(rng), [10, 15, 60], 1500, rng.randint(1, 4), rng.randint(1, 3), 0.04)
    check_fleet(rng, fleet, tmp_path, [None, "T", "T=7", "T=60", "T=300", "T=3600"])


@pytest.mark.parametrize("seed", seeds(6))
def test_days_with_summaries(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    fleet = random_fleet(
        rng, some_faults(rng), [120, 200, 300], rng.choice([30, 60]) * 3600, rng.randint(1, 3), 2, 0.003
    )
    check_fleet(rng, fleet, tmp_path, [None, None, "T=900", "T=3600", "T=3600", "T=7200", "T=86400"])


@pytest.mark.parametrize("seed", seeds(2))
def test_routers_that_are_alike(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    faults = ["varying", "likeness", "outages", "returns", *rng.sample(["wraps", "loss", "short lives", "flaps"], 2)]
    fleet = random_fleet(rng, faults, [rng.choice([10, 60])], 6000, rng.randint(2, 3), 1, 0.1)
    check_fleet(rng, fleet, tmp_path, [None, "T=60", "T=3600"])


@pytest.mark.parametrize("seed", seeds(3))
def test_addresses_that_bounce_and_states_that_come_in_stages(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    more = rng.sample(["stages", "likeness", "outages", "loss", "idling", "zeros", "reboots", "wraps", "edits"], 2)
    faults = ["varying", rng.choice(["bounces", "bounces", "stages"]), *more]
    fleet = random_fleet(rng, faults, [rng.choice([10, 30])], 8000, rng.randint(1, 2), 2, 0.04)
    check_fleet(rng, fleet, tmp_path, [None, "T=60", "T=3600"])
