"""The settings as a whole: those of a TOML file, with flags laid over them."""

import os
import tomllib
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, TypeVar, get_type_hints

import msgspec
from msgspec.structs import replace

from pbtwist.config.api import ApiSettings
from pbtwist.config.cassandra import CassandraSettings
from pbtwist.config.consume import Consume, check_consumers
from pbtwist.config.listen import Listen
from pbtwist.config.outputs import Outputs
from pbtwist.config.subscribe import Subscribe
from pbtwist.config.values import Duration, Off, Port, Section, Size, read_text
from pbtwist.config.ves import KafkaSettings, VesSettings
from pbtwist.core.errors import SetupError
from pbtwist.core.text import validation_text
from pbtwist.runtime.datadir import DEFAULT_DATA_DIR

S = TypeVar("S", bound=Section)


class TypeSettings(Section, frozen=True):
    keys: tuple[str, ...] = ()
    time: str | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    path: str | None = None  # A vendor's rows with this sensor path are of the type, which their names don't reveal.


class JournalSettings(Section, frozen=True):
    max_size: Size = Size.parse("10GB")
    drain: Duration = Duration.parse("10s")


class ManholeSettings(Section, frozen=True):
    ssh: Port | str = "off"
    authorized_keys: Path | None = None

    def __post_init__(self) -> None:
        if self.ssh != "off" and self.authorized_keys is None:
            raise ValueError("`ssh` needs `authorized_keys`")


class Config(Outputs, frozen=True):
    """Its own `publish` and `rows` are those of the listener on `port`."""

    port: Port | Off = 3333
    interface: str | None = None
    data_dir: Path = DEFAULT_DATA_DIR
    schemas: tuple[Path, ...] = ()
    retention: Duration | None = None
    metrics: Port | str = 6060
    listen: tuple[Listen, ...] = ()
    subscribe: tuple[Subscribe, ...] = ()
    consume: tuple[Consume, ...] = ()
    types: dict[str, TypeSettings] = {}  # noqa: RUF012 (msgspec copies it)
    lookups: dict[str, Path] = {}  # noqa: RUF012 (msgspec copies it)
    journal: JournalSettings = JournalSettings()
    api: ApiSettings = ApiSettings()
    manhole: ManholeSettings = ManholeSettings()
    cassandra: CassandraSettings = CassandraSettings()
    kafka: KafkaSettings = KafkaSettings()
    ves: VesSettings = VesSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_consumers(self.consume)

    @property
    def listeners(self) -> tuple[Listen, ...]:
        """These are all the listeners that take statistics, the one on `port` included."""
        default = (
            () if self.port == "off" else (Listen(udp=self.port, tcp=self.port, publish=self.publish, rows=self.rows),)
        )
        return tuple(replace(listen, interface=listen.interface or self.interface) for listen in default + self.listen)

    @property
    def topics(self) -> list[str]:
        """Listeners, subscriptions and consumers publish their frames to these."""
        return sorted({each.publish for each in (*self.listeners, *self.subscribe, *self.consume) if each.publish})

    @property
    def uses_ves(self) -> bool:
        """With no port, and brokers that have no other use, a collector still publishes the events in its journal."""
        return self.ves.port != "off" or bool(self.kafka.brokers and not (self.topics or self.consume))

    @property
    def uses_kafka(self) -> bool:
        return self.uses_ves or bool(self.kafka.brokers)

    @property
    def sockets(self) -> list[Listen]:
        """These are the listeners again, with each port apart."""
        return [socket for each in self.listeners for socket in each.sockets]

    def check_brokers(self) -> None:
        """A flag may give the brokers, so this can't be checked as the file is read."""
        if self.topics and not self.kafka.brokers:
            raise SetupError(f"to `publish` to {self.topics[0]}, give `brokers` in [kafka], or --kafka")
        if self.consume and not self.kafka.brokers:
            raise SetupError(f"to consume {self.consume[0].topic}, give `brokers` in [kafka], or --kafka")

    def socket_like(self, socket: Listen) -> Listen:
        """Return these settings' listener for the address and port of that socket, or else the socket itself."""
        where = attrgetter("udp", "tcp", "grpc", "interface")
        return next((each for each in self.sockets if where(each) == where(socket)), socket)


def load_config(file: Path) -> Config:
    try:
        return _convert(_tidied("", tomllib.loads(read_text(file))), Config, file.absolute().parent)
    except ValueError as error:
        raise SetupError(f"{file}: {error}") from None


def with_flags(section: S, flags: dict[str, Any], folder: Path) -> S:
    """Replace some settings, named by dotted key. Relative paths start from `folder`."""
    for key, value in flags.items():
        name, _, rest = key.partition(".")
        try:
            if rest:
                value = with_flags(getattr(section, name), {rest: value}, folder)
            else:
                value = _convert(
                    value := _tidied(name, value), get_type_hints(type(section), include_extras=True)[name], folder
                )
            section = replace(section, **{name: value})
        except ValueError as error:
            raise SetupError(f"{value!r} won't do for `{key}`: {error}") from None
    return section


def _tidied(key: str, value: object) -> object:
    """Wherever a port is meant, take "3333" for a number, and "OFF" for "off"."""
    if isinstance(value, dict):
        return {name: _tidied(name, item) for name, item in value.items()}
    if isinstance(value, list) and key == "listen":
        return [_tidied("", item) for item in value]
    if isinstance(value, str) and key in ("port", "metrics", "listen", "ssh", "udp", "tcp", "grpc"):
        return int(value) if value.strip().isdecimal() else "off" if value.strip().lower() == "off" else value
    return value


def _convert(value: object, kind: Any, folder: Path) -> Any:
    def decode(kind: Any, value: Any) -> object:
        return folder / os.path.expanduser(value) if kind is Path else kind.parse(value)  # noqa: PTH111

    try:
        return msgspec.convert(value, kind, dec_hook=decode)
    except msgspec.ValidationError as error:
        text = validation_text(error).replace("Object contains unknown field", "unknown setting")
        raise ValueError(text.replace("`object", "`table")) from None
