"""Turns the leaves of a tree into the columns of tables."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core import roles
from pbtwist.core.errors import Refusal
from pbtwist.core.roles import Role
from pbtwist.core.rows import TIME, Column, TableName
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.limits import MAX_COLUMNS, MAX_LEVELS, MAX_NAME
from pbtwist.decoding.trees.arrays import Members, distinct, distinct_pairs
from pbtwist.decoding.trees.cells import BYTES, KIND_NAMES, STRING
from pbtwist.decoding.trees.paths import TreeTooLarge
from pbtwist.decoding.trees.tagging import choose_tags, with_inherited
from pbtwist.decoding.trees.tree import Leaves, Nodes, Tree, Use
from pbtwist.decoding.values import or_zero

_ROLES = {use: Role[use.name] for use in Use if use.name in Role.__members__}
_FACTORS = np.array([2 * use + 1 if use in _ROLES else 0 for use in Use], np.int64)
_MOST_CELLS = 1 << 20
"""Rows of several messages are pivoted together only up to this size, as each gets the columns of all the others."""


class TablePart(NamedTuple):
    """Rows of one table whose columns have the same roles."""

    table: TableName
    marker: Column
    rows: Indexes  # They are in the order of their messages.
    leaves: Leaves


@dataclass(frozen=True)
class TreeReading:
    """How one dialect's messages become rows."""

    root: str  # It is the `stat_name` of the tables.
    spell: Callable[[str], str]
    keys: Collection[str]  # The settings make these columns keys.
    grow: Callable[[Tree, Indexes], Iterator[None]]  # It adds the messages at some places of the group to a tree.
    is_type: bool = False  # The root is a message type, whose tables repeat its name.

    def make_rows(self, group: MessageGroup, messages: Indexes) -> Iterator[None]:
        """A limit is a message's own. So messages that pass one together are tried again in halves."""
        if not len(messages := messages[group.alive[messages]]):
            return
        tree = Tree(group, self.root, self.spell)
        try:
            yield from self.grow(tree, messages)
            if not tree.size or not tree.leaves:
                return
            rows = Nodes(*map(np.concatenate, zip(*tree.rows, strict=True)))
            leaves, kept = self._finish(tree, rows)
        except TreeTooLarge as error:
            refusal = Refusal(error.reason, error.detail)  # The error's traceback would keep the tree in memory.
        else:
            pivot = _Pivot(tree, rows)
            for parts in self._tables(tree, rows, leaves, kept):
                yield
                for part in parts:
                    yield from pivot.emit(part)
                    yield
            return
        del tree
        if len(messages) == 1:
            group.refuse(messages, refusal)
        for half in np.array_split(messages, 2):
            yield
            yield from self.make_rows(group, half)

    def _finish(self, tree: Tree, rows: Nodes) -> tuple[Leaves, Indexes]:
        """Return the leaves of the rows that are to be stored, and those rows in the order of their messages."""
        leaves = Leaves.joined(tree.leaves)
        tree.leaves.clear()
        stored = np.zeros(tree.size, bool)  # A row that has only what its dialect made tags is there to hand them down.
        for which in (leaves.row[(leaves.use != Use.KEY) & (leaves.use != Use.DESCRIBES)], *tree.wanted):
            stored[which] = True
        choose_tags(tree, leaves, self.keys)
        leaves = with_inherited(tree, leaves, rows.row, stored := stored & tree.group.alive[rows.owner])
        if (long := tree.paths.having(lambda name: len(name) > MAX_NAME)).any():
            refusal = Refusal("name_too_long", f"a column's name is over {MAX_NAME} characters")
            tree.group.refuse(
                rows.owner[np.r_[leaves.row[long[leaves.column]], np.flatnonzero(long[rows.path])]], refusal
            )
        kept = np.flatnonzero(stored)
        return leaves, kept[np.argsort(rows.owner[kept], kind="stable")]

    def _tables(self, tree: Tree, rows: Nodes, leaves: Leaves, kept: Indexes) -> Iterator[list[TablePart]]:
        """Yield each table's parts.

        Both are in order of their names, so that a row's place in its message is the same in a replay. But deletes come
        last: rows of one series and time are told apart by their order, which a delete must not shift.
        """
        # Rows with the same table and roles get the same sum of hashes, whatever the order of their leaves.
        group, names = tree.group, tree.paths.names
        hashes = np.array(list(map(hash, names)), np.int64)
        sums = hashes[rows.path] * 2 + tree.on_change[rows.owner]
        np.add.at(sums, leaves.row, hashes[leaves.column] * _FACTORS[leaves.use])
        different, place = distinct(sums[kept])
        if len(different) > MAX_LEVELS:
            counts = np.bincount(distinct_pairs(rows.owner[kept], place)[0])
            why = f"the message has rows for more than {MAX_LEVELS} tables, or versions of them"
            group.refuse(np.flatnonzero(counts > MAX_LEVELS), Refusal("too_many_tables", why))
        part_of = np.zeros(tree.size, np.min_scalar_type(len(different)))  # Small numbers sort much faster.
        part_of[kept] = place
        rows_of, leaves_of = Members(part_of[kept], len(different)), Members(part_of[leaves.row], len(different))
        numbers = defaultdict(list)
        for number, path in enumerate(rows.path[kept[np.unique(place, return_index=True)[1]]].tolist()):
            numbers[names[path]].append(number)

        for path in sorted(numbers):
            table = TableName(self.root, path if self.is_type else path.removeprefix(f"{self.root}."))
            parts = []
            for number in numbers[path]:
                own_rows = kept[rows_of[number]]
                if group.has_room_for(table, rows.owner[own_rows]):
                    own = leaves if len(different) == 1 else leaves.take(leaves_of[number])
                    marker = _marker(tree, own, own_rows[0], tree.on_change[rows.owner[own_rows[0]]])
                    parts.append(TablePart(table, marker, own_rows, own))
            yield sorted(parts, key=lambda part: (_is_ending(part), part.marker))


class _Pivot:
    def __init__(self, tree: Tree, rows: Nodes) -> None:
        self._tree, self._group, self._rows = tree, tree.group, rows
        self._place = np.zeros(tree.size, np.int64)  # It gives each row's place in the part that is in hand.
        self._lengths = {
            kind: or_zero(pc.binary_length(tree.values.array(kind))).to_numpy() for kind in (STRING, BYTES)
        }

    def emit(self, part: TablePart) -> Iterator[None]:
        group, (table, marker, rows, leaves) = self._group, part
        owners = self._rows.owner[rows]
        if not (alive := group.alive[owners]).all():
            yield from self._emit_some(part, alive)
            return
        fields, field_of = distinct(leaves.column * len(KIND_NAMES) + leaves.kind)
        messages, message_of = np.unique(owners, return_inverse=True)
        if len(messages) > 1 and len(fields) * len(rows) > _MOST_CELLS:
            yield from self._emit_some(part, early := message_of < len(messages) // 2)
            yield from self._emit_some(part, ~early)
            return
        if len(messages) == 1 and len(fields) > MAX_COLUMNS:
            group.refuse(messages, Refusal("too_many_columns", f"{table} would have more than {MAX_COLUMNS} columns"))
            return
        self._place[rows] = np.arange(len(rows))
        place, columns = self._place[leaves.row], self._columns(fields, field_of, leaves.use)
        marker = group.marker_for(table, marker, columns)

        # A message pays for the columns that it uses, and the round for the gaps that the other messages' leave in it.
        uses = np.zeros((len(fields) + 1, len(messages)), bool)
        uses[field_of, message_of[place]] = uses[-1] = True
        group.admit(table, [*columns, marker], lambda field: messages[uses[field]])
        if not (alive := group.alive[owners]).all():
            yield from self._emit_some(part, alive)
            return
        widths = uses.sum(axis=0)[message_of]
        group.budget.room -= 8 * (len(uses) * len(rows) - widths.sum())
        if not (alive := group.afford(owners, 0, 8 * widths + self._text_bytes(leaves, place, len(rows)))).any():
            return

        # Leaves with the fields [0, 1, 0] and places [0, 0, 1] fill [[a, c], [b, -1]]: a line for each column.
        items = np.full((len(fields), len(rows)), -1, np.int32)
        items[field_of, place] = leaves.item
        items = items if alive.all() else items.compress(alive, axis=1)
        arrays = {
            column: self._tree.values.array(kind).take(_unless_negative(line))
            for column, kind, line in zip(columns, fields % len(KIND_NAMES), items, strict=True)
        }
        group.emit(table, owners[alive], arrays, self._rows.time[rows[alive]], marker)

    def _emit_some(self, part: TablePart, which: Indexes) -> Iterator[None]:
        if which.any():
            self._place[part.rows] = np.arange(len(part.rows))
            leaves = part.leaves.take(which[self._place[part.leaves.row]])
            yield
            yield from self.emit(part._replace(rows=part.rows[which], leaves=leaves))

    def _columns(self, fields: Indexes, field_of: Indexes, uses: Indexes) -> list[Column]:
        highest, names = np.zeros(len(fields), np.int8), self._tree.paths.names
        np.maximum.at(highest, field_of, uses)
        return [
            Column(names[path], KIND_NAMES[kind], tag=use >= Use.DESCRIBES, series=use > Use.DESCRIBES)
            for path, kind, use in zip(*np.divmod(fields, len(KIND_NAMES)), highest.tolist(), strict=True)
        ]

    def _text_bytes(self, leaves: Leaves, place: Indexes, count: int) -> Indexes:
        total = np.zeros(count)
        for kind, lengths in self._lengths.items():
            at = np.flatnonzero(leaves.kind == kind)
            total += np.bincount(place[at], lengths[leaves.item[at]], count)
        return total


def _is_ending(part: TablePart) -> bool:
    return Use.DELETED in part.leaves.use or Use.REPLACED in part.leaves.use


def _unless_negative(places: Indexes) -> pa.Array:
    """Return 32-bit places as an array in which the negative ones are null. Arrow's own `mask` is ten times slower."""
    valid = np.packbits(places >= 0, bitorder="little")
    return pa.Array.from_buffers(pa.int32(), len(places), [pa.py_buffer(valid), pa.py_buffer(places)])


def _marker(tree: Tree, leaves: Leaves, row: int, on_change: bool) -> Column:
    """Make the marker for one row."""
    at = leaves.row == row
    pairs = zip(leaves.use[at].tolist(), leaves.column[at].tolist(), strict=True)
    own = {(_ROLES[use], tree.paths.names[column]) for use, column in pairs if use in _ROLES}
    return roles.marker(frozenset(own | {(Role.CHANGES, TIME.name)} if on_change else own))
