"""Empties a sender's queue over TCP or TLS, in a thread that connects again whenever it must.

Only that thread touches the socket. A subclass says what the collector's bytes, and the end of a connection, mean.
"""

import logging
import random
import select
import socket
import ssl
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from pbtwist.sending.describing import SchemaSchedule
from pbtwist.sending.destination import Destination, is_refusal
from pbtwist.sending.errors import SendError
from pbtwist.sending.queueing import QueuedOutbox, QueueLimits

log = logging.getLogger("pbtwist.client")

Prefix = Callable[[int], bytes]
"""It gives the bytes that go before a frame of some length."""

_WRITE_BYTES, _WRITE_MESSAGES = 1 << 20, 8192
_LINGER = 0.005
"""After a write, messages gather for this long. Waking a thread costs several times as much as sending a message."""
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
_QUIET = 10
"""An outage that lasts this many seconds is logged."""

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _Closed(Exception):
    """The outbox is closed, so its thread ends."""


class StreamOutbox(QueuedOutbox):
    socket_options: ClassVar[dict[str, int]] = {}

    def __init__(self, destination: Destination, limits: QueueLimits, prefix: Prefix) -> None:
        super().__init__(destination, limits)
        self.written = 0
        """The next write starts with this message."""
        self.is_ready = False
        """There is a connection, and it takes frames."""
        self.socket: socket.socket | None = None
        self.must_connect = False
        """A connection is wanted even if the queue is empty."""
        self._prefix = prefix
        self._has_started = False
        self._failures = 0
        self._retire_at: float | None = None
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        threading.Thread(target=self._run, name=f"pbtwist sender to {destination.address}", daemon=True).start()

    # A subclass gives these. Each is called in the thread, with the lock held.

    @abstractmethod
    def connected(self) -> bytes:
        """Begin with a new connection, and return what to write first. This or `received` calls `become_ready`."""

    @abstractmethod
    def received(self, data: bytes) -> None:
        """Take in what the collector has said."""

    @abstractmethod
    def ended(self, error: Exception | None) -> str | None:
        """Take in that the connection is gone, without an error if the collector closed it. Return any trouble."""

    def took(self) -> None:
        """Take in that `written` has grown, and that those messages are about to be written."""

    def all_written(self) -> None:
        """Take in that the kernel has all that was taken."""

    # These are for the program's threads.

    def wait_for_start(self, timeout: float) -> None:
        with self.lock:
            self.wait_until(lambda: self._has_started, timeout)
            if self.is_refused:
                raise self.destination.error(self.why_waiting())

    def check(self, timeout: float) -> None:
        with self.lock:
            failures, self.must_connect = self._failures, not self.is_ready
            self.wake()
            self.wait_until(lambda: self.is_ready or self._failures > failures, timeout)
            if not self.is_ready:
                raise self.destination.error(self.why_waiting())

    def wake(self) -> None:
        self.is_asleep = False
        with suppress(OSError):  # It has been rung enough, or the thread has ended.
            self._bell.send(b".")

    def retire(self, timeout: float) -> None:
        with self.lock:
            self._retire_at, self.awaited = time.monotonic() + timeout, self.queued
            self.wake()

    def disown(self) -> None:
        for sock in filter(None, (self.socket, self._alarm, self._bell)):
            sock.close()

    # The rest is the thread's.

    def become_ready(self) -> None:
        self.is_ready = self._has_started = True
        self.trouble, self.is_refused = None, False
        self.changed.notify_all()

    def _run(self) -> None:
        try:
            with suppress(_Closed):
                self._stay_connected()
        finally:
            with self.lock:
                self.close()
                self.disown()

    def _stay_connected(self) -> None:
        delay, waited = _FIRST_DELAY, 0.0
        while True:
            confirmed = self.confirmed
            self._use_a_connection()
            if self.confirmed > confirmed or not (self.queue or self.is_refused):
                delay, waited = _FIRST_DELAY, 0.0
            if self.trouble:
                # The delay varies, so that a fleet of senders doesn't come back all at once.
                pause = delay * random.SystemRandom().uniform(0.5, 1)
                if waited <= _QUIET < (waited := waited + pause):
                    log.warning("Can't send to %s, and will keep trying: %s", self.destination.address, self.trouble)
                again = time.monotonic() + pause
                while (left := again - time.monotonic()) > 0:
                    self._wait(0, left)
                delay = min(2 * delay, _LONGEST_DELAY)
            if self.is_refused:
                self.destination.reread_certificates()
            while self._fall_asleep():
                self._wait(0)

    def _use_a_connection(self) -> None:
        error: Exception | None = None
        try:
            self.socket = self.destination.open_stream(self.socket_options)
            self._shake_hands(self.socket)
            self._converse(self.socket)
        except _Closed:
            raise
        except Exception as caught:
            error = caught
        with self.lock:
            self.must_connect = False
            self.trouble = self.ended(error)
            self.is_refused = bool(error and is_refusal(error))
            if self.socket:
                self.socket.close()
            self.socket, self.is_ready, self._has_started = None, False, True
            self._failures += bool(self.trouble)
            self.changed.notify_all()

    def _shake_hands(self, sock: socket.socket) -> None:
        """It has no time limit. A paused collector doesn't answer, and wouldn't notice the connections that we left."""
        while isinstance(sock, ssl.SSLSocket):
            try:
                return sock.do_handshake()
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN)
            except ssl.SSLWantWriteError:
                self._wait(select.POLLOUT)
        with self.lock:  # Without TLS there is no certificate that could yet be refused.
            self._has_started = True
            self.changed.notify_all()
        return None

    def _converse(self, sock: socket.socket) -> None:
        """Return when the collector closes the connection."""
        with self.lock:
            unsent = memoryview(self.connected())
        schedule, is_readable = SchemaSchedule(), True
        while not is_readable or self._read(sock):
            if not unsent and self.is_ready:
                unsent = memoryview(self._take(schedule))
            was_busy = bool(unsent)
            try:
                while unsent:
                    unsent = unsent[sock.send(unsent) :]
            except _WOULD_BLOCK:
                is_readable = self._wait(select.POLLIN | select.POLLOUT)
                continue
            except OSError:
                with suppress(ConnectionError):  # The collector's last words may be a count, or a refusal by TLS.
                    self._read(sock)
                raise
            with self.lock:
                self.all_written()
                waiting = self.queued - self.written if self.is_ready else 0
                self.is_asleep = self.is_ready and not waiting and not was_busy
            is_readable = self._wait(select.POLLIN, 0 if waiting else _LINGER if was_busy else None)

    def _read(self, sock: socket.socket) -> bool:
        """Read what has come, and return False at the end of the stream."""
        try:
            data = sock.recv(1 << 16)
        except _WOULD_BLOCK:
            return True
        if data:
            with self.lock:
                self.received(data)
        return bool(data)

    def _take(self, schedule: SchemaSchedule) -> bytes:
        """Return the next frames to write, if there are any."""
        with self.lock:
            start = self.written - self.released
            messages = self.queue[start : start + _WRITE_MESSAGES]
        pieces: list[bytes] = []
        size, prefix = 0, self._prefix
        for data, schema in messages:
            if schema:
                data += schedule.due(schema)
            pieces += prefix(length := len(data)), data
            if (size := size + length) >= _WRITE_BYTES:
                break
        if pieces:
            with self.lock:
                self.written += len(pieces) // 2
                self.took()
        return b"".join(pieces)

    def _fall_asleep(self) -> bool:
        """Return True unless there is a reason to connect."""
        with self.lock:
            self.is_asleep = not (self.queue or self.is_refused or self.must_connect)
            return self.is_asleep

    def _wait(self, events: int, timeout: float | None = None) -> bool:
        """Wait for events on the socket, or to be woken. Return True if there is something to read."""
        if self._retire_at is not None:
            left, unconfirmed = self._retire_at - time.monotonic(), self.queued - self.confirmed
            if not self.is_closed and (left <= 0 or not unconfirmed):
                self.is_closed = True
                try:
                    self.flush(0)
                except SendError as error:
                    log.warning("A sender was dropped without a close, and %s", error)
            timeout = min(left, _LONGEST_DELAY if timeout is None else timeout)
        if self.is_closed:
            raise _Closed
        poll = select.poll()
        poll.register(self._alarm, select.POLLIN)
        if events and self.socket:
            poll.register(self.socket, events)
        happened = dict(poll.poll(None if timeout is None else timeout * 1000))
        if happened.pop(self._alarm.fileno(), 0):
            self._alarm.recv(4096)
        return any(each & ~select.POLLOUT for each in happened.values())
