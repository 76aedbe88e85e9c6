"""The collector's side of `pbtwist backup`. It fixes one moment, and keeps that moment's files until they are copied.

The store is held up while the journal's moment is taken, so the two agree just as they would after a kill, and a
start from the copy is a start after a kill. The command does the copying itself. So a slow or full destination can't
hold up the collector, which needs no right to write there.
"""

import fcntl
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from twisted.internet import defer
from twisted.internet.threads import blockingCallFromThread

from pbtwist.core.errors import SetupError
from pbtwist.journal.journal import Journal
from pbtwist.ops.backup_files import DUCKDB_FILES, ROWS, UNFINISHED, locked
from pbtwist.ops.control import Client
from pbtwist.runtime.component import Component
from pbtwist.runtime.datadir import Disk
from pbtwist.stores.contract import StoreAway

if TYPE_CHECKING:
    from pbtwist.stores.embedded.store import EmbeddedStore

Files = dict[str, str]
"""Under each file's name in the copy, this has where it is now. Both are relative to a data folder."""

PATIENCE = 600
"""A backup that copies nothing for so many seconds is given up. It would keep every later one out, and files in."""


class Backups(Component):
    title = "backups"

    def __init__(self, journal: Journal, store: "EmbeddedStore | None") -> None:
        super().__init__(journal.context)
        self._journal, self._store = journal, store
        self._folder = self.context.config.data_dir
        self._scratch = self._folder / "backup-scratch"
        self._thread = self.context.worker(self.reactor, "backup")
        self._is_busy = False
        self._locks = ExitStack()

    def check(self) -> None:
        if (self._folder / UNFINISHED).exists():
            raise SetupError(f"{self._folder} is a backup that was never finished, and lacks data; use another")

    def claim(self) -> None:
        self.check()
        self._clear()
        if self._store and (self._folder / ROWS).exists():
            try:  # This keeps a move out. DuckDB's own lock is taken only when the store is first used.
                self._locks.enter_context(locked(self._folder / ROWS, fcntl.LOCK_SH))
            except BlockingIOError:
                raise SetupError(f"`pbtwist move` is at work on {self._folder}; start with Cassandra") from None

    async def close(self) -> None:
        self._locks.close()

    async def serve(self, client: Client) -> None:
        """The client copies the journal and says so, and then does the same for the store."""
        if self._is_busy:
            raise SetupError("another backup of this collector is under way")
        self._is_busy, kept = True, ExitStack()
        disk = Disk.of(self._folder)
        least_free = min(disk.free // 2, disk.floor + 2 * disk.headroom)
        try:
            journal, store = await self._thread(self._fix_moment, kept)
            client.send({"journal": journal, "store": store})
            await self._wait_for(client, least_free)
            await self._journal.release()
            client.send({"released": "journal"})
            await self._wait_for(client, least_free)
        except StoreAway as away:
            raise SetupError(str(away)) from None
        finally:
            self._thread(kept.close)  # It follows `_fix_moment` in the one thread, even if that is still at work.
            self._is_busy = False

    async def _wait_for(self, client: Client, least_free: int) -> None:
        """Wait while the client makes progress. The files that are kept for it take room that ingestion needs more."""
        heard = self.reactor.seconds()

        async def listen() -> None:
            nonlocal heard
            while "progress" in await client.receive():
                heard = self.reactor.seconds()

        copied = defer.Deferred.fromCoroutine(listen())
        try:
            while not copied.called:
                if Disk.of(self._folder).free < least_free:
                    raise self._given_up("the disk of the data folder is filling up")
                if self.reactor.seconds() > heard + PATIENCE:
                    raise self._given_up(f"nothing was copied for {PATIENCE} seconds")
                await self.sleep(0.05)
        finally:
            copied.addErrback(lambda _: None).cancel()

    def _given_up(self, why: str) -> SetupError:
        self.log.warn("Gave up a backup, as {why}", why=why)
        return SetupError(f"the collector gave up the backup, as {why}")

    # These are called in the thread.

    def _fix_moment(self, kept: ExitStack) -> tuple[Files, Files | None]:
        kept.callback(self.reactor.callFromThread, self._journal.release)
        if not self._store:
            return self._hold_journal(), None
        kept.callback(self._clear)
        kept.enter_context(self._store.keeping_files())
        with self._store.paused() as rows:
            copies, journal = self._copy_duckdb(), self._hold_journal()
        return journal, copies | self._named(rows)

    def _hold_journal(self) -> Files:
        return self._named(blockingCallFromThread(self.reactor, self._journal.hold))

    def _copy_duckdb(self) -> Files:
        """Another process reads them, since this one would lose DuckDB's lock on a file by closing it."""
        names = [name for name in DUCKDB_FILES if (self._folder / name).exists()]
        disk, size = Disk.of(self._folder), sum((self._folder / name).stat().st_size for name in names)
        if disk.free - size < disk.floor // 2:
            raise SetupError(
                f"the disk of {self._folder} is too full to hold a backup's moment; stop the collector, and try again"
            )
        self._scratch.mkdir(0o700, exist_ok=True)
        copied = subprocess.run(["cp", *names, self._scratch.name], cwd=self._folder, capture_output=True, text=True)
        if copied.returncode:
            raise SetupError(f"the collector can't copy its store's catalogue: {copied.stderr.strip()}")
        return {name: f"{self._scratch.name}/{name}" for name in names}

    def _named(self, paths: list[Path]) -> Files:
        return {name: name for name in (str(path.relative_to(self._folder)) for path in paths)}

    def _clear(self) -> None:
        with suppress(OSError):
            shutil.rmtree(self._scratch)
