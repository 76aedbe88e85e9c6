"""The Wire Transfer Protocol's port."""

from collections.abc import Callable
from typing import Any

from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure

from pbtwist.hv_ves.metrics import Metrics
from pbtwist.journal.journal import Batch
from pbtwist.sources.intake import Inlet, Intake
from pbtwist.sources.tcp import Connection, TcpSource
from pbtwist.wire.framing import Fault
from pbtwist.wire.wtp import HEADER, WtpFramer

UNROUTED = "ves"
"""The kind of a batch whose headers are yet to be read."""

_BATCH_BYTES = 4 << 20  # payloads aren't decoded here, so large batches cost the reactor little


class VesConnection(Connection):
    source: "VesSource"

    def __init__(self, source: "VesSource", host: str) -> None:
        super().__init__(source, host)
        self.routes: set[str] = set()
        """Those that it has sent events for."""

    def connectionMade(self) -> None:
        self.source.metrics.connections += 1
        super().connectionMade()

    def dataReceived(self, data: bytes) -> None:
        self.source.metrics.bytes += len(data)
        super().dataReceived(data)

    def take(self, frames: list[bytes], size: int) -> None:
        self.source.reads.append((self, len(frames)))
        super().take(frames, size)

    def refuse(self, faults: list[Fault]) -> None:
        metrics = self.source.metrics
        for fault in faults:
            if fault.reason == "invalid":
                metrics.messages += 1
                metrics.payload_bytes += len(fault.data) - HEADER.size
                metrics.dropped[fault.reason] += 1
            elif fault.reason in metrics.clients_rejected:
                metrics.clients_rejected[fault.reason] += 1
        super().refuse(faults)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.source.metrics.disconnections += 1
        super().connectionLost(reason)


Reads = list[tuple[VesConnection, int]]
"""Whose a batch's frames are: each connection gave that many, in this order."""


class VesSource(TcpSource):
    """`max_payload` may be set at any time, and holds for open connections too."""

    max_payload: int

    def __init__(
        self, intake: Intake, interface: str | None, port: int, metrics: Metrics, deliver: Callable[[Batch, Reads], Any]
    ) -> None:
        self.metrics = metrics
        self.reads: Reads = []
        self._deliver = deliver
        super().__init__(
            Inlet(intake, UNROUTED, self._hand_over, _BATCH_BYTES), interface, port, lambda: WtpFramer(self._limit)
        )

    def connection(self, host: str) -> VesConnection:
        return VesConnection(self, host)

    def _limit(self) -> int:
        return self.max_payload

    def _hand_over(self, batch: Batch) -> None:
        reads, self.reads = self.reads, []
        self.metrics.messages += len(batch)
        self.metrics.payload_bytes += batch.frames["data"].total_values_length
        self._deliver(batch, reads)
