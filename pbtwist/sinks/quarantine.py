"""Counting the failures that some messages cause, so that no message can stop a sink for ever.

A failure is an unexpected exception, or the death of the process, while code is at work on those messages. The count
is in a memory-mapped file, which outlives the process. It is raised before such work and lowered after it, so a death
leaves it raised. A kill -9 looks the same as a crash, which is why one failure convicts nobody.
"""

import hashlib
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twisted.internet.defer import CancelledError

from pbtwist.core.errors import Outage, Refusal, TooMuch

_RECORD = struct.Struct("<qq")
_BLAMELESS = (Outage, TooMuch, CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


class MessagesFailed(Refusal):
    """Work on some messages has raised an error that no code expected. If they are one, this is its refusal."""


class FailureCount:
    """The messages before the position `end` have failed `count` times."""

    def __init__(self, data_dir: Path, name: str) -> None:
        path = data_dir / "failures" / hashlib.sha256(name.encode()).hexdigest()[:16]
        path.parent.mkdir(exist_ok=True)
        with path.open("a+b") as file:
            file.write(bytes(max(0, _RECORD.size - file.tell())))  # A hole would fault on a full disk.
            file.flush()
            self._mapped = mmap.mmap(file.fileno(), _RECORD.size)
        self.end, self.count = _RECORD.unpack(self._mapped)

    def set(self, end: int, count: int) -> None:
        self.end, self.count = end, count
        self._mapped[:] = _RECORD.pack(end, count)

    @contextmanager
    def guard(self, reason: str) -> Iterator[None]:
        """Count a failure if the process dies within, or if an error comes out, which becomes MessagesFailed."""
        self.set(self.end, self.count + 1)
        try:
            yield
        except _BLAMELESS:
            self.set(self.end, self.count - 1)
            raise
        except BaseException as error:  # A panic in ptars is no Exception.
            raise MessagesFailed(reason, f"it failed with {error!r:.1000}") from None
        self.set(self.end, self.count - 1)
