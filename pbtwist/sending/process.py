"""What an exit, SIGTERM and a fork do to all the open outboxes of a process."""

import atexit
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Iterator

from pbtwist.sending.errors import SendError
from pbtwist.sending.outbox import Outbox
from pbtwist.sending.streams import log
from pbtwist.sending.termination import Termination

EXIT_TIMEOUT = 5
"""A process that ends waits this long for all of its senders together. Docker kills it after ten seconds."""


class _Process:
    def __init__(self) -> None:
        self._outboxes: weakref.WeakKeyDictionary[Outbox, tuple[int, float]] = weakref.WeakKeyDictionary()
        self._termination = Termination(self._terminated)

    def add(self, outbox: Outbox, timeout: float) -> None:
        if outbox.has_queue:
            self._outboxes[outbox] = os.getpid(), min(timeout, EXIT_TIMEOUT)
            self._termination.watch()

    def remove(self, outbox: Outbox) -> None:
        self._outboxes.pop(outbox, None)
        if not self._outboxes:
            self._termination.unwatch()

    def flush(self) -> None:
        began = time.monotonic()
        for outbox, timeout in self._own():
            try:
                outbox.flush(max(0, began + timeout - time.monotonic()))
            except SendError as error:
                self.remove(outbox)
                log.warning("The process is ending, and %s", error)

    def _terminated(self) -> None:
        """Other threads are still running. No `send` of theirs may return with a message that the flush would miss."""
        for outbox, _ in self._own():
            outbox.hold(2 * EXIT_TIMEOUT)
        self.flush()

    def _own(self) -> Iterator[tuple[Outbox, float]]:
        for outbox in filter(None, (each() for each in self._outboxes.keyrefs())):
            pid, timeout = self._outboxes.get(outbox, (0, 0))
            if pid == os.getpid():
                yield outbox, timeout

    def forked(self) -> None:
        for outbox in list(self._outboxes):
            outbox.disown()
        self._outboxes.clear()
        self.watch_as_child()

    def watch_as_child(self) -> None:
        """A child of multiprocessing ends without a call of what `atexit` has, but it does run its own finalisers."""
        if multiprocessing.parent_process():
            finaliser = multiprocessing.util.Finalize(None, self._child_is_ending, exitpriority=0)
            if multiprocessing.util.is_exiting():  # One of its threads has imported us only now.
                finaliser()

    def _child_is_ending(self) -> None:
        """Its target has returned. It will still wait for its threads, which may send more."""
        if _workers():
            threading.Thread(target=self._flush_after_workers, name=__name__, daemon=False).start()
        else:
            self.flush()

    def _flush_after_workers(self) -> None:
        while workers := _workers():
            workers[0].join()
        self.flush()


def _workers() -> list[threading.Thread]:
    others = (each for each in threading.enumerate() if each is not threading.main_thread() and each.name != __name__)
    return [each for each in others if not each.daemon and each.is_alive()]


class _AfterExitHandlers:
    """The program's own handlers may send, and no order of registering puts ours after them all. But `atexit` lets go
    of its handlers' arguments after the last has returned, and while threads still run."""

    def __del__(self) -> None:
        process.flush()


process = _Process()
atexit.register(id, _AfterExitHandlers())
os.register_at_fork(after_in_child=process.forked)
process.watch_as_child()
multiprocessing.util.register_after_fork(process, _Process.watch_as_child)  # A child starts by dropping its finalisers.
