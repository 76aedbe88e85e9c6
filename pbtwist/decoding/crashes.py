"""Finding a message that kills the process, so that a restart doesn't meet it for ever.

What is being decoded is written to a memory-mapped file, which outlives any death of the process. A batch that was
there at one death is decoded alone; at two, each of its messages is first tried alone; and a message that was there
at two deaths is set aside. A kill -9 looks the same as a crash, which is why one is not enough.
"""

import mmap
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pbtwist.journal.packing import Batch

TOPIC = "crash"
_MARK = struct.Struct("<qqq")  # first batch (0 while idle), last batch, message (-1 for all)


class Crashes:
    def __init__(self, path: Path, notes: Mapping[str, bytes]) -> None:
        """`changes` must be saved before the next `decoding`."""
        with path.open("a+b") as file:
            file.write(bytes(max(0, _MARK.size - file.tell())))  # real bytes: a hole would fault on a full disk
            file.flush()
            self._mark = mmap.mmap(file.fileno(), _MARK.size)
        self._counts = Counter({key: int(count) for key, count in notes.items()})
        first, last, message = _MARK.unpack(self._mark)
        self._mark[:] = bytes(_MARK.size)
        keys = [f"{number} {message}" for number in range(first, last + 1)[:10_000]] if first else []
        self._counts.update(keys)
        self.changes = {(TOPIC, key): str(self._counts[key]).encode() for key in keys}

    def count(self, batch: Batch, message: int = -1) -> int:
        return self._counts[f"{batch.number} {message}"]

    @contextmanager
    def decoding(self, batches: Sequence[Batch], message: int = -1) -> Iterator[None]:
        self._mark[:] = _MARK.pack(batches[0].number, batches[-1].number, message)
        try:
            yield
        finally:
            self._mark[:] = bytes(_MARK.size)

    def passed(self, batch: Batch) -> dict[tuple[str, str], None]:
        """Forget this batch and all before it. Returns the notes to delete."""
        keys = [key for key in self._counts if int(key.split()[0]) <= batch.number]
        for key in keys:
            del self._counts[key]
        return dict.fromkeys((TOPIC, key) for key in keys)
