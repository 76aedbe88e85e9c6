"""The settings that say where a source's messages go."""

import re

from pbtwist.config.values import Section
from pbtwist.core.batches import STORE

TOPIC = "topic:"
"""The name of the sink that publishes frames to a topic is this, and then the topic."""


def check_topic(topic: str | None) -> None:
    if topic is not None and not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise ValueError(f"{topic!r} can't be a Kafka topic: use up to 249 letters, digits, '.', '_' and '-'")


class Outputs(Section, frozen=True, kw_only=True):
    publish: str | None = None
    rows: bool = True

    def __post_init__(self) -> None:
        check_topic(self.publish)
        if not self.sinks:
            raise ValueError("with `rows = false`, messages would go nowhere; name a Kafka topic in `publish`")

    @property
    def sinks(self) -> tuple[str, ...]:
        return (STORE,) * self.rows + ((TOPIC + self.publish,) if self.publish else ())
