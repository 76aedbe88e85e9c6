"""Defines the `[cassandra]` table of the settings, and checks what can be checked without a server."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pbtwist.config.forms import Word, whole_number
from pbtwist.config.hosts import read_server
from pbtwist.config.sections import ClientTls, Section

DEFAULT_PORT = 9042
Replicas = Annotated[int, whole_number(1)]
Consistency = Literal["LOCAL_QUORUM", "QUORUM", "EACH_QUORUM", "ALL", "LOCAL_ONE", "ONE", "TWO", "THREE"]


class CassandraSettings(Section, frozen=True):
    hosts: tuple[Word, ...] = ()  # If there are none, rows go to the embedded store.
    keyspace: str = "pbtwist"
    user: str | None = None
    password_file: Path | None = None
    tls: ClientTls | None = None
    server_name: str | None = None  # If all nodes' certificates share one name, this is it.
    local_dc: str | None = None
    replication: Replicas | dict[str, Replicas] | None = None  # A new keyspace gets these, locally or by centre.
    consistency: Consistency = "LOCAL_QUORUM"
    expire_stored_rows: bool = False  # Today's retention also applies to rows that were stored under a longer one.

    def __post_init__(self) -> None:
        for host in self.hosts:
            split_host(host)
        if not re.fullmatch(r"\w{1,48}", self.keyspace, re.ASCII):
            raise ValueError(f"{self.keyspace!r} can't be a keyspace: use up to 48 letters, digits and '_'")
        if bool(self.user) != bool(self.password_file):
            raise ValueError("`user` and `password_file` go together")
        if self.server_name and self.tls is None:
            raise ValueError("`server_name` needs `tls`")
        if self.replication == {}:
            raise ValueError("`replication` should be 1 or more, or a table of such numbers by data centre")


def split_host(text: str) -> tuple[str, int]:
    return read_server(text, "Cassandra host", DEFAULT_PORT)
