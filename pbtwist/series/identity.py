"""Which rows are of one series, by their own schema's roles and the operator's `keys`.

A *key* is a hash of all the tags that may tell series apart. Some of those are *soft*: they may only describe, which
`linking` decides from the readings. A *family* is all the keys that differ only in soft tags. Each hash is the sum of
its tags' hashes, so leaving a tag out is a subtraction.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from pbtwist.config.settings import TypeSettings
from pbtwist.core.roles import Role, Roles, is_marker, marker, roles_in
from pbtwist.core.rows import SOURCE, Column, TableName
from pbtwist.series.arrays import Hashes, Ints, Mask, any_of, numbered, order_within, runs
from pbtwist.series.frames import Frame, column_of, field, hashed, unpacked, whole
from pbtwist.stores.contract import Table

ENTRY = field(Column("_entry", "int"))
"""Where rows of one message tie, this counts them. It is null for the first."""
TIES = Column("_ties", "int")
"""This says how many tie, if any do. Where it changes, an entry has come or gone, and the order may have shifted."""

LOT_BITS = 16

_TELLING = (Role.KEY, Role.FIRST, Role.TAG, Role.ID)
_roles_in = lru_cache(1024)(roles_in)


class Keys(NamedTuple):
    """Each array has an item for each row of some frame."""

    key: Hashes
    family: Hashes
    outer: Hashes  # It covers the sender and the outermost keys. Equal ones are stored together, as a router's ports.
    ids: Hashes  # This is the part of `key` that is from integers which are tags by their names.
    lot: npt.NDArray[np.uint16]  # `shards` goes by this. It is like `outer`, but never changes for a stored row.
    soft: dict[str, Hashes]  # This has the part from each soft tag, outermost first.
    blank: dict[str, Mask]  # This says where each of those is empty or absent.
    tie: Hashes | None = None  # If any entries tie, this is the part of `family` that is from their order.

    @property
    def kin(self) -> Hashes:
        """It is equal for families that differ only in the order of entries that tie."""
        return self.family if self.tie is None else self.family - self.tie

    def take(self, which: Ints | slice) -> "Keys":
        soft = {name: values[which] for name, values in self.soft.items()}
        blank = {name: values[which] for name, values in self.blank.items()}
        key, family, outer, ids, lot = (values[which] for values in self[:5])
        return Keys(key, family, outer, ids, lot, soft, blank, None if self.tie is None else self.tie[which])

    @classmethod
    def joined(cls, parts: Sequence["Keys"]) -> "Keys":
        names = dict.fromkeys(name for part in parts for name in part.soft)
        soft = {n: np.concatenate([part.soft.get(n, np.zeros_like(part.key)) for part in parts]) for n in names}
        blank = {n: np.concatenate([part.blank.get(n, np.ones(len(part.key), bool)) for part in parts]) for n in names}
        key, family, outer, ids, lot = map(np.concatenate, zip(*(part[:5] for part in parts), strict=True))
        tied = any(part.tie is not None for part in parts)
        tie = np.concatenate([part.family - part.kin for part in parts]) if tied else None
        return cls(key, family, outer, ids, lot, soft, blank, tie)

    def changeable(self) -> list[list[str]]:
        """Return the sets of soft tags in which to look for a change: each alone, and then with all after it."""
        families = len(numbered(self.family)[1])
        varying = [name for name, part in self.soft.items() if len(numbered(self.family + part)[1]) > families]
        return [[name] for name in varying] + [varying[first:] for first in reversed(range(len(varying) - 1))]

    def order(self) -> Ints:
        """Return the order in which series are stored. It keeps kin and families together, and those most alike."""
        order, rest = np.argsort(self.outer, kind="stable"), [*list(self.soft.values())[:1], self.key]
        rest = rest if self.tie is None else [self.tie, *rest]
        mended = order_within(runs(self.outer[order]), self.kin[order], lambda: [each[order] for each in rest])
        return order if mended is None else order[mended]


def configured_keys(table: TableName, types: Mapping[str, TypeSettings]) -> frozenset[str]:
    """Return the names of the columns that the settings make keys, of the table's own level and those above."""
    paths = types[table.stat_name].keys if table.stat_name in types else ()
    names = (f"{table.stat_name}.{path}" for path in paths)
    return frozenset(name for name in names if f"{table.path}.".startswith(f"{_level(name)}."))


def variant_of(keys: Iterable[str]) -> str:
    """A block's order holds only for the configured keys that it was made with, which this stands for."""
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(keys)).encode())


class Identity:
    """It finds the series of one table's rows. The column `measured` is then not taken for a level's first tag."""

    def __init__(self, table: Table, configured: frozenset[str], measured: str = "") -> None:
        self._configured, self._measured = configured, measured
        self._names = frozenset(column.name for column in table.columns)
        self._positions = {column.name: (column.name.count("."), n) for n, column in enumerate(table.columns)}
        self._released = marker(frozenset(_recorded_roles(table.columns)))
        self._own_markers = markers = [column for column in table.columns if is_marker(column)]
        roles = {role for each in (*markers, self._released) for role in self._roles(each)}
        named = {SOURCE.name, *configured, *(name for role, name in roles if role in _TELLING)}
        single = [column for column in table.columns if not column.kind.endswith("[]")]
        self.columns = [column for column in single if column.name in named] + markers
        """A row's series follows from these."""
        self.describing = [column for column in single if column.tag and column.name not in named]

    def described(self) -> list[dict[str, list[str]]]:
        """For each different schema of the table's rows, list the `keys` of a series, and the `tags` that may be."""
        found, overruled = [], set(map(_level, self._configured & self._names))
        for roles in map(self._roles, self._own_markers or [self._released]):
            having = {
                role: {
                    name for own, name in roles if own == role and (role == Role.KEY or _level(name) not in overruled)
                }
                for role in Role
            }
            keys = {SOURCE.name, *self._configured & self._names, *having[Role.KEY], *having[Role.FIRST]}
            tags = having[Role.TAG] | having[Role.ID]
            found.append(tuple(tuple(sorted(names, key=self._positions.__getitem__)) for names in (keys, tags)))
        return [{"keys": list(keys), "tags": list(tags)} for keys, tags in dict.fromkeys(found)]

    def marked(self, frame: Frame) -> Frame:
        """Give rows from 0.1.0 a marker, made from their table's flags."""
        found = dict(self._markers(frame))
        unmarked = ~any_of(found.values(), len(frame))
        if not unmarked.any():
            return frame
        name, rows = field(self._released), unmarked | found.get(self._released, False)
        frame = frame.drop_columns(name) if self._released in found else frame
        return frame.append_column(name, pa.array(rows, mask=~rows))

    def keys(self, frame: Frame) -> Keys:
        nothing, nowhere = np.zeros(len(frame), np.uint64), np.zeros(len(frame), bool)
        having: dict[tuple[Role, str], Mask] = defaultdict(lambda: nowhere)
        for column, rows in self._markers(frame):
            for role in self._roles(column):
                having[role] = having[role] | rows
        always = {SOURCE.name, column_of(ENTRY).name, *self._configured}
        used = always | {name for role, name in having if role in _TELLING}
        hashes: dict[str, Hashes] = {}
        blanks: dict[str, Mask] = {}
        for name, column in ((name, column_of(name)) for name in frame.column_names):
            if column.name in used:
                own, blank = hashed(frame, name)
                hashes[column.name] = own + hashes.get(column.name, nothing)
                blanks[column.name] = blank & blanks.get(column.name, True)
        overruled: dict[str, Mask] = defaultdict(lambda: nowhere)
        for name in self._configured & hashes.keys():
            overruled[_level(name)] = overruled[_level(name)] | (hashes[name] != 0)

        ids, firm, soft = nothing, {}, {}
        for name in sorted(hashes, key=lambda name: self._positions.get(name, (1 << 30, 0))):
            undeclared = ~overruled[_level(name)]
            hard = having[Role.KEY, name] | (having[Role.FIRST, name] & undeclared) | (name in always)
            firm[name] = hashes[name] * hard
            if (is_soft := (having[Role.TAG, name] | having[Role.ID, name]) & undeclared & ~hard).any():
                soft[name] = hashes[name] * is_soft
                ids = ids + soft[name] * having[Role.ID, name]
        family, source = sum(firm.values(), nothing), firm.pop(SOURCE.name)
        tie = firm.pop(column_of(ENTRY).name, None)
        outer = source + _first_set(firm.values(), nothing)
        # The order of a table's columns may change, so the lot goes by their names.
        by_name = sorted(firm, key=lambda name: (name.count("."), name))
        lot = (source + _first_set(map(firm.__getitem__, by_name), nothing) >> 64 - LOT_BITS).astype(np.uint16)
        blanks = {name: blanks[name] for name in soft}
        return Keys(sum(soft.values(), family), family, outer, ids, lot, soft, blanks, tie)

    def has_one_lot_for_each_series(self) -> bool:
        """That may not be so if a tag is soft in one schema and not in another, as when it becomes a declared key."""
        roles = {role for each in self._own_markers for role in self._roles(each)}
        soft = {name for role, name in roles if role in (Role.TAG, Role.ID)}
        return not any(name in soft - self._configured for role, name in roles if role in (Role.KEY, Role.FIRST))

    def is_first_tag(self, name: str) -> bool:
        """Say whether the column tells some series apart only because it comes first in its level."""
        is_first = any((Role.FIRST, name) in self._roles(each) for each in self._own_markers or [self._released])
        return is_first and _level(name) not in map(_level, self._configured & self._names)

    def deleting(self, frame: Frame) -> Mask:
        """Say which rows only report that something is gone."""
        ending = {Role.DELETED, Role.REPLACED}
        marked = (rows for column, rows in self._markers(frame) if ending & {role for role, _ in self._roles(column)})
        return any_of(marked, len(frame))

    def narrow(self, frame: Frame, name: str) -> Mask:
        """Say in which rows the column may wrap at 32 bits."""
        marked = (rows for column, rows in self._markers(frame) if (Role.NARROW, name) in self._roles(column))
        return any_of(marked, len(frame))

    def _roles(self, column: Column) -> Roles:
        return _roles_in(column, self._names) - {(Role.FIRST, self._measured)}

    def _markers(self, frame: Frame) -> Iterator[tuple[Column, Mask]]:
        for name in frame.column_names:
            if is_marker(column := column_of(name)):
                yield column, unpacked(whole(frame[name].is_valid()))


def senders(tags: Frame) -> Hashes:
    """Return the part of each row's key that is from its `Source`."""
    return hashed(tags, field(SOURCE))[0]


def _first_set(hashes: Iterable[Hashes], nothing: Hashes) -> Hashes:
    return reduce(lambda found, each: np.where(found == 0, each, found), hashes, nothing)


def _level(name: str) -> str:
    return name.rpartition(".")[0]


def _recorded_roles(columns: Sequence[Column]) -> Iterator[tuple[Role, str]]:
    """0.1.0 recorded no widths, and declared keys only in that the level's other tags did not tell series apart."""
    levels: dict[str, list[Column]] = defaultdict(list)
    for column in columns:
        if "." in column.name:
            levels[_level(column.name)] += [column] * column.tag
            if column.kind in ("int", "uint"):
                yield Role.NARROW, column.name
    for tags in levels.values():
        declared = not all(column.series for column in tags)
        for column in filter(lambda column: column.series, tags):
            yield Role.KEY if declared else Role.FIRST if column.name == tags[0].name else Role.TAG, column.name
