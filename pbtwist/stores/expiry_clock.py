"""The time by which rows are deleted for good.

Answers go by the time of day. If that jumps years ahead they are empty until it is set right, which does no lasting
harm. Deleting by it would, so this clock keeps its pace through such a jump, and follows only once that has lasted.
"""

from contextlib import suppress

from twisted.logger import Logger

from pbtwist.core.text import counted
from pbtwist.runtime.component import Context
from pbtwist.stores.retention import Retention

log = Logger()

TICK = 60
_DAY = 86_400
_LARGEST_STEP = _DAY
"""A smaller step is followed at once, so no row is deleted more than this early."""
_DOUBT = 3 * _DAY
"""A larger one is followed once the collector has run for this long, which is enough for a weekend."""


class ExpiryClock:
    """It is kept in the data folder, since a machine is most likely to get a wrong time as it starts."""

    def __init__(self, context: Context) -> None:
        self._context, self._path = context, context.config.data_dir / "expiry-clock"
        self._ticked: float | None = None
        try:
            self._believed, self._doubted = map(float, self._path.read_text().split())
        except (OSError, ValueError):
            self._believed, self._doubted = context.now(), 0.0

    def now(self) -> float:
        told = self._context.now()
        return told if told <= self._believed + _LARGEST_STEP else self._believed

    def tick(self) -> None:
        """Call this every TICK seconds. It blocks."""
        told, steady = self._context.now(), self._context.reactor.seconds()
        passed, self._ticked = TICK if self._ticked is None else steady - self._ticked, steady
        believed, doubted = self._believed + passed, self._doubted + passed
        if told <= believed + _LARGEST_STEP or doubted > _DOUBT:
            believed, doubted = told, 0.0
        elif not self._doubted and Retention.of(self._context.config).shortest:
            log.warn(
                "The clock is {days} ahead of when the collector last read it. In case it is wrong, the rows that have"
                " expired only by this step stay on the disk for {doubt}",
                days=counted(round((told - believed) / _DAY), "day"),
                doubt=counted(_DOUBT // _DAY, "day"),
            )
        self._believed, self._doubted = believed, doubted
        with suppress(OSError):  # The disk may be full, and an older time only puts deletion off.
            (new := self._path.with_suffix(".new")).write_text(f"{believed} {doubted}\n")
            new.replace(self._path)
