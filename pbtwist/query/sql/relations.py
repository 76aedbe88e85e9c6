"""The things that a FROM can name, and which of their columns a statement mentions.

DuckDB knows a column by one name, and ignores case. Here any tail of a name will do, and `message` is not `Message`. So
each table is given to DuckDB as a subquery that has just the names that the statement uses.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from pbtwist.query.database import Database
from pbtwist.query.errors import BadField
from pbtwist.query.names import tails
from pbtwist.query.sql.lookups import Lookup
from pbtwist.query.sql.syntax import Node, folded, quoted

_SHOWN = 8
_LOOKUP_ROWS = 1 << 15


class Mention(NamedTuple):
    column: str  # This is its exact name.
    name: str  # DuckDB knows it by this.
    node: Node | None  # USING has none.


class Relation:
    alias = ""

    def offer(self, spelled: str, node: Node | None) -> str | None:
        """If it has such a column, take note of the mention, and return the name by which DuckDB will know it."""
        raise NotImplementedError


@dataclass(eq=False)
class Derived(Relation):
    """It is a subquery or the like, whose columns DuckDB works out. It may have more than are known here."""

    names: Sequence[str] = ()
    starred: Sequence[Relation] = ()  # It has all the columns of these too.
    alias: str = ""

    def offer(self, spelled: str, node: Node | None) -> str | None:
        def has(each: Derived) -> bool:
            return folded(spelled) in map(folded, each.names)

        offers = [each.offer(spelled, node) if isinstance(each, Supplied) else spelled for each in behind([self], has)]
        return next(filter(None, offers), None)

    def called(self, alias: str, names: Sequence[str]) -> "Derived":
        return Derived([*names, *self.names], self.starred, alias)


class Supplied(Relation):
    """It is a table whose rows the engine supplies. `gap` stands for it in the statement."""

    def __init__(self, gap: str, columns: Sequence[str], root: str = "") -> None:
        self.gap, self.columns = gap, columns
        self.mentions: list[Mention] = []
        self.whole = False  # All of its columns are wanted, as for a star.
        self._root = root
        self._found: dict[str, str | None] = {}
        self._owners: dict[str, str] = {}  # This has the column of each name that was given out, in lower case.

    def find(self, spelled: str) -> str | None:
        if spelled not in self._found:
            self._found[spelled] = self._find(spelled)
        return self._found[spelled]

    def _find(self, spelled: str) -> str | None:
        """Try the names that the other language takes, in its order, and then the same without regard to case."""
        for fold in (str, folded):
            wanted, names = fold(spelled), [(fold(name), name) for name in self.columns]
            exact = [name for own, name in names if own == wanted]
            of_root = [name for own, name in names if own == f"{fold(self._root)}.{wanted}"]
            if found := exact or of_root or [name for own, name in names if own.endswith(f".{wanted}")]:
                if len(found) > 1:
                    listed = "".join(f"\n  {quoted(name)}" for name in sorted(found)[:_SHOWN])
                    raise BadField(f"the column {spelled!r} could be any of:{listed}")
                return found[0]
        return None

    def offer(self, spelled: str, node: Node | None) -> str | None:
        if (column := self.find(spelled)) is None:
            return None
        self.mentions.append(Mention(column, name := self._name(column, column[-len(spelled) :]), node))
        return name

    def named(self) -> dict[str, str]:
        """Return the column for each name that DuckDB needs, in the table's order."""
        names = {each.name: each.column for each in self.mentions}
        if self.whole:
            uses = Counter(folded(tail) for column in self.columns for tail in tails(column))
            mentioned = set(names.values())
            for column in (each for each in self.columns if each not in mentioned):
                tail = next((tail for tail in tails(column) if uses[folded(tail)] == 1), column)
                names[self._name(column, tail)] = column
        places = {column: place for place, column in enumerate(self.columns)}
        return dict(sorted(names.items(), key=lambda item: places[item[1]]))

    def forget(self, nodes: Iterable[Node]) -> None:
        """These nodes have left the statement."""
        gone = set(map(id, nodes))
        self.mentions = [each for each in self.mentions if id(each.node) not in gone]

    def _name(self, column: str, wanted: str) -> str:
        """Return the wanted name, or if DuckDB would take that for another column's, the whole name or a longer one."""
        while self._owners.setdefault(folded(wanted), column) != column:
            wanted = column if len(wanted) < len(column) else f"{wanted}_"
        return wanted


class LookupTable(Supplied):
    def __init__(self, gap: str, lookup: Lookup) -> None:
        super().__init__(gap, lookup.values.column_names)
        self.lookup = lookup
        self.as_written: set[str] = set()  # These columns are joined with text, so they must be text too.

    def supply(self, db: Database) -> None:
        values, texts = self.lookup
        columns = {
            name: (texts if texts and column in self.as_written else values)[column]
            for name, column in (self.named() or {self.gap: self.columns[0]}).items()
        }
        rows = pa.table(columns)
        db.register(self.gap, rows.schema, lambda: iter(rows.to_batches(_LOOKUP_ROWS)))


@dataclass(eq=False)
class Join:
    node: Node
    left: "Join | Relation"
    right: "Join | Relation"
    equal: list[tuple[str, list[Relation], list[Relation]]] = field(default_factory=list)
    """This has each name that USING makes equal, with the relations on either side that it may be about."""


def behind(relations: Sequence[Relation], stops: Callable[[Derived], bool] = lambda _: False) -> Iterator[Relation]:
    """Follow stars, from the left, to the supplied tables and to those at which it `stops`.

    Each is visited once, as a chain of CTEs that each name the last one twice has very many paths.
    """
    waiting, seen = list(reversed(relations)), set()
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            if isinstance(each, Derived) and not stops(each):
                waiting += reversed(each.starred)
            else:
                yield each


def relations_in(source: Join | Relation) -> list[Relation]:
    return [*relations_in(source.left), *relations_in(source.right)] if isinstance(source, Join) else [source]
