"""Where each VES domain's events go, as worked out from the settings."""

from typing import NamedTuple

from pbtwist.config.kafka import KafkaSettings
from pbtwist.config.settings import Config
from pbtwist.config.ves import DEFAULT_TOPICS, Domain
from pbtwist.core.batches import STORE
from pbtwist.core.errors import SetupError
from pbtwist.wire.ves import PERF3GPP

KAFKA = "kafka:"
"""The name of a route's Kafka sink is this, and then the route's name."""


class Route(NamedTuple):
    name: str
    topic: str | None  # It is None if the events aren't published.
    kafka: KafkaSettings
    rows: bool

    @property
    def kind(self) -> str:
        """The route's batches have this kind in the journal."""
        return f"ves:{self.name}"

    @property
    def sinks(self) -> list[str]:
        return [STORE] * self.rows + [KAFKA + self.name] * bool(self.topic)


def plan_routes(config: Config) -> dict[str, Route]:
    """Return the routes that lead somewhere, by name."""
    routes = {}
    defaults = dict.fromkeys(DEFAULT_TOPICS if config.ves.default_routes else (), Domain())
    for name, domain in (defaults | config.ves.domains).items():
        kafka = domain.kafka or config.kafka
        topic = (domain.topic or DEFAULT_TOPICS.get(name)) if kafka.brokers else None
        rows = config.ves.rows and (name == PERF3GPP or domain.type is not None)
        if topic or rows:
            routes[name] = Route(name, topic, kafka, rows)
        elif name in config.ves.domains:
            raise SetupError(
                f"the VES domain {name!r} leads nowhere: it needs a `topic` and Kafka brokers, or a `type`"
            )
    if not routes:
        raise SetupError("VES events have no route: give Kafka brokers, or a domain whose events become rows")
    return routes
