"""The bounded queue between a program's threads and the thread that writes to the collector.

Messages are numbered from 0, in the order in which they were queued. Each stays until it is *released*: acknowledged,
or where there are no acknowledgements, written.
"""

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from pbtwist.core.text import counted
from pbtwist.sending.describing import Outgoing
from pbtwist.sending.destination import Destination
from pbtwist.sending.errors import SendError, TooLarge
from pbtwist.sending.outbox import Outbox

WhenFull = Literal["block", "drop"]

QUEUE_SIZE = 32 << 20
"""A sender at full speed fills this in about a second, which is ten times as long as an acknowledgement takes."""

_OVERHEAD = 100  # Python takes about this many bytes to hold a message.


class QueueLimits(NamedTuple):
    size: int
    when_full: WhenFull
    timeout: float | None  # This is how long `put` may block.
    largest_message: int


class QueuedOutbox(Outbox):
    """This is the program's side. A subclass empties the queue, and says what is wrong when it can't."""

    has_queue = True
    undelivered: str
    """These words follow a number of messages that were not confirmed in time."""

    def __init__(self, destination: Destination, limits: QueueLimits) -> None:
        self.destination = destination
        self.lock = threading.RLock()  # A signal handler may send while its thread is sending.
        self.changed = threading.Condition(self.lock)
        self.queue: list[Outgoing] = []
        self.released = 0
        self.confirmed = 0
        """No `flush` need wait for the messages before this one."""
        self.awaited = 0
        """A `flush` has waited for the messages before this one."""
        self.is_asleep = False
        """If this is set, the writer must be woken for a new message."""
        self.is_sealed = self.is_closed = False
        self.trouble: str | None = None
        """It says why the last connection failed, until another has succeeded."""
        self.is_refused = False
        """The trouble is with a certificate."""
        self.loss: SendError | None = None
        """The next call raises this, once."""
        self._limits = limits
        self._size = 0
        self._hold: tuple[int, float] | None = None  # It has the thread that may go on, and when the others may.

    @abstractmethod
    def wake(self) -> None:
        """Make the writer look at the queue. The caller holds the lock."""

    @abstractmethod
    def why_waiting(self) -> str:
        """Say why messages are still in the queue."""

    @property
    def queued(self) -> int:
        return self.released + len(self.queue)

    def put(self, messages: Sequence[Outgoing]) -> None:
        size, largest = 0, self._limits.largest_message
        for data, schema in messages:
            if (whole := len(data) + (schema.size if schema else 0)) > largest:
                raise TooLarge(f"a frame of {whole:,} bytes is over the limit of {largest:,}")
            size += len(data) + _OVERHEAD
        with self.lock:
            if self.is_sealed or self.is_refused or self.loss or self._size + size > self._limits.size:  # noqa: SIM102
                if not self._make_room(size):
                    self.dropped += len(messages)
                    return
            if self._hold and self._hold[0] != threading.get_ident():
                self.wait_until(lambda: False, max(0, self._hold[1] - time.monotonic()))
            self._size += size
            self.queue += messages
            if self.is_asleep:
                self.wake()

    def _make_room(self, size: int) -> bool:
        def fits() -> bool:
            return self._size + size <= self._limits.size or not self.queue

        if self._limits.when_full == "block":
            self.wait_until(lambda: fits() or self.is_sealed or self._has_news(), self._limits.timeout)
        if self.is_sealed:
            raise self.destination.error("the sender is closed")
        self._raise_news()
        if not fits() and self._limits.when_full == "block":
            raise self._overdue(f"the queue is still full after {self._limits.timeout:g} s, and ", self.queued)
        return fits()

    def flush(self, timeout: float) -> None:
        with self.lock:
            self.awaited = end = self.queued
            self.wake()
            self.wait_until(lambda: self.confirmed >= end or self.is_closed or self.is_refused, timeout)
            if self.confirmed < end:
                overdue, self.loss = self._overdue("", end), None
                raise overdue
            if self.loss:
                self._raise_news()

    def hold(self, seconds: float) -> None:
        with self.lock:
            self._hold = threading.get_ident(), time.monotonic() + seconds

    def seal(self) -> None:
        with self.lock:
            self.is_sealed = True
            self.changed.notify_all()

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            self.seal()
            self.wake()

    def release(self, end: int) -> None:
        """Let go of the messages before the number `end`. The caller holds the lock."""
        count = end - self.released
        self._size -= sum([len(data) for data, _ in self.queue[:count]]) + count * _OVERHEAD
        del self.queue[:count]
        self.released = end
        self.changed.notify_all()

    def wait_until(self, condition: Callable[[], object], timeout: float | None) -> None:
        """The caller holds the lock. The timeout may be infinite."""
        self.changed.wait_for(condition, timeout and min(timeout, threading.TIMEOUT_MAX))

    def _has_news(self) -> bool:
        return self.is_refused or self.loss is not None

    def _raise_news(self) -> None:
        if loss := self.loss:
            self.loss = None
            raise loss
        if self.is_refused:
            raise self.destination.error(self.why_waiting(), self.queued - self.confirmed)

    def _overdue(self, lead: str, end: int) -> SendError:
        count = end - self.confirmed + (self.loss.unacknowledged if self.loss else 0)
        what = f"{lead}{counted(count, 'message')} {self.undelivered}"
        return self.destination.error(f"{self.why_waiting()}; {what}", count)
