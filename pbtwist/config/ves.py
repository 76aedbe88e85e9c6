"""Defines the `[ves]` table of the settings."""

from pathlib import Path

from pbtwist.config.forms import DurationOrNever, Interface, Network, PortOrOff, Size, parse_size
from pbtwist.config.kafka import KafkaSettings
from pbtwist.config.outputs import check_topic
from pbtwist.config.sections import Section, ServerTls
from pbtwist.wire.framing import MAX_FRAME

DEFAULT_TOPICS = {
    "perf3gpp": "HV_VES_PERF3GPP",
    "ves-3gpp-fault-supervision": "SEC_3GPP_FAULTSUPERVISION_OUTPUT",
    "ves-3gpp-provisioning": "SEC_3GPP_PROVISIONING_OUTPUT",
    "ves-3gpp-heartbeat": "SEC_3GPP_HEARTBEAT_OUTPUT",
    "ves-3gpp-performance-assurance": "SEC_3GPP_PERFORMANCEASSURANCE_OUTPUT",
}
"""ONAP sends each domain to these topics."""


class Domain(Section, frozen=True):
    """This says where the events of one domain, or of one `stndDefinedNamespace`, go."""

    topic: str | None = None
    type: str | None = None  # If the type of its payloads is given, they become rows.
    kafka: KafkaSettings | None = None  # This names a cluster other than the one in `[kafka]`.

    def __post_init__(self) -> None:
        check_topic(self.topic)
        if self.topic and self.kafka and not self.kafka.brokers:
            raise ValueError("its `kafka` takes the place of all of [kafka], so it needs `brokers`")


class JavaStores(Section, frozen=True):
    """These PKCS#12 or JKS files set up mutual TLS."""

    key_store: Path
    key_store_password_file: Path
    trust_store: Path
    trust_store_password_file: Path


class VesSettings(Section, frozen=True):
    port: PortOrOff = "off"
    interface: Interface | None = None
    allow: tuple[Network, ...] | None = None
    tls: ServerTls | None = None
    java_stores: JavaStores | None = None
    idle_timeout: DurationOrNever = None
    max_payload: Size = parse_size("1MiB")
    rows: bool = True
    default_routes: bool = True
    domains: dict[str, Domain] = {}  # noqa: RUF012 (msgspec copies it)
    reread: DurationOrNever = None  # The settings are read again this often, without a SIGHUP.

    def __post_init__(self) -> None:
        if self.tls and self.java_stores:
            raise ValueError("give `tls` or `java_stores`, not both")
        if self.max_payload > MAX_FRAME:
            raise ValueError(f"a payload can be at most {MAX_FRAME:,} bytes")
