"""Carries messages between the collector and a child. Each has a kind, plain values, and perhaps Arrow batches."""

import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

PIECE_BYTES = 1 << 20
"""Rows travel in pieces of about this size."""
_SIZES = struct.Struct("=QQ")


class Message(NamedTuple):
    kind: str
    values: list[Any]
    rows: pa.Table | None


class TooLong(Exception):
    """A message is longer than the receiver allows."""


class _Buffers(list[bytes | pa.Buffer]):
    """Arrow takes this for a file, and so hands over its buffers without a copy."""

    closed = False
    write = list.append


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * PIECE_BYTES)
        self._reader, self._writer = end.makefile("rb", 1 << 16), end.makefile("wb", 1 << 16)
        end.close()  # The two files keep it open.

    def put(
        self, kind: str, *values: object, schema: pa.Schema | None = None, batches: Sequence[pa.RecordBatch] = ()
    ) -> None:
        """Add a message, which may wait until `flush`. Batches need their schema."""
        head, body = msgspec.msgpack.encode((kind, values)), _Buffers()
        if schema is not None:
            with pa.ipc.new_stream(body, schema) as stream:
                for batch in batches:
                    stream.write_batch(batch)
        self._writer.writelines([_SIZES.pack(len(head), sum(map(len, body))), head, *body])

    def flush(self) -> None:
        self._writer.flush()

    def receive(self, most: float = float("inf")) -> Message:
        """Send what waits, and return the next message. Raise EOFError if the other side has gone."""
        self.flush()
        head, body = _SIZES.unpack(self._read(_SIZES.size))
        if head + body > most:
            raise TooLong
        kind, values = msgspec.msgpack.decode(self._read(head))
        return Message(kind, values, pa.ipc.open_stream(self._read(body)).read_all() if body else None)

    def close(self) -> None:
        self._reader.close()
        with suppress(OSError):  # Nobody will read what still waits.
            self._writer.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise EOFError
        return data
