"""What the two Senders have in common: an outbox for each process, and its end at a close or an exit."""

import atexit
import multiprocessing.util
import os
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self, get_args

from pbtwist.sending.describing import Outgoing
from pbtwist.sending.errors import SendError
from pbtwist.sending.outbox import Outbox
from pbtwist.sending.queueing import QueueLimits, WhenFull
from pbtwist.sending.streams import log

FLUSH_TIMEOUT = 30
EXIT_TIMEOUT = 5
"""A process that ends waits this long for all of its senders together. Docker kills it after ten seconds."""
_START_TIMEOUT = 1


class _Process:
    """This knows the open outboxes of the present process. An exit and a fork concern them all."""

    def __init__(self) -> None:
        self.outboxes: weakref.WeakKeyDictionary[Outbox, tuple[int, float]] = weakref.WeakKeyDictionary()
        self.senders: weakref.WeakSet[BaseSender] = weakref.WeakSet()
        self.exit_began: float | None = None
        self._watched = 0

    def add(self, outbox: Outbox, timeout: float) -> None:
        self.outboxes[outbox] = (pid := os.getpid()), min(timeout, EXIT_TIMEOUT)
        if self._watched != pid:  # A child of multiprocessing ends without a call of what `atexit` has.
            self._watched = pid
            multiprocessing.util.Finalize(None, self.exiting, exitpriority=0)

    def exiting(self) -> None:
        self.exit_began = self.exit_began or time.monotonic()
        for outbox in filter(None, (each() for each in self.outboxes.keyrefs())):
            self.flush_for_exit(outbox)

    def flush_for_exit(self, outbox: Outbox) -> None:
        pid, timeout = self.outboxes.get(outbox, (0, 0))
        if pid == os.getpid() and self.exit_began:
            try:
                outbox.flush(max(0, self.exit_began + timeout - time.monotonic()))
            except SendError as error:
                self.outboxes.pop(outbox, None)
                log.warning("The process is ending, and %s", error)

    def forked(self) -> None:
        for outbox in list(self.outboxes):
            outbox.disown()
        self.outboxes.clear()
        for sender in self.senders:  # A descendant may get the id of a process that has ended.
            sender._outboxes.clear()
        self.exit_began, self._watched = None, 0


_process = _Process()
atexit.register(_process.exiting)
os.register_at_fork(after_in_child=_process.forked)


class BaseSender:
    def __init__(self, make_outbox: Callable[[], Outbox], limits: QueueLimits) -> None:
        if limits.when_full not in get_args(WhenFull):
            raise ValueError(f'`when_full` is "block" or "drop", not {limits.when_full!r}')
        self._make_outbox = make_outbox
        self._timeout = FLUSH_TIMEOUT if limits.timeout is None else limits.timeout
        self._outboxes: dict[int, Outbox] = {}  # They go by process id, since uWSGI forks without telling Python.
        self._is_closed = False
        _process.senders.add(self)
        weakref.finalize(self, _retire, self._outboxes, self._timeout).atexit = False
        outbox = self._open()
        try:
            outbox.wait_for_start(min(self._timeout, _START_TIMEOUT))
        except BaseException:
            outbox.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """If an error ends the block, this waits only briefly, and does not hide that error."""
        if kind is None:
            self.close()
            return
        with suppress(SendError):
            self.close(min(self._timeout, EXIT_TIMEOUT))

    @property
    def dropped(self) -> int:
        """This counts the messages that found the queue full in this process, under `when_full="drop"`."""
        outbox = self._outboxes.get(os.getpid())
        return outbox.dropped if outbox else 0

    def check(self) -> None:
        """Raise SendError if the collector can't be reached, for a program that would rather fail than wait."""
        (self._outboxes.get(os.getpid()) or self._open()).check(self._timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all that this process has sent so far is delivered, or raise SendError after `timeout` seconds."""
        if outbox := self._outboxes.get(os.getpid()):
            outbox.flush(self._timeout if timeout is None else timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, and let go of the connection even if that fails."""
        was_closed, self._is_closed = self._is_closed, True
        if not was_closed and (outbox := self._outboxes.get(os.getpid())):
            try:
                outbox.seal()
                self.flush(timeout)
            finally:
                outbox.close()
                _process.outboxes.pop(outbox, None)

    def _put(self, messages: Sequence[Outgoing]) -> None:
        outbox = self._outboxes.get(os.getpid())
        if not outbox or self._is_closed:
            outbox = self._open()
        outbox.put(messages)
        if _process.exit_began:  # This is a late handler of `atexit`, and nothing will flush after it.
            _process.flush_for_exit(outbox)

    def _open(self) -> Outbox:
        """Threads may race here in a new process. A lock won't do, as the fork may have left it held."""
        if self._is_closed:
            raise SendError("the sender is closed")
        made = self._make_outbox()
        if (outbox := self._outboxes.setdefault(os.getpid(), made)) is not made:
            made.close()
        _process.add(outbox, self._timeout)
        return outbox


def _retire(outboxes: dict[int, Outbox], timeout: float) -> None:
    """A sender that is dropped without a close still delivers what it holds, and then leaves no thread behind."""
    if outbox := outboxes.get(os.getpid()):
        outbox.retire(timeout)
