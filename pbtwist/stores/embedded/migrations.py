"""What the embedded store does for data that an earlier release has left."""

from collections.abc import Sequence
from contextlib import suppress

from pbtwist.core.batches import Batch
from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import ID_HIGH, ID_LOW, SYSTEM_COLUMNS
from pbtwist.stores.embedded import files, recent
from pbtwist.stores.embedded.writing import EmbeddedDatabase


def adopt(database: EmbeddedDatabase, batches: Sequence[Batch]) -> list[int]:
    """Return the positions of the messages that 0.1.0 has stored, and let the next write add any of the others.

    Its cursors also passed the messages that it refused. But its ids were positions, so they tell which it stored.
    """
    db, since = database.db, min(batch.frames["arrived"].to_numpy().min() for batch in batches)
    wanted = {tuple(id): at for batch in batches for at, id in enumerate(batch.ids().tolist(), batch.start)}
    pieces = db.execute(f"SELECT data FROM recent WHERE newest >= {since}").fetchall()
    sources = [files.read(database.folder, file) for file in files.listed(db, f"newest >= {since}")]
    found = set()
    for tables in [*sources, (recent.unpack(data) for (data,) in pieces)]:
        with suppress(files.Unreadable):  # Its rows are lost, so they may as well be written again.
            for table in tables:
                high, low = (table[f"c{SYSTEM_COLUMNS.index(column)}"].to_numpy() for column in (ID_HIGH, ID_LOW))
                found |= wanted.keys() & zip(high.tolist(), (low >> ROW_BITS << ROW_BITS).tolist(), strict=True)
    database.rewind({batch.run for batch in batches}, batches[0].start)
    return [wanted[id] for id in found]
