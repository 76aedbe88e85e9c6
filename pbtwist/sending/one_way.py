"""Sends where nothing is acknowledged, as over VES's Wire Transfer Protocol.

All that such a sender can learn is how a connection ends. A collector that has read everything closes it, and one that
has not resets it. What may be lost is reported and never sent again, since that could store it twice.

Reading is not syncing. So after a flush has ended one connection, the sender makes another at once. If that is refused
or breaks within a moment, the collector may have died with what it had just read.
"""

import socket
import time

from pbtwist.core.text import counted
from pbtwist.sending.streams import StreamOutbox
from pbtwist.wire.acknowledgements import BrokenExchange

_SYNCED_WITHIN = 1.0
"""A collector that closes a connection sooner than this after a write may have died before it synced that."""
_WATCHED_FOR = 0.25
"""A collector syncs within 100 ms of reading. Each close waits this long, so the margin is smaller here."""


class OneWayOutbox(StreamOutbox):
    undelivered = "may not have arrived"

    _last_write = 0.0
    _is_ending = False
    _watched = 0  # The collector has read this many messages, and has synced them if it lives to the time below.
    _watch_ends = 0.0

    def flush(self, timeout: float) -> None:
        super().flush(timeout)
        with self.lock:
            if self.is_sealed:  # This is a close, after which no call could raise.
                self.wait_until(lambda: self.loss, min(timeout, self._watch_ends - time.monotonic()))
                super().flush(0)

    def why_waiting(self) -> str:
        return self.trouble or "the collector is not reading; its journal may be full"

    def connected(self) -> bytes:
        self.become_ready()
        return b""

    def received(self, data: bytes) -> None:
        raise BrokenExchange("what answers there is not a collector's listener")

    def took(self) -> None:
        self._last_write = float("inf")
        self.release(self.written)

    def all_written(self) -> None:
        self._last_write = min(self._last_write, time.monotonic())
        if self.socket and not self._is_ending and self.confirmed < self.awaited <= self.written:
            # This bypasses TLS, whose own shutdown would take a refusal of our certificate for a goodbye.
            socket.socket.shutdown(self.socket, socket.SHUT_WR)
            self._is_ending, self.is_ready = True, False

    def ended(self, error: Exception | None) -> str | None:
        now, unconfirmed = time.monotonic(), self.written - self.confirmed
        trouble = self.destination.why(error) if error else None if self._is_ending else "it closed the connection"
        watched = self._watched if now < self._watch_ends else 0
        if trouble:
            is_synced = not error and now - self._last_write > _SYNCED_WITHIN
            if count := watched + (0 if is_synced else unconfirmed):
                count += self.loss.unacknowledged if self.loss else 0
                self.loss = self.destination.error(f"{trouble}; up to {counted(count, 'message')} may be lost", count)
            self._watch_ends = 0.0
        else:
            self._watched, self._watch_ends, self.must_connect = watched + unconfirmed, now + _WATCHED_FOR, True
        self.confirmed, self._is_ending, self._last_write = self.written, False, 0.0
        return trouble
