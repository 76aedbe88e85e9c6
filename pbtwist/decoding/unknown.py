"""Telling the operator about fields that the schema lacks."""

from collections.abc import Callable

import pyarrow as pa

from pbtwist.decoding.schema import Layout
from pbtwist.runtime.metrics import Metrics
from pbtwist.runtime.throttling import ThrottledLog

_MAX_SERIES = 1000
_LONGEST_LABEL = 200


class UnknownFields:
    """It looks at a sample of each type, once in each round."""

    def __init__(self, metrics: Metrics, log: ThrottledLog) -> None:
        self._counter = metrics.counter(
            "pbtwist_unknown_fields", "Sampled fields that the schema lacks", "type", "number"
        )
        self._log = log
        self._sampled: set[Layout] = set()

    def next_round(self) -> None:
        self._sampled.clear()

    def sample(self, layout: Layout, messages: pa.Array, senders: Callable[[], list[str]]) -> None:
        if layout in self._sampled:
            return
        self._sampled.add(layout)
        counts = dict(layout.reader.unknown_fields(messages).most_common(50))
        known = len(self._counter)
        for number, count in counts.items():
            labels = layout.name[:_LONGEST_LABEL], str(number)
            has_room = labels in self._counter or len(self._counter) < _MAX_SERIES
            self._counter.inc(*(labels if has_room else ("other", "other")), by=count)
        if known >= _MAX_SERIES or len(self._counter) == known:
            return
        for number in sorted(counts):
            if rivals := layout.schema.contested.get((layout.name, number)):
                del counts[number]
                text = "{type} has an unknown field, which is not stored: number {number} is {rivals}"
                self._log.warn(text, type=layout.name, number=number, rivals=rivals)
        if counts:
            self._log.warn(
                "{type} has unknown fields, which are not stored: number {numbers}. "
                "The schema is older than the sender's, or is for another type. Seen in messages from {senders}",
                type=layout.name,
                numbers=", ".join(map(str, sorted(counts))),
                senders=", ".join(senders()[:5]),
            )
