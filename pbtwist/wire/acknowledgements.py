"""The exchange by which a sender on TCP learns what the collector has synced. Nothing here does I/O.

    sender:     REQUEST, its id, the count of its frames that were acknowledged so far
    collector:  GREETING, a count
    sender:     its frames from that count on, each after its length in four bytes
    collector:  a higher count, whenever more of them are synced

A count is eight big-endian bytes, and says how many of the sender's frames are safe, over all its connections. So
frames carry no numbers, and those that the collector has are never sent again. docs/protocol.md says it at more length.
"""

import struct
from typing import NamedTuple

REQUEST = b"\xff\xff\xff\xff\xffpb1"
"""No ordinary stream starts like this. As len32 or varint it is a length of 4 GB or more, it is not Cisco's header, and
as len16 it starts a message with the wire type 7, which protobuf lacks."""

GREETING = b"pbtwist1"

FRAMING = "len32"
"""The request settles the framing, so a sender can't be wrong about it and have garbage acknowledged."""

ID_SIZE = 16
COUNT = struct.Struct(">Q")

_REQUEST = struct.Struct(f">{len(REQUEST)}s{ID_SIZE}sQ")
_MAX_COUNT = 1 << 63


class BrokenExchange(Exception):
    """The peer has not kept to the exchange. The text says how."""


class Request(NamedTuple):
    sender: bytes
    acknowledged: int

    def to_bytes(self) -> bytes:
        return _REQUEST.pack(REQUEST, *self)


def may_become_request(start: bytes) -> bool:
    """Tell whether a stream that has brought only these bytes could yet turn out to start with a request."""
    return len(start) < _REQUEST.size and REQUEST.startswith(start[: len(REQUEST)])


def read_request(start: bytes) -> Request | None:
    """Return the request that a stream starts with, if it does. `may_become_request` must have said no."""
    if not start.startswith(REQUEST):
        return None
    if len(start) > _REQUEST.size:
        raise BrokenExchange("it sent frames before its request was answered")
    request = Request(*_REQUEST.unpack(start)[1:])
    if request.acknowledged >= _MAX_COUNT:
        raise BrokenExchange(f"its request has the count {request.acknowledged}")
    return request


class CountReader:
    """This reads what a collector says on one connection, however that is split into reads."""

    def __init__(self) -> None:
        self._greeting = GREETING
        self._rest = b""

    def feed(self, data: bytes) -> int | None:
        """Return the newest count that these bytes complete, if they complete any."""
        if not self._greeting.startswith(data[: len(self._greeting)]):
            raise BrokenExchange("what answers there is not a collector's listener")
        data, self._greeting = self._rest + data[len(self._greeting) :], self._greeting[len(data) :]
        end = len(data) - len(data) % COUNT.size
        self._rest = data[end:]
        return COUNT.unpack_from(data, end - COUNT.size)[0] if end else None
