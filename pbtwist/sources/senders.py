"""Who has been sending, when, and how much."""

import struct
from collections import deque
from dataclasses import dataclass

import numpy as np

from pbtwist.core.batches import Additions, Batch
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Component, Context

MAX_SENDERS = 10_000
"""Each is a metric series. Past this, a newcomer takes the place of one that sent once, or else of the quietest."""

RATE_SECONDS = 60
"""A sender's rate is its mean over this long, as a router sends its reports in bursts."""

_MARK_EVERY = 5
_TOPIC = "sender"
_SAVE_EVERY = 10
_TIME = struct.Struct(">d")


@dataclass(slots=True)
class SenderRecord:
    last_seen: float  # This time, in seconds since 1970, survives a restart.
    counted_from: float  # This one is the reactor's.
    messages: int = 0  # The count starts afresh with the collector.


class Senders(Component):
    title = "the list of senders"

    def __init__(self, context: Context, journal: Journal) -> None:
        super().__init__(context)
        self.by_address: dict[str, SenderRecord] = {}
        self._journal = journal
        self._changed: set[str] = set()
        self._saved: set[str] = set()
        self._marks: deque[tuple[float, dict[str, int]]] = deque(maxlen=RATE_SECONDS // _MARK_EVERY + 1)
        self._received = context.metrics.counter("pbtwist_messages_received", "Frames taken in, whole or broken")
        self._received_bytes = context.metrics.counter("pbtwist_bytes_received", "Bytes in whole frames")
        context.metrics.reading(
            "pbtwist_sender_last_seen_timestamp_seconds",
            "When a sender's last message arrived",
            lambda: {address: sender.last_seen for address, sender in self.by_address.items()},
            "source",
        )

    def start(self) -> None:
        self.run(self._restore())
        self.every(_SAVE_EVERY, self._save)
        self.every(_MARK_EVERY, self._mark)

    async def close(self) -> None:
        self._save()

    def saw_broken(self, count: int) -> None:
        """Count frames that never became messages. They make no sender known, as a port scanner sends them too."""
        self._received.inc(by=count)

    def saw(self, batch: Batch) -> None:
        """Count messages that have been taken in."""
        self._received.inc(by=len(batch))
        self._received_bytes.inc(by=batch.frames["data"].total_values_length)
        senders = batch.frames["sender"]
        now = batch.frames["arrived"][-1].as_py() / 1e6
        addresses = senders.dictionary.to_pylist()
        for address, count in zip(addresses, np.bincount(senders.indices.to_numpy()).tolist(), strict=True):
            if sender := self.by_address.get(address):
                sender.last_seen = now
                sender.messages += count
            else:
                self.by_address[address] = SenderRecord(now, self.reactor.seconds(), count)
        self._changed.update(addresses)
        if len(self.by_address) > MAX_SENDERS:
            self._forget()

    def rate(self, address: str) -> float:
        """Return its messages a second. That of a new sender is the mean since it was first heard."""
        if not (sender := self.by_address.get(address)):
            return 0
        if len(self._marks) == self._marks.maxlen and sender.counted_from < self._marks[0][0]:
            (began, before), (ended, after) = self._marks[0], self._marks[-1]
            return (after[address] - before[address]) / (ended - began)
        return sender.messages / max(_MARK_EVERY, self.reactor.seconds() - sender.counted_from)

    def _mark(self) -> None:
        counts = {address: sender.messages for address, sender in self.by_address.items()}
        self._marks.append((self.reactor.seconds(), counts))

    def _forget(self) -> None:
        """Free a tenth at once, so that a flood of new addresses doesn't sort the table for every batch."""
        ranked = sorted(self.by_address.items(), key=lambda item: (item[1].messages != 1, item[1].last_seen))
        self.by_address = dict(ranked[-MAX_SENDERS * 9 // 10 :])
        self._changed &= self.by_address.keys()

    async def _restore(self) -> None:
        notes = await self._journal.notes(_TOPIC)
        self._saved = set(notes)
        for address, last_seen in notes.items():
            self.by_address.setdefault(address, SenderRecord(_TIME.unpack(last_seen)[0], self.reactor.seconds()))

    def _save(self) -> None:
        gone = self._saved - self.by_address.keys()
        notes: dict[tuple[str, str], bytes | None] = {(_TOPIC, address): None for address in gone}
        notes |= {(_TOPIC, address): _TIME.pack(self.by_address[address].last_seen) for address in self._changed}
        self._saved, self._changed = set(self.by_address), set()
        if notes:
            self._journal.add(Additions(notes=notes))
