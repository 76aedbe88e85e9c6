"""The errors that a user is meant to read."""


class SetupError(Exception):
    """The settings, a file that they name or the machine won't do. The text is one line that names the cause."""


class Refusal(Exception):
    """A message can't be used, and is to be set aside in rejects.

    `reason` is one of a few fixed words, and becomes a metric label. `detail` is for people. If `awaits` is a topic,
    a colon and a key, the message is retried as soon as the journal has such a note.
    """

    def __init__(self, reason: str, detail: str, awaits: str = "") -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.awaits = awaits


class Outage(Exception):
    """A destination takes nothing just now, through no fault of the messages. The text says why, in one line."""


class IsolatedOutage(Outage):
    """An outage that must not hold up the other destinations of the same senders, however long it lasts."""


class TooMuch(Exception):
    """These messages are too much to handle at once, although each of them may be fine."""
