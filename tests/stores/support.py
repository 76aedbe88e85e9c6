"""Making rows, and reading them back."""

import time

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pbtwist.config.settings import TypeSettings
from pbtwist.core.ids import PLACE_BITS, ROW_BITS, ROW_POSITION
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, TIME, Column, Rows, TableName
from pbtwist.stores.contract import Scan
from testbed.stores import Driven, cassandra_store

TABLE = TableName("M", "M")
NAME = Column("M.name", "string", tag=True, series=True)
N = Column("M.n", "uint")
NOON = 1_800_014_400_000_000  # on the hour
HOUR = 3_600_000_000


def now():
    return time.time_ns() // 1000


def check(settings, retention):
    return cassandra_store(None, settings, retention).check()


def positions(run, batch, first, count):
    made = np.zeros(count, ROW_POSITION)
    made["run"], made["message"] = run, np.arange(first, first + count) + (batch << PLACE_BITS)
    return made


def make_rows(columns, batch=1, run=7, first=0, table=TABLE):
    """One row for each message, from place `first` in the batch. System columns that `columns` lacks are filled in."""
    count = len(next(iter(columns.values())))
    high, low = divmod(run << 80 | batch << 40, 1 << 64)
    system = {
        TIME: range(NOON, NOON + count),
        SOURCE: ["10.0.0.1"] * count,
        ARRIVED: [now()] * count,
        ID_HIGH: [high] * count,
        ID_LOW: [low | place << ROW_BITS for place in range(first, first + count)],
    }
    return Rows(
        table,
        {c: v if isinstance(v, pa.Array) else pa.array(v, c.type) for c, v in (system | columns).items()},
        positions(run, batch, first, count),
    )


class Probed(Driven):
    """With short ways to ask what it holds."""

    def read(self, *columns, table=TABLE, **limits):
        """Tuples in order of id, or plain values for one column."""
        scan = Scan(table, [ID_HIGH, ID_LOW, *columns], **limits)
        found = pa.Table.from_batches(self.scan(scan), scan.schema)
        found = found.sort_by([("c0", "ascending"), ("c1", "ascending")])
        values = [column.to_pylist() for column in found.columns[2:]]
        return values[0] if len(columns) == 1 else list(zip(*values, strict=True))

    def reload(self, retention=None, **by_name):
        """In the names of types, write two underscores for a dot."""
        types = {name.replace("__", "."): TypeSettings(retention=seconds) for name, seconds in by_name.items()}
        context = self._store.context
        context.config = replace(context.config, retention=retention, types=types)

    def columns(self, table=TABLE):
        return next((each.columns for each in self.tables() if each.name == table), None)
