"""Rows in a list, behind the store contract. Unlike a real store, it gives them in whatever order a test wants."""

import itertools
import json
import tempfile
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, SYSTEM_COLUMNS, TIME, Column, TableName
from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.request import parse_query
from pbtwist.series.compaction import compact
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import Bundle, Snapshot, Table

S = 1_000_000
NOW = 1_800_000_000 * S


def tag(name, kind="string", series=True):
    return Column(f"M.{name}", kind, tag=True, series=series)


def attribute(name, kind="int"):
    return Column(f"M.{name}", kind)


def row(seconds, values, message=None, entry=0, source="10.0.0.1"):
    """Without `message`, each row is a message of its own."""
    ids = {} if message is None else {ID_LOW: message << 20 | entry}
    return {TIME: round(seconds * S), SOURCE: source, ARRIVED: NOW, ID_HIGH: 7, **ids, **values}


class ListSnapshot(Snapshot):
    def __init__(self, store):
        self.bundles, self.expired_until = list(store.bundles), store.expired_until
        self._store, self._contents = store, {each.id: contents for each, contents in store.bundles.items()}

    def scan(self, raw, scan):
        for bundle in raw:
            yield from self._store.scan(self._contents[bundle.id], scan)

    def open(self, block):
        return pa.BufferReader(self._contents[block.id])


class ListStore:
    """Each `bundle` rows make a raw bundle. `compact` has the real code make blocks of any of them."""

    def __init__(self, rows, batch=1000, name=TableName("M", "M"), bundle=None):  # noqa: B008
        self.batch = batch
        self.table_name, self.columns = name, {column.key: column for column in SYSTEM_COLUMNS}
        self.bundles, self.scans, self.expired_until = {}, [], 0
        self.types = {}
        self.series = SeriesStore(self, lambda: self.types)
        self._ids = itertools.count()
        rows = [{ID_LOW: number << 20} | each for number, each in enumerate(rows)]
        for start in range(0, len(rows), bundle or len(rows) or 1):
            self.add(rows[start : start + (bundle or len(rows))])

    def add(self, rows):
        """These rows, which must have their ids, become one more raw bundle."""
        self.columns |= {column.key: column for each in rows for column in each}
        times = [each[TIME] for each in rows]
        keyed = [{column.key: value for column, value in each.items()} for each in rows]
        self.bundles[Bundle(str(next(self._ids)), min(times), max(times), len(rows))] = keyed

    def compact(self, folder, bundles=None):
        with tempfile.TemporaryDirectory(dir=folder) as scratch, self.series.view(self.table_name) as view:
            used, blocks = compact(view, bundles or list(self.bundles), Path(scratch), 1 << 40)
            self.bundles = {each: rows for each, rows in self.bundles.items() if each not in used}
            for block in blocks:
                self.bundles[Bundle(str(next(self._ids)), *block.times, block.rows, block.header)] = (
                    block.path.read_bytes()
                )
        return self

    def tables(self):
        return [self.table(self.table_name)]

    def table(self, name):
        return Table(name, tuple(self.columns.values()))

    def snapshot(self, table, variant, start, end):
        return nullcontext(ListSnapshot(self))

    def scan(self, rows, scan):
        self.scans.append(scan)
        rows = [
            each
            for each in rows
            if scan.start <= each[TIME.key] <= scan.end
            and each[ARRIVED.key] >= self.expired_until
            and (not scan.tags or any(all(each.get(c.key) == v for c, v in tags.items()) for tags in scan.tags))
        ]
        for start in range(0, len(rows), self.batch):
            part = rows[start : start + self.batch]
            arrays = [pa.array([each.get(column.key) for each in part], column.type) for column in scan.columns]
            yield pa.record_batch(arrays, schema=scan.schema)


def plan_of(engine, *select, **more):
    body = {"table": "M", "select_fields": select, "start_time": 0, "end_time": "now", **more}
    return engine.plan(parse_query(json.dumps(body).encode(), NOW))


def answer(store, folder, *select, limits=Limits(), exact=False, **more):  # noqa: B008
    """Return the whole answer, with any warnings."""
    engine = Engine((ListStore(store) if isinstance(store, list) else store).series, folder, limits)
    plan = plan_of(engine, *select, **more)
    with engine.answer(plan, layouts.contrail(plan), Job()) as file:
        file.seek(0)
        return json.load(file, parse_float=Decimal if exact else float, parse_constant=_not_json)


def ask(*arguments, **more):
    return answer(*arguments, **more)["value"]


def _not_json(text):
    raise AssertionError(f"{text} is not JSON")
