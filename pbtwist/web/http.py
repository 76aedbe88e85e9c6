"""Bounds the size of HTTP requests, and sends responses at the client's pace."""

import encodings.idna  # noqa: F401 (Routing would load it only after twistd has dropped its privileges.)
from collections.abc import Iterator
from typing import IO, Self, cast

import msgspec
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IPushProducer, IReactorTime, ITCPTransport
from twisted.web import server
from zope.interface import implementer

from pbtwist.core.text import printable_lines
from pbtwist.query.errors import Abandoned
from pbtwist.runtime.tasks import Signal

MAX_BODY = 1 << 20
STALL_SECONDS = 60
_CHUNK = 1 << 18


class BoundedRequest(server.Request):
    """This request has a bounded body. Twisted would spool any size to disk before anyone has checked the token."""

    _size = 0

    def gotLength(self, length: int | None) -> None:
        super().gotLength(0)  # A small length makes Twisted keep the body in memory.

    def handleContentChunk(self, data: bytes) -> None:
        self._size += len(data)
        if self._size <= MAX_BODY:
            super().handleContentChunk(data)
        elif self._size > 16 * MAX_BODY:  # Less than this is read and dropped, so that the client sees the 413.
            hang_up(self)

    def process(self) -> None:
        if self._size <= MAX_BODY:
            super().process()
            return
        self.setResponseCode(413)
        self.setHeader(b"content-type", b"text/plain")
        self.write(f"the request is larger than {MAX_BODY:,} bytes\n".encode())
        self.finish()


class Site(server.Site):
    requestFactory = BoundedRequest

    def log(self, request: object) -> None:
        """Log nothing, as a live chart would fill the log. Queries are counted in the metrics."""


@implementer(IPushProducer)
class Outlet:
    """An Outlet writes a response no faster than the client reads it, and gives up on one that has stopped reading."""

    def __init__(self, request: server.Request, clock: IReactorTime) -> None:
        self._request = request
        self._clock = clock
        self._resumed = Signal()
        self._paused = False
        self._closed = False

    def __enter__(self) -> Self:
        self._request.registerProducer(self, True)
        return self

    def __exit__(self, *_: object) -> None:
        self.stopProducing()
        if self._request.channel:
            self._request.unregisterProducer()

    async def write(self, data: bytes) -> None:
        """Write the data, and return when there is room for more."""
        if self._closed:
            raise Abandoned("the client has gone")
        self._request.write(data)
        if self._paused:
            resumed = Deferred.fromCoroutine(self._resumed.until(lambda: not self._paused))
            await resumed.addTimeout(STALL_SECONDS, self._clock, self._stalled)

    def pauseProducing(self) -> None:
        self._paused = True

    def resumeProducing(self) -> None:
        self._paused = False
        self._resumed.notify()

    def stopProducing(self) -> None:
        self._closed = True
        self.resumeProducing()

    def _stalled(self, *_: object) -> None:
        raise Abandoned("the client has stopped reading")


def hang_up(request: server.Request) -> None:
    """Abort the connection, which is the one way to end a response so that the client can't take it for a whole one."""
    if request.channel:
        cast(ITCPTransport, request.channel.transport).abortConnection()


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's bytes from its start. This keeps its own offset, so several readers may share the file."""
    offset = 0
    while file.seek(offset) == offset and (data := file.read(_CHUNK)):
        offset += len(data)
        yield data


def as_json(request: server.Request, value: object) -> bytes:
    request.setHeader(b"content-type", b"application/json")
    return msgspec.json.encode(value) + b"\n"


def as_text(request: server.Request, status: int, text: str) -> bytes:
    request.setResponseCode(status)
    request.setHeader(b"content-type", b"text/plain; charset=utf-8")
    return text.encode(errors="replace")


def as_error(request: server.Request, status: int, text: str) -> bytes:
    return as_text(request, status, f"{printable_lines(text)}\n")


def parameters(request: server.Request) -> dict[str, list[str]]:
    return {
        name.decode(errors="replace"): [value.decode(errors="replace") for value in values]
        for name, values in (request.args or {}).items()
    }


def base_url(request: server.Request) -> str:
    return f"http{'s' * request.isSecure()}://{(request.getHeader(b'host') or b'localhost').decode('latin-1')}"
