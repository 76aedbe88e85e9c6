"""What a dialect must do, and what it may use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal, SetupError
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.library import Library
from pbtwist.decoding.memory import Compiler, Memory
from pbtwist.decoding.times import Times
from pbtwist.runtime.throttling import ThrottledLog


class Dialect:
    """One way to turn messages into rows.

    The dialect that a batch's kind names opens the batch, and may hand each message on to another dialect, as an
    envelope does with what is inside. Messages whose dialects are equal are then unpacked together.

    The rows must follow from the messages and from `schemas` alone, since a replay has to make the same ones.
    """

    group_scale = 1
    """A dialect with much to do for each group, however small, asks for groups of this many times the usual size."""

    def open(self, batch: Batch, schemas: "Schemas") -> "Opened":
        return Opened.alike(batch, self)

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        """Call `group.afford` before making rows, and `group.emit` after. Yield often, to let the reactor run."""
        raise NotImplementedError


def formats_of(dialects: Iterable[str]) -> list[str]:
    """Return the names that `format` may have in the settings. A dialect for one type has none."""
    return [name for name in dialects if ":" not in name]


def require_format(format: str | None, dialects: Iterable[str]) -> None:
    if format not in (None, *(formats := formats_of(dialects))):
        raise SetupError(f"there is no format {format!r}; there are {', '.join(formats)}")


def argument_of(batch: Batch) -> tuple[str, str]:
    """Return the type and the listener that a kind such as "bare:acme.Stats@udp/50000" names. Either may be empty."""
    type_name, _, listener = batch.kind.partition(":")[2].partition("@")
    return type_name, listener


class Opened(NamedTuple):
    """The messages of a batch, one for each frame."""

    data: pa.Array  # It is binary, and has no nulls.
    time: Times  # It is 0 where the frame gives no time.
    dialects: Sequence[Dialect | Refusal]
    dialect_of: Indexes

    @classmethod
    def alike(cls, batch: Batch, dialect: Dialect | Refusal) -> "Opened":
        """Take each frame as a message of that dialect, with no time yet."""
        return cls(batch.frames["data"], np.zeros(len(batch), np.int64), [dialect], np.zeros(len(batch), np.int64))


@dataclass
class Schemas:
    """All that says how messages are read. Each round works on a copy, which a reload leaves alone."""

    dialects: Mapping[str, Dialect]
    """They go by the first word of a batch's kind. One under "type:" and a type's name reads that type."""
    library: Library
    memory: Memory
    compiler: Compiler
    log: ThrottledLog
    budgeted: bool = True
    """Senders pay for new schemas, except in a replay."""
    found: dict[object, Dialect] = field(init=False, default_factory=dict)
    """Dialects may keep here, until the round ends, what they have looked up."""
