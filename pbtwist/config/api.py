"""The `[api]` table."""

from pathlib import Path
from typing import Annotated

import msgspec

from pbtwist.config.values import Duration, Port, Section, ServerTls, Size


class ApiSettings(Section, frozen=True):
    listen: Port | str = 8081  # It is a port on loopback, HOST:PORT, a Twisted endpoint string, or "off".
    token_file: Path | None = None
    read_token_file: Path | None = None  # This token can't drop or compact anything.
    tls: ServerTls | None = None
    max_queries: Annotated[int, msgspec.Meta(ge=1, le=64)] = 3  # So many run at once, and others wait their turn.
    query_threads: Annotated[int, msgspec.Meta(ge=1, le=256)] = 2
    query_memory: Size = Size.parse("256MB")
    query_disk: Size = Size.parse("4GB")
    query_timeout: Duration = Duration.parse("2m")

    def __post_init__(self) -> None:
        if self.query_memory < Size.parse("64MB"):
            raise ValueError("`query_memory` must be at least 64MB")
