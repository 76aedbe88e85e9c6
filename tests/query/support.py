"""Rows in a list, behind the store contract. Unlike a real store, it gives them in whatever order a test wants."""

import json
from decimal import Decimal

import pyarrow as pa

from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, SYSTEM_COLUMNS, TIME, Column, TableName
from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.request import parse_query
from pbtwist.stores.contract import Table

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


class ListStore:
    def __init__(self, rows, batch=1000, name=TableName("M", "M")):  # noqa: B008
        self.rows = [{ID_LOW: number << 20} | each for number, each in enumerate(rows)]
        self.batch = batch
        self.table = Table(name, tuple(dict.fromkeys([*SYSTEM_COLUMNS, *(c for each in rows for c in each)])))
        self.scans = []

    def tables(self):
        return [self.table]

    def scan(self, scan):
        self.scans.append(scan)
        rows = [
            each
            for each in self.rows
            if scan.start <= each[TIME] <= scan.end
            and (not scan.tags or any(all(each.get(c) == v for c, v in tags.items()) for tags in scan.tags))
        ]
        for start in range(0, len(rows), self.batch):
            part = rows[start : start + self.batch]
            arrays = [pa.array([each.get(column) for each in part], column.type) for column in scan.columns]
            yield pa.record_batch(arrays, schema=scan.schema)


def plan_of(engine, *select, **more):
    body = {"table": "M", "select_fields": select, "start_time": 0, "end_time": "now", **more}
    return engine.plan(parse_query(json.dumps(body).encode(), NOW))


def ask(store, folder, *select, limits=Limits(), exact=False, **more):  # noqa: B008
    engine = Engine(ListStore(store) if isinstance(store, list) else store, folder, limits)
    plan = plan_of(engine, *select, **more)
    with engine.answer(plan, layouts.contrail(plan), Job()) as file:
        file.seek(0)
        return json.load(file, parse_float=Decimal if exact else float, parse_constant=_not_json)["value"]


def _not_json(text):
    raise AssertionError(f"{text} is not JSON")
