"""The `[api]` table."""

from pathlib import Path
from typing import Annotated

from pbtwist.config.forms import Duration, Place, Size, parse_size, whole_number
from pbtwist.config.sections import Section, ServerTls


class ApiSettings(Section, frozen=True):
    listen: Place = 8081  # It is a port on loopback, HOST:PORT, a Twisted endpoint string, or "off".
    token_file: Path | None = None
    read_token_file: Path | None = None  # This token can't drop or compact anything.
    tls: ServerTls | None = None
    max_queries: Annotated[int, whole_number(1, 64)] = 3  # So many run at once, and others wait their turn.
    query_threads: Annotated[int, whole_number(1, 256)] = 2
    query_memory: Size = parse_size("256MB")
    query_disk: Size = parse_size("4GB")
    query_timeout: Duration = 120

    def __post_init__(self) -> None:
        if self.query_memory < parse_size("64MB"):
            raise ValueError("`query_memory` must be at least 64MB")
