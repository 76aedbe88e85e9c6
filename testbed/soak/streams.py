"""The kinds of stream that the run sends, and what each of their messages holds.

Each stream has its own number, and its messages count from 0. All that a message holds follows from those two
numbers, so the audit knows what to expect of it.
"""

import random
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

Id = tuple[int, int]
"""A stream's number, and a message's number within it."""

Listener = Literal["tcp", "udp", "bare", "ves", "acknowledged"]

DOMAIN = "soak"
BAD_EVERY = 197
"""One message in so many is malformed, and must be refused under any settings."""

CLOCKS = (("began", "ms"), ("ended", "ms"), ("began", "us"))
"""Each `time` and `time_unit` that bare messages are read with. No two of them give the same hour."""

_START = int(time.time()) * 1000
_THREE_HOURS = 3 * 3600 * 1000


class Kind(NamedTuple):
    name: str
    listener: Listener
    types: tuple[str, ...]  # the types that it may be stored as; it is sent as the first
    burst: int  # how many messages it sends each 10 ms
    schema: str | None = None  # the file that its envelopes carry
    value: str = "value"  # the name that the right schema gives to field 4
    parts: int = 2  # how many child rows each message has
    incomplete_every: int = 0  # one message in so many lacks the field that a strict schema requires
    may_lack_schema: bool = False


TCP = Kind("tcp", "tcp", ("Numbered",), 15, "numbered.proto")
UDP = Kind("udp", "udp", ("Numbered",), 15, "numbered.proto")
VES = Kind("ves", "ves", ("Event", "RenamedEvent", "StrictEvent"), 20, incomplete_every=29)
BARE = Kind("bare", "bare", ("Bare",), 6, incomplete_every=5, may_lack_schema=True)
UNDESCRIBED = Kind("undescribed", "tcp", ("Undescribed",), 3, may_lack_schema=True)

# Programs at one address have different types called Stats, and each has a `schema_id`. The neighbour always sends
# its schema. Each late stream is a new program that sends none, until a describing stream speaks for it.
NEIGHBOUR = Kind("neighbour", "tcp", ("Stats",), 1, "neighbour.proto", "errors")
LATE = Kind("late", "tcp", ("Stats",), 3, value="requests", may_lack_schema=True)
DESCRIBING = Kind("describing", "tcp", ("Stats",), 1, "late.proto", "requests")

# These go through one Sender, which lasts for the whole run. The second has a schema that it sends only now and then.
QUEUED = Kind("queued", "acknowledged", ("Numbered",), 10, "numbered.proto")
QUEUED_LARGE = Kind("queued with a large schema", "acknowledged", ("Large",), 10, "large.proto")

SURGE = Kind("surge", "tcp", ("Numbered",), 250, "numbered.proto", parts=3000)
"""These messages are quick to accept and slow to store, so one burst of them makes a backlog."""


@dataclass
class Stream:
    number: int
    kind: Kind
    episode: int
    life: int  # how often the collector had been restarted when the stream began
    programs: tuple[int, ...] = ()  # each `schema_id` that its envelopes take in turn
    cut: bool = False  # it ends in the middle of a frame
    sent: int = 0
    read: bool = False  # the collector has read all that was sent, though it may not have synced it

    def is_bad(self, number: int) -> bool:
        """A Sender can't be given a message that is malformed."""
        return number % BAD_EVERY == BAD_EVERY - 1 and self.kind.listener != "acknowledged"

    def is_complete(self, number: int) -> bool:
        return not self.kind.incomplete_every or number % self.kind.incomplete_every != 0

    def reasons(self, number: int) -> set[str]:
        """Return each reason for which some settings of the run may refuse the message."""
        possible = {
            "malformed": self.is_bad(number),
            "missing_required": not self.is_complete(number),
            "unknown_type": self.kind.may_lack_schema,
        }
        return {reason for reason, applies in possible.items() if applies}

    def fields(self, number: int) -> dict[str, str | int | bytes]:
        """Return the message's own fields, with field 4 under the name `value`."""
        began = _START + self.number * 1000 + number
        fields: dict[str, str | int | bytes] = {
            "host": f"soak-{number % 7}",
            "stream": self.number,
            "number": number,
            "value": (self.number * 7919 + number * 104729) % 1_000_003,
            "began": began,
            "ended": began + _THREE_HOURS,
        }
        if self.is_complete(number):
            fields["complete"] = True
        if self.kind is VES and number % 1400 == 700:
            # Some events are large and won't compress, which the journal keeps differently.
            fields["filler"] = random.Random(began).randbytes(600_000)
        return fields

    def times(self, number: int) -> list[int]:
        """Return each `T` that the message may be given. An envelope or an event has only the first."""
        began = _START + self.number * 1000 + number
        return [began * 1000, (began + _THREE_HOURS) * 1000, began] if self.kind is BARE else [began * 1000]
