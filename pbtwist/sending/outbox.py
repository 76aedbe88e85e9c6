"""What a Sender needs of its way to the collector. Each process has an outbox of its own, which any thread may use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from pbtwist.sending.describing import Outgoing


class Outbox(ABC):
    dropped = 0
    has_queue = False

    @abstractmethod
    def put(self, messages: Sequence[Outgoing]) -> None:
        """Take all of the messages, or drop and count them, or raise SendError and take none."""

    @abstractmethod
    def close(self) -> None:
        """Give up whatever is left, and let go of the socket."""

    @abstractmethod
    def disown(self) -> None:
        """Close a forked child's copies of the sockets. No lock is taken, since a lost thread may hold it."""

    # An outbox that holds no messages has no use for the rest.

    def wait_for_start(self, timeout: float) -> None:  # noqa: B027
        """Give the first connection a moment, and raise SendError if a certificate fails."""

    def check(self, timeout: float) -> None:  # noqa: B027
        """Raise SendError unless there is a connection, or the next attempt makes one."""

    def flush(self, timeout: float) -> None:  # noqa: B027
        """Wait until all that has been taken so far is delivered, or raise SendError."""

    def hold(self, seconds: float) -> None:  # noqa: B027
        """Have other threads wait in `put` for this long, since the process is about to end."""

    def seal(self) -> None:  # noqa: B027
        """Take no further message."""

    def retire(self, timeout: float) -> None:
        """Close once all is delivered, or after `timeout`. It does not wait."""
        self.close()
