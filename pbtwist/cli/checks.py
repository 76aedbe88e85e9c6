"""What `pbtwist check` tries. A check returns what it found, or raises SetupError to say what to fix."""

import os
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import combinations
from pathlib import Path

from pbtwist.config.settings import Config
from pbtwist.config.values import ServerTls
from pbtwist.core.errors import SetupError
from pbtwist.decoding.dialects.ves import VesFormat
from pbtwist.decoding.library import Library
from pbtwist.ops.ssh import read_authorized_keys
from pbtwist.runtime.tls import read_certificates, server_options
from pbtwist.sinks.kafka import producer as kafka
from pbtwist.sources.ves.service import tls_options
from pbtwist.web.access import is_loopback, read_token


def checks(config: Config) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "settings", partial(_ports, config)
    yield "schemas", partial(_schemas, config)
    yield "data folder", partial(_data_folder, config.data_dir)
    for listen in config.listen:
        if listen.tls:
            yield f"certificate of port {listen.tcp}", partial(_certificate, listen.tls)
    if config.api.listen != "off":
        yield "API", partial(_api, config)
    if config.api.tls:
        yield "certificate of the API", partial(_certificate, config.api.tls)
    if keys := config.manhole.authorized_keys:
        yield "manhole", lambda: f"{len(read_authorized_keys(keys))} authorised keys"
    if config.cassandra.hosts:
        from pbtwist.stores import cassandra

        yield "Cassandra", partial(cassandra.check, config.cassandra, config.retention)
    if config.ves.tls:
        yield "certificate of the VES port", partial(_certificate, config.ves.tls)
    elif config.ves.java_stores:
        yield "key stores of the VES port", lambda: "they open" if tls_options(config.ves) else "not used"
    if config.ves.port != "off" or config.kafka.brokers:
        yield "Kafka", partial(kafka.check, config)


def _ports(config: Config) -> str:
    ports: list[tuple[str, object, str | None]] = [("TCP", config.ves.port, config.ves.interface or config.interface)]
    ports += [("TCP", port, "127.0.0.1") for port in (config.api.listen, config.metrics, config.manhole.ssh)]
    for listen in config.listeners:
        ports += [("UDP", listen.udp, listen.interface), ("TCP", listen.tcp, listen.interface)]
    taken = [each for each in ports if isinstance(each[1], int)]
    for (kind, port, interface), (*other, other_interface) in combinations(taken, 2):
        if [kind, port] == other and (interface == other_interface or None in (interface, other_interface)):
            raise SetupError(f"{kind} port {port} is used twice")
    return ", ".join(f"{kind} {port}" for kind, port, _ in taken) or "no ports"


def _schemas(config: Config) -> str:
    VesFormat(Library.load(config), config.ves)
    return "they compile, and hold the types that are named" if config.schemas else "none; senders bring their own"


def _data_folder(folder: Path) -> str:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SetupError(f"{nearest} is not a folder that this user can write to")
    return str(folder) if nearest == folder else f"{folder} will be made"


def _api(config: Config) -> str:
    if config.api.token_file:
        read_token(config.api.token_file)
        return "needs the token"
    where = config.api.listen
    interface = re.search(r"interface=((?:\\.|[^:])*)", str(where))
    if (
        isinstance(where, str)
        and where.startswith(("tcp", "ssl"))
        and not (interface and is_loopback(interface[1].replace("\\", "")))
    ):
        raise SetupError(f"{config.api.listen} would be open to other machines; set `token_file` in [api]")
    return "for this machine only"


def _certificate(files: ServerTls) -> str:
    server_options(files)
    certificate = read_certificates(files.cert)[0]
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not first <= datetime.now(UTC) <= last:
        raise SetupError(f"{files.cert} is valid only from {first:%Y-%m-%d} to {last:%Y-%m-%d}; get a new one")
    return f"{certificate.subject.rfc4514_string()} matches its key, and is valid until {last:%Y-%m-%d}"
