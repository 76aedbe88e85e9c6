"""Sends VES events over the Wire Transfer Protocol, as a network function would."""

import sys
from functools import partial
from pathlib import Path

from google.protobuf.message import Message

from pbtwist.sending.destination import Destination
from pbtwist.sending.events import frame
from pbtwist.sending.lifetime import BaseSender
from pbtwist.sending.one_way import OneWayOutbox
from pbtwist.sending.queueing import QUEUE_SIZE, QueueLimits, WhenFull

PORT = 6061


class EventSender(BaseSender):
    """`address` is HOST[:PORT], or that after tls://. The other arguments are those of `pbtwist.client.Sender`.

    It queues and connects again as that does, but WTP has no acknowledgements. So if a connection breaks, as it does at
    an oversize event, the next call raises a SendError that says how many events may be lost. `flush` and `close` wait
    until the collector has read everything.
    """

    def __init__(
        self,
        address: str = f"localhost:{PORT}",
        *,
        timeout: float | None = None,
        queue_size: int = QUEUE_SIZE,
        when_full: WhenFull = "block",
        ca: Path | str | None = None,
        cert: Path | str | None = None,
        key: Path | str | None = None,
    ) -> None:
        destination = Destination(address, PORT, ca, cert, key)
        if destination.scheme == "udp":
            raise destination.error("VES events go over TCP or TLS")
        limits = QueueLimits(queue_size, when_full, timeout, sys.maxsize)  # Only the collector knows its limit.
        super().__init__(partial(OneWayOutbox, destination, limits, lambda _: b""), limits)

    def send(self, *events: Message | bytes) -> None:
        """Queue all of the events, or if this raises, none."""
        self.send_frames(*map(frame, events))

    def send_frames(self, *frames: bytes) -> None:
        """Send events that have their WTP headers already, as in a capture."""
        # A buffer is copied, since its owner may change it while it waits in the queue.
        self._put([(bytes(memoryview(each)), None) for each in frames])
