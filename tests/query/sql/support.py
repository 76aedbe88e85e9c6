"""Statements about rows in lists."""

import json

from pbtwist.core.rows import Column, TableName
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.isolation import children
from pbtwist.query.sql.answers import answer
from pbtwist.series.views import SeriesStore
from tests.query.support import NOW, ListStore


class Tables:
    """A store of several ListStores."""

    def __init__(self, *stores):
        self.stores = {store.table_name: store for store in stores}

    def tables(self):
        return [self.table(name) for name in self.stores]

    def table(self, name):
        return self.stores[name].table(name)

    def snapshot(self, table, *arguments):
        return self.stores[table].snapshot(table, *arguments)


class Asker:
    def __init__(self, folder, *stores, lookups=None, limits=Limits()):  # noqa: B008
        self.engine, self.lookups = Engine(SeriesStore(Tables(*stores)), folder, limits), lookups or {}

    def raw(self, text, style="json", job=None):
        self.job = job or Job()
        with answer(self.engine, text, self.lookups, NOW, style, self.job) as file:
            file.seek(0)
            return file.read()

    def child(self):
        """Borrow the child that the next statement would have."""
        limits = self.engine.limits
        return children.lend(limits.memory, limits.threads, self.engine._scratch, limits.disk, Job().watching)

    def __call__(self, text):
        return json.loads(self.raw(text), parse_constant=_not_json)["value"]


def table(name, rows, **options):
    return ListStore(rows, name=TableName("M", f"M.{name}"), **options)


def column(name, kind="int", **flags):
    return Column(f"M.{name}", kind, **flags)


def _not_json(text):
    raise AssertionError(f"{text} is not JSON")
