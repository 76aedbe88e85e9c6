"""Numbered messages, over TCP, UDP and VES. Each stream has its own number, and its messages count from 0."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pbtwist import ves
from pbtwist.journal.journal import Batch
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import build_pool, compile_protos, message_class
from testbed.collector import len32

SCHEMA = """syntax = "proto3";
message Numbered { uint32 stream = 1; uint32 number = 2; string host = 3; repeated Part parts = 4;
  bytes filler = 5; }
message Part { uint32 stream = 1; uint32 number = 2; }
"""
PARTS = 2
DOMAIN = "soak"
BAD_EVERY = 97
"""Every so many of a statistics stream are malformed, and must be rejected."""

Id = tuple[int, int]


@dataclass
class Stream:
    number: int
    way: str  # "tcp", "udp" or "ves"
    life: int  # how often the collector had been started when it began
    sent: int = 0
    whole: bool = False  # the collector has accepted all that was sent

    def is_bad(self, number: int) -> bool:
        return self.way != "ves" and number % BAD_EVERY == BAD_EVERY - 1

    def good(self, count: int) -> set[int]:
        return {number for number in range(count) if not self.is_bad(number)}


class Traffic:
    def __init__(self, schema: Path) -> None:
        schema.write_text(SCHEMA)
        files = compile_protos([schema])
        self._files = files.SerializeToString()
        self._type: Any = message_class(build_pool(files.file), "Numbered")

    def send(self, stream: Stream, port: int, bursts: int, cut: bool) -> None:
        """A burst of 40 each 10 ms, until done or the collector goes. With `cut`, end in the middle of a frame."""
        kind = socket.SOCK_DGRAM if stream.way == "udp" else socket.SOCK_STREAM
        with socket.socket(type=kind) as sock, suppress(ConnectionError):
            sock.settimeout(120)
            sock.connect(("127.0.0.1", port))
            for _ in range(bursts):
                frames = [self._frame(stream, number) for number in range(stream.sent, stream.sent + 40)]
                stream.sent += len(frames)
                for data in frames if stream.way == "udp" else [b"".join(frames)]:
                    sock.sendall(data)
                time.sleep(0.01)
            if cut and stream.way != "udp":
                sock.sendall(self._frame(stream, stream.sent)[:-3])

    def ids(self, batch: Batch) -> set[Id]:
        """Of the good messages of a journal's batch."""
        if batch.kind == "envelope":
            payloads = [Envelope.FromString(data).message_data for data in batch.frames["data"].to_pylist()]
            return {self._id(payload) for payload in payloads if payload != b"\xff"}
        return set(map(self.event_id, batch.frames["data"].to_pylist()))

    def event_id(self, event: bytes) -> Id:
        return self._id(ves.VesEvent.FromString(event).eventFields)

    def _id(self, payload: bytes) -> Id:
        message = self._type.FromString(payload)
        return message.stream, message.number

    def _frame(self, stream: Stream, number: int) -> bytes:
        id = {"stream": stream.number, "number": number}
        # Some events are large and won't compress, which the journal keeps differently.
        filler = os.urandom(600_000) if stream.way == "ves" and number % 2000 == 1000 else b""
        payload = self._type(**id, host=f"host{number % 7}", parts=[id] * PARTS, filler=filler).SerializeToString()
        if stream.way == "ves":
            return ves.frame(ves.event(DOMAIN, "source", payload, eventId="id"))
        data = b"\xff" if stream.is_bad(number) else payload
        envelope = Envelope(proto_files=self._files, type_name=b"Numbered", message_data=data).SerializeToString()
        return envelope if stream.way == "udp" else len32([envelope])
