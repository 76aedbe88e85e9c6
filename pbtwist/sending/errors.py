"""The errors that the Senders raise."""

from pbtwist.core.errors import SetupError


class SendError(OSError, SetupError):
    """A sender could not deliver. The text names the cause, and `unacknowledged` counts the messages in doubt."""

    def __init__(self, text: str, unacknowledged: int = 0) -> None:
        super().__init__(text)
        self.unacknowledged = unacknowledged


class TooLarge(SendError, ValueError):
    """The message was not sent, and the sender is still good."""
