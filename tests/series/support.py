"""Stores a fleet in random ways, asks random questions of it, and says what the oracle would answer."""

import json
import os
import re
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

import pytest

from pbtwist.config.settings import TypeSettings
from pbtwist.core.rows import ARRIVED, TIME, TableName
from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.series import block_writer, compaction, ordered, reach, readings, shards, views
from tests.query.support import ListStore, plan_of
from tests.series.fleets import COUNTER, DAY, HOUR, S
from tests.series.oracle import WHOLE_RANGE, Oracle

TERMS = [
    {"name": "name", "op": 1, "value": "r0"},
    {"name": "name", "op": 2, "value": "r0"},
    {"name": "port", "op": 1, "value": "p0"},
    {"name": "port", "op": 8, "value": "p[1-9]"},
    {"name": "state", "op": 1, "value": "UP"},
    {"name": "note", "op": 2, "value": "a"},
    {"name": "Source", "op": 8, "value": r".*\.1"},
    {"name": "level", "op": 2, "value": 1},
    {"name": "load", "op": 1, "value": 1},
]


def seeds(count):
    """SERIES_SEEDS=100:600 tries those in place of the usual few."""
    return range(*map(int, os.environ.get("SERIES_SEEDS", f"0:{count}").split(":")))


def shrink_sizes(rng, monkeypatch):
    """Have a few rows fill many slabs, pages and chunks, and get summaries."""
    monkeypatch.setattr(block_writer, "_SUMMARISED_ROWS", 1)
    monkeypatch.setattr(compaction, "SORT_BYTES", sort_bytes := rng.choice([100_000, 1 << 26]))
    monkeypatch.setattr(views, "SORT_BYTES", sort_bytes)
    monkeypatch.setattr(block_writer, "PAGE_ROWS", rng.choice([200, 1 << 16]))
    monkeypatch.setattr(ordered, "_PAGE_BYTES", rng.choice([10_000, 1 << 21]))
    monkeypatch.setattr(compaction, "_SLAB_ROWS", slab_rows := rng.choice([2000, 1 << 18]))
    monkeypatch.setattr(readings, "SLAB_ROWS", slab_rows)
    monkeypatch.setattr(block_writer, "_FEW_HOURS", 3 * (sort_bytes < 1 << 26))
    monkeypatch.setattr(shards, "SHARD_ENTRIES", rng.choice([1, 3, 1 << 16]))
    monkeypatch.setattr(reach.Reach, "context_rows", lambda *_: 0)


class Subject:
    """A store that is being filled, with the rows that it should have."""

    def __init__(self, folder):
        self.store, self._folder = ListStore([], name=TableName("M", "M.ports")), folder
        self._added, self._engines, self._oracle = [], {}, None
        self.keys, self.rows_read = (), 0

    @property
    def rows(self):
        return [row for row in self._added if row[ARRIVED] >= self.store.expired_until]

    @property
    def oracle(self):
        columns = list(self.store.columns.values())
        self._oracle = self._oracle or Oracle(self.rows, columns, COUNTER, [f"M.{key}" for key in self.keys])
        return self._oracle

    def add(self, messages):
        self.store.add(rows := [row for message in messages for row in message])
        self._added += rows
        self._oracle = None

    def add_in_bundles(self, rng, messages):
        cuts = sorted({0, len(messages), *(rng.randrange(len(messages) + 1) for _ in range(rng.choice([0, 3, 12])))})
        for start, end in pairwise(cuts):
            self.add(messages[start:end])

    def compact(self, bundles=None):
        self.store.compact(self._folder, bundles)

    def compact_some(self, rng):
        """Compact runs of neighbours, or any bundles at all. Some of them may be blocks already."""
        for _ in range(rng.randint(1, 4)):
            if bundles := sorted(self.store.bundles, key=lambda each: each.first):
                first, count = rng.randrange(len(bundles)), rng.randint(1, len(bundles))
                self.compact(rng.choice([bundles[first : first + count], rng.sample(bundles, count)]))

    def set_keys(self, keys):
        self.keys, self._oracle = keys, None
        self.store.types = {"M": TypeSettings(keys=keys)}

    def expire(self, until):
        self.store.expired_until, self._oracle = until, None

    def answer(self, select, window_rows=Limits.window_rows, **more):
        limits, job = Limits(threads=1, window_rows=window_rows), Job()
        engine = self._engines.setdefault(limits, Engine(self.store.series, self._folder, limits))
        plan = plan_of(engine, *select, table="ports", **more)
        with engine.answer(plan, layouts.contrail(plan), job) as file:
            file.seek(0)
            self.rows_read = job.rows_read
            return json.load(file, parse_float=Decimal)


def stored_somehow(rng, fleet, folder):
    """Give one Subject several times, as it goes through what a store may: more rows, compaction and new settings."""
    subject, messages = Subject(folder), fleet.messages
    late = (
        set(rng.sample(range(len(messages)), len(messages) // rng.choice([10, 200]))) if rng.random() < 0.3 else set()
    )
    late |= set(range(rng.randint(1, len(messages)), len(messages))) if rng.random() < 0.3 else set()
    subject.add_in_bundles(rng, [each for number, each in enumerate(messages) if number not in late or not number])
    yield subject
    subject.compact_some(rng)
    subject.add_in_bundles(rng, [messages[number] for number in sorted(late) if number])
    yield subject
    if rng.random() < 0.25:
        subject.set_keys(rng.choice([("ports.port",), ("ports.port", "ports.state"), ("name", "ports.level")]))
        yield subject
    if rng.random() < 0.25:
        subject.expire(rng.choice(messages)[0][ARRIVED])
        yield subject
    subject.compact()
    yield subject


def random_range(rng, fleet):
    def moment():
        time = rng.randrange(fleet.start - 100 * S, fleet.end + 100 * S)
        return rng.choice([time, time // HOUR * HOUR, rng.choice(fleet.messages)[0][TIME]])

    start, end = sorted([moment(), moment()])
    start, end = rng.choice([start, start, fleet.start // DAY * DAY]), rng.choice([end, end, fleet.end + DAY])
    return {"start_time": min(start, end), "end_time": end}


def random_question(rng, fleet, widths):
    keys = rng.sample(["name", "name", "port", "port", "state", "note", "Source", "level"], rng.choice([0, 0, 1, 2]))
    return {
        "select": [*filter(None, [rng.choice(widths)]), *dict.fromkeys(keys), "RATE(n)", "INCREASE(n)"],
        "where": [rng.sample(TERMS, rng.randint(1, 2)) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))],
        "top": rng.choice([None, None, None, 2]) if keys else None,
        "window_rows": rng.choice([Limits.window_rows, sum(map(len, fleet.messages)) // rng.choice([3, 12]) + 1]),
        **random_range(rng, fleet),
    }


def _meets(term, value):
    if value is None:
        return False
    return re.fullmatch(term["value"], value) if term["op"] == 8 else (value == term["value"]) == (term["op"] == 1)


def check_rates(subject, question):
    """The engine's answer must be the oracle's."""
    select, where, start, end = (question[name] for name in ("select", "where", "start_time", "end_time"))
    time = select[0][:2] if select[0].startswith("T") else None
    width = {None: WHOLE_RANGE, "T": 1}.get(time) or int(select[0][2:]) * S
    keys = select[bool(time) : -2]
    names = {*keys, *(term["name"] for terms in where for term in terms)}
    columns = {name: each for each in subject.store.columns.values() if (name := each.name.split(".")[-1]) in names}
    groups = [
        tuple(row[columns[key]] for key in keys)
        if not where or any(all(_meets(term, row[columns[term["name"]]]) for term in terms) for terms in where)
        else None
        for row in subject.rows
    ]
    wanted, answer = subject.oracle.totals(groups, start, end, width), subject.answer(**question)
    found = {(row.get(time, 0), tuple(map(row.get, keys))): row for row in answer["value"]}
    assert len(found) == len(answer["value"]), question
    if question["top"]:
        scores = {group: rate for (_, group), (rate, _) in subject.oracle.totals(groups, start, end).items()}
        chosen = {group for _, group in found}
        best = sorted(scores.values(), reverse=True)[: question["top"]]
        assert sorted((scores[group] for group in chosen), reverse=True) == pytest.approx(best, rel=1e-9), question
        wanted = {place: totals for place, totals in wanted.items() if place[1] in chosen}
    assert found.keys() == wanted.keys(), question
    for place, (rate, increase) in wanted.items():
        assert Fraction(found[place]["INCREASE(n)"]) == increase, (place, question)
        assert abs(float(found[place]["RATE(n)"]) - rate) <= 1e-9 * rate, (place, rate, found[place], question)
    assert bool(answer.get("warnings")) == subject.oracle.warns(groups, start, end), question
