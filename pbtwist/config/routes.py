"""Where each domain's events go, worked out from the settings."""

from typing import NamedTuple

from pbtwist.config.settings import Config
from pbtwist.config.ves import DEFAULT_TOPICS, Domain, KafkaSettings, VesSettings
from pbtwist.core.errors import SetupError
from pbtwist.wire.ves import PERF3GPP


class Route(NamedTuple):
    name: str
    topic: str | None  # None if its events aren't published
    kafka: KafkaSettings
    rows: bool

    @property
    def kind(self) -> str:
        """Of its batches in the journal."""
        return f"ves:{self.name}"


def domains(settings: VesSettings) -> dict[str, Domain]:
    return dict.fromkeys(DEFAULT_TOPICS if settings.default_routes else (), Domain()) | settings.domains


def plan_routes(config: Config, *, store: bool) -> dict[str, Route]:
    """Only routes that lead somewhere."""
    routes = {}
    for name, domain in domains(config.ves).items():
        kafka = domain.kafka or config.kafka
        topic = (domain.topic or DEFAULT_TOPICS.get(name)) if kafka.brokers else None
        rows = store and config.ves.rows and (name == PERF3GPP or domain.type is not None)
        if topic or rows:
            routes[name] = Route(name, topic, kafka, rows)
        elif name in config.ves.domains:
            raise SetupError(
                f"the VES domain {name!r} leads nowhere: it needs a `topic` and Kafka brokers, or a `type`"
            )
    if not routes:
        raise SetupError("VES events have no route: give Kafka brokers, or a domain whose events become rows")
    return routes
