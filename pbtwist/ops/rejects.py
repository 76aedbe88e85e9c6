"""`pbtwist rejects`, from the collector's side."""

from collections.abc import Mapping
from typing import Any

from twisted.internet.defer import DeferredLock

from pbtwist.core.errors import SetupError
from pbtwist.journal.journal import Journal, Reject
from pbtwist.ops.control import Client
from pbtwist.sources.intake import BATCH_BYTES

_PAGE = 1000
"""The journal has one thread, and a long read would delay its syncs."""


class Rejects:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._retrying = DeferredLock()

    async def show(self, client: Client, match: Mapping[str, Any], limit: int) -> None:
        for id, size, reject in reversed(await self._find(match, limit)):
            fields = {name: value for name, value in reject._asdict().items() if name not in ("data", "sink")}
            client.send({"id": id, **fields, "size": size})

    async def dump(self, client: Client, id: int) -> None:
        found = await self._journal.rejects({"id": id})
        if not found:
            raise SetupError(f"there is no reject {id}; it may have been retried, or pushed out by newer ones")
        client.send({"data": found[0][2].data})

    async def retry(self, client: Client, match: Mapping[str, Any]) -> None:
        """Only those that are there now, oldest first. One that fails again comes back under a new id."""
        retried = 0
        async with self._retrying:
            found = await self._find(match, 1 << 62)
            left = len(found)
            while found:
                if self._journal.trouble:
                    raise SetupError(f"stopped after {retried} messages, because {self._journal.trouble}")
                count = size = 0
                while found and count < _PAGE and size < BATCH_BYTES:
                    newest, length, _ = found.pop()
                    count, size = count + 1, size + length
                page = await self._journal.rejects(match, newest + 1, count)
                whole = {id: reject for id, _, reject in page if reject.sink}
                retried += len(whole)
                await self._journal.retry(whole)
        client.send({"retried": retried, "left": left - retried})

    async def _find(self, match: Mapping[str, Any], limit: int) -> list[tuple[int, int, Reject]]:
        found: list[tuple[int, int, Reject]] = []
        while page := await self._journal.rejects(
            match, found[-1][0] if found else None, min(_PAGE, limit - len(found)), 0
        ):
            found += page
        return found
