"""Opens both stores for a move, once it is sure that the data folder is fit for one."""

import fcntl
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import cast

from twisted.internet import defer
from twisted.internet.task import Clock

from pbtwist.config.settings import Config
from pbtwist.core.batches import STORE
from pbtwist.core.errors import SetupError
from pbtwist.core.ids import PLACE_BITS
from pbtwist.ops.backup_files import DUCKDB_FILES, JOURNAL, MOVE, ROWS, UNFINISHED, locked
from pbtwist.ops.moving.writes import done
from pbtwist.runtime.component import Context
from pbtwist.runtime.datadir import EMBEDDED_STORE
from pbtwist.runtime.tasks import Reactor, Worker
from pbtwist.stores.cassandra.store import CassandraStore
from pbtwist.stores.contract import WriteSummary
from pbtwist.stores.embedded.store import EmbeddedStore


@contextmanager
def opened(config: Config) -> Iterator[tuple[EmbeddedStore, CassandraStore]]:
    """The stores get a clock that stands still and workers that are this thread, so they do only what is asked."""
    folder = config.data_dir
    if not config.cassandra.hosts:
        raise SetupError("no Cassandra is named; give --cassandra, or the --config of a collector that uses it")
    context = Context(cast(Reactor, Clock()), config, worker=lambda *_: cast(Worker, defer.execute))
    source, destination = EmbeddedStore(context), CassandraStore(context)
    with ExitStack() as stack:
        _lock(folder, stack)
        for store in (source, destination):
            store.configure()
            stack.callback(lambda store=store: done(store.close()))  # type: ignore[misc]
        destination.startService()
        done(destination.open())  # It goes first, since opening the source upgrades its format.
        _require_no_overlap(folder, source)
        (folder / MOVE).mkdir(0o700, exist_ok=True)
        yield source, destination
        with suppress(OSError):
            (folder / MOVE).rmdir()


def require_no_misspelling(source: EmbeddedStore, destination: CassandraStore) -> None:
    """The rows that a misspelt name was to keep would be left out as expired, and then deleted with the store."""
    own = [table.name for table in source.tables()]
    stored = [*own, *(table.name for table in destination.tables())]
    for table in own:
        if names := source.retention.misspelt_for(table, stored):
            raise SetupError(
                f'the `retention` of [types."{names[0]}"] covers no table, and seems meant for {table}; mend the name,'
                " or leave it out of the settings for the move"
            )


def delete(source: EmbeddedStore, folder: Path) -> None:
    """The tables go first, so that a kill leaves a smaller store and not a damaged one."""
    for table in source.tables():
        source.drop(table.name)
    done(source.close())
    for path in (folder / ROWS).iterdir():
        shutil.rmtree(path)
    for name in (f"{ROWS}.reserve", *reversed(DUCKDB_FILES)):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # It may be a link to another disk, or where one is mounted.
        (folder / ROWS).rmdir()


def _lock(folder: Path, stack: ExitStack) -> None:
    """A collector on Cassandra may be running in the folder, so the folder's own lock is not taken."""
    try:
        with (folder / EMBEDDED_STORE).open("r+b") as file:
            (folder / ROWS).mkdir(0o700, exist_ok=True)
            stack.enter_context(locked(folder / ROWS, fcntl.LOCK_EX))
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # DuckDB takes the same lock, and says less about it.
    except FileNotFoundError:
        raise SetupError(f"{folder} has no embedded store; name the collector's folder with --data-dir") from None
    except BlockingIOError:
        raise SetupError(
            f"a collector is using the embedded store in {folder}, or a backup or another move is. Restart the "
            "collector with Cassandra in its settings first, or wait for the other command to end"
        ) from None
    if (folder / UNFINISHED).exists():
        raise SetupError(f"{folder} is a backup that was never finished, and lacks data")


def _require_no_overlap(folder: Path, source: EmbeddedStore) -> None:
    """After a kill, the journal may still have messages that the store has too. A collector will write those again.

    Once it has, the move finds them in Cassandra. The other way round, nothing would, and they would be there twice.
    """
    if (first := _first_waiting(folder / JOURNAL[0])) is None:
        return
    run, position = first
    if done(source.retract(WriteSummary([], (0, 0), [run], (position, position)))):  # It only looks.
        raise SetupError(
            f"the journal in {folder} has messages that the embedded store has too, as its collector was stopped in "
            "mid-write. Start the collector with Cassandra, which stores them there, and then run this again"
        )


def _first_waiting(journal: Path) -> tuple[int, int] | None:
    """Return the run and the position of the first message that waits for the store."""
    if not journal.exists():
        return None
    query = "SELECT run, pending.* FROM pending JOIN batches USING (number) WHERE sink = ? ORDER BY number LIMIT 1"
    try:
        with closing(sqlite3.connect(f"{journal.absolute().as_uri()}?mode=ro", uri=True)) as db:
            found = db.execute(query, [STORE]).fetchone()
    except sqlite3.Error as error:
        raise SetupError(f"can't read the journal {journal}: {error}") from None
    if not found:
        return None
    run, _, number, *confirmed = found  # In format 1, no batch was confirmed in part.
    return run, number << PLACE_BITS | sum(confirmed)
