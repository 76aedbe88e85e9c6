"""A `[[consume]]` table."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal

from pbtwist.config.forms import whole_number
from pbtwist.config.outputs import Formatted, check_topic


class Consume(Formatted, frozen=True):
    topic: str
    group: str = "pbtwist"
    start: Literal["earliest", "latest"] = "earliest"
    framing: Literal["confluent"] | None = None
    schema_ids: tuple[Annotated[int, whole_number(0, 2**32 - 1)], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_topic(self.topic)
        if not self.group:
            raise ValueError(f"{self.group!r} can't be the name of a `group`")
        if self.schema_ids and not self.framing:
            raise ValueError('`schema_ids` are those of Confluent\'s headers, so they need `framing = "confluent"`')
        if self.format == "bare" and not self.type:
            raise ValueError("a consumer whose `format` is 'bare' needs a `type`")
        if self.format == "ves" and (self.type or self.schemas):
            raise ValueError("the `type` of VES payloads goes in [ves.domains], and their `schemas` at the top level")
        if self.format == "envelope" and self.type:
            raise ValueError("envelopes name their own types, so that `format` takes no `type`")

    @property
    def name(self) -> str:
        return f"kafka/{self.topic}"


def check_consumers(consumers: Sequence[Consume]) -> None:
    leads_to: dict[str, list[str]] = {}
    for each in consumers:
        if each.topic in leads_to:
            raise ValueError(
                f"two [[consume]] tables have the topic {each.topic}; one may have both `rows` and `publish`"
            )
        leads_to[each.topic] = [each.publish] if each.publish else []
    try:
        TopologicalSorter(leads_to).prepare()
    except CycleError as error:
        topic = error.args[1][0]
        raise ValueError(f"what is consumed from {topic} would be published back into {topic}, without end") from None
