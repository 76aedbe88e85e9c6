"""What the two Senders have in common: an outbox for each process, and its end at a close or an exit."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Self, get_args

from pbtwist.sending.describing import Outgoing
from pbtwist.sending.errors import SendError
from pbtwist.sending.outbox import Outbox
from pbtwist.sending.process import EXIT_TIMEOUT, process
from pbtwist.sending.queueing import QueueLimits, WhenFull
from pbtwist.sending.streams import log

FLUSH_TIMEOUT = 30
_START_TIMEOUT = 1

_senders: "weakref.WeakSet[BaseSender]" = weakref.WeakSet()


class BaseSender:
    def __init__(self, make_outbox: Callable[[], Outbox], limits: QueueLimits) -> None:
        if limits.when_full not in get_args(WhenFull):
            raise ValueError(f'`when_full` is "block" or "drop", not {limits.when_full!r}')
        self._make_outbox = make_outbox
        self._timeout = FLUSH_TIMEOUT if limits.timeout is None else limits.timeout
        self._outboxes: dict[int, Outbox] = {}  # They go by process id, since uWSGI forks without telling Python.
        self._is_closed = False
        _senders.add(self)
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
        try:
            self.close(min(self._timeout, EXIT_TIMEOUT))
        except SendError as error:
            log.warning("An error has closed a sender, and %s", error)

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
                process.remove(outbox)

    def _put(self, messages: Sequence[Outgoing]) -> None:
        outbox = self._outboxes.get(os.getpid())
        if not outbox or self._is_closed:
            outbox = self._open()
        outbox.put(messages)

    def _open(self) -> Outbox:
        """Threads may race here in a new process. A lock won't do, as the fork may have left it held."""
        if self._is_closed:
            raise SendError("the sender is closed")
        made = self._make_outbox()
        if (outbox := self._outboxes.setdefault(os.getpid(), made)) is not made:
            made.close()
        process.add(outbox, self._timeout)
        return outbox


def _retire(outboxes: dict[int, Outbox], timeout: float) -> None:
    """A sender that is dropped without a close still delivers what it holds, and then leaves no thread behind."""
    if outbox := outboxes.get(os.getpid()):
        outbox.retire(timeout)


def _forget_outboxes() -> None:
    """A descendant may get the id of a process that has ended, so a child keeps no outbox of its parent's."""
    for sender in _senders:
        sender._outboxes.clear()


os.register_at_fork(after_in_child=_forget_outboxes)
