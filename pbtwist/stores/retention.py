"""How long each table's rows are kept."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from pbtwist.config.settings import Config
from pbtwist.core.rows import TableName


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

    @classmethod
    def of(cls, config: Config) -> Self:
        given = {name: each.retention for name, each in config.types.items() if each.retention}
        by_name = {name: None if length == math.inf else length for name, length in given.items()}
        return cls(config.retention, by_name, {name: path for name in given if (path := config.types[name].path)})

    def seconds(self, table: TableName) -> float | None:
        """Of the names under `[types]` that cover the table, the longest decides."""
        return next((self.by_name[name] for name in covering_names(table) if name in self.by_name), self.default)

    def microseconds(self, table: TableName) -> int:
        """It is 0 for ever."""
        return round((self.seconds(table) or 0) * 1e6)

    def expired_until(self, table: TableName, now: float) -> int:
        """Return the time, in microseconds, before which the table's expired rows arrived. It is 0 if none expire."""
        return max(0, int((now - seconds) * 1e6)) if (seconds := self.seconds(table)) else 0

    def spares(self, table: TableName, stored: Iterable[TableName]) -> bool:
        """Say whether a name that covers no stored table seems meant to keep this one's rows for longer.

        They must then stay on the disk, so that mending the name brings them back.
        """
        names, own = covering_names(table), self.seconds(table) or math.inf
        as_listed = [str(table).removesuffix(table.path.removeprefix(name)) for name in names]
        spellings = tuple(map(_words, [*names, *as_listed]))
        suspects = {
            name
            for name, length in self.by_name.items()
            if (length or math.inf) > own and name not in names
            if any(each.endswith((_words(name), _words(self.paths.get(name, name)))) for each in spellings)
        }
        return bool(suspects and suspects.difference(*map(covering_names, stored)))

    @property
    def shortest(self) -> float | None:
        return min(filter(None, [self.default, *self.by_name.values()]), default=None)

    @property
    def longest(self) -> float | None:
        return max([self.default, *self.by_name.values()], key=lambda length: length or math.inf)


FOR_EVER = Retention(None, {}, {})


def _words(name: str) -> str:
    """Return " cisco ios xr uptime" for "Cisco-IOS-XR/uptime", and for "cisco_ios_xr.Uptime"."""
    return "".join(f" {word}" for word in re.findall("[a-z0-9]+", name.lower())) or name
