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

SILENT_AFTER, STEADY_SILENT_AFTER = 600, 60
"""A sender is never called silent sooner than this many seconds, or than the second figure if it sends steadily."""

_MISSED = 2.5  # After so many of its usual pauses, a sender has missed two reports.
_LONG_PAUSE = SILENT_AFTER / _MISSED
_MARK_EVERY = 5
_TOPIC = "sender"
_SAVE_EVERY = 10
_SECONDS = struct.Struct(">d")


@dataclass(slots=True)
class SenderRecord:
    """Long pauses divide a sender's messages into *spells*.

    One that reports every 15 minutes has many short spells. One that reports every 10 seconds has a single long one,
    until it has an outage. Only a pause that follows a short spell is taken for the sender's habit.
    """

    counted_from: float  # This time is the reactor's.
    messages: int  # The count starts afresh with the collector. The rest survives a restart.
    last_seen: float  # This and the next are in seconds since 1970.
    spell_began: float = 0
    pause_in_spell: float = 0  # This is the longest.
    pause_between_spells: float = 0

    @property
    def silent_after(self) -> float:
        """Return after how many seconds without a message the sender is overdue."""
        if self._is_steady and self.pause_in_spell:
            return max(STEADY_SILENT_AFTER, _MISSED * self.pause_in_spell)
        return max(SILENT_AFTER, _MISSED * self.pause_between_spells)

    @property
    def _is_steady(self) -> bool:
        return self.last_seen - self.spell_began > SILENT_AFTER

    def heard(self, now: float, count: int) -> None:
        pause, usual = now - self.last_seen, self.pause_between_spells
        if pause > _LONG_PAUSE:
            # An outage must not pass for a new habit, so the usual pause grows only by half at a time.
            self.pause_between_spells = 0 if self._is_steady else min(pause, 1.5 * usual or pause)
            self.spell_began, self.pause_in_spell = now, 0
        else:
            self.pause_in_spell = max(self.pause_in_spell, pause)
        self.last_seen = now
        self.messages += count

    def as_note(self) -> bytes:
        kept = self.last_seen, self.spell_began, self.pause_in_spell, self.pause_between_spells
        return b"".join(map(_SECONDS.pack, kept))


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
                sender.heard(now, count)
            else:
                self.by_address[address] = SenderRecord(self.reactor.seconds(), count, now, now)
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
        for address, note in notes.items():
            kept = (seconds for (seconds,) in _SECONDS.iter_unpack(note))  # A note of 0.1.0 has only the first.
            self.by_address.setdefault(address, SenderRecord(self.reactor.seconds(), 0, *kept))

    def _save(self) -> None:
        gone = self._saved - self.by_address.keys()
        notes: dict[tuple[str, str], bytes | None] = {(_TOPIC, address): None for address in gone}
        notes |= {(_TOPIC, address): self.by_address[address].as_note() for address in self._changed}
        self._saved, self._changed = set(self.by_address), set()
        if notes:
            self._journal.add(Additions(notes=notes))
