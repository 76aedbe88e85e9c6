"""Who has been sending, and when."""

import struct
from dataclasses import dataclass

import numpy as np

from pbtwist.core.batches import Additions, Batch
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Component, Context

MAX_SENDERS = 10_000
"""Each is a metric series. Past this, a newcomer takes the place of one that sent once, or else of the quietest."""

_TOPIC = "sender"
_SAVE_EVERY = 10
_TIME = struct.Struct(">d")


@dataclass(slots=True)
class SenderRecord:
    last_seen: float  # This time, in seconds since 1970, survives a restart.
    messages: int = 0  # The count starts afresh with the collector.


class Senders(Component):
    title = "the list of senders"

    def __init__(self, context: Context, journal: Journal) -> None:
        super().__init__(context)
        self.by_address: dict[str, SenderRecord] = {}
        self._journal = journal
        self._changed: set[str] = set()
        self._saved: set[str] = set()
        context.metrics.reading(
            "pbtwist_sender_last_seen_timestamp_seconds",
            "When a sender's last message arrived",
            lambda: {address: sender.last_seen for address, sender in self.by_address.items()},
            "source",
        )

    def start(self) -> None:
        self.run(self._restore())
        self.every(_SAVE_EVERY, self._save)

    async def close(self) -> None:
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

    async def _restore(self) -> None:
        notes = await self._journal.notes(_TOPIC)
        self._saved = set(notes)
        for address, last_seen in notes.items():
            self.by_address.setdefault(address, SenderRecord(*_TIME.unpack(last_seen)))

    def _save(self) -> None:
        gone = self._saved - self.by_address.keys()
        notes: dict[tuple[str, str], bytes | None] = {(_TOPIC, address): None for address in gone}
        notes |= {(_TOPIC, address): _TIME.pack(self.by_address[address].last_seen) for address in self._changed}
        self._saved, self._changed = set(self.by_address), set()
        if notes:
            self._journal.add(Additions(notes=notes))
