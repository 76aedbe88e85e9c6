"""The messages of one gRPC call: each follows a byte that says whether it is compressed, and then its length."""

import struct
import zlib

from pbtwist.wire.framing import KEPT_BYTES, MAX_FRAME, Fault, Framer

ENCODINGS = (b"identity", b"gzip", b"deflate")

_PREFIX = struct.Struct(">BI")
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS  # With this, zlib tells the two apart by their first bytes.


class Compressed(bytes):
    """A message that is still as it was sent."""


def prefixed(message: bytes) -> bytes:
    return _PREFIX.pack(False, len(message)) + message


class GrpcFramer(Framer):
    compresses = False
    """Some message so far has been Compressed."""

    def split(self, buffer: bytes, frames: list[bytes], faults: list[Fault]) -> tuple[int, int]:
        unpack, append, size, at = _PREFIX.unpack_from, frames.append, len(buffer), 0
        while (start := at + 5) <= size:
            flag, length = unpack(buffer, at)
            end = start + length
            if flag > 1:
                self.broken = True
                detail = f"a gRPC message starts with 0x{flag:02X}, not 0 or 1; closed the connection"
                faults.append(Fault("malformed", detail, buffer[at : at + KEPT_BYTES]))
                break
            if length > MAX_FRAME:
                faults.append(self.oversize(length, buffer[at : at + KEPT_BYTES], "gRPC's"))
                if self.broken:
                    break
            elif end > size:
                return at, end - at
            elif flag:
                self.compresses = True
                append(Compressed(buffer[start:end]))
            else:
                append(buffer[start:end])
            at = end
        return at, 0


def expand(message: Compressed) -> bytes | Fault:
    """Undo the compression. No more than MAX_FRAME is ever made, whatever the message would expand to."""
    stream = zlib.decompressobj(_GZIP_OR_DEFLATE)
    try:
        plain = stream.decompress(message, MAX_FRAME + 1)
    except zlib.error:
        plain = b""
    if len(plain) > MAX_FRAME:
        detail = f"a compressed message of {len(message):,} bytes expands to over the limit of {MAX_FRAME:,}"
        return Fault("oversize", detail, message[:KEPT_BYTES])
    if not stream.eof or stream.unused_data:
        detail = "a compressed message is damaged, or is neither gzip nor deflate; have the sender use gzip"
        return Fault("malformed", detail, message[:KEPT_BYTES])
    return plain
