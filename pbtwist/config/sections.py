"""Defines the tables that several settings share."""

from pathlib import Path

import msgspec


class Section(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """A Section is one table of the config file. Its Path values are resolved against the file's folder."""


class ServerTls(Section, frozen=True):
    """These are a listener's PEM files."""

    cert: Path  # This holds the certificate, then any intermediates.
    key: Path | None = None  # If this is not set, the key is in `cert`.
    client_ca: Path | None = None  # If this is set, clients must show a certificate that it has signed.


class ClientTls(Section, frozen=True):
    """These are the PEM files for reaching a server, whose name is always verified."""

    ca: Path | None = None  # If this is not set, the system's authorities are trusted.
    cert: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise ValueError("`tls.key` needs `tls.cert`")
