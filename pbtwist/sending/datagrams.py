"""Sends each message at once, in a datagram."""

import threading
from collections.abc import Sequence

from pbtwist.sending.describing import Outgoing, SchemaSchedule
from pbtwist.sending.destination import Destination
from pbtwist.sending.errors import TooLarge
from pbtwist.sending.outbox import Outbox

MAX_DATAGRAM = 65_507


class DatagramOutbox(Outbox):
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._lock = threading.RLock()
        self._schedule = SchemaSchedule()
        try:
            self._socket = destination.open_datagrams()
        except OSError as error:
            raise destination.error(destination.why(error)) from error

    def put(self, messages: Sequence[Outgoing]) -> None:
        for data, schema in messages:
            if (size := len(data) + (schema.size if schema else 0)) > MAX_DATAGRAM:
                raise TooLarge(f"{size:,} bytes don't fit in a datagram, which holds {MAX_DATAGRAM:,}; use TCP")
        with self._lock:
            try:
                for message in messages:
                    self._send(message)
            except OSError as error:
                raise self._destination.error(self._destination.why(error)) from error

    def _send(self, message: Outgoing) -> None:
        """A program should outlive its collector, so it is no error that an earlier datagram has bounced."""
        data, schema = message
        try:
            self._socket.send(data + self._schedule.due(schema) if schema else data)
        except ConnectionRefusedError:  # This one was not sent, and the next collector will have seen no schema.
            self._schedule = SchemaSchedule()
            self._send(message)

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def disown(self) -> None:
        self._socket.close()
