"""Gathering frames into batches."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import Any

import numpy as np
import pyarrow as pa
from prometheus_client import CollectorRegistry, Counter, Gauge
from twisted.internet.interfaces import IDelayedCall

from pbtwist.journal.journal import Batch, Journal, Reject
from pbtwist.journal.packing import FRAMES
from pbtwist.logs import ThrottledLog
from pbtwist.runtime.tasks import Reactor
from pbtwist.sources.senders import Senders
from pbtwist.wire.framing import Fault

BATCH_DELAY = 0.05
"""Half of the 100 ms within which a frame is synced."""
BATCH_BYTES = 1 << 20
BATCH_FRAMES = 8192


def plain_address(host: str) -> str:
    """A dual-stack socket shows an IPv4 sender as an IPv6 one."""
    return host.removeprefix("::ffff:") if "." in host else host


def allow_list(networks: Iterable[str] | None) -> Callable[[str], bool] | None:
    if networks is None:
        return None
    allowed = [ip_network(network, strict=False) for network in networks]

    @lru_cache(maxsize=1 << 16)
    def allows(host: str) -> bool:
        address = ip_address(plain_address(host))
        return any(address in network for network in allowed)

    return allows


class Intake:
    """What all sources share."""

    def __init__(self, reactor: Reactor, journal: Journal, senders: Senders, registry: CollectorRegistry) -> None:
        self.reactor = reactor
        self.journal = journal
        self.senders = senders
        self.log = ThrottledLog("pbtwist.sources", reactor)
        self.streams: list[set[Any]] = []
        """The connections of each TCP listener."""
        self.partial_bytes = 0
        """What all connections hold of frames that are not yet whole."""
        self.received = Counter("pbtwist_messages_received", "Frames taken in, whole or broken", registry=registry)
        self.received_bytes = Counter("pbtwist_bytes_received", "Bytes in whole frames", registry=registry)
        self.dropped = Counter("pbtwist_udp_dropped", "Datagrams read and not taken in", ["reason"], registry=registry)
        self.turned_away = Counter(
            "pbtwist_connections_refused", "Connections closed without a frame read", ["reason"], registry=registry
        )
        self.connections = Gauge("pbtwist_connections", "Open TCP connections from senders", registry=registry)


class Inlet:
    """Frames of one kind go in, and `deliver` gets them in batches."""

    def __init__(
        self, intake: Intake, kind: str, deliver: Callable[[Batch], None], batch_bytes: int = BATCH_BYTES
    ) -> None:
        self._batch_bytes = batch_bytes
        self.intake = intake
        self.kind = kind
        self._deliver = deliver
        self._now = intake.reactor.seconds
        self._frames: list[bytes] = []
        self._reads: list[tuple[str, float, int]] = []
        self._size = 0
        self._timer: IDelayedCall | None = None

    def add(self, frames: list[bytes], size: int, host: str) -> None:
        """`size` is about the frames' length in all."""
        self._frames += frames
        self._reads.append((host, self._now(), len(frames)))
        self._size += size
        if self._size >= self._batch_bytes or len(self._frames) >= BATCH_FRAMES:
            self.flush()
        elif self._timer is None:
            self._timer = self.intake.reactor.callLater(BATCH_DELAY, self.flush)

    def refuse(self, faults: list[Fault], host: str) -> None:
        sender, now = plain_address(host), int(self._now() * 1e6)
        self.intake.received.inc(len(faults))
        self.intake.journal.reject(
            [Reject(each.reason, each.detail, sender, now, self.kind, each.data) for each in faults]
        )

    def flush(self) -> None:
        if self._timer and self._timer.active():
            self._timer.cancel()
        frames, reads = self._frames, self._reads
        self._frames, self._reads, self._size, self._timer = [], [], 0, None
        if not frames:
            return
        hosts, times, counts = zip(*reads, strict=True)
        read = np.repeat(np.arange(len(reads)), counts)
        distinct = pa.array(hosts, pa.string()).dictionary_encode()
        senders = pa.DictionaryArray.from_arrays(
            distinct.indices.to_numpy()[read],
            pa.array(map(plain_address, distinct.dictionary.to_pylist()), pa.string()),
        )
        offsets = np.zeros(len(frames) + 1, np.int32)  # pa.array would copy the bytes again each time it grew
        np.cumsum(np.fromiter(map(len, frames), np.int32, len(frames)), out=offsets[1:])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(frames))]
        data = pa.Array.from_buffers(pa.binary(), len(frames), buffers)
        arrived = (np.array(times) * 1e6).astype(np.int64)[read]
        batch = Batch(self.kind, pa.record_batch([data, senders, pa.array(arrived)], FRAMES))
        self.intake.received.inc(len(batch))
        self.intake.received_bytes.inc(data.total_values_length)
        self.intake.senders.saw(batch)
        self._deliver(batch)
