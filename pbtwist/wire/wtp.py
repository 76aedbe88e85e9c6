"""Reads and writes VES's Wire Transfer Protocol, in which each event follows a 12-byte header. It does no I/O."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

from pbtwist.wire.framing import KEPT_BYTES, Fault, Framer

MARKER = 0xAA
MAJOR_VERSION = 1
PROTOBUF = 1
_SMALL = 1024  # A copy of so many bytes costs no more than a view of them.

HEADER = struct.Struct(">BB4xHI")
"""A header has a marker, a major version, a payload type and a length. Its other four bytes don't matter."""


def frame(payload: bytes) -> bytes:
    return HEADER.pack(MARKER, MAJOR_VERSION, PROTOBUF, len(payload)) + payload


def split_capture(data: bytes) -> Iterator[bytes]:
    """Cut a recorded stream into frames, as far as its lengths can be followed. Every byte is kept."""
    at = 0
    while at < len(data):
        length = HEADER.unpack_from(data, at)[-1] if at + HEADER.size <= len(data) else 0
        yield data[at : (at := at + HEADER.size + length)]


class WtpFramer(Framer):
    """Faults bear HV-VES's names. An `invalid` frame is skipped; the others end the stream.

    Copying is much of a large event's cost, so its frame is a memoryview of the read that brought it.
    """

    def __init__(self, max_payload: Callable[[], int]) -> None:
        super().__init__()
        self._max_payload = max_payload

    def feed(self, data: bytes) -> tuple[list[bytes], list[Fault]]:
        """Finish a frame that is under way by itself, so that the whole read need not be joined to it."""
        if not 0 < (at := self._needed - self.buffered) < len(data) or self.broken:
            return super().feed(data)
        frames, faults = super().feed(data[:at])
        if not self.broken:
            super().feed(data[self.split(data, frames, faults, at)[0] :])  # No whole frame is left in that.
        return frames, faults

    def split(self, buffer: bytes, frames: list[bytes], faults: list[Fault], at: int = 0) -> tuple[int, int]:
        unpack, append, limit = HEADER.unpack_from, frames.append, self._max_payload()
        size, header = len(buffer), HEADER.size
        view: Any = memoryview(buffer)
        while at < size:
            if buffer[at] != MARKER:
                detail = f"a frame starts with 0x{buffer[at]:02X}, not 0xAA"
                return self._break(faults, "invalid_marker", detail, buffer[at:])
            start = at + header
            if start > size:
                break
            _, major, kind, length = unpack(buffer, at)
            if length > limit:
                detail = f"a payload of {length:,} bytes is over the limit of {limit:,}"
                return self._break(faults, "too_big_payload", detail, buffer[at:])
            end = start + length
            if end > size:
                return at, end - at
            if major == MAJOR_VERSION and kind == PROTOBUF and length:
                append((view if length > _SMALL else buffer)[start:end])
            else:
                faults.append(Fault("invalid", _why_invalid(major, kind), buffer[at:end]))
            at = end
        return at, 0

    def _break(self, faults: list[Fault], reason: str, detail: str, rest: bytes) -> tuple[int, int]:
        self.broken = True
        faults.append(Fault(reason, f"{detail}; closed the connection", rest[:KEPT_BYTES]))
        return 0, 0


def _why_invalid(major: int, kind: int) -> str:
    if major != MAJOR_VERSION:
        return f"the frame's major version is {major}, not {MAJOR_VERSION}"
    return "the payload is empty" if kind == PROTOBUF else f"the payload type is {kind}, not {PROTOBUF} (protobuf)"
