"""Reads the headers that Cisco's routers put before a message on TCP and UDP. It does no I/O.

IOS XR has 12 bytes on both: a type, an encoding, a version and flags, of two bytes each, and then the payload's length.
NX-OS has 6 bytes, on UDP alone: a version, an encoding, the length in two bytes, and two that are reserved.
A payload in JSON is passed on like any other, and it is the dialect that says what to change.
"""

import struct

from pbtwist.wire.framing import KEPT_BYTES, MAX_FRAME, Fault, Framer

_XR = struct.Struct(">HHHHI")
_DATA, _HEARTBEAT = 1, 2
_GPB = 1
_VERSION = 1

_NX_OS = struct.Struct(">BxH2x")

_HINT = 'if the sender is no Cisco router, name its `framing`, such as "len32"'


def xr_frame(message: bytes) -> bytes:
    return _XR.pack(_DATA, _GPB, _VERSION, 0, len(message)) + message


class XrFramer(Framer):
    def split(self, buffer: bytes, frames: list[bytes], faults: list[Fault]) -> tuple[int, int]:
        at = 0
        while at + _XR.size <= len(buffer):
            kind, _, version, flags, length = _XR.unpack_from(buffer, at)
            start = at + _XR.size
            if kind not in (_DATA, _HEARTBEAT) or version != _VERSION:
                self.broken = True
                detail = f"a frame lacks IOS XR's header; closed the connection. For gRPC, set `grpc`; {_HINT}"
                faults.append(Fault("malformed", detail, buffer[at : at + KEPT_BYTES]))
            elif length > MAX_FRAME:
                faults.append(self.oversize(length, buffer[at : at + KEPT_BYTES], "cisco"))
            elif start + length > len(buffer):
                return at, _XR.size + length
            elif flags:
                faults.append(_flagged(flags, buffer[at : start + length]))
            elif kind == _DATA:
                frames.append(buffer[start : start + length])
            if self.broken:
                break
            at = start + length
        return at, 0


def open_datagram(datagram: bytes) -> bytes | Fault | None:
    """Return the message in a datagram from either system, or None if it is a heartbeat.

    The first byte tells them apart: it is the upper half of XR's type, which is 0, or NX-OS's version, which is 1.
    """
    kind, flags = _DATA, 0
    if len(datagram) >= _NX_OS.size and datagram[0] == _VERSION:
        start, (version, length) = _NX_OS.size, _NX_OS.unpack_from(datagram)
    elif len(datagram) >= _XR.size:
        start, (kind, _, version, flags, length) = _XR.size, _XR.unpack_from(datagram)
    else:
        start = version = length = 0
    if kind not in (_DATA, _HEARTBEAT) or version != _VERSION:
        return Fault("malformed", f"a datagram has the header of neither IOS XR nor NX-OS; {_HINT}", datagram)
    if length != (held := len(datagram) - start):
        detail = f"a datagram holds {held:,} bytes, and its header announces {length:,}"
        return Fault("truncated" if held < length else "malformed", detail, datagram)
    if flags:
        return _flagged(flags, datagram)
    return datagram[start:] if kind == _DATA else None


def _flagged(flags: int, frame: bytes) -> Fault:
    detail = f"IOS XR's header has the flags {flags:#x}, which may mean compression; turn that off, or use gRPC"
    return Fault("malformed", detail, frame[:KEPT_BYTES])
