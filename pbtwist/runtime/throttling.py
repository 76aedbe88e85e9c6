"""Logging for events whose rate and text a sender controls."""

from cachetools import LRUCache
from twisted.internet.interfaces import IReactorTime
from twisted.logger import Logger, LogLevel

from pbtwist.core.text import printable

_LINES, _PERIOD = 10, 60
"""One format string gets this many lines in this many seconds."""

_LONGEST_FIELD = 500


class ThrottledLog:
    """It emits a few lines a minute for each format string, and says how many it held back."""

    def __init__(self, namespace: str, clock: IReactorTime) -> None:
        self._log = Logger(namespace)
        self._clock = clock
        self._windows: dict[str, tuple[float, int]] = {}
        self._said: LRUCache[tuple[str, object], float] = LRUCache(1000)

    def warn(self, format: str, about: object = None, **fields: object) -> None:
        """Log a warning. Lines with an equal `about` are repeats, and only the first in a period is shown."""
        now = self._clock.seconds()
        if about is not None and now < self._said.get((format, about), 0):
            return
        end, count = self._windows.get(format, (0, 0))
        held = 0
        if now >= end:
            held, end, count = max(0, count - _LINES), now + _PERIOD, 0
        self._windows[format] = end, count + 1
        if count >= _LINES:
            return
        self._said[format, about] = now + _PERIOD
        safe = {k: printable(v[:_LONGEST_FIELD]) if isinstance(v, str) else v for k, v in fields.items()}
        self._log.emit(
            LogLevel.warn, format + (" ({held} lines like this were held back)" * bool(held)), held=held, **safe
        )
