"""One HTTP/2 connection that mostly receives. It does no I/O.

The library h2 has the streams' states, the headers and all other control frames. DATA frames are cut here instead,
since h2 takes 12 µs for each, and a device may put every leaf in a frame of its own. So h2 is told only when a stream's
data ends, and the windows for what we receive are kept here too.

Only the connection's window ever holds a peer back. Whatever the peer does wrong raises PeerError.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import Event
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hpack import Decoder, HeaderTuple
from hyperframe.frame import GoAwayFrame, WindowUpdateFrame

FIRST_WINDOW = 65_535
"""The protocol lets a peer send this much before it is granted anything."""

MAX_STREAMS = 128
"""A device has one stream for each subscription, at most."""

MAX_HEADER_BYTES = 16 << 10
"""gRPC's own libraries allow the same."""

CONTROL_RATE = 2000
"""A peer may send this many control frames in a second, each 64 bytes counting as one more. Each costs about 20 µs."""

_MAX_PAYLOAD = 16_384  # This is the protocol's default for one frame, and we ask for no other.
_STREAM_WINDOW = 1 << 30
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEADER = struct.Struct(">IBI")  # Its first number has the length in three bytes, and then the type in one.
_HEADERS, _SETTINGS, _PUSH_PROMISE, _GOAWAY, _CONTINUATION = 1, 4, 5, 7, 9
_END_STREAM, _END_HEADERS, _PADDED = 1, 4, 8
_STREAM_ID = 0x7FFF_FFFF
_TLS_RECORDS = (b"\x15", b"\x16")


class PeerError(Exception):
    """The peer has broken the protocol or a limit, and the connection must close. The text says how."""


class StreamData(NamedTuple):
    stream_id: int
    data: bytes


class _H2(H2Connection):
    MAX_CLOSED_STREAMS = 2 * MAX_STREAMS  # It would remember 65,536 for each connection.


class _HeaderDecoder(Decoder):
    """It leaves out `content-length`. h2 would compare that with the DATA frames, which it never sees."""

    def decode(self, data: bytes, raw: bool = False) -> list[HeaderTuple]:
        return [header for header in super().decode(data, raw) if header[0] != b"content-length"]


class Http2:
    def __init__(self, is_client: bool) -> None:
        self.h2 = _H2(H2Configuration(client_side=is_client, validate_inbound_headers=False))
        """Streams are opened, written to and closed through this."""
        self.greeted = False
        """The peer's first frame has come, so it does speak HTTP/2."""
        self.farewell = ""
        """If the peer has announced that it will close the connection, this is the reason that it gave."""
        self.rest = b""
        """This is the start of a frame whose end is yet to come."""
        self.open_streams: dict[int, int] = {}
        """The caller enters, with 0, each stream that it reads. The number is what that has used of its window."""
        self._preface = b"" if is_client else _PREFACE
        self._window = self._granted = FIRST_WINDOW
        self._updates = b""
        self._header_bytes = 0
        self._control_left, self._counted_at = float(CONTROL_RATE), 0.0
        own = {
            SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
            SettingCodes.ENABLE_PUSH: 0,
        }
        self.h2.decoder = _HeaderDecoder()
        self.h2.local_settings = Settings(is_client, own)
        self.h2.initiate_connection()

    def receive(self, data: bytes, now: float) -> Iterator[StreamData | Event]:
        """Give what the bytes hold, in order. A stream's DATA frames come joined, up to the next control frame."""
        buffer, self.rest = self.rest + data, b""
        at = 0 if self.greeted else self._greet(buffer)
        while self.greeted:
            pieces: defaultdict[int, list[bytes]] = defaultdict(list)
            padding: defaultdict[int, int] = defaultdict(int)
            at, control = self._cut(buffer, at, pieces, padding)
            for stream_id, own in pieces.items():
                joined = b"".join(own)
                self._renew(stream_id & _STREAM_ID, len(joined) + padding[stream_id])
                yield StreamData(stream_id & _STREAM_ID, joined)
            if isinstance(control, PeerError):
                raise control
            if not control:
                break
            yield from self._control(control, now)
        self.rest = buffer[at:]

    def grant(self, size: int) -> bool:
        """Once half of the last grant is used, let the peer send up to `size` bytes. Say whether that was done."""
        if self._window > self._granted // 2:
            return False
        self._granted = size
        if size > self._window:
            self._updates += WindowUpdateFrame(0, size - self._window).serialize()
            self._window = size
        return True

    def go_away(self) -> None:
        """Ask the peer to open no more streams. Through h2, this would end those that are open too."""
        self._updates += GoAwayFrame(0, last_stream_id=_STREAM_ID).serialize()

    def outgoing(self) -> bytes:
        updates, self._updates = self._updates, b""
        return self.h2.data_to_send() + updates

    def unfinished(self) -> StreamData | None:
        """If the bytes so far end within the payload of a DATA frame, return what has come of that."""
        if len(self.rest) <= _HEADER.size or not self.greeted:
            return None
        head, _, stream_id = _HEADER.unpack_from(self.rest)
        return None if head & 0xFF else StreamData(stream_id & _STREAM_ID, self.rest[_HEADER.size :])

    def expect_answers(self, count: int) -> None:
        """Allow for more control frames. A peer may answer each DATA frame of ours with a ping and some window."""
        self._control_left += count

    def _greet(self, buffer: bytes) -> int:
        """Check how the connection starts. Return where its first frame begins, or 0 if that is yet to come."""
        start = len(self._preface)
        kind = buffer[start + 3 : start + 4]
        if not self._preface.startswith(buffer[:start]) or kind not in (b"", bytes([_SETTINGS])):
            raise PeerError(
                "it speaks TLS, and `tls` is off" if buffer[:1] in _TLS_RECORDS else "it doesn't speak gRPC"
            )
        if not kind:
            return 0
        self.greeted = True
        self.h2.receive_data(self._preface)
        return start

    def _cut(
        self, buffer: bytes, at: int, pieces: defaultdict[int, list[bytes]], padding: defaultdict[int, int]
    ) -> tuple[int, bytes | PeerError]:
        """Take DATA frames. Return where that ended, and the frame for h2 or the error that ended it, if any did."""
        unpack, size, window = _HEADER.unpack_from, len(buffer), self._window
        control: bytes | PeerError = b""
        while at + 9 <= size:
            head, flags, stream_id = unpack(buffer, at)
            length, start = head >> 8, at + 9
            if length > _MAX_PAYLOAD:
                return at, PeerError(f"an HTTP/2 frame of {length:,} bytes is over the limit of {_MAX_PAYLOAD:,}")
            end = start + length
            if end > size:
                break
            if head & 0xFF:
                control, at = buffer[at:end], end
                break
            at = end
            window -= length
            if window < 0:
                return at, PeerError("it sent more than HTTP/2's flow control allows")
            if flags & _PADDED:
                if not length or buffer[start] >= length:
                    return at, PeerError("an HTTP/2 frame has more padding than bytes")
                padding[stream_id] += 1 + buffer[start]
                start, end = start + 1, end - buffer[start]
            pieces[stream_id].append(buffer[start:end])
            if flags & _END_STREAM:
                control = _HEADER.pack(0, _END_STREAM, stream_id)
                break
        self._window = window
        return at, control

    def _renew(self, stream_id: int, size: int) -> None:
        """Count bytes that a stream has brought, and give them back long before its own window runs out."""
        if stream_id in self.open_streams:
            self.open_streams[stream_id] += size
            if (used := self.open_streams[stream_id]) >= _STREAM_WINDOW // 2:
                self._updates += WindowUpdateFrame(stream_id, used).serialize()
                self.open_streams[stream_id] = 0

    def _control(self, frame: bytes, now: float) -> list[Event]:
        left = self._control_left
        left = max(left, min(CONTROL_RATE, left + (now - self._counted_at) * CONTROL_RATE))
        self._control_left, self._counted_at = left - 1 - len(frame) // 64, now
        if self._control_left < 0:
            raise PeerError(f"it sent over {CONTROL_RATE:,} HTTP/2 control frames in a second")
        kind, flags = frame[3:5]
        if kind in (_HEADERS, _PUSH_PROMISE, _CONTINUATION):
            self._header_bytes += len(frame)
            if self._header_bytes > MAX_HEADER_BYTES:
                raise PeerError(f"a call's headers are over the limit of {MAX_HEADER_BYTES:,} bytes")
            if flags & _END_HEADERS:
                self._header_bytes = 0
        if kind == _GOAWAY:  # h2 would refuse all that follows, although open streams may go on for a long time.
            self.farewell = frame[17:217].decode(errors="replace")
            return []
        if kind > _CONTINUATION:  # Extensions must be ignored, and h2 fails on one of them.
            return []
        try:
            return self.h2.receive_data(frame)
        except ProtocolError as error:
            raise PeerError(f"it broke the rules of HTTP/2: {error}") from None
