"""Writes and reads the text of a segment: its columns as JSON, and its tags as terms of the index.

The JSON is an object of arrays, one for each column that some row has. An array of one value stands for that value in
every row. One that has fewer values than there are rows comes with another, which says how often each is repeated.
`bytes` are base64; decimals, NaN and the infinities are strings.
"""

import hashlib
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import Column, TableName
from pbtwist.core.text import spell_out

INDEXED_KINDS = frozenset({"string", "int", "uint", "bool"})
"""Tags of these kinds are equal exactly when their text is."""

_LONGEST_KEY = 100
_LONGEST_TERM = 200
"""These count characters. Cassandra warns of an indexed value over 1 KB, and refuses one over 8 KB."""

_ABSENT = b"[null]"
_RUNS = "*"
_SHORTEST_MEAN_RUN = 3
_PYTHON_TYPES = {
    "string": str,
    "bytes": bytes,
    "bool": bool,
    "int": int,
    "uint": int,
    "double": float,
    "decimal": Decimal,
}


def term(column: Column, value: object) -> str:
    """Return what the index holds for one value of a tag."""
    if isinstance(value, bool):
        value = "true" if value else "false"
    return _shortened(f"{column.name}={value}", _LONGEST_TERM)


def _key(table: TableName, column: Column) -> str:
    """Return a column's key in the JSON. A column of the table's own level goes by its last name, after a dot."""
    name = column.name.removeprefix(table.stat_attr) if column.name.startswith(f"{table.stat_attr}.") else column.name
    return _shortened(f"{name}:{column.kind}", _LONGEST_KEY)


def _shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"#{hashlib.sha256(text.encode()).hexdigest()}"


class Encoder:
    """Segment `n` has the rows from `bounds[n]` up to `bounds[n + 1]`."""

    def __init__(self, table: TableName, columns: Iterable[tuple[Column, pa.Array]], bounds: list[int]) -> None:
        self._columns = [_ColumnEncoder(table, column, values, bounds) for column, values in columns]

    def encode(self, segment: int) -> tuple[str, set[str]]:
        """Return the segment's JSON and its index terms."""
        members: list[bytes] = []
        terms: set[str] = set()
        for column in self._columns:
            column.encode(segment, members, terms)
        return (b"{%b}" % b",".join(members)).decode(), terms


class _ColumnEncoder:
    """This finds the runs of equal values in all the segments of a column at once.

    A run begins at each change and at each bound. With the values [a, a, a, a, b, c] and the bounds [0, 3, 6], runs
    start at [0, 3, 4, 5], so the segments have 1 and 3 runs. The first is written as its one run, [a]. The second has
    runs too short to be worth it, and is written in full.
    """

    def __init__(self, table: TableName, column: Column, values: pa.Array, bounds: list[int]) -> None:
        self._values = values
        self._bounds = bounds
        self._key, self._runs_key = (msgspec.json.encode(_key(table, column) + end) for end in ("", _RUNS))
        self._floating = column.kind.startswith("double")
        self._term = lru_cache(1024)(partial(term, column)) if column.tag and column.kind in INDEXED_KINDS else None

        begins = np.concatenate([[True], _changes(values), [True]])
        begins[bounds] = True
        starts = np.flatnonzero(begins)
        runs = np.diff(starts.searchsorted(bounds))  # This counts the runs in each segment.
        worthwhile = (runs == 1) | (runs * _SHORTEST_MEAN_RUN <= np.diff(bounds))
        kept = np.flatnonzero(np.repeat(worthwhile, runs))
        self._run_values = values.take(starts[kept]).to_pylist()
        self._run_lengths = (starts[kept + 1] - starts[kept]).tolist()
        self._first_runs = [0, *np.cumsum(runs * worthwhile).tolist()]

    def encode(self, segment: int, members: list[bytes], terms: set[str]) -> None:
        runs = slice(self._first_runs[segment], self._first_runs[segment + 1])
        values = self._run_values[runs] or self._values[self._bounds[segment] : self._bounds[segment + 1]].to_pylist()
        text = msgspec.json.encode(values)
        if self._floating and b"null" in text:  # msgspec also writes a NaN as null.
            text = msgspec.json.encode(spell_out(values))
        if text == _ABSENT:
            return
        members.append(b"%b:%b" % (self._key, text))
        if runs.stop - runs.start > 1:
            members.append(b"%b:%b" % (self._runs_key, msgspec.json.encode(self._run_lengths[runs])))
        if self._term:
            terms.update(map(self._term, set(values) - {None}))


def _changes(values: pa.Array) -> npt.NDArray[np.bool_]:
    """Tell, for each value but the first, whether it may differ from the one before."""
    if pa.types.is_list(values.type):
        valid = values.is_valid().to_numpy(zero_copy_only=False)
        return valid[1:] | valid[:-1]
    if values.type == pa.float64():
        values = values.view(pa.int64())  # Compared as floats, 0.0 would stand for -0.0.
    after, before = values.slice(1), values.slice(0, len(values) - 1)
    changes = pc.not_equal(after, before)
    if values.null_count:
        changes = pc.coalesce(changes, pc.xor(after.is_null(), before.is_null()))
    return changes.to_numpy(zero_copy_only=False)


class Decoder:
    """A Decoder reads some columns of segments, and only skims the others."""

    def __init__(self, table: TableName, columns: Sequence[Column]) -> None:
        self._members = msgspec.json.Decoder(dict[str, msgspec.Raw])
        self._keys = [_key(table, column) for column in columns]
        self._readers = {_key(table, column): (pa.list_(column.type), _parser(column.kind)) for column in columns}

    def decode(self, texts: Sequence[str], counts: Sequence[int]) -> list[pa.Array]:
        """Return an array for each column. `counts` has each segment's number of rows.

        One `take` expands all the runs. If a segment of 2 rows holds [a], and one of 4 rows holds [b, c] with the run
        lengths [3, 1], then `repeats` is [2, 3, 1], and the places taken are [0, 0, 1, 1, 1, 2].
        """
        segments = list(map(self._members.decode, texts))
        rows = np.array(counts)
        arrays = {}
        for key, (list_type, parser) in self._readers.items():
            text = b"[%b]" % b",".join([segment.get(key, _ABSENT) for segment in segments])
            lists = pa.array(parser.decode(text), list_type)
            values, lengths = lists.values, np.diff(lists.offsets.to_numpy())
            if (lengths != rows).any():
                repeats = np.repeat(rows // lengths, lengths)
                in_runs = (lengths > 1) & (lengths < rows)
                runs = b"[%b]" % b",".join([segments[n][key + _RUNS] for n in np.flatnonzero(in_runs).tolist()])
                repeats[np.repeat(in_runs, lengths)] = list(chain.from_iterable(msgspec.json.decode(runs)))
                values = values.take(np.repeat(np.arange(len(values)), repeats))
            arrays[key] = values
        return [arrays[key] for key in self._keys]


def _parser(kind: str) -> msgspec.json.Decoder[Any]:
    scalar = kind.removesuffix("[]")
    item: Any = _PYTHON_TYPES[scalar]
    if scalar != kind:
        item = list[item | None]
    # Only doubles may be spelt as strings. For bytes, the lax mode would take the base64 text "null" for a null.
    return msgspec.json.Decoder(list[list[item | None]], strict=scalar != "double")
