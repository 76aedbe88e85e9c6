"""Defines the tables that several settings share, and reads the files that settings name."""

from pathlib import Path

import msgspec

from pbtwist.core.errors import SetupError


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


def read_text(path: Path) -> str:
    """Read a file that a person wrote, with or without a byte order mark, or raise SetupError."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_secret(path: Path) -> str:
    """Return the file's one line, with any spaces that it has. Blank lines are no part of a secret."""
    lines = [line for line in read_text(path).split("\n") if line.strip()]
    if len(lines) != 1:
        raise SetupError(f"{path} should hold only the secret, on one line" if lines else f"{path} is empty")
    return lines[0]
