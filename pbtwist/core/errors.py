"""The errors that a user is meant to read."""


class SetupError(Exception):
    """The settings, a file that they name or the machine won't do. The text is one line that names the cause."""


class Refusal(Exception):
    """The sender's fault: a message can't be used.

    `reason` is one of a few fixed words, and becomes a metric label. `detail` is for people.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
