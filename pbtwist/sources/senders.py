"""Who has been sending, and when."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from twisted.application.service import Service
from twisted.internet.task import LoopingCall

from pbtwist.journal.journal import Batch, Journal
from pbtwist.runtime.tasks import Reactor

MAX_SENDERS = 10_000
"""Each is a metric series. Past this, a newcomer takes the place of one that sent once, or else of the quietest."""

_TOPIC = "sender"
_SAVE_EVERY = 10
_TIME = struct.Struct(">d")


@dataclass(slots=True)
class SenderRecord:
    last_seen: float  # seconds since the epoch; survives a restart
    messages: int = 0  # since this collector started


class Senders(Service, Collector):
    def __init__(self, reactor: Reactor, journal: Journal, registry: CollectorRegistry) -> None:
        self.by_address: dict[str, SenderRecord] = {}
        self._journal = journal
        self._changed: set[str] = set()
        self._saved: set[str] = set()
        self._saver = LoopingCall(self._save)
        self._saver.clock = reactor
        registry.register(self)

    def startService(self) -> None:
        super().startService()
        self._journal.notes(_TOPIC).addCallback(self._restore)
        self._saver.start(_SAVE_EVERY, now=False)

    def stopService(self) -> None:
        super().stopService()
        self._saver.stop()
        self._save()

    def saw(self, batch: Batch) -> None:
        senders = batch.frames["sender"]
        now = batch.frames["arrived"][-1].as_py() / 1e6
        addresses = senders.dictionary.to_pylist()
        for address, count in zip(addresses, np.bincount(senders.indices.to_numpy()).tolist(), strict=True):
            if sender := self.by_address.get(address):
                sender.last_seen = now
                sender.messages += count
            else:
                self.by_address[address] = SenderRecord(now, count)
        self._changed.update(addresses)
        if len(self.by_address) > MAX_SENDERS:
            self._forget()

    def _forget(self) -> None:
        """Free a tenth at once, so that a flood of new addresses doesn't sort the table for every batch."""
        ranked = sorted(self.by_address.items(), key=lambda item: (item[1].messages != 1, item[1].last_seen))
        self.by_address = dict(ranked[-MAX_SENDERS * 9 // 10 :])
        self._changed &= self.by_address.keys()

    def _restore(self, notes: dict[str, bytes]) -> None:
        self._saved = set(notes)
        for address, last_seen in notes.items():
            self.by_address.setdefault(address, SenderRecord(*_TIME.unpack(last_seen)))

    def _save(self) -> None:
        gone = self._saved - self.by_address.keys()
        notes: dict[tuple[str, str], bytes | None] = {(_TOPIC, address): None for address in gone}
        notes |= {(_TOPIC, address): _TIME.pack(self.by_address[address].last_seen) for address in self._changed}
        self._saved, self._changed = set(self.by_address), set()
        if notes:
            self._journal.note(notes)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        seen = GaugeMetricFamily(
            "pbtwist_sender_last_seen_timestamp_seconds", "When a sender's last message arrived", labels=["source"]
        )
        for address, sender in list(self.by_address.items()):
            seen.add_metric([address], sender.last_seen)
        yield seen
