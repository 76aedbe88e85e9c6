"""What a sink must do, and what its runner does for it."""

from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from pbtwist.core.batches import NO_NOTES, Additions, Batch, Notes
from pbtwist.core.errors import Outage
from pbtwist.runtime.component import Component

T = TypeVar("T")

MAX_ROUND_BYTES = 64 << 20


class Round(Protocol):
    """One delivery: some of a sink's next messages, and the means to work on them."""

    batches: Sequence[Batch]

    record: bytes | None
    """If these very messages were begun before and not confirmed, this is what `begin` was given then."""

    async def compute(self, work: Generator[None, None, T]) -> T:
        """Run code that reads the messages, a few milliseconds at a time. It must yield often.

        If it raises or the process dies in it, the runner finds the message that is at fault, and sets that aside.
        """

    def guard(self, reason: str) -> AbstractContextManager[None]:
        """Blame the messages for a failure within, as `compute` does. `reason` is that of the reject."""

    async def retry(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call until it succeeds. Meanwhile the log, `top` and the metrics say that the sink is held up."""

    async def begin(self, record: bytes, notes: Notes) -> None:
        """Save a record, with notes, before doing what can't be undone. The same messages come again after a crash."""


class Sink(Component):
    """One destination. A Runner gives it messages, in the order of the journal, and one round at a time."""

    sink_name: str
    """The journal keeps the sink's backlog under this name, so it must never change."""

    round_bytes: int = 1 << 20
    """A round holds about this much, and at most MAX_ROUND_BYTES."""

    round_period: float = 0
    """Where a round has a fixed cost, a sink that has caught up lets this many seconds of messages gather."""

    overflow_reason = "backlog"
    """Messages are set aside under this reason if they find the sink's share full, during an IsolatedOutage."""

    trouble: Outage | None = None
    """The runner keeps here what holds the sink up, if anything does."""

    async def open(self) -> None:
        """Get ready, and forget whatever was not confirmed. It is called first, and again after any failed round."""

    async def deliver(self, round: Round) -> Additions:
        """Return once each message is safe at the destination, or is among the rejects that are returned.

        What is returned commits together with the confirmation. TooMuch asks for fewer messages.
        """
        raise NotImplementedError

    async def pass_over(self, round: Round) -> Notes:
        """The round's one message is about to be set aside. Return any notes that later messages need of it."""
        return NO_NOTES

    async def retract(self, round: Round) -> Additions | None:
        """A round was begun and keeps failing. Undo it; or if it did succeed, return what `deliver` would have.

        Only a sink that calls `begin` needs this.
        """
        raise NotImplementedError
