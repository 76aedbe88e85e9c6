"""The sender's half of the exchange in `wire/acknowledgements.py`."""

import secrets
from typing import ClassVar

from pbtwist.sending.destination import Destination, is_refusal
from pbtwist.sending.queueing import QueueLimits
from pbtwist.sending.streams import StreamOutbox
from pbtwist.wire.acknowledgements import FRAMING, ID_SIZE, BrokenExchange, CountReader, Request
from pbtwist.wire.framing import PREFIXES

_TOO_OLD = "it may be pbtwist 0.1.0, which has no acknowledgements and must be upgraded before its senders"
_CLOSED = f"it closed the connection without an answer; {_TOO_OLD}, or its `allow`, its TLS or the port may not fit"
_SILENT = f"it has not answered; its journal may be full, or {_TOO_OLD}"


class AcknowledgedOutbox(StreamOutbox):
    """A message stays in the queue until the collector has synced it."""

    undelivered = "went unacknowledged"

    # By default the kernel would write to a dead machine for a quarter of an hour. Starting again loses nothing.
    socket_options: ClassVar[dict[str, int]] = {"TCP_USER_TIMEOUT": 30_000}

    def __init__(self, destination: Destination, limits: QueueLimits) -> None:
        self._id = secrets.token_bytes(ID_SIZE)
        self._ever_written = 0
        self._was_answered = False
        super().__init__(destination, limits, PREFIXES[FRAMING].write)

    def why_waiting(self) -> str:
        if self.is_ready:
            return "the collector is behind, or its journal is full"
        return _SILENT if self.socket and not self.is_refused else self.trouble or "it has not taken the connection"

    def connected(self) -> bytes:
        self._reader = CountReader()
        return Request(self._id, self.released).to_bytes()

    def received(self, data: bytes) -> None:
        if (count := self._reader.feed(data)) is None:
            return
        if not self.released <= count <= (self.written if self.is_ready else self._ever_written):
            # A process that was cloned without a fork, as from a machine's snapshot, shares its id with another.
            self._id = secrets.token_bytes(ID_SIZE)
            raise BrokenExchange(f"the collector has counted {count:,} messages, which is not what was sent")
        if not self.is_ready:
            self.written, self._was_answered = count, True
            self.become_ready()
        self.confirmed = count
        self.release(count)

    def took(self) -> None:
        self._ever_written = max(self._ever_written, self.written)

    def ended(self, error: Exception | None) -> str:
        was_closed = self.socket and (error is None or (isinstance(error, OSError) and not is_refusal(error)))
        if was_closed and not self._was_answered and not isinstance(error, TimeoutError):
            return _CLOSED
        return self.destination.why(error) if error else "it closed the connection"
