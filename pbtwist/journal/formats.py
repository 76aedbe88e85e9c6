"""The journal's formats. Each script takes the SQLite file from the format before it to the next, in one transaction.

The scripts, and all other SQL of the journal, keep to what SQLite 3.34 has, which is that of RHEL 9.
"""

import sqlite3
from pathlib import Path

from pbtwist.core.errors import SetupError

_SCRIPTS = (
    """
    CREATE TABLE batches (
        number INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER, kind TEXT, messages INTEGER, raw_size INTEGER,
        size INTEGER, frames BLOB);  -- `frames` is null where they are in a file.
    CREATE TABLE pending (sink TEXT, number INTEGER, PRIMARY KEY (sink, number)) WITHOUT ROWID;
    CREATE INDEX pending_by_number ON pending (number);
    CREATE TABLE rejects (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        reason TEXT, detail TEXT, sender TEXT, arrived INTEGER, kind TEXT, sink TEXT, data BLOB);
    CREATE TABLE notes (topic TEXT, key TEXT, value BLOB, UNIQUE (topic, key));
    """,
    """
    ALTER TABLE batches ADD COLUMN retried INTEGER DEFAULT 0;
    ALTER TABLE pending ADD COLUMN done INTEGER DEFAULT 0;  -- The sink has confirmed this many of the first messages.
    ALTER TABLE rejects ADD COLUMN awaits TEXT DEFAULT '';
    ALTER TABLE rejects ADD COLUMN metadata BLOB DEFAULT x'';
    ALTER TABLE rejects ADD COLUMN message_id BLOB DEFAULT x'';
    CREATE INDEX rejects_by_sender ON rejects (sender);
    CREATE INDEX rejects_by_awaited ON rejects (awaits) WHERE awaits != '';
    DELETE FROM notes WHERE topic = 'crash';
    -- Format 1 kept no record of a round that was begun. It may have been any of the store's first 64 MiB.
    INSERT INTO notes SELECT 'format 1', 'last begun', CAST(coalesce(max(number), 0) AS BLOB) FROM (
        SELECT number, sum(raw_size) OVER (ORDER BY number) - raw_size AS earlier
        FROM pending JOIN batches USING (number) WHERE sink = 'store') WHERE earlier <= 67108864;
    """,
)
FORMAT = len(_SCRIPTS)


def migrate(db: sqlite3.Connection, path: Path) -> None:
    """Bring a new or older file to the present format, or raise SetupError for a newer one."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise SetupError(f"{path} has format {version}, from a newer pbtwist; this one reads up to {FORMAT}")
    if not version:
        db.executescript("PRAGMA page_size = 65536; PRAGMA auto_vacuum = INCREMENTAL")
    if version < FORMAT:
        path.with_name("decoding").unlink(missing_ok=True)  # Format 1 counted the decoder's crashes there.
        db.executescript(f"BEGIN; {''.join(_SCRIPTS[version:])} PRAGMA user_version = {FORMAT}; COMMIT")
