"""Rows, as the decoder makes them and a store keeps them: Arrow arrays under exact names."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_SCALARS = {
    "string": pa.string(),
    "bytes": pa.binary(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "uint": pa.uint64(),
    "double": pa.float64(),
    "decimal": pa.decimal128(29, 9),  # It holds a Duration, in seconds.
}
KINDS: dict[str, pa.DataType] = _SCALARS | {f"{kind}[]": pa.list_(item) for kind, item in _SCALARS.items()}


class Column(NamedTuple):
    """A store tells columns apart by name and kind: a field whose type changed has one column for each type.

    The flags describe the newest rows.
    """

    name: str
    kind: str
    tag: bool = False
    series: bool = False  # The tag tells one series from another.
    counter: bool = False  # Its schema marks it `is_counter`.

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.kind

    @property
    def is_text_tag(self) -> bool:
        return self.tag and self.kind == "string"

    @property
    def type(self) -> pa.DataType:
        return KINDS[self.kind]


TIME = Column("T", "int")
SOURCE = Column("Source", "string", tag=True, series=True)
ARRIVED = Column("_arrived", "int")  # Retention counts from this time, in microseconds.
ID_HIGH = Column("_id_high", "uint")
ID_LOW = Column("_id_low", "uint")
SYSTEM_COLUMNS = (TIME, SOURCE, ARRIVED, ID_HIGH, ID_LOW)
"""Every row has these, never null. Every other column has a dot in its name."""

LATEST_TIME = 253_402_300_799_999_999
"""`T` lies between 1 and this time, which is the end of the year 9999."""


class TableName(NamedTuple):
    stat_name: str
    stat_attr: str

    def __str__(self) -> str:
        return f"StatTable.{self.stat_name}.{self.stat_attr}"

    @property
    def path(self) -> str:
        """The names of the table's own columns are this, a dot and a field's name.

        A message type's `stat_attr` starts with its `stat_name`. That of a vendor's table, as in
        StatTable.gnmi.system.memory, does not.
        """
        repeats = f"{self.stat_attr}.".startswith(f"{self.stat_name}.")
        return self.stat_attr if repeats else f"{self.stat_name}.{self.stat_attr}"


class Rows(NamedTuple):
    """Rows of one table, in the order of the journal.

    The arrays are equally long. Each is of its column's type, or a dictionary array of it; null means absent.
    """

    table: TableName
    columns: dict[Column, pa.Array]
    positions: npt.NDArray[np.void]  # Each is an `ids.ROW_POSITION`.

    @property
    def size(self) -> int:
        return len(self.positions)

    def filter(self, keep: npt.NDArray[np.bool_]) -> "Rows":
        mask = pa.array(keep)
        return Rows(
            self.table, {column: values.filter(mask) for column, values in self.columns.items()}, self.positions[keep]
        )


def combine(parts: Iterable[Rows]) -> tuple[list[Column], pa.Table]:
    """Join rows of one table into an Arrow table without dictionaries, whose fields match the columns in order."""
    columns: dict[tuple[str, str], Column] = {}
    tables = []
    for part in parts:
        columns |= {column.key: column for column in part.columns}
        tables.append(pa.table({repr(column.key): values.cast(column.type) for column, values in part.columns.items()}))
    return list(columns.values()), pa.concat_tables(tables, promote_options="default")


def byte_offsets(values: pa.Array) -> npt.NDArray[np.int32]:
    """Return where each value of a binary array starts in its data, and where the last one ends."""
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
