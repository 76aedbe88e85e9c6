"""`pbtwist rejects`, from the collector's side."""

from pbtwist.core.batches import Reject
from pbtwist.core.errors import SetupError
from pbtwist.journal.journal import Journal
from pbtwist.journal.rejects import Match
from pbtwist.ops.control import Client
from pbtwist.status.overview import Overview

_PAGE = 1000
"""The journal has one thread, and a long read would delay its syncs."""

_SHOWN = ("reason", "detail", "sender", "arrived", "kind")


async def show(journal: Journal, client: Client, match: Match, limit: int) -> None:
    found: list[tuple[int, int, Reject]] = []
    while page := await journal.rejects(match, min(_PAGE, limit - len(found)), with_data=False):
        found += page
        match = {**match, "up_to": page[-1][0] - 1}
    for id, size, reject in reversed(found):
        client.send({"id": id, **{name: getattr(reject, name) for name in _SHOWN}, "size": size})


async def summary(overview: Overview, client: Client, match: Match, limit: int) -> None:
    client.send(await overview.reject_groups(match, private=True, limit=min(limit, _PAGE)))


async def dump(journal: Journal, client: Client, id: int) -> None:
    if not (found := await journal.rejects({"id": id})):
        raise SetupError(f"there is no reject {id}; it may have been retried, or pushed out by newer ones")
    client.send({"data": found[0][2].data})


async def retry(journal: Journal, client: Client, match: Match) -> None:
    retried, left = await journal.retry(match)
    client.send({"retried": retried, "left": left})
