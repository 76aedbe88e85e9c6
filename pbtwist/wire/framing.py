"""Cuts a byte stream into frames. Nothing here does I/O.

However the stream is split into reads, the same frames and faults come out, in time linear in its length.
"""

import io
import struct
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

MAX_FRAME = 16 << 20
"""This is twice the largest message seen in use. One frame is held whole in memory several times over."""

MAX_SKIPPED = 4 * MAX_FRAME
"""A longer length is taken for garbage: skipping it would swallow the good messages behind it."""

KEPT_BYTES = 64 << 10
"""This much of a broken frame is kept, for the list of rejects."""


class Fault(NamedTuple):
    reason: str
    detail: str
    data: bytes


class Framer:
    """A Framer holds the reads of one connection until they make whole frames. A subclass knows the format."""

    def __init__(self) -> None:
        self.buffered = 0
        self.broken = False
        """If this is set, the next frame can't be found, and the connection must close."""
        self._chunks: list[bytes] = []
        self._needed = 0
        self._skipping = 0

    def feed(self, data: bytes) -> tuple[list[bytes], list[Fault]]:
        frames: list[bytes] = []
        faults: list[Fault] = []
        if self._skipping:
            data, self._skipping = data[self._skipping :], max(0, self._skipping - len(data))
        if self.broken or not data:
            return frames, faults
        self._chunks.append(data)
        self.buffered += len(data)
        if self.buffered >= self._needed:
            buffer = b"".join(self._chunks)
            used, self._needed = self.split(buffer, frames, faults)
            rest = b"" if self.broken else buffer[used:]
            self._skipping = max(0, used - len(buffer))
            self._chunks, self.buffered = [rest] if rest else [], len(rest)
        return frames, faults

    def split(self, buffer: bytes, frames: list[bytes], faults: list[Fault]) -> tuple[int, int]:
        """Take the whole frames. Return the number of bytes used, and how many are needed from there to go on.

        Using more than the buffer holds skips that much of what follows.
        """
        raise NotImplementedError

    def oversize(self, length: int, data: bytes, framing: str) -> Fault:
        """Report a frame that is over MAX_FRAME. The caller skips it, unless this has set `broken`."""
        detail = f"a frame of {length:,} bytes is over the limit of {MAX_FRAME:,}"
        if length > MAX_SKIPPED:
            self.broken = True
            detail += f"; closed the connection, which may not be using {framing} framing"
        return Fault("oversize", detail, data)

    def abandon(self, reason: str, why: str) -> list[Fault]:
        """End the stream, and report any frame that was under way."""
        data = b"".join(self._chunks)
        self._chunks, self.buffered, self.broken = [], 0, True
        return [Fault(reason, f"{why} after {len(data)} bytes of a frame", data[:KEPT_BYTES])] if data else []


class _FixedPrefix:
    """A length before a frame, as a big-endian number. The end of what has come so far may cut a prefix short."""

    length = staticmethod(int.from_bytes)

    def __init__(self, layout: str) -> None:
        number = struct.Struct(layout)
        self.write, self._width = number.pack, number.size

    def each_in(self, stream: io.BytesIO) -> Iterator[bytes]:
        """Give the stream's prefixes. The caller reads or skips a frame before it asks for the next."""
        return iter(partial(stream.read, self._width), b"")

    def is_whole(self, prefix: bytes) -> bool:
        return len(prefix) == self._width


def write_varint(length: int) -> bytes:
    return bytes([length]) if length < 0x80 else bytes([length & 0x7F | 0x80]) + write_varint(length >> 7)


class _VarintPrefix:
    """A length before a frame, as protobuf's varint. It has the methods of `_FixedPrefix`."""

    write = staticmethod(write_varint)

    def each_in(self, stream: io.BytesIO) -> Iterator[bytes]:
        while prefix := stream.read(1):
            while prefix[-1] >= 0x80 and len(prefix) < 5 and (more := stream.read(1)):
                prefix += more
            yield prefix

    def is_whole(self, prefix: bytes) -> bool:
        return prefix[-1] < 0x80

    def length(self, prefix: bytes) -> int:
        """A prefix that is cut short gives 0, and one that goes on past five bytes more than any frame may have."""
        if prefix[-1] >= 0x80:
            return 1 << 35 if len(prefix) == 5 else 0
        length = 0
        for byte in reversed(prefix):
            length = length << 7 | byte & 0x7F
        return length


PREFIXES: dict[str, _FixedPrefix | _VarintPrefix] = {
    "len32": _FixedPrefix(">I"),
    "len16": _FixedPrefix(">H"),
    "varint": _VarintPrefix(),
}


class LengthFramer(Framer):
    """This reads streams in which each frame follows its length."""

    def __init__(self, framing: str) -> None:
        super().__init__()
        self._framing, self._prefix = framing, PREFIXES[framing]

    def split(self, buffer: bytes, frames: list[bytes], faults: list[Fault]) -> tuple[int, int]:
        """Only the last frame can be unfinished, so the loop does no sums, which would take as long as all the rest."""
        stream = io.BytesIO(buffer)
        read, length_of = stream.read, self._prefix.length
        for prefix in self._prefix.each_in(stream):
            if (length := length_of(prefix)) <= MAX_FRAME:
                frames.append(read(length))
                continue
            at = stream.tell() - len(prefix)
            faults.append(self.oversize(length, buffer[at : at + KEPT_BYTES], self._framing))
            if self.broken or stream.seek(stream.tell() + length) >= len(buffer):
                return stream.tell(), 0
        if (is_whole := self._prefix.is_whole(prefix)) and len(frames[-1]) == length:
            return len(buffer), 0
        return len(buffer) - len(frames.pop()) - len(prefix), len(prefix) + length * is_whole
