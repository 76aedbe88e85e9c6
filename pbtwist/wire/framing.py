"""Cuts a byte stream into frames. Nothing here does I/O.

However the stream is split into reads, the same frames and faults come out, in time linear in its length.
"""

import struct
from collections.abc import Callable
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


class _Prefix(NamedTuple):
    """`read` returns a length alone in a tuple, and raises if the buffer ends first. A varint has no fixed `width`."""

    read: Callable[[bytes, int], tuple[int]]
    write: Callable[[int], bytes]
    width: int = 0


def _fixed(layout: str) -> _Prefix:
    number = struct.Struct(layout)
    return _Prefix(number.unpack_from, number.pack, number.size)


def _read_varint(buffer: bytes, at: int) -> tuple[int]:
    length = 0
    for place in range(5):
        byte = buffer[at + place]
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return (length,)
    return (1 << 35,)


def _varint_width(buffer: bytes, at: int) -> int:
    width = 1
    while width < 5 and buffer[at + width - 1] >= 0x80:
        width += 1
    return width


def varint_frame(buffer: bytes, at: int) -> tuple[int, int]:
    """Return where the bytes start and end whose length is the varint at `at`. It raises IndexError if that is cut."""
    start = at + _varint_width(buffer, at)
    return start, start + _read_varint(buffer, at)[0]


def _write_varint(length: int) -> bytes:
    return bytes([length]) if length < 0x80 else bytes([length & 0x7F | 0x80]) + _write_varint(length >> 7)


PREFIXES = {"len32": _fixed(">I"), "len16": _fixed(">H"), "varint": _Prefix(_read_varint, _write_varint)}


class LengthFramer(Framer):
    """This reads streams in which each frame follows its length."""

    def __init__(self, framing: str) -> None:
        super().__init__()
        self._framing = framing
        self._read, _, self._width = PREFIXES[framing]

    def split(self, buffer: bytes, frames: list[bytes], faults: list[Fault]) -> tuple[int, int]:
        read, width, append, size, at = self._read, self._width, frames.append, len(buffer), 0
        try:
            while True:
                (length,) = read(buffer, at)
                start = at + (width or _varint_width(buffer, at))
                end = start + length
                if length > MAX_FRAME:
                    faults.append(self.oversize(length, buffer[at : at + KEPT_BYTES], self._framing))
                    if self.broken:
                        return at, 0
                elif end > size:
                    return at, end - at
                else:
                    append(buffer[start:end])
                at = end
        except (struct.error, IndexError):
            return at, 0
