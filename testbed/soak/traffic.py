"""Sending the streams, and telling which message a frame is."""

import re
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pbtwist import ves
from pbtwist.client import Sender
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import build_pool, compile_protos, message_class
from testbed.collector import len32
from testbed.soak.streams import DOMAIN, QUEUED_LARGE, Id, Stream

_SENT_SCHEMAS = ("numbered.proto", "neighbour.proto", "late.proto", "large.proto")
_FIRST_FIELDS = re.compile(rb"\x0a\x06soak-\d\x15(.{4})\x1d(.{4})", re.DOTALL)


def identify(frame: bytes) -> Id | None:
    """Find the fields with which every payload starts. This works in any wrapping, and if the rest is malformed."""
    found = _FIRST_FIELDS.search(frame)
    return struct.unpack("<II", found[1] + found[2]) if found else None


class Traffic:
    def __init__(self, schemas: Path) -> None:
        sets = {name: compile_protos([schemas / name]) for name in _SENT_SCHEMAS}
        self._schemas = {name: files.SerializeToString() for name, files in sets.items()}
        self._type: Any = message_class(build_pool(sets["numbered.proto"].file), "Numbered")
        self._large_type: Any = message_class(build_pool(sets["large.proto"].file), "Large")

    def queue(self, stream: Stream, sender: Sender, bursts: int) -> None:
        """Give a Sender a burst each 10 ms, whatever becomes of the collector."""
        kind = self._large_type if stream.kind is QUEUED_LARGE else self._type
        for _ in range(bursts):
            for number in range(stream.sent, stream.sent + stream.kind.burst):
                sender.send(kind.FromString(self._payload(stream, number)), stream.times(number)[0])
                stream.sent += 1
            time.sleep(0.01)

    def send(self, stream: Stream, port: int, bursts: int) -> None:
        """Send a burst each 10 ms, until all are sent or the collector goes."""
        udp = stream.kind.listener == "udp"
        with socket.socket(type=socket.SOCK_DGRAM if udp else socket.SOCK_STREAM) as sock, suppress(ConnectionError):
            sock.settimeout(120)
            sock.connect(("127.0.0.1", port))
            for _ in range(bursts):
                frames = [self._frame(stream, stream.sent + offset) for offset in range(stream.kind.burst)]
                stream.sent += len(frames)
                for data in frames if udp else [b"".join(frames)]:
                    sock.sendall(data)
                time.sleep(0.01)
            if stream.cut:
                sock.sendall(self._frame(stream, stream.sent)[:-3])

    def message(self, stream: Stream, number: int) -> bytes:
        """Return the bytes inside the framing, which are what rejects and Kafka keep. They are the same each time."""
        kind, payload, when = stream.kind, self._payload(stream, number), stream.times(number)[0]
        if kind.listener == "bare":
            return payload
        if kind.listener == "ves":
            return ves.event(DOMAIN, "source", payload, eventId="id", lastEpochMicrosec=when).SerializeToString()
        return Envelope(
            timestamp=when,
            proto_files=self._schemas[kind.schema] if kind.schema else None,
            type_name=kind.types[0].encode(),
            message_data=payload,
            schema_id=stream.programs[number % len(stream.programs)] if stream.programs else None,
        ).SerializeToString()

    def _payload(self, stream: Stream, number: int) -> bytes:
        """Half of the parts have the place 1, and half the place 2. Protobuf merges messages that are joined."""
        pair = self._type(parts=[{"stream": stream.number, "number": number, "place": place} for place in (1, 2)])
        parts = pair.SerializeToString() * (stream.kind.parts // 2)
        return self._type(**stream.fields(number)).SerializeToString() + parts + b"\xff" * stream.is_bad(number)

    def _frame(self, stream: Stream, number: int) -> bytes:
        message = self.message(stream, number)
        if stream.kind.listener == "udp":
            return message
        return ves.frame(message) if stream.kind.listener == "ves" else len32([message])
