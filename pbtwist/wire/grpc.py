"""Both ends of a gRPC connection on which the peer streams telemetry to us. Nothing here does I/O.

The caller gives `receive` each read, then calls `take` for the frames, `grant` if it has room for more, and writes
what `outgoing` returns. Without `grant` the peer soon has to wait, while its pings are still answered.

A compressed message may expand a thousandfold. So it waits as it came, with all that follows it, until `take` is
allowed to expand it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError
from h2 import events
from hpack import NeverIndexedHeaderTuple

from pbtwist.wire.dialout import SERVICES, DialoutService
from pbtwist.wire.framing import KEPT_BYTES, MAX_FRAME, Fault
from pbtwist.wire.grpc_messages import ENCODINGS, Compressed, GrpcFramer, expand, prefixed
from pbtwist.wire.http2 import Http2, PeerError, StreamData
from pbtwist.wire.vendors import GnmiStream, SubscribeResponse

STATUSES = (
    *("ok", "cancelled", "unknown", "invalid_argument", "deadline_exceeded", "not_found", "already_exists"),
    *("permission_denied", "resource_exhausted", "failed_precondition", "aborted", "out_of_range", "unimplemented"),
    *("internal", "unavailable", "data_loss", "unauthenticated"),
)
"""These are the names of gRPC's status codes, by number."""

_STATUS_OF = {str(code): name for code, name in enumerate(STATUSES)}
_CONTENT = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b",".join(ENCODINGS))]
_EMPTY = prefixed(b"")
_MAX_UNSENT = 4096  # Past this, a device that doesn't read its answers gets no more of them.
_ARRIVAL_BYTES = 256  # This is about what an entry of the queue takes in memory.
_EXPANSION_BYTES = 4096  # To start on a compressed message takes as long as to make this many bytes.
_MAX_SYNC = 4096  # A longer response is taken for values, and isn't parsed here.
_CALL_BYTES, _FREE_CALLS = 4096, 16  # Past a few, calls count as memory that the peer makes us hold.


@dataclass(eq=False)
class Call:
    stream_id: int
    service: DialoutService
    metadata: bytes = b""  # It goes into the journal with each frame.
    framer: GrpcFramer = field(default_factory=GrpcFramer)
    unsent: bytes = b""

    def __post_init__(self) -> None:
        self.unwrapper = self.service.unwrapper()


class Delivery(NamedTuple):
    call: Call
    frames: list[bytes]
    faults: list[Fault]


class _Arrival(NamedTuple):
    call: Call
    messages: list[bytes]  # A Compressed one is alone here.
    faults: list[Fault]
    held: int = 0
    is_last: bool = False


class GrpcEnd:
    def __init__(self, is_client: bool) -> None:
        self.http = Http2(is_client)
        self.error: str | None = None
        """If this is set, the peer has done something wrong, and the connection must close."""
        self.data_bytes = 0
        """This many bytes of messages have come."""
        self.waiting: deque[_Arrival] = deque()
        self._calls: dict[int, Call] = {}  # We may still write to these.
        self._held = 0
        self._is_abandoned = False

    @property
    def buffered(self) -> int:
        """This many bytes have been received, and not yet taken."""
        return self._held + len(self.http.rest) + _CALL_BYTES * max(0, len(self._calls) - _FREE_CALLS)

    def receive(self, data: bytes, now: float) -> None:
        try:
            for event in () if self.error or self._is_abandoned else self.http.receive(data, now):
                if isinstance(event, StreamData):
                    self._on_data(*event)
                elif isinstance(event, events.StreamEnded):
                    self._end(event.stream_id, "the call ended")
                elif isinstance(event, events.StreamReset):
                    self._end(event.stream_id, "the call was reset")
                    self._calls.pop(event.stream_id, None)
                elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
                    for call in [call for call in self._calls.values() if call.unsent]:
                        self._send(call, b"")
                if not isinstance(event, StreamData):
                    self._on_event(event)
        except PeerError as error:
            self.error = str(error)

    def take(self, allowance: int) -> Iterator[Delivery]:
        """Give what has arrived, in order. It stops at a compressed message once `allowance` bytes have been made."""
        while self.waiting:
            call, messages, faults, held, is_last = self.waiting[0]
            if messages and isinstance(messages[0], Compressed):
                if allowance <= 0:
                    return
                plain = expand(messages[0])
                messages, faults = ([], [plain]) if isinstance(plain, Fault) else ([plain], faults)
                allowance -= MAX_FRAME if isinstance(plain, Fault) else len(plain) + _EXPANSION_BYTES
            self.waiting.popleft()
            before = call.unwrapper.buffered
            frames = call.unwrapper.unwrap(messages, faults)
            if is_last:
                faults += call.unwrapper.abandon("truncated", "the call ended")
            self._held += call.unwrapper.buffered - before - held
            if call.stream_id in self._calls:
                self._on_taken(call, messages, is_last)
            if frames or faults:
                yield Delivery(call, frames, faults)

    def abandon(self, reason: str, why: str) -> Iterator[Delivery]:
        """End the connection, and report all that was under way. Whatever needs no expanding must have been taken."""
        calls = {*self._calls.values(), *(arrival.call for arrival in self.waiting)}
        for call, messages, faults, _, _ in self.waiting:
            detail = f"{why} while a message was waiting for room to be expanded"
            yield Delivery(call, [], faults + [Fault(reason, detail, each[:KEPT_BYTES]) for each in messages])
        unfinished = self.http.unfinished()
        for call in sorted(calls, key=lambda call: call.stream_id):
            faults = []
            if unfinished and unfinished.stream_id == call.stream_id and not call.framer.buffered:
                faults.append(Fault(reason, f"{why} within an HTTP/2 frame", unfinished.data))
            faults += call.framer.abandon(reason, why) + call.unwrapper.abandon(reason, why)
            if faults:
                yield Delivery(call, [], faults)
        self.waiting.clear()
        self._calls.clear()
        self.http.rest, self._held, self._is_abandoned = b"", 0, True

    def _on_event(self, event: events.Event) -> None:
        raise NotImplementedError

    def _on_taken(self, call: Call, messages: list[bytes], is_last: bool) -> None:
        raise NotImplementedError

    def _open(self, call: Call) -> None:
        self._calls[call.stream_id] = call
        self.http.open_streams[call.stream_id] = 0

    def _on_data(self, stream_id: int, data: bytes) -> None:
        if stream_id not in self.http.open_streams:  # We have refused the call, and the peer doesn't know yet.
            return
        call = self._calls[stream_id]
        self.data_bytes += len(data)
        before = call.framer.buffered
        messages, faults = call.framer.feed(data)
        self._held += call.framer.buffered - before
        if call.framer.compresses:
            for message in messages:
                self._queue(call, [message], [], len(message))
            messages = []
        if messages or faults:
            self._queue(call, messages, faults, before + len(data) - call.framer.buffered)
        if call.framer.broken:
            raise PeerError(faults[-1].detail)

    def _end(self, stream_id: int, why: str) -> None:
        if self.http.open_streams.pop(stream_id, None) is not None:
            call = self._calls[stream_id]
            self._held -= call.framer.buffered
            self._queue(call, [], call.framer.abandon("truncated", why), 0, is_last=True)

    def _queue(self, call: Call, messages: list[bytes], faults: list[Fault], size: int, is_last: bool = False) -> None:
        self.waiting.append(_Arrival(call, messages, faults, size + _ARRIVAL_BYTES, is_last))
        self._held += size + _ARRIVAL_BYTES

    def _send(self, call: Call, data: bytes) -> None:
        """Send as much as the peer's windows let through, and keep the rest."""
        h2 = self.http.h2
        call.unsent += data
        while call.unsent and (window := h2.local_flow_control_window(call.stream_id)) > 0:
            room = min(window, h2.max_outbound_frame_size)
            h2.send_data(call.stream_id, call.unsent[:room])
            call.unsent = call.unsent[room:]
            self.http.expect_answers(3)


class GrpcServer(GrpcEnd):
    """It serves the vendors' dial-out services."""

    def __init__(self) -> None:
        super().__init__(is_client=False)
        self.refusals: list[str] = []
        """Each says why a call was refused. The caller empties the list."""
        self.unconfirmed: list[Call] = []
        """The peer has ended these calls, and all their messages have been taken. The caller empties the list."""

    def confirm(self, call: Call) -> None:
        """End a call with the status OK, unless it has been reset. The peer may then forget what it has sent."""
        if self._calls.pop(call.stream_id, None) and not self.error:
            if call.service.answers == "the end":
                self._send(call, _EMPTY)
            self.http.h2.send_headers(call.stream_id, [(b"grpc-status", b"0")], end_stream=True)

    def _on_event(self, event: events.Event) -> None:
        if not isinstance(event, events.RequestReceived):
            return
        headers, h2 = _as_text(event.headers), self.http.h2
        path, encoding = headers.get(":path", ""), headers.get("grpc-encoding", "identity")
        if path in SERVICES and encoding.encode() in ENCODINGS:
            target = headers.get("system-name", "")[:255] if SERVICES[path].format == "gnmi" else ""
            self._open(Call(event.stream_id, SERVICES[path], GnmiStream(target).to_metadata() if target else b""))
            h2.send_headers(event.stream_id, [(b":status", b"200"), *_CONTENT])
            return
        why = f"there is no dial-out service at {path[:200]}"
        if path in SERVICES:
            why = f"messages can't be compressed with {encoding[:200]}; use gzip"
        self.refusals.append(why)
        status = [(b"grpc-status", b"%d" % STATUSES.index("unimplemented")), (b"grpc-message", quote(why).encode())]
        h2.send_headers(event.stream_id, [(b":status", b"200"), *_CONTENT, *status], end_stream=True)
        if not event.stream_ended:
            h2.reset_stream(event.stream_id)

    def _on_taken(self, call: Call, messages: list[bytes], is_last: bool) -> None:
        if self.error:  # h2 may have closed the connection.
            return
        if call.service.answers == "each message" and len(call.unsent) < _MAX_UNSENT:
            self._send(call, _EMPTY * len(messages))
        if is_last:
            self.unconfirmed.append(call)


class Ending(NamedTuple):
    """Why a call that we made is over. `reason` is one of a few fixed words, and `detail` is for people."""

    reason: str
    detail: str


class GrpcClient(GrpcEnd):
    """It makes one call with one request, and reads gNMI's responses. Our side stays open, as some devices need."""

    def __init__(self, url: Sequence[str], login: Mapping[str, str], request: bytes, metadata: bytes) -> None:
        """`url` is a scheme, an authority and a path."""
        super().__init__(is_client=True)
        self.ending: Ending | None = None
        self.has_values = False
        """Something other than a `sync_response` has been taken. A path that matches nothing brings only that."""
        headers: list[Any] = [(":method", "POST"), *zip((":scheme", ":authority", ":path"), url, strict=True)]
        headers += [("te", "trailers"), ("user-agent", "pbtwist"), *_CONTENT]
        headers += [NeverIndexedHeaderTuple(name.encode(), value.encode()) for name, value in login.items()]
        self.http.h2.send_headers(1, headers)
        self._open(call := Call(1, DialoutService("gnmi"), metadata))
        self._send(call, prefixed(request))

    def probe(self) -> None:
        """Send empty SETTINGS, which the peer must answer. For pings, gRPC's servers would close the connection."""
        self.http.h2.update_settings({})

    def _on_taken(self, call: Call, messages: list[bytes], is_last: bool) -> None:
        self.has_values = self.has_values or not all(map(_is_sync, messages))

    def _on_event(self, event: events.Event) -> None:
        if self.ending:
            return
        if isinstance(event, events.ResponseReceived | events.TrailersReceived):
            headers = _as_text(event.headers)
            if (code := headers.get("grpc-status")) is not None:
                status = _STATUS_OF.get(code, "unknown")
                said = f"it answered {status.upper()}: {unquote(headers.get('grpc-message', ''))}".removesuffix(": ")
                self.ending = Ending("ended", "it ended the subscription") if status == "ok" else Ending(status, said)
            elif isinstance(event, events.ResponseReceived) and not (
                headers.get(":status") == "200" and headers.get("content-type", "").startswith("application/grpc")
            ):
                raise PeerError(f"it answered with HTTP's status {headers.get(':status')}, and not with gRPC")
        elif isinstance(event, events.StreamReset):
            self.ending = Ending("ended", f"it reset the call, with HTTP/2's error code {int(event.error_code)}")
        elif isinstance(event, events.StreamEnded):
            self.ending = Ending("ended", "it ended the call without a status")


def _is_sync(message: bytes) -> bool:
    try:
        return len(message) <= _MAX_SYNC and SubscribeResponse.FromString(message).sync_response
    except DecodeError:
        return False


def _as_text(headers: Iterable[Any]) -> dict[str, str]:
    return {name.decode(errors="replace"): value.decode(errors="replace") for name, value in headers}
