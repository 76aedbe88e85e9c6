"""Sends any protobuf message to a collector, and asks it questions.

    with Sender("localhost:3333") as sender:
        sender.send(message)

    frame = sql("SELECT * FROM ports").to_pandas()

Sending needs neither Twisted nor Arrow. One thread at a time may use a Sender.
"""

import os
import time
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from pbtwist.core.errors import SetupError
from pbtwist.query.errors import QueryError
from pbtwist.sending.describing import Description
from pbtwist.sending.links import BaseSender, SendError, TooLarge, connect
from pbtwist.wire.envelope import Envelope

if TYPE_CHECKING:
    import pyarrow as pa

__all__ = ["QueryError", "SendError", "Sender", "TooLarge", "sql"]

_SMALL_SCHEMA = 2048
_FIRST_MESSAGES = 3
_EVERY = 16
_SECONDS = 1.0
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass
class _SchemaSchedule:
    """A large schema goes with the first few messages, and then often enough to make up for a loss."""

    count: int = 0
    last: float = 0

    def due(self) -> bool:
        now = time.monotonic()
        due = self.count < _FIRST_MESSAGES or self.count % _EVERY == 0 or now - self.last >= _SECONDS
        self.count += 1
        if due:
            self.last = now
        return due


class Sender(BaseSender):
    """`address` is HOST[:PORT] for TCP, or that after udp://, tcp:// or tls://.

    With TLS the server's name is always verified, against `ca` or else the system's authorities. `cert` and `key`
    are for a collector that asks for a client certificate. A failure to connect or send is a SendError.
    """

    def __init__(
        self,
        address: str = "localhost:3333",
        *,
        framing: str = "len32",
        timeout: float | None = None,
        ca: Path | str | None = None,
        cert: Path | str | None = None,
        key: Path | str | None = None,
    ) -> None:
        self.link = connect(address, 3333, framing=framing, timeout=timeout, ca=ca, cert=cert, key=key)
        self._descriptions: dict[type[Message], Description] = {}
        self._schedules: dict[type[Message], _SchemaSchedule] = {}

    def send(self, message: Message, when: datetime | int | None = None) -> None:
        """`when` is the rows' time: a datetime, or microseconds since 1970. It is now, unless given."""
        if when is None:
            when = time.time_ns() // 1000
        elif isinstance(when, datetime):
            when = (when.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)
        kind = type(message)
        description = self._descriptions.get(kind) or self._descriptions.setdefault(kind, Description(message))
        data = kind.SerializeToString(message)
        if description.cover(message):
            self._schedules.pop(kind, None)
        if self.link.renew():
            self._schedules.clear()
        files = description.files
        envelope = Envelope(timestamp=when, type_name=description.name, message_data=data)
        if is_large := len(files) > max(_SMALL_SCHEMA, len(data)):
            envelope.schema_id = description.id
            self.link.check_size(envelope.ByteSize() + len(files) + 5)  # Fail now, and not on a later repeat.
        if not is_large or self._schedules.setdefault(kind, _SchemaSchedule()).due():
            envelope.proto_files = files
        self.link.send(envelope.SerializeToString())

    def send_bare(self, data: bytes) -> None:
        """Send bytes as they are: a message for a listener with a `type`, or a ready envelope."""
        self.link.renew()
        self.link.send(data)


def sql(
    text: str,
    api: str | None = None,
    *,
    token_file: Path | str | None = None,
    ca: Path | str | None = None,
    cert: Path | str | None = None,
    key: Path | str | None = None,
) -> "pa.Table":
    """Have a collector answer one SELECT, and return an Arrow table. Any failure is a QueryError.

    The other arguments are the options of `pbtwist sql`, and default to the same variables of the environment.
    """
    from pbtwist.query import remote
    from pbtwist.query.sql.received import read_answer

    url = api or os.environ.get("PBTWIST_API") or remote.DEFAULT_URL
    try:
        token = remote.token_from(token_file or os.environ.get("PBTWIST_TOKEN_FILE"))
        collector = remote.Remote(url, token, ca or os.environ.get("PBTWIST_CA"), cert, key)
        with collector.call("POST", "sql?format=arrow", {"sql": text}) as response:
            data = b"".join(remote.pieces(response))
    except SetupError as error:
        raise QueryError(str(error)) from None
    for warning in remote.warnings_in(response):
        warnings.warn(warning, stacklevel=2)
    return read_answer(data)
