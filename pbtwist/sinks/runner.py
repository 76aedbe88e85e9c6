"""The one loop that drives every sink: it reads, retries, confirms and drains, and minds the sink's share.

A round ends in one of four ways.

- It is delivered, and then confirmed.
- The destination is away. The round waits for it, for as long as that takes.
- It is too much. It is cut in halves, and each is a round of its own.
- It fails, with an unexpected error or with the death of the process. It is tried once more as it was. After that it
  is cut in sixteen, and a piece that fails is cut again. A single message that has failed twice is set aside.
"""

import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

import numpy as np
from twisted.internet.defer import CancelledError

from pbtwist.core.batches import NO_NOTES, Additions, Batch, Notes, positions_of
from pbtwist.core.errors import IsolatedOutage, Outage, Refusal, TooMuch
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Component, Problem, Severity
from pbtwist.runtime.tasks import back_off
from pbtwist.sinks.quarantine import FailureCount, MessagesFailed
from pbtwist.sinks.sink import MAX_ROUND_BYTES, Sink

T = TypeVar("T")

SLICE = 0.005
"""Messages are read on the reactor, this long at a time. A thread would take the GIL at every datagram."""

_BEGUN = "begun"
"""Under this topic and its sink's name, a round that was begun has a note: its end in 8 bytes, and then its record."""

_DIED = Refusal("crash", "the collector died twice while it was working on this message")


class Runner(Component):
    """To its sink, it is the Round that is under way."""

    batches: Sequence[Batch] = ()
    record: bytes | None = None

    def __init__(self, journal: Journal, sink: Sink) -> None:
        super().__init__(sink.context, sink)
        self.sink, self.title = sink, sink.title
        self._journal, self._name = journal, sink.sink_name
        self._cuts: list[int] = []  # The next rounds end at these positions, the last of them first.
        self._suspect_end = 0  # The rounds that end by this position are pieces of one that failed.
        self._begun_end = 0
        self._last_failure = _DIED
        self._outages = 0
        journal.flow.sinks.add(self._name)

    def start(self) -> None:
        self.task = self.run(self.retry(self._work))

    def status(self) -> Iterator[Problem]:
        if self.sink.trouble:
            yield Problem(f"{self.title} is held up: {self.sink.trouble}")
        if self._cuts and self._cuts[-1] <= self._suspect_end:
            yield Problem(f"{self.title} is slowed by the search for a message that it has failed on")
        if self._name in self._journal.flow.full:
            # In an isolated outage, taking the collector out of service would stop the other sinks.
            severity = Severity.NOTICE if self._name in self._journal.flow.isolated else Severity.NOT_READY
            yield Problem(f"{self.title} has filled its share of the journal", severity)

    async def stop(self) -> None:
        drain = self.context.config.journal.drain
        while self._journal.expects(self._name) and not self.sink.trouble and self.context.time_left(drain) > 0:
            await self.sleep(0.02)

    async def close(self) -> None:
        if count := self._journal.backlog(self._name).messages:
            self.log.info(
                "{count} messages for {title} stay in the journal until the next start", count=count, title=self.title
            )

    # These make it a Round.

    async def compute(self, work: Generator[None, None, T]) -> T:
        while True:
            deadline = time.monotonic() + SLICE
            with self.guard("crash"):
                try:
                    while time.monotonic() < deadline:
                        next(work)
                except StopIteration as done:
                    return done.value
            await self.sleep(0)

    def guard(self, reason: str) -> AbstractContextManager[None]:
        return self._failures.guard(reason)

    async def retry(self, call: Callable[[], Awaitable[T]]) -> T:
        delays, failed = back_off(), False
        try:
            while True:
                try:
                    return await call()
                except (CancelledError, MessagesFailed, TooMuch):
                    raise
                except Exception as error:
                    self._set_trouble(error.with_traceback(None) if isinstance(error, Outage) else Outage(repr(error)))
                    failed = True
                await self.sleep(next(delays))
        finally:
            if failed and self.running:
                self._set_trouble(None)

    async def begin(self, record: bytes, notes: Notes) -> None:
        await self._note_begun(self.batches[-1].end.to_bytes(8) + record, notes)

    # The rest is the loop.

    async def _work(self) -> None:
        self._failures = FailureCount(self.context.config.data_dir, self._name)
        self._recall((await self._journal.notes(_BEGUN)).get(self._name))
        while True:
            await self.retry(self.sink.open)
            while await self._round():
                pass

    async def _round(self) -> bool:
        """Return whether the sink may go on as it is, without being opened again."""
        failures = self._failures
        if not self._journal.expects(self._name):
            self._set_trouble(None)
        end = self._begun_end or (failures.count and failures.end) or (self._cuts[-1] if self._cuts else 0)
        self.batches = await self._journal.read(self._name, MAX_ROUND_BYTES if end else self.sink.round_bytes, end)
        if self._begun_end and self.batches[0].start >= self._begun_end:
            await self._note_begun(None)  # What was begun has been found damaged since.
        count, began = sum(map(len, self.batches)), self.reactor.seconds()
        caught_up = count >= self._journal.backlog(self._name).messages
        if failures.end != self.batches[-1].end:
            # A piece of a failed round gets no second chance, unless it is a single message.
            failures.set(self.batches[-1].end, int(count > 1 and self.batches[-1].end <= self._suspect_end))
        if failures.count >= 2:
            self._suspect_end = max(self._suspect_end, failures.end)
            await self._divide(16)
            return False
        try:
            additions = await self.sink.deliver(self)
        except TooMuch:
            await self._divide(2)
            return False
        except MessagesFailed as failure:
            text = "Delivering {count} messages to {title} went wrong, which is a fault in pbtwist: {why}"
            self.throttled.warn(text, failure.detail, title=self.title, count=count, why=failure.detail)
            self._last_failure = failure.with_traceback(None)
            return False
        await self._confirm(additions)
        if caught_up and self.running:
            await self.sleep(max(0, began + self.sink.round_period - self.reactor.seconds()))
        return True

    async def _divide(self, pieces: int) -> None:
        """Give up on the round. Unless it turns out to have been delivered, cut it, or set its one message aside."""
        if self.record is not None:
            if (additions := await self.retry(lambda: self.sink.retract(self))) is not None:
                await self._confirm(additions)
                return
            await self._note_begun(None)
        ends = positions_of(self.batches) + 1
        if len(ends) > 1:
            self._cuts += [int(piece[-1]) for piece in np.array_split(ends, min(pieces, len(ends)))][::-1]
            self._failures.set(0, 0)
            return
        notes = NO_NOTES
        if self._failures.count <= 2:  # A third failure means that the message can't even be looked at.
            with suppress(MessagesFailed):
                notes = await self.sink.pass_over(self)
        rejects = self.batches[0].rejects({self.batches[0].start: self._last_failure}, self._name)
        await self._confirm(Additions((), rejects, notes))

    async def _confirm(self, additions: Additions) -> None:
        notes = {**additions.notes, (_BEGUN, self._name): None} if self._begun_end else additions.notes
        await self._journal.confirm(self._name, self.batches, additions._replace(notes=notes))
        self._set_trouble(None)
        self._cuts = [end for end in self._cuts if end > self.batches[-1].end]
        self.batches, self._last_failure = (), _DIED
        self._failures.set(0, 0)
        self._recall(None)

    async def _note_begun(self, note: bytes | None, notes: Notes = NO_NOTES) -> None:
        await self._journal.add(Additions(notes={**notes, (_BEGUN, self._name): note}), urgent=True)
        self._recall(note)

    def _recall(self, note: bytes | None) -> None:
        self._begun_end, self.record = (int.from_bytes(note[:8]), note[8:]) if note else (0, None)

    def _set_trouble(self, trouble: Outage | None) -> None:
        if not (trouble or self.sink.trouble):
            return
        self.sink.trouble = trouble
        isolated = self._journal.flow.isolated
        isolated.pop(self._name, None)
        if isinstance(trouble, IsolatedOutage):
            why = f"{self.title} is held up, and has filled its share of the journal: {trouble}"
            isolated[self._name] = Refusal(self.sink.overflow_reason, why)
        self._journal.regulate()
        if trouble:
            text = "Messages wait in the journal, as {title} is held up: {why}"
            self.throttled.warn(text, (self._outages, self._name in isolated), title=self.title, why=str(trouble))
        else:
            self._outages += 1
            self.throttled.warn("Messages reach {title} again", title=self.title)
