"""What retention needs beside the store: old rejects go too, and a name under `[types]` that covers nothing is told."""

from pbtwist.core.text import printable
from pbtwist.journal.journal import Journal
from pbtwist.query.names import nearest
from pbtwist.runtime.component import Component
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
    """A misspelt name leaves its type to the `retention` at the top, which may delete what was meant to be kept."""

    title = "the retention of types"

    def __init__(self, store: Store) -> None:
        super().__init__(store.context)
        self._store = store
        self._thread = self.context.worker(self.reactor, "retention")
        self._looked_at: dict[str, float] = {}

    def start(self) -> None:
        self.every(60, self._look)

    async def _look(self) -> None:
        """Each name is looked at once a day, as its type may send seldom."""
        now, names = self.reactor.seconds(), self._store.retention.by_name
        if not (due := [name for name in names if now - self._looked_at.get(name, now - _DAY) >= _DAY]):
            return
        try:
            tables = await self._thread(self._store.tables)
        except StoreAway:
            return
        known = {name for table in tables for name in covering_names(table.name)}
        for name in due if known else ():
            self._looked_at[name] = now
            if name not in known:
                self.log.warn(
                    'The `retention` of [types."{name}"] covers none of the stored tables; the nearest are {nearest}',
                    name=printable(name),
                    nearest=printable(", ".join(await self._thread(nearest, name, known))),
                )
