"""Defines the `[ves]` and `[kafka]` tables of the settings, and checks what can be checked without a server."""

from pathlib import Path
from typing import Literal

from pbtwist.config.forms import Duration, DurationOrNever, Interface, Network, PortOrOff, Size, Word, parse_size
from pbtwist.config.hosts import read_server
from pbtwist.config.outputs import check_topic
from pbtwist.config.values import ClientTls, Section, ServerTls, read_secret
from pbtwist.wire.framing import MAX_FRAME

DEFAULT_TOPICS = {
    "perf3gpp": "HV_VES_PERF3GPP",
    "ves-3gpp-fault-supervision": "SEC_3GPP_FAULTSUPERVISION_OUTPUT",
    "ves-3gpp-provisioning": "SEC_3GPP_PROVISIONING_OUTPUT",
    "ves-3gpp-heartbeat": "SEC_3GPP_HEARTBEAT_OUTPUT",
    "ves-3gpp-performance-assurance": "SEC_3GPP_PERFORMANCEASSURANCE_OUTPUT",
}
"""ONAP sends each domain to these topics."""


class KafkaSettings(Section, frozen=True):
    brokers: tuple[Word, ...] = ()
    user: str | None = None
    password_file: Path | None = None
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    tls: ClientTls | None = None
    timeout: Duration = 120  # After this, unconfirmed records go to a new producer.

    def __post_init__(self) -> None:
        for broker in self.brokers:
            scheme, _, address = broker.rpartition("://")
            read_server(address, "broker", 9092)
            if scheme.upper().endswith(("SSL", "TLS", "HTTPS")) and self.tls is None:
                raise ValueError(f"the broker {broker!r} asks for TLS, so it needs `tls`")
        if bool(self.user) != self.has_password():
            raise ValueError("`user` and `password_file` go together")
        if not 1 <= self.timeout <= 86400:
            raise ValueError("`timeout` should be from 1s to 1d")

    @property
    def addresses(self) -> list[str]:
        """Java's clients ignore a scheme such as PLAINTEXT://, while librdkafka skips a broker with the wrong one."""
        return [broker.rpartition("://")[2] for broker in self.brokers]

    def has_password(self) -> bool:
        return self.password_file is not None

    def password(self) -> str:
        return read_secret(self.password_file) if self.password_file else ""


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
