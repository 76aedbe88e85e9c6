"""Sends any protobuf message, with its schema."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from google.protobuf.message import Message

from pbtwist.sending.acknowledged import AcknowledgedOutbox
from pbtwist.sending.datagrams import DatagramOutbox
from pbtwist.sending.describing import Description
from pbtwist.sending.destination import Destination
from pbtwist.sending.lifetime import BaseSender
from pbtwist.sending.one_way import OneWayOutbox
from pbtwist.sending.outbox import Outbox
from pbtwist.sending.queueing import QUEUE_SIZE, QueueLimits, WhenFull
from pbtwist.wire.framing import MAX_FRAME, PREFIXES

PORT = 3333

_EPOCH = datetime.fromtimestamp(0, UTC)


class Sender(BaseSender):
    """`address` is HOST[:PORT] for TCP, or that after udp://, tcp:// or tls://.

    Over TCP and TLS, `send` only queues, and a thread delivers each message exactly once, through restarts of the
    collector. The queue holds `queue_size` bytes. When it is full, `send` blocks for up to `timeout`, or with
    `when_full="drop"` counts the message in `dropped`. `flush` and `close` wait for up to `timeout`, or 30 seconds.
    Any thread may use a Sender, and a forked child starts with a connection and an empty queue of its own.

    `acknowledge=False` is for a collector that has no acknowledgements, and `framing` must then be its listener's.

    With TLS the server's name is always verified, against `ca` or else the system's authorities. `cert` and `key`
    are for a collector that asks for a client certificate. Every failure to deliver is a SendError.
    """

    def __init__(
        self,
        address: str = f"localhost:{PORT}",
        *,
        timeout: float | None = None,
        queue_size: int = QUEUE_SIZE,
        when_full: WhenFull = "block",
        acknowledge: bool = True,
        framing: str = "len32",
        ca: Path | str | None = None,
        cert: Path | str | None = None,
        key: Path | str | None = None,
    ) -> None:
        if framing not in PREFIXES:
            raise ValueError(f"`framing` is one of {', '.join(PREFIXES)}, not {framing!r}")
        destination = Destination(address, PORT, ca, cert, key)
        largest = 0xFFFF if framing == "len16" and not acknowledge else MAX_FRAME
        limits = QueueLimits(queue_size, when_full, timeout, largest)
        make: Callable[[], Outbox]
        if destination.scheme == "udp":
            make = partial(DatagramOutbox, destination)
        elif acknowledge:
            make = partial(AcknowledgedOutbox, destination, limits)
        else:
            make = partial(OneWayOutbox, destination, limits, PREFIXES[framing].write)
        self._descriptions: dict[type[Message], Description] = {}
        super().__init__(make, limits)

    def send(self, message: Message, when: datetime | int | None = None) -> None:
        """`when` is the rows' time: a datetime, or microseconds since 1970. It is now, unless given."""
        if when is None:
            when = time.time_ns() // 1000
        elif isinstance(when, datetime):
            when = (when.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)
        kind = type(message)
        known = self._descriptions.get(kind) or Description.of(message)
        self._descriptions[kind] = description = known.covering(message)
        self._put((description.wrap(kind.SerializeToString(message), when),))

    def send_bare(self, data: bytes) -> None:
        """Send bytes as they are: a message for a listener with a `type`, or a ready envelope."""
        # A buffer is copied, since its owner may change it while it waits in the queue.
        self._put(((data if type(data) is bytes else bytes(memoryview(data)), None),))
