"""What the embedded store does for data that an earlier release has left."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from duckdb import DuckDBPyConnection

from pbtwist.core.batches import Batch
from pbtwist.core.errors import SetupError
from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import ID_HIGH, ID_LOW, SYSTEM_COLUMNS
from pbtwist.stores.embedded import files, recent

FORMAT = 2

_FROM_1 = """BEGIN;
ALTER TABLE files ADD COLUMN header BLOB DEFAULT '';
ALTER TABLE files ADD COLUMN scattered BOOLEAN DEFAULT false;
UPDATE format SET version = 2;
COMMIT"""
"""Format 2 has blocks. Files of raw rows are as they were, and compaction converts them."""


def migrate(db: DuckDBPyConnection, path: Path) -> None:
    ((version,),) = db.execute("FROM format").fetchall()
    if version > FORMAT:
        db.close()
        raise SetupError(f"{path} has format {version}, from a newer pbtwist; this one reads up to {FORMAT}")
    if version == 1:
        db.execute(_FROM_1)


def stored_by_format_1(db: DuckDBPyConnection, folder: Path, batches: Sequence[Batch]) -> list[int]:
    """Return the positions of the messages that 0.1.0 has stored.

    Its cursors also passed the messages that it refused. But its ids were positions, so they tell which it stored.
    """
    since = min(batch.frames["arrived"].to_numpy().min() for batch in batches)
    wanted = {tuple(id): at for batch in batches for at, id in enumerate(batch.ids().tolist(), batch.start)}
    pieces = db.execute(f"SELECT data FROM recent WHERE newest >= {since}").fetchall()
    sources = [files.read(folder, file) for file in files.listed(db, f"newest >= {since} AND {files.RAW}")]
    found = set()
    for tables in [*sources, (recent.unpack(data) for (data,) in pieces)]:
        with suppress(files.Unreadable):  # Its rows are lost, so they may as well be written again.
            for table in tables:
                high, low = (table[f"c{SYSTEM_COLUMNS.index(column)}"].to_numpy() for column in (ID_HIGH, ID_LOW))
                found |= wanted.keys() & zip(high.tolist(), (low >> ROW_BITS << ROW_BITS).tolist(), strict=True)
    return [wanted[id] for id in found]
