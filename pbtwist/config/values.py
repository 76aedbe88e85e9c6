"""Defines the kinds of value that settings are made of, and reads the files that settings name."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from pbtwist.core.durations import parse_seconds
from pbtwist.core.errors import SetupError

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Off = Literal["off"]


class Section(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """A Section is one table of the config file. Its Path values are resolved against the file's folder."""


class Duration(float):
    """A Duration is a number of seconds, written as "500ms", "90s", "10m", "1h30m", "30d" or "2w"."""

    @classmethod
    def parse(cls, text: object) -> Self:
        if not (seconds := parse_seconds(str(text))):
            raise ValueError(f"{text!r} should be a length of time above 0")
        return cls(seconds)


class Size(int):
    """A Size is a number of bytes, written as "64KB", "10GB" or "4MiB"."""

    @classmethod
    def parse(cls, text: object) -> Self:
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b\s*", str(text).lower())
        if not match or not float(match[1]):
            raise ValueError(f'{text!r} should be a number above 0 and a unit, such as "10GB"')
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        return cls(float(match[1]) * (1024 if match[3] else 1000) ** power)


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
    secret = read_text(path).strip("\n")
    if not secret.strip():
        raise SetupError(f"{path} is empty")
    return secret
