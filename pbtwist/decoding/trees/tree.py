"""A tree that is being read: its rows, and the leaves that belong to them."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.errors import Refusal
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.limits import MAX_DEPTH, MAX_NODES
from pbtwist.decoding.trees.cells import NO_VALUE, Cells, Values
from pbtwist.decoding.trees.paths import Paths, TreeTooLarge

NO_ROW = -1
TOO_DEEP = Refusal("too_deep", f"the message is nested more than {MAX_DEPTH} deep")


class Use(IntEnum):
    """What a leaf is to its row. Most are the `core.roles` of the same names. From DESCRIBES on they are tags."""

    VALUE = 0
    NARROW = 1
    DELETED = 2
    REPLACED = 3
    DESCRIBES = 4
    TAG = 5
    ID = 6
    FIRST = 7
    KEY = 8


class Nodes(NamedTuple):
    """Some places in a tree. Each array has an item for each."""

    row: Indexes  # The leaves that are found here belong to this row.
    owner: Indexes  # This is the place of the message in its group.
    path: Indexes
    time: Indexes  # It is 0 where only the message gives a time.

    def take(self, which: Indexes) -> "Nodes":
        return Nodes(*(each[which] for each in self))

    @classmethod
    def of_messages(cls, owners: Indexes, paths: Indexes, times: Indexes) -> "Nodes":
        """Make the places that are above all rows."""
        return cls(np.full(len(owners), NO_ROW), owners, paths, times)


class Leaves(NamedTuple):
    row: Indexes
    column: Indexes  # It is the number of a path.
    kind: Indexes  # This and the next are the value's cell.
    item: Indexes
    use: Indexes

    @property
    def cells(self) -> Cells:
        return Cells(self.kind, self.item)

    def take(self, which: Indexes | slice) -> "Leaves":
        return Leaves(*(each[which] for each in self))

    @classmethod
    def joined(cls, parts: "list[Leaves]") -> "Leaves":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Tree:
    """It holds the trees of several messages of one group, which must not bear on one another's rows.

    So whatever a dialect adds for one message, it adds in an order that the other messages do not change.
    """

    def __init__(self, group: MessageGroup, root: str, spell: Callable[[str], str]) -> None:
        self.group = group
        self.paths = Paths(root, spell)
        self.values = Values()
        self.on_change = np.zeros(len(group.data), bool)
        """It says of each message whether its values are reported only when they change."""
        self.rows: list[Nodes] = []
        """Here `row` is each row's parent, whose tags it inherits."""
        self.leaves: list[Leaves] = []
        self.identified: list[Indexes] = []
        """The keys of these rows are all declared, so their other tags only describe."""
        self.wanted: list[Indexes] = []
        """These rows are stored even if they have nothing but keys."""
        self.size = 0
        self._nodes = 0

    def spend(self, nodes: float) -> None:
        """Count nodes toward the limit, before they are made."""
        self._nodes += int(nodes)
        if self._nodes > MAX_NODES:
            raise TreeTooLarge("too_large", f"the message has more than {MAX_NODES:,} nodes and inherited tags")

    def add_rows(self, nodes: Nodes) -> Nodes:
        """Give each of these places a row of its own, below the one that it had."""
        self.rows.append(nodes)
        self.size += len(nodes.row)
        return nodes._replace(row=np.arange(self.size - len(nodes.row), self.size))

    def add_leaves(self, rows: Indexes, columns: Indexes, cells: Cells, use: Use | Indexes = Use.VALUE) -> None:
        """Cells without a value are passed over."""
        leaves = Leaves(rows, columns, *cells, np.broadcast_to(np.asarray(use, np.int8), len(rows)))
        self.leaves.append(leaves.take(has) if not (has := cells.kind != NO_VALUE).all() else leaves)

    def add_named(self, nodes: Nodes, name: str, cells: Cells, use: Use | Indexes = Use.VALUE) -> None:
        """Give each place a leaf of this name."""
        if (cells.kind != NO_VALUE).any():
            self.add_leaves(nodes.row, self.paths.below(nodes.path, name), cells, use)

    def add_deletes(self, nodes: Nodes, use: Use = Use.DELETED) -> None:
        """Give each place the flag `deleted`, or else `replaced`."""
        self.add_named(nodes, use.name.lower(), self.values.add(pa.repeat(True, len(nodes.row))), use)
