"""Finds the table or column that a user means, or raises an error that lists the candidates.

An exact name is tried first. Next comes the name as Contrail R2.0 spelled it, which does not repeat the message's type.
Last comes any tail of a name that starts after a dot.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from heapq import nlargest

from pbtwist.core.roles import Role, is_marker, roles_in
from pbtwist.core.rows import SOURCE, TIME, Column
from pbtwist.query.errors import BadField, Gone, QueryError
from pbtwist.stores.contract import Table

UUID = "UUID"
_PREFIX = "StatTable."
_SHOWN = 8


def find_table(tables: Iterable[Table], spelled: str) -> Table:
    by_name = {str(table.name): table for table in tables}
    short = spelled.removeprefix(_PREFIX)
    r2 = {
        name: table.name.stat_name + table.name.stat_attr.removeprefix(table.name.stat_name)
        for name, table in by_name.items()
    }
    exact = _PREFIX + short
    found = [exact] if exact in by_name else _matches(short, r2)
    if not by_name:
        raise Gone(f"there is no table {spelled!r}: nothing has been stored yet")
    return by_name[_the_one(found, "table", spelled, by_name, Gone)]


class Columns:
    """This holds the columns of a table that a query may name."""

    def __init__(self, table: Table) -> None:
        self.table = table.name
        self.by_name: dict[str, list[Column]] = {TIME.name: [TIME], UUID: [], SOURCE.name: [SOURCE]}
        """Each name has a column for each kind that it has had."""
        for column in table.columns:
            if "." in column.name:
                self.by_name.setdefault(column.name, []).append(column)
        self._markers = [column for column in table.columns if is_marker(column)]
        self._r2 = {name: self._without_root(name) for name in self.by_name}

    def find(self, spelled: str, or_table: bool = False) -> str:
        """Return the column's exact name. With `or_table`, the result may be the table's StatAttr instead."""
        attr = self.table.stat_attr
        r2 = self._r2 | {attr: self._without_root(attr)} if or_table else self._r2
        found = [spelled] if spelled in r2 else _matches(spelled, r2)
        # Brackets that are no extension's are a formula's.
        if not found and re.fullmatch(r"\([^()]+\)", spelled):
            return self.find(spelled[1:-1], or_table)
        return _the_one(found, "column", spelled, r2, BadField)

    def every(self) -> list[tuple[str, str]]:
        """Return each column's name and shortest tail. The time is first, then the tags, and the UUID is last."""
        short = shortest_tails(self.by_name).items()
        return sorted(short, key=lambda each: (each[0] != "T", not self.is_tag(each[0]), each[0] == UUID))

    def is_tag(self, name: str) -> bool:
        return bool(self.by_name[name]) and all(column.tag for column in self.by_name[name])

    def is_duration(self, name: str) -> bool:
        """Say whether the column holds a Duration field. In a vendor's table, a decimal may be anything."""
        return [column.kind for column in self.by_name[name]] == ["decimal"] and self.table.path == self.table.stat_attr

    def is_timestamp(self, name: str) -> bool:
        """Say whether the column holds the text of a Timestamp field, and has held no other kind."""
        kinds = [column.kind for column in self.by_name[name]]
        is_candidate = kinds == ["string"] and not self.is_tag(name)
        return is_candidate and any((Role.TIMESTAMP, name) in roles_in(each, [name]) for each in self._markers)

    @property
    def reports_changes(self) -> bool:
        """Say whether some rows have values that are reported only when they change."""
        return any((Role.CHANGES, TIME.name) in roles_in(each, [TIME.name]) for each in self._markers)

    def _without_root(self, name: str) -> str:
        return name.removeprefix(f"{self.table.stat_name}.")


def shortest_tails(names: Collection[str]) -> dict[str, str]:
    """Return, for each name, its shortest tail that no other name ends with."""
    uses = Counter(tail for name in names for tail in tails(name))
    return {name: next((tail for tail in tails(name) if uses[tail] == 1), name) for name in names}


def tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _matches(spelled: str, r2_names: Mapping[str, str]) -> list[str]:
    as_r2 = [name for name, r2 in r2_names.items() if r2 == spelled]
    return as_r2 or [name for name in r2_names if name.endswith(f".{spelled}")]


def _the_one(found: Sequence[str], what: str, spelled: str, known: Iterable[str], error: type[QueryError]) -> str:
    if len(found) == 1:
        return found[0]
    if found:
        more = f"\n  and {len(found) - _SHOWN} more" * (len(found) > _SHOWN)
        raise error(f"the {what} {spelled!r} could be any of:{_lines(sorted(found)[:_SHOWN])}{more}")
    raise error(f"there is no {what} {spelled[:300]!r}; the nearest are:{_lines(nearest(spelled, known))}")


def nearest(spelled: str, known: Iterable[str]) -> list[str]:
    """Return the three most similar names, comparing only as many parts of each as the user gave."""
    spelled = spelled.removeprefix(_PREFIX)[-200:].lower()
    parts = spelled.count(".") + 1
    matcher = SequenceMatcher(b=spelled)

    def likeness(name: str, quick: bool = False) -> float:
        matcher.set_seq1(".".join(name.lower().split(".")[-parts:])[-200:])
        return matcher.quick_ratio() if quick else matcher.ratio()

    return nlargest(3, nlargest(50, sorted(known), key=lambda name: likeness(name, quick=True)), key=likeness)


def _lines(names: Iterable[str]) -> str:
    return "".join(f"\n  {name}" for name in names)
