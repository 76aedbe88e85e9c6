"""A dial-out client that costs almost nothing, so that a benchmark measures the collector. It cuts its own frames."""

import socket
import struct
import zlib
from collections.abc import Iterable

from hpack import Encoder

from pbtwist.wire.grpc_messages import prefixed

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, END_HEADERS, PADDED = 1, 4, 8
_HEADER = struct.Struct(">IBI")
_MAX_PAYLOAD = 16_384


def frame(kind: int, payload: bytes = b"", flags: int = 0, stream_id: int = 0) -> bytes:
    return _HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def request(path: str, stream_id: int = 1, **metadata: str) -> bytes:
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "collector", "te": "trailers"}
    headers |= {"content-type": "application/grpc"} | {name.replace("_", "-"): text for name, text in metadata.items()}
    return frame(HEADERS, Encoder().encode(headers), END_HEADERS, stream_id)


def gzip_bomb(mebibytes: int) -> bytes:
    """The start of a gzip file of so many zeros. After a full flush, a block can be repeated as it is."""
    maker = zlib.compressobj(9, wbits=31)
    first, block = (maker.compress(bytes(1 << 20)) + maker.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + block * (mebibytes - 1)


GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS)

Write = tuple[bytes, int]
"""Some DATA frames, and how much of the window they use."""


def writes(messages: Iterable[bytes], size: int = 0) -> list[Write]:
    """Put each message in frames of its own, as devices do, and join those into writes of about `size` bytes."""
    made, frames, cost = [], [], 0
    for data in map(prefixed, messages):
        for at in range(0, len(data), _MAX_PAYLOAD):
            piece = data[at : at + _MAX_PAYLOAD]
            frames.append(frame(DATA, piece, stream_id=1))
            cost += len(piece)
            is_last = at + _MAX_PAYLOAD >= len(data)
            if (is_last and cost >= size) or cost >= _MAX_PAYLOAD:  # A write must fit in half of the first window.
                made.append((b"".join(frames), cost))
                frames, cost = [], 0
    return made + [(b"".join(frames), cost)] * bool(frames)


class GrpcSender:
    """One call, of less than 1 GiB, on a connected socket. It obeys the connection's window."""

    def __init__(self, sock: socket.socket, path: str, **metadata: str) -> None:
        self.sock, self.window = sock, 65_535
        self.has_ended = False
        self._unread = b""
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.sendall(GREETING + request(path, **metadata))

    def send(self, writes: Iterable[Write]) -> None:
        for data, cost in writes:
            while cost > self.window:
                self.read()
            self.window -= cost
            self.sock.sendall(data)

    def end(self) -> None:
        """End the call, and wait for the collector to end it too, which it does once it has read everything."""
        self.sock.sendall(frame(DATA, b"", END_STREAM, 1))
        while not self.has_ended:
            self.read()

    def read(self) -> None:
        if not (data := self.sock.recv(1 << 16)):
            raise ConnectionResetError("the collector has closed the connection")
        buffer, at = self._unread + data, 0
        while at + _HEADER.size <= len(buffer):
            head, flags, stream_id = _HEADER.unpack_from(buffer, at)
            kind, end = head & 0xFF, at + _HEADER.size + (head >> 8)
            if end > len(buffer):
                break
            if kind == WINDOW_UPDATE and not stream_id:
                self.window += int.from_bytes(buffer[end - 4 : end])
            self.has_ended |= kind == HEADERS and bool(flags & END_STREAM)
            at = end
        self._unread = buffer[at:]
