"""Defines the `[kafka]` table of the settings, and checks what can be checked without a broker."""

from pathlib import Path
from typing import Literal

from pbtwist.config.files import read_secret
from pbtwist.config.forms import Duration, Word
from pbtwist.config.hosts import read_server
from pbtwist.config.sections import ClientTls, Section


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
