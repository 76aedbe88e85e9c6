"""How long each table's rows are kept."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from pbtwist.config.settings import Config
from pbtwist.core.rows import TableName
from pbtwist.stores.misspelling import resembles


def covering_names(table: TableName) -> list[str]:
    """Return the names that stand for the table, among others: its own path first, and its type last.

    A package is not one of them, nor is a message in which the type is only declared.
    """
    parts = table.path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), table.stat_name.count("."), -1)]


@dataclass(frozen=True)
class Retention:
    """Lengths are in seconds, and None is for ever."""

    default: float | None
    by_name: dict[str, float | None]
    paths: dict[str, str]  # These are the sensor paths of the names that have one.
    doubted: frozenset[str] = frozenset()  # These names may be misspelt, so they also cover the tables they resemble.

    @classmethod
    def of(cls, config: Config) -> Self:
        given = {name: each.retention for name, each in config.types.items() if each.retention}
        by_name = {name: None if length == math.inf else length for name, length in given.items()}
        return cls(config.retention, by_name, {name: path for name in given if (path := config.types[name].path)})

    def seconds(self, table: TableName) -> float | None:
        """Of the names under `[types]` that cover the table, the longest decides."""
        own = next((self.by_name[name] for name in covering_names(table) if name in self.by_name), self.default)
        return _longest([own, *(self.by_name[name] for name in self._meant_for(table, self.doubted, own))])

    def microseconds(self, table: TableName) -> int:
        """It is 0 for ever."""
        return round((self.seconds(table) or 0) * 1e6)

    def expired_until(self, table: TableName, now: float) -> int:
        """Return the time, in microseconds, before which the table's expired rows arrived. It is 0 if none expire."""
        return max(0, int((now - seconds) * 1e6)) if (seconds := self.seconds(table)) else 0

    def doubting(self, stored: Iterable[TableName]) -> Self:
        """Return the retention by which it is safe to delete: a name that covers none of these tables is in doubt."""
        return replace(self, doubted=frozenset(self.by_name)).confirmed_by(stored)

    def confirmed_by(self, stored: Iterable[TableName]) -> Self:
        return replace(self, doubted=self.doubted.difference(*map(covering_names, stored))) if self.doubted else self

    def misspelt_for(self, table: TableName, stored: Collection[TableName]) -> list[str]:
        """Return the names that cover no stored table, and seem meant to keep this one's rows for longer."""
        return [
            name
            for name in self._meant_for(table, self.by_name, self.seconds(table))
            if not any(each.path.startswith(name) and name in covering_names(each) for each in stored)
        ]

    def spares(self, table: TableName, stored: Collection[TableName]) -> bool:
        """Say whether the table's expired rows must stay on the disk, so that mending a name brings them back."""
        return bool(self.misspelt_for(table, stored))

    def _meant_for(self, table: TableName, names: Iterable[str], own: float | None) -> list[str]:
        """Of the names whose retention is longer than `own`, return those that resemble one of the table's."""
        return [
            name
            for name in names
            if (self.by_name[name] or math.inf) > (own or math.inf)
            if _is_slip(name, self.paths.get(name, name), table)
        ]

    @property
    def shortest(self) -> float | None:
        return min(filter(None, [self.default, *self.by_name.values()]), default=None)

    @property
    def longest(self) -> float | None:
        return _longest([self.default, *self.by_name.values()])


FOR_EVER = Retention(None, {}, {})


@lru_cache(100_000)
def _is_slip(name: str, path: str, table: TableName) -> bool:
    covering = covering_names(table)
    return name not in covering and any(resembles(each, table.stat_name, covering) for each in {name, path})


def _longest(lengths: Iterable[float | None]) -> float | None:
    return max(lengths, key=lambda length: length or math.inf)
