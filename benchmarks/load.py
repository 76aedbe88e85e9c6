"""Bounded loads on a collector on loopback, and what they cost it."""

import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from testbed.collector import Collector, len32, wait_for


class Cost(NamedTuple):
    cpu: float
    wall: float
    rows: float
    messages: float
    memory: int

    @property
    def rate(self) -> float:
        return self.rows / self.cpu


@contextmanager
def collector(*flags: object, compacting: bool = False, **options: Any) -> Iterator[Collector]:
    """Unless it is `compacting`, its compaction is held, so that a figure has none of that."""
    with tempfile.TemporaryDirectory() as folder, Collector(Path(folder), *flags, **options) as running:
        if not compacting:
            running.hold_compaction()
        yield running


def cost(running: Collector, send: Callable[[], object]) -> Cost:
    """The CPU time of the whole process, from the first byte sent until all that it took in is committed."""
    names = ("pbtwist_rows_written_total", "pbtwist_messages_received_total")
    before = [running.metric(name) for name in names]
    cpu, began = running.cpu_seconds(), time.monotonic()
    send()

    def done() -> bool:
        """A scrape costs the collector too, so ask only once it has gone quiet."""
        busy = running.cpu_seconds()
        time.sleep(0.3)
        return running.cpu_seconds() - busy < 0.03 and not running.metric("pbtwist_journal_pending_messages")

    wait_for(done, lambda: f"the rows:\n{running.log}", 600, 0)
    cpu, wall = running.cpu_seconds() - cpu, time.monotonic() - began
    rows, messages = (running.metric(name) - first for name, first in zip(names, before, strict=True))
    return Cost(cpu, wall, rows, messages, running.peak_memory())


def over_tcp(
    running: Collector, messages: Sequence[bytes], passes: int, senders: int = 1, port: int | None = None
) -> None:
    """Each sender has an address of its own, and they take turns to write about 16 KB."""
    step = max(1, 16_384 * len(messages) // sum(map(len, messages))) if senders > 1 else len(messages)
    pieces = [len32(messages[at : at + step]) for at in range(0, len(messages), step)]
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(running.connect(port, f"127.0.{i // 250}.{i % 250 + 1}")) for i in range(senders)
        ]
        for turn in range(passes * len(pieces)):
            sockets[turn % senders].sendall(pieces[turn % len(pieces)])


def paced(send: Callable[[bytes], object], messages: Sequence[bytes], rate: float, seconds: float) -> int:
    """Send that many a second, in a burst each millisecond or so. Returns how many were sent."""
    total, sent, began = int(rate * seconds), 0, time.monotonic()
    while sent < total:
        due = min(total, int((time.monotonic() - began) * rate) + 1, sent + max(1, int(rate / 200)))
        for place in range(sent, due):
            send(messages[place % len(messages)])
        sent = due
        if sent > (time.monotonic() - began) * rate:
            time.sleep(0.001)
    return sent


def over_udp(port: int, messages: Sequence[bytes], rate: float, seconds: float) -> int:
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.connect(("127.0.0.1", port))
        return paced(sock.send, messages, rate, seconds)
