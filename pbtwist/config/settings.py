"""The settings as a whole: those of a TOML file, with flags laid over them."""

import re
import tomllib
from operator import attrgetter
from pathlib import Path
from typing import Literal, TypeVar

from msgspec.structs import replace

from pbtwist.config.api import ApiSettings
from pbtwist.config.cassandra import CassandraSettings
from pbtwist.config.consume import Consume, check_consumers
from pbtwist.config.files import read_text
from pbtwist.config.forms import (
    Duration,
    Interface,
    Network,
    OwnRetention,
    Place,
    PortOrOff,
    Retention,
    Size,
    Word,
    parse_size,
)
from pbtwist.config.kafka import KafkaSettings
from pbtwist.config.listen import Listen
from pbtwist.config.outputs import Outputs
from pbtwist.config.sections import Section
from pbtwist.config.subscribe import Subscribe
from pbtwist.config.tables import TableReader, Where, settings_of
from pbtwist.config.ves import VesSettings
from pbtwist.core.errors import SetupError
from pbtwist.runtime.datadir import DEFAULT_DATA_DIR

S = TypeVar("S", bound=Section)


class TypeSettings(Section, frozen=True):
    keys: tuple[Word, ...] = ()
    time: str | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    path: str | None = None  # A vendor's rows with this sensor path are of the type, which their names don't reveal.
    retention: OwnRetention | None = None  # It is infinite for "forever". Without it, the one at the top applies.


class JournalSettings(Section, frozen=True):
    max_size: Size = parse_size("10GB")
    drain: Duration = 10


class ManholeSettings(Section, frozen=True):
    ssh: Place = "off"
    authorized_keys: Path | None = None

    def __post_init__(self) -> None:
        if self.ssh != "off" and self.authorized_keys is None:
            raise ValueError("`ssh` needs `authorized_keys`")


class Config(Outputs, frozen=True):
    """Its own `publish` and `rows` are those of the listener on `port`."""

    port: PortOrOff = 3333
    interface: Interface | None = None
    allow: tuple[Network, ...] | None = None
    data_dir: Path = DEFAULT_DATA_DIR
    schemas: tuple[Path, ...] = ()
    retention: Retention = None
    metrics: Place = 6060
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
        return tuple(
            replace(listen, interface=listen.interface or self.interface, allow=self.allowed_at(listen))
            for listen in default + self.listen
        )

    def allowed_at(self, port: Listen | VesSettings) -> tuple[str, ...] | None:
        """The `allow` at the top is for every port for data that has none of its own."""
        return self.allow if port.allow is None else port.allow

    @property
    def topics(self) -> list[str]:
        """Listeners, subscriptions and consumers publish their frames to these."""
        return sorted({each.publish for each in (*self.listeners, *self.subscribe, *self.consume) if each.publish})

    @property
    def uses_store(self) -> bool:
        return bool(self.listeners or self.subscribe or self.consume or self.ves.rows)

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
    text = read_text(file)
    try:
        return TableReader(Config, file.absolute().parent).read(tomllib.loads(text), Config, Where())
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file} is not TOML: {error}. {_toml_advice(text, str(error))}") from None
    except ValueError as error:
        raise SetupError(f"{file}: {error}") from None


def with_flag(section: S, key: str, value: object, flag: str, folder: Path) -> S:
    """Replace the setting of this dotted key by what a flag gives. Relative paths start from `folder`."""
    name, _, rest = key.partition(".")
    if rest:
        return replace(section, **{name: with_flag(getattr(section, name), rest, value, flag, folder)})
    try:
        value = TableReader(Config, folder).read(value, settings_of(type(section))[name], Where((name,), flag=flag))
    except ValueError as error:
        raise SetupError(str(error)) from None
    try:
        return replace(section, **{name: value})
    except ValueError as error:
        raise SetupError(f"{flag}: {error}") from None


def _toml_advice(text: str, error: str) -> str:
    """The line is not quoted, since it may hold a password."""
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    if re.match(r"Cannot (declare|overwrite)", error):
        return "A setting or [table] may be given once; each listener starts with [[listen]], in double brackets"
    if "\\" in line:
        return "Text with a backslash goes in single quotes"
    return 'Write name = "value", with text in straight quotes, lists as ["a", "b"], and comments after #'
