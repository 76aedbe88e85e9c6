"""Telling the operator about fields that the schema lacks, and who sends them."""

import random
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from cachetools import LRUCache

from pbtwist.core.rows import byte_offsets
from pbtwist.decoding.reader import Reader
from pbtwist.decoding.schema import Layout
from pbtwist.runtime.losses import MAX_OF_SENDERS, Losses, LossKind
from pbtwist.runtime.metrics import Metrics
from pbtwist.runtime.throttling import ThrottledLog

_MAX_SERIES = 1000
_LONGEST_LABEL = 200
_SAMPLE_BYTES = 32 << 10
_LARGEST_SAMPLE = 1 << 20
_MOST_SENDERS = 8
"""One sample is traced to this many senders, chosen by chance. Later samples find the others."""
_MOST_NUMBERS = 20


class UnknownFields:
    """It looks at a sample of each type, once in each round."""

    def __init__(self, metrics: Metrics, losses: Losses, log: ThrottledLog) -> None:
        self._counter = metrics.counter(
            "pbtwist_unknown_fields", "Sampled fields that the schema lacks", "type", "number"
        )
        self._losses, self._log = losses, log
        self._sampled: set[Layout] = set()
        self._numbers: LRUCache[tuple[str, str], list[int]] = LRUCache(MAX_OF_SENDERS)  # They go by sender and type.

    def next_round(self) -> None:
        self._sampled.clear()

    def is_due(self, layout: Layout) -> bool:
        return layout not in self._sampled

    def sample(self, layout: Layout, messages: pa.Array, senders_of: Callable[[slice], pa.DictionaryArray]) -> None:
        """Look at some of the messages. `senders_of` gives the sender of each message in a part of them."""
        self._sampled.add(layout)
        part = _some(messages)
        if not (counts := dict(layout.reader.unknown_fields(messages[part]).most_common(50))):
            return
        senders = self._blame(layout, messages[part], senders_of(part))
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
                senders=", ".join(sorted(senders)[:5]),
            )

    def _blame(self, layout: Layout, messages: pa.Array, senders: pa.DictionaryArray) -> list[str]:
        """Count a loss for some of the senders whose own messages have unknown fields, and return those."""
        sender_of, name, blamed = senders.indices.to_numpy(), layout.name[:_LONGEST_LABEL], []
        suspects = np.unique(sender_of).tolist()
        random.shuffle(suspects)
        for sender, found in islice(_trace(layout.reader, messages, sender_of, suspects), _MOST_SENDERS):
            blamed.append(address := senders.dictionary[sender].as_py())
            numbers = sorted({*self._numbers.get((address, name), ()), *found})[:_MOST_NUMBERS]
            self._numbers[address, name] = numbers
            detail = f"field number{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
            self._losses.count(LossKind.UNKNOWN_FIELDS, name, sender=address, detail=detail)
        return blamed


def _some(messages: pa.Array) -> slice:
    """Choose messages that follow one another, and are quick to look through."""
    offsets = byte_offsets(messages)
    first = random.randrange(len(messages)) if offsets[-1] - offsets[0] > _SAMPLE_BYTES else 0
    last = max(first + 1, int(np.searchsorted(offsets, offsets[first] + _SAMPLE_BYTES, "right")) - 1)
    return slice(first, last if offsets[last] - offsets[first] <= _LARGEST_SAMPLE else first)


def _trace(
    reader: Reader, messages: pa.Array, sender_of: npt.NDArray[np.int32], suspects: list[int]
) -> Iterator[tuple[int, list[int]]]:
    """Yield each suspect that has unknown fields, with their numbers. Halving clears many senders at one reading."""
    if numbers := list(reader.unknown_fields(messages.filter(np.isin(sender_of, suspects)))):
        if len(suspects) == 1:
            yield suspects[0], numbers
        else:
            yield from _trace(reader, messages, sender_of, suspects[::2])
            yield from _trace(reader, messages, sender_of, suspects[1::2])
