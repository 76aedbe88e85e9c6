"""Reading a copy of the journal. This is the only part of the run that knows the collector's files."""

import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from pbtwist.journal.packing import unpack


class Reject(NamedTuple):
    id: int
    reason: str
    sender: str
    data: bytes


class Snapshot(NamedTuple):
    pending: Counter[str]  # how many messages each sink has yet to confirm
    backlog: list[bytes]  # the messages that the store has yet to confirm
    rejects: list[Reject]


def take_snapshot(data_dir: Path) -> Snapshot:
    """The collector must be dead or suspended. Only a copy is opened, so that the collector does its own recovery."""
    with tempfile.TemporaryDirectory() as folder:
        for path in data_dir.glob("journal.sqlite*"):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, Path(folder, path.name))
        with closing(sqlite3.connect(Path(folder, "journal.sqlite"))) as db:
            rejects = [Reject(*row) for row in db.execute("SELECT id, reason, sender, data FROM rejects")]
            return Snapshot(*_read_backlog(db, Path(folder, "journal.sqlite-batches")), rejects)


def _read_backlog(db: sqlite3.Connection, large_batches: Path) -> tuple[Counter[str], list[bytes]]:
    """`done` counts a batch's first messages that the sink has confirmed. The first format lacks that column."""
    has_done = any(column[1] == "done" for column in db.execute("PRAGMA table_info(pending)"))
    pending: Counter[str] = Counter()
    backlog: list[bytes] = []
    for sink, number, done, messages, frames in db.execute(
        f"SELECT sink, number, {'done' if has_done else 0}, messages, frames FROM pending JOIN batches USING (number)"
    ):
        pending[sink] += messages - done
        if sink == "store":
            packed = (large_batches / str(number)).read_bytes() if frames is None else frames
            backlog += unpack(packed)["data"][done:].to_pylist()
    return pending, backlog
