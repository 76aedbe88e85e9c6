"""Gives a process a last moment when SIGTERM comes, which is how systemd, Docker and Kubernetes stop one.

By default that signal ends Python at once, with no exit handlers. The signal belongs to the program, so this steps in
only where the program has left the default, gives way to any handler that is set later, and ends the process by the
same signal.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_ECHO_SECONDS = 1
"""A signal often comes twice within this time: `timeout` signals its child and the group, and wrappers pass it on."""

_actual_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
"""`signal.getsignal` doesn't know of a handler that was set in C, as by uWSGI. This gives None for the default."""


class Termination:
    def __init__(self, last_words: Callable[[], None]) -> None:
        self._last_words = last_words
        self._pythons_handler: int | None = None
        self._came_at: float | None = None
        self._forking = threading.local()
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._forked)

    def watch(self) -> None:
        """The default doesn't end the first process of a container, so that one is left as it is."""
        if os.getpid() != 1 and _actual_handler(signal.SIGTERM) is None:
            with suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, self._handle)
                self._pythons_handler = _actual_handler(signal.SIGTERM)

    def unwatch(self) -> None:
        if self._is_watching():
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _is_watching(self) -> bool:
        return (
            signal.getsignal(signal.SIGTERM) == self._handle
            and _actual_handler(signal.SIGTERM) == self._pythons_handler
        )

    def _handle(self, *_: object) -> None:
        if not self._is_watching():  # A later handler is calling the one that it replaced, and decides what follows.
            return
        if self._came_at is None:
            self._came_at = time.monotonic()
            try:
                self._last_words()
            finally:
                _end()
        elif time.monotonic() > self._came_at + _ECHO_SECONDS:
            _end()

    def _block(self) -> None:
        """Python forgets a signal that a child catches just after the fork, so the kernel must hold it until then."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if self._is_watching() else None

    def _unblock(self) -> None:
        if (mask := getattr(self._forking, "mask", None)) is not None and signal.SIGTERM not in mask:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _forked(self) -> None:
        """A child has no queue until it sends."""
        self._came_at = None
        self.unwatch()
        self._unblock()


def _end() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
