"""The record of all that has been lost or set aside since the start, in all and for each sender.

Whatever loses data counts it here, and the page, the API and `pbtwist top` read it through `status/`. It is told of
many messages at once, and only when something has gone wrong. Only the reactor's thread touches it.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

MAX_REASONS = 100
"""Senders choose some reasons, such as a type's name. Past this many of one kind, the totals say "other"."""

MAX_OF_SENDERS = 20_000
"""This many pairs of a sender and a cause are remembered. The one that has not recurred for longest goes first."""

_LONGEST_REASON, _LONGEST_DETAIL = 200, 500


class LossKind(StrEnum):
    REJECTED = auto()  # The reason is that of the rejects. A retry takes them off the count.
    EVICTED = auto()  # Rejects were deleted, to make room for newer ones.
    DROPPED = auto()  # Datagrams were read and not taken in.
    KERNEL = auto()  # Datagrams found the receive buffer full. The reason is the port.
    REFUSED = auto()  # Connections were closed unread.
    GAP = auto()  # Messages were numbered by their sender, and never came.
    UNKNOWN_FIELDS = auto()  # The reason is the type, and the count is that of a sample.
    EXPIRED = auto()  # Kafka deleted records before they were read. The reason is the topic.
    SKIPPED = auto()  # A consumer could not go on where it had left off. The reason is the topic.


@dataclass(slots=True)
class Loss:
    kind: LossKind
    reason: str
    count: int = 0
    last: float = 0  # It last happened at this time, in seconds since 1970.
    sender: str = ""  # This and the detail are those of that last time.
    detail: str = ""


class Losses:
    def __init__(self, now: Callable[[], float]) -> None:
        self.totals: dict[LossKind, dict[str, Loss]] = {kind: {} for kind in LossKind}
        self.of_senders: OrderedDict[tuple[str, LossKind, str], Loss] = OrderedDict()
        self._now = now

    def count(self, kind: LossKind, reason: str = "", *, by: int = 1, sender: str = "", detail: str = "") -> None:
        reason, detail, totals = reason[:_LONGEST_REASON], detail[:_LONGEST_DETAIL], self.totals[kind]
        name = reason if reason in totals or len(totals) < MAX_REASONS else "other"
        changed = [totals.get(name) or totals.setdefault(name, Loss(kind, name))]
        if sender:
            own = self.of_senders.pop((sender, kind, reason), None) or Loss(kind, reason)
            self.of_senders[sender, kind, reason] = own
            changed.append(own)
            if len(self.of_senders) > MAX_OF_SENDERS:
                self.of_senders.popitem(last=False)
        now = self._now()
        for loss in changed:
            loss.count += by
            loss.last, loss.sender, loss.detail = now, sender, detail

    def take_back(self, kind: LossKind, reason: str, *, by: int, sender: str) -> None:
        """So many are lost no longer. Those of an earlier run were never counted, so no count falls below zero."""
        _lower(self.totals[kind], reason, by)
        _lower(self.of_senders, (sender, kind, reason), by)

    def by_reason(self, kind: LossKind) -> dict[str, int]:
        return {reason: loss.count for reason, loss in self.totals[kind].items()}


def _lower(losses: dict[Any, Loss], key: object, by: int) -> None:
    if loss := losses.get(key):
        loss.count -= by
        if loss.count <= 0:
            del losses[key]
