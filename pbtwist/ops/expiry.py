"""What retention needs beside the store: old rejects go too, and a name under `[types]` that covers nothing is told."""

from collections.abc import Iterator

from pbtwist.core.rows import TableName
from pbtwist.core.text import printable
from pbtwist.journal.journal import Journal
from pbtwist.query.names import nearest
from pbtwist.runtime.component import Component, Problem
from pbtwist.stores.contract import Store, StoreAway
from pbtwist.stores.expiry_clock import ExpiryClock
from pbtwist.stores.retention import Retention, covering_names

_DAY = 86_400
_SHORTEST_FOR_REJECTS = 7 * _DAY
"""However briefly rows are kept, an operator needs time to see what was rejected, and to mend its cause."""


class RejectExpiry(Component):
    """A reject's type may be unknown, so it stays for as long as the rows of any type would have."""

    title = "the expiry of rejects"

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.context)
        self._journal = journal

    def start(self) -> None:
        self.every(3600, self._expire)

    async def _expire(self) -> None:
        if longest := Retention.of(self.context.config).longest:
            now = ExpiryClock(self.context).now()  # The store keeps it going.
            await self._journal.expire_rejects(int((now - max(longest, _SHORTEST_FOR_REJECTS)) * 1e6))


class UnusedRetentions(Component):
    """The stores delete no rows that a misspelt name seems meant for. The operator must learn why the disk fills."""

    title = "the retention of types"

    def __init__(self, store: Store) -> None:
        super().__init__(store.context)
        self._store = store
        self._thread = self.context.worker(self.reactor, "retention")
        self._looked_at: dict[str, float] = {}
        self._meant_for: dict[str, TableName] = {}

    def status(self) -> Iterator[Problem]:
        for name, table in self._meant_for.items():
            if name in self._store.retention.by_name:
                yield Problem(
                    f'The `retention` of [types."{name}"] covers no table, and seems meant for {table}, whose rows'
                    " therefore stay on the disk. Mend or remove the name."
                )

    def start(self) -> None:
        self.every(60, self._look)

    async def _look(self) -> None:
        """Each name is told once a day, as its type may send seldom. One that spares rows is looked at every time."""
        now, names = self.reactor.seconds(), self._store.retention.by_name
        due = [name for name in names if now - self._looked_at.get(name, now - _DAY) >= _DAY]
        if not (due or self._meant_for):
            return
        try:
            tables = await self._thread(self._store.tables)
        except StoreAway:
            return
        self._meant_for = await self._thread(_misspelt, self._store.retention, [table.name for table in tables])
        known = {name for table in tables for name in covering_names(table.name)}
        for name in due if known else ():
            self._looked_at[name] = now
            if name not in known:
                self.log.warn(
                    'The `retention` of [types."{name}"] covers none of the stored tables; the nearest are {nearest}',
                    name=printable(name),
                    nearest=printable(", ".join(await self._thread(nearest, name, known))),
                )


def _misspelt(retention: Retention, stored: list[TableName]) -> dict[str, TableName]:
    """Return each name that spares rows, with the first of their tables."""
    doubting = retention.doubting(stored)
    spared = [table for table in stored if doubting.seconds(table) != retention.seconds(table)]
    return {
        name: table
        for table in sorted(spared, reverse=True)
        for name in doubting.doubted.intersection(retention.misspelt_for(table, ()))
    }
