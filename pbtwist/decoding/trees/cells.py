"""Holds the values of a tree's leaves, in one array for each kind of column."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import KINDS
from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.values import is_set, text

KIND_NAMES = list(KINDS)
STRING, BYTES, INT, UINT = map(KIND_NAMES.index, ("string", "bytes", "int", "uint"))
NO_VALUE = -1

_KIND_OF_TYPE = {type: kind for kind, type in enumerate(KINDS.values())}
_KIND_OF_CLASS = {str: "string", bytes: "bytes", bool: "bool", float: "double", Decimal: "decimal"}


class Cells(NamedTuple):
    """Each value is a kind, which is a place in KIND_NAMES or else NO_VALUE, and a place in that kind's array."""

    kind: Indexes
    item: Indexes

    @classmethod
    def empty(cls, count: int) -> "Cells":
        return cls(np.full(count, NO_VALUE, np.int8), np.zeros(count, np.int32))

    def take(self, which: Indexes) -> "Cells":
        return Cells(self.kind[which], self.item[which])

    def put(self, which: Indexes, cells: "Cells") -> None:
        self.kind[which], self.item[which] = cells


class Values:
    def __init__(self) -> None:
        self._arrays: dict[int, list[pa.Array]] = defaultdict(list)

    def add(self, *alternatives: pa.Array) -> Cells:
        """Keep arrays of the columns' types, which are equally long. Each cell is from the last that is not null."""
        cells = Cells.empty(len(alternatives[0]))
        for values in alternatives:
            if values.null_count < len(values):
                kind, where = _KIND_OF_TYPE[values.type], np.flatnonzero(is_set(values))
                cells.kind[where], cells.item[where] = kind, where + sum(map(len, self._arrays[kind]))
                self._arrays[kind].append(values)
        return cells

    def add_objects(self, objects: Sequence[object]) -> Cells:
        """Keep Python's values and lists of them. None is no value."""
        places, converted = defaultdict(list), defaultdict(list)
        for place, value in enumerate(objects):
            if value is not None:
                kind, value = _as_list(value) if isinstance(value, list) else _as_scalar(value)
                places[kind].append(place)
                converted[kind].append(value)
        cells = Cells.empty(len(objects))
        for kind, values in converted.items():
            cells.put(np.array(places[kind]), self.add(pa.array(values, KINDS[kind])))
        return cells

    def add_lists(self, items: Cells, list_of: Indexes, count: int) -> Cells:
        """Make `count` lists of values that are kept already, given the list that each belongs in."""
        lists: list[list[object]] = [[] for _ in range(count)]
        for place, item in zip(list_of.tolist(), self.objects(items), strict=True):
            lists[place].append(item)
        return self.add_objects(lists)

    def array(self, kind: int) -> pa.Array:
        if len(arrays := self._arrays[kind]) != 1:
            arrays[:] = [pa.concat_arrays(arrays) if arrays else pa.array([], KINDS[KIND_NAMES[kind]])]
        return arrays[0]

    def objects(self, cells: Cells) -> list[Any]:
        found: list[Any] = [None] * len(cells.kind)
        for kind, where in _by_kind(cells):
            for place, value in zip(where.tolist(), self.array(kind).take(cells.item[where]).to_pylist(), strict=True):
                found[place] = value
        return found

    def texts(self, cells: Cells) -> pa.Array:
        """Return the values as text. A list has none."""
        parts, order, done = [pa.nulls(1, pa.string())], np.zeros(len(cells.kind), np.int64), 1
        for kind, where in _by_kind(cells):
            if not KIND_NAMES[kind].endswith("[]"):
                parts.append(text(self.array(kind).take(cells.item[where])))
                order[where], done = done + np.arange(len(where)), done + len(where)
        return pa.concat_arrays(parts).take(order)


def _by_kind(cells: Cells) -> Iterable[tuple[int, Indexes]]:
    return ((kind, np.flatnonzero(cells.kind == kind)) for kind in np.unique(cells.kind).tolist() if kind != NO_VALUE)


def _as_scalar(value: Any) -> tuple[str, object]:
    if type(value) is not int:
        return _KIND_OF_CLASS[type(value)], value
    if -(1 << 63) <= value < 1 << 64:
        return "uint" if value >= 0 else "int", value
    return "string", str(value)


def _as_list(items: list[Any]) -> tuple[str, object]:
    """A list has one kind. Where none holds all its items exactly, as with a YANG union, they become text."""
    items = [item for item in items if item is not None]
    kinds = {_as_scalar(item)[0] for item in items}
    if len(kinds) == 1 and kinds != {"string"}:
        return f"{kinds.pop()}[]", items
    for wider, largest in (("int", (1 << 63) - 1), ("decimal", 1 << 64), ("double", 1 << 53)):
        if kinds and kinds <= {"uint", "int", wider} and all(abs(i) <= largest for i in items if type(i) is int):
            return f"{wider}[]", items
    return "string[]", [_as_text(item) for item in items]


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).lower() if isinstance(value, bool) else str(value)
