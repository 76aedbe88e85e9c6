"""Counts the messages that never came, by the gaps in their senders' sequence numbers.

Junos numbers the datagrams of each sensor on each line card. A type is taken to do the same if it has the fields of
Junos's TelemetryStream that say so.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from cachetools import LRUCache

from pbtwist.decoding.values import is_set
from pbtwist.runtime.losses import Losses, LossKind
from pbtwist.runtime.metrics import Metrics
from pbtwist.runtime.throttling import ThrottledLog

_NUMBER = "sequence_number"
_STREAM = ("system_id", "component_id", "sub_component_id", "sensor_name")
_LATE = 16
"""A number that is at most this far below the highest has been overtaken on the way. A lower one is a new start."""
_LONGEST_GAP = 1 << 24
_MAX_STREAMS = 100_000
_MAX_LABELS = 1000


class Numbered(NamedTuple):
    """Some messages of one stream, in their order of arrival."""

    sender: str
    stream: int  # It is a hash.
    numbers: list[int]


def is_numbered(fields: Mapping[str, pa.Array]) -> bool:
    return {_NUMBER, "system_id", "sensor_name"} <= fields.keys() and pa.types.is_integer(fields[_NUMBER].type)


def numbered(
    senders: pa.Array, turns: npt.NDArray[np.int64], fields: Mapping[str, pa.Array], wanted: npt.NDArray[np.bool_]
) -> Iterator[Numbered]:
    """Sort the wanted messages into streams, given their senders and the fields of their top level.

    Each of a consumer's turns at a partition starts its streams afresh, since another had the messages in between.
    """
    own = {name: fields[name] for name in _STREAM if name in fields and not pa.types.is_list(fields[name].type)}
    names = ["sender", "turn", *own]
    table = pa.table({"sender": senders, "turn": turns, **own, _NUMBER: fields[_NUMBER]})
    streams = (
        table.filter(wanted & is_set(fields[_NUMBER])).group_by(names, use_threads=False).aggregate([(_NUMBER, "list")])
    )
    for *stream, numbers in zip(*(streams[name].to_pylist() for name in (*names, f"{_NUMBER}_list")), strict=True):
        yield Numbered(stream[0], hash(tuple(each for each in stream if each)), numbers)


class Gaps:
    """It remembers the highest number of each stream until the collector stops."""

    def __init__(self, metrics: Metrics, losses: Losses, log: ThrottledLog) -> None:
        self._counter = metrics.counter(
            "pbtwist_sequence_gaps", "Messages that a sender numbered and never came", "source"
        )
        self._losses, self._log = losses, log
        self._highest: LRUCache[int, int] = LRUCache(_MAX_STREAMS)

    def count(self, found: Sequence[Numbered]) -> None:
        """Take in the messages of one round. Those that have overtaken one another within it leave no gap."""
        streams: dict[tuple[str, int], list[int]] = {}
        for sender, stream, numbers in found:
            streams.setdefault((sender, stream), []).extend(numbers)
        for (sender, stream), numbers in streams.items():
            lost, self._highest[stream] = _missing(self._highest.get(stream), numbers)
            if lost:
                has_room = (sender,) in self._counter or len(self._counter) < _MAX_LABELS
                self._counter.inc(sender if has_room else "other", by=lost)
                self._losses.count(LossKind.GAP, by=lost, sender=sender)
                text = (
                    "The sequence numbers of {sender} skip {lost} messages, which were lost on the way or dropped here"
                )
                self._log.warn(text, about=sender, sender=sender, lost=lost)


def _missing(highest: int | None, numbers: list[int]) -> tuple[int, int]:
    """Return how many numbers were skipped, and the new highest.

    After 10, the numbers [12, 11, 15, 0, 2] skip 13 and 14, start afresh, and skip 1.
    """
    top, lost, new = numbers[0] if highest is None else highest, 0, set[int]()
    floor = top
    for number in numbers:
        if number < top - _LATE or number > top + _LONGEST_GAP or number == 0 < top:
            lost, floor, top, new = lost + top - floor - len(new), number, number, set()
        elif number > floor:
            new.add(number)
            top = max(top, number)
    return lost + top - floor - len(new), top
