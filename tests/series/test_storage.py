"""Compaction keeps every row, and what is answered from summaries and directories equals what raw rows give."""

import math
import random
from decimal import Decimal

import pytest

from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, KINDS, SOURCE, TIME, Column
from tests.series.fleets import DAY, FAULTS, HOUR, MIDNIGHT, TAG_COLUMNS, S, random_fleet
from tests.series.support import TERMS, Subject, check_rates, random_range, seeds, shrink_sizes, stored_somehow

VALUES = {
    "string": ["", "a", "ü\0\n", "x" * 300, "y" * 5000],
    "bytes": [b"", b"\0", b"\xff" * 300],
    "bool": [False, True],
    "int": [0, -1, 5, -(2**63), 2**63 - 1],
    "uint": [0, 1, 2**32, 2**64 - 1],
    "double": [0.0, 0.1, -1e308, 1e308, 5e-324, math.nan, math.inf, -math.inf],
    "decimal": [Decimal(0), Decimal("-0.000000001"), Decimal("315576000000.999999999")],
}


def odd_messages(rng):
    """Give rows with tags and fields of every kind, at times that tie, or are days or years apart."""
    columns = [Column(f"M.ports.{kind.replace('[]', 's')}_field", kind) for kind in KINDS]
    columns += [Column(f"M.ports.{kind}_tag", kind, tag=True, series=rng.random() < 0.5) for kind in VALUES]
    columns += [Column("M.ports.changed", kind) for kind in ("int", "string", "double")]
    spread = rng.choice([1, 50, DAY, 3 * DAY, 9000 * DAY])

    def value(kind):
        if kind.endswith("[]"):
            return rng.choice([None, rng.choices(VALUES[kind[:-2]], k=rng.randint(0, 3))])
        return rng.choice([None, *VALUES[kind]])

    for number in range(rng.choice([1, 20, 150])):
        if number % 30 == 0:
            present = [*rng.sample(columns[:-3], rng.randint(1, len(columns) - 3)), rng.choice(columns[-3:])]
            steady = {column: value(column.kind) for column in present if column.tag and rng.random() < 0.7}
        shared = {TIME: MIDNIGHT + rng.randrange(spread), SOURCE: rng.choice("ab"), ARRIVED: MIDNIGHT + number}
        ids = {ID_HIGH: rng.getrandbits(64)}
        yield [
            shared | ids | {ID_LOW: number << 20 | entry} | {each: value(each.kind) for each in present} | steady
            for entry in range(rng.randint(1, 4))
        ]


@pytest.mark.parametrize("seed", seeds(6))
def test_compaction_keeps_every_row(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    subject = Subject(tmp_path)
    subject.add_in_bundles(rng, list(odd_messages(rng)))
    select = ["UUID", "T", "Source", *{each.name for each in subject.store.columns.values() if "." in each.name}]

    def rows():
        return sorted(subject.answer(select, end_time=2**57)["value"], key=lambda row: row["UUID"])

    raw = rows()
    assert len(raw) == len(subject.rows)
    subject.compact_some(rng)
    assert rows() == raw
    subject.set_keys(rng.choice([(), ("ports.int_field",), ("ports.double_tag", "ports.changed")]))
    subject.compact()
    assert all(bundle.header for bundle in subject.store.bundles)
    assert sum(bundle.rows for bundle in subject.store.bundles) == len(raw)
    assert rows() == raw


def random_totals(rng, fleet):
    fields = [f"{each}({name})" for each in ("SUM", "AVG", "MIN", "MAX", "COUNT") for name in ("n", "load", "level")]
    keys = rng.sample(["name", "port", "state", "note", "Source", "level"], rng.choice([0, 1, 1, 2]))
    time = rng.choice([[], [], ["T=3600"], ["T=86400"], ["T=900"], ["T=77"]])
    return {
        "select": time + keys + rng.sample([*fields, "COUNT(*)"], rng.randint(not keys, 3)),
        "where": [rng.sample(TERMS, rng.randint(1, 2)) for _ in range(rng.choice([0, 0, 1, 2]))],
        **random_range(rng, fleet),
    }


@pytest.mark.parametrize("seed", seeds(3))
def test_totals_and_listings_equal_those_of_raw_rows(seed, tmp_path, monkeypatch):
    shrink_sizes(rng := random.Random(seed), monkeypatch)
    fleet = random_fleet(rng, rng.sample(FAULTS, rng.choice([1, 4, 12])), [200, 300], 40 * 3600, 2, 2, 0.003)
    for subject in stored_somehow(rng, fleet, tmp_path):
        if any(bundle.header for bundle in subject.store.bundles):
            raw = Subject(tmp_path)
            raw.store.columns = dict(subject.store.columns)
            raw.add([subject.rows])
            for question in (random_totals(rng, fleet) for _ in range(4)):
                # Doubles are added up in another order.
                assert subject.answer(**question)["value"] == [
                    {
                        name: pytest.approx(each, rel=Decimal("1e-12")) if isinstance(each, Decimal) else each
                        for name, each in row.items()
                    }
                    for row in raw.answer(**question)["value"]
                ], question


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It has two whole days, each with enough rows for summaries at the real sizes."""
    rng = random.Random(1)
    fleet = random_fleet(rng, ["varying", "jitter", "loss", "reboots", "zeros"], [60], 50 * 3600, 2, 4, 0.0003)
    shift = MIDNIGHT - HOUR - fleet.start
    subject = Subject(tmp_path_factory.mktemp("large"))
    subject.add([[row | {TIME: row[TIME] + shift} for row in rows] for rows in fleet.messages])
    subject.compact()
    return subject


@pytest.mark.parametrize("select", [[], ["T=3600"], ["T=86400", "name", "port"]])
def test_rates_come_from_summaries(large, select):
    question = {"select": [*select, "RATE(n)", "INCREASE(n)"], "where": [], "top": None}
    check_rates(large, question | {"start_time": MIDNIGHT, "end_time": MIDNIGHT + 2 * DAY})
    assert large.rows_read < len(large.rows) / 5
    check_rates(large, question | {"start_time": MIDNIGHT - 100 * S, "end_time": MIDNIGHT + 2 * DAY + 100 * S})
    assert large.rows_read < len(large.rows) / 5


def test_totals_come_from_summaries(large):
    loads = [value for row in large.rows for column, value in row.items() if column.name == "M.ports.load"]
    loads = [value for value in loads if value is not None and not math.isnan(value)]
    assert large.answer(["SUM(load)", "MIN(load)", "MAX(load)", "COUNT(load)"])["value"] == [
        {"SUM(load)": sum(loads), "MIN(load)": min(loads), "MAX(load)": max(loads), "COUNT(load)": len(loads)}
    ]
    assert large.rows_read < len(large.rows) / 10


def test_tags_are_listed_from_directories(large):
    assert large.answer(["port"])["value"] == [{"port": f"p{number}"} for number in range(4)]
    assert large.rows_read == 0


def test_a_condition_on_tags_reads_only_those_series(large):
    rows = large.answer(["UUID"], where=[{"name": "port", "op": 8, "value": ".3"}])["value"]
    assert large.rows_read == len(rows) == sum(row[TAG_COLUMNS[2]] == "p3" for row in large.rows)
