"""Run c62dc7a's twistd so that `make.py` can stop it at the moments that it wants to keep.

This reaches into that commit's internals, and works with no other. It only changes when things happen, so every byte
on disk is written by the released code. Files in the working folder steer it:

- With `to-files`, each write goes to a Parquet file at once, which would otherwise take 30,000 rows.
- With `hold`, no sink reads the journal, except the store once `release-store` is there. The store's confirmation
  then never reaches the journal, and `committed` appears in its place.
"""

from pathlib import Path

from twisted.internet import reactor
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater
from twisted.scripts.twistd import run

from pbtwist.journal import Journal
from pbtwist.stores.embedded import recent

read = Journal.read


async def read_when_released(journal, sink, *arguments, **options):
    while not Path(f"release-{sink}").exists():
        await deferLater(reactor, 0.02)
    return await read(journal, sink, *arguments, **options)


async def never_confirm(*_):
    Path("committed").touch()
    await Deferred()


if Path("to-files").exists():
    recent.BULK_ROWS = 1
if Path("hold").exists():
    Journal.read, Journal.confirm = read_when_released, never_confirm
run()
