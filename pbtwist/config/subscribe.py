"""A `[[subscribe]]` table: devices to dial, and what to ask of them with gNMI."""

import json
from collections import Counter
from pathlib import Path
from typing import Literal

from pbtwist.config.files import read_secret
from pbtwist.config.forms import Duration, Word
from pbtwist.config.hosts import is_host, read_server
from pbtwist.config.outputs import Outputs
from pbtwist.config.sections import ClientTls
from pbtwist.core.errors import SetupError
from pbtwist.wire.gnmi_paths import parse_path

_LONGEST_INTERVAL = 365 * 86400


class Subscribe(Outputs, frozen=True, kw_only=True):
    targets: tuple[Word, ...]
    paths: tuple[str, ...]
    interval: Duration | None = None
    mode: Literal["sample", "on_change", "target_defined"] | None = None
    encoding: Literal["proto", "json_ietf", "json", "ascii", "bytes"] = "proto"
    user: str | None = None
    password_file: Path | None = None
    tls: ClientTls | bool = True
    server_name: str | None = None  # If the certificates are not for the names in `targets`, they are for this one.

    def __post_init__(self) -> None:
        super().__post_init__()
        for target, count in Counter(self.targets).items():
            host_and_port(target)
            if count > 1:
                raise ValueError(f"the target {target!r} is named twice")
        if not self.paths:
            raise ValueError("a subscription needs at least one entry in `paths`")
        first: dict[str, int] = {}
        for place, path in enumerate(self.paths):
            if first.setdefault(json.dumps(parse_path(path), sort_keys=True), place) != place:
                raise ValueError(f"the path {path!r} is named twice, so its values would come twice")
        if (self.effective_mode == "sample") != (self.interval is not None):
            raise ValueError('`interval` and `mode = "sample"` go together; another `mode` takes no `interval`')
        if (self.interval or 0) > _LONGEST_INTERVAL:
            raise ValueError("`interval` can be a year at most")
        if bool(self.user) != (self.password_file is not None):
            raise ValueError("`user` and `password_file` go together")
        if self.server_name is not None and not (self.tls and is_host(self.server_name)):
            raise ValueError("`server_name` is a host's name or address, and needs `tls`")

    @property
    def effective_mode(self) -> str:
        return self.mode or ("sample" if self.interval else "target_defined")

    @property
    def tls_files(self) -> ClientTls | None:
        return ClientTls() if self.tls is True else self.tls or None

    def login(self) -> dict[str, str]:
        """Return the metadata that gNMI logs in with, or raise SetupError."""
        if not (self.user and self.password_file):
            return {}
        password = read_secret(self.password_file).strip()  # HTTP/2 can't carry spaces at either end.
        if not password.isprintable():
            raise SetupError(f"{self.password_file} should hold only the password, on one line")
        return {"username": self.user, "password": password}


def host_and_port(target: str) -> tuple[str, int]:
    return read_server(target, "target")
