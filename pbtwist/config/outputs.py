"""The settings that all sources share: where their messages go, and how those are read."""

import re
from pathlib import Path

from pbtwist.config.forms import LowerCase, TextOrOff
from pbtwist.config.sections import Section
from pbtwist.core.batches import STORE

TOPIC = "topic:"
"""The name of the sink that publishes frames to a topic is this, and then the topic."""

VENDORS = ("cisco", "huawei", "gnmi")

_FOLLOW_SOURCE = ("cisco", "huawei")
"""The kinds of these formats always name their source, so that a reject can be retried once that has `schemas`."""


def check_topic(topic: str | None) -> None:
    if topic is not None and not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise ValueError(f"{topic!r} can't be a Kafka topic: use up to 249 letters, digits, '.', '_' and '-'")


class Outputs(Section, frozen=True, kw_only=True):
    publish: TextOrOff = None
    rows: bool = True

    def __post_init__(self) -> None:
        check_topic(self.publish)
        if not self.sinks:
            raise ValueError("with `rows = false`, messages would go nowhere; name a Kafka topic in `publish`")

    @property
    def sinks(self) -> tuple[str, ...]:
        return (STORE,) * self.rows + ((TOPIC + self.publish,) if self.publish else ())


class Formatted(Outputs, frozen=True, kw_only=True):
    """A source whose settings say how its messages are read."""

    type: str | None = None
    format: LowerCase | None = None
    schemas: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format in VENDORS and self.type:
            raise ValueError(f"messages of the `format` {self.format!r} name their own types, so it takes no `type`")

    @property
    def name(self) -> str:
        """This tells it from every other source, also after a restart."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        """Its batches have this kind in the journal, unless the messages themselves say what they are."""
        return self.kind_of(self.format or ("bare" if self.type else "envelope"))

    def kind_of(self, format: str) -> str:
        """A kind ends with the source's name where its own schemas may matter, as in "bare:acme.Stats@udp/50000"."""
        is_named = format in _FOLLOW_SOURCE or (self.schemas and format not in ("gnmi", "ves"))
        argument = (self.type or "") + (f"@{self.name}" if is_named else "")
        return f"{format}:{argument}" if argument else format
