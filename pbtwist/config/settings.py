"""Settings: a TOML file, with flags laid over it. etc/pbtwist.toml explains each one."""

import tomllib
from ipaddress import ip_network
from pathlib import Path
from typing import Any, Literal, TypeVar, get_type_hints

import msgspec

from pbtwist.config.api import ApiSettings
from pbtwist.config.cassandra import CassandraSettings
from pbtwist.config.values import Duration, Off, Port, Section, ServerTls, Size, read_text
from pbtwist.config.ves import KafkaSettings, VesSettings
from pbtwist.core.errors import SetupError
from pbtwist.runtime.datadir import DEFAULT_DATA_DIR

S = TypeVar("S", bound=Section)

Framing = Literal["len32", "len16", "varint"]
TimeUnit = Literal["s", "ms", "us", "ns"]


class Listen(Section, frozen=True):
    udp: Port | None = None
    tcp: Port | None = None
    interface: str | None = None
    framing: Framing = "len32"
    type: str | None = None
    allow: tuple[str, ...] | None = None
    receive_buffer: Size = Size.parse("32MiB")
    tls: ServerTls | None = None

    def __post_init__(self) -> None:
        if self.udp is None and self.tcp is None:
            raise ValueError("a listener needs `udp` or `tcp`")
        if self.udp and self.tls:
            raise ValueError("`tls` can't protect `udp`; give that port a listener of its own")
        if self.tcp is None and self.framing != "len32":
            raise ValueError("`framing` is for `tcp`; a datagram holds one message")
        for network in self.allow or ():
            ip_network(network, strict=False)


class TypeSettings(Section, frozen=True):
    keys: tuple[str, ...] = ()
    time: str | None = None
    time_unit: TimeUnit | None = None


class JournalSettings(Section, frozen=True):
    max_size: Size = Size.parse("10GB")
    drain: Duration = Duration.parse("10s")


class ManholeSettings(Section, frozen=True):
    ssh: Port | str = "off"
    authorized_keys: Path | None = None

    def __post_init__(self) -> None:
        if self.ssh != "off" and self.authorized_keys is None:
            raise ValueError("`ssh` needs `authorized_keys`")


class Config(Section, frozen=True):
    port: Port | Off = 3333
    interface: str | None = None
    data_dir: Path = DEFAULT_DATA_DIR
    schemas: tuple[Path, ...] = ()
    retention: Duration | None = None
    metrics: Port | str = 6060
    listen: tuple[Listen, ...] = ()
    types: dict[str, TypeSettings] = {}  # noqa: RUF012 (msgspec copies it)
    journal: JournalSettings = JournalSettings()
    api: ApiSettings = ApiSettings()
    manhole: ManholeSettings = ManholeSettings()
    cassandra: CassandraSettings = CassandraSettings()
    kafka: KafkaSettings = KafkaSettings()
    ves: VesSettings = VesSettings()

    @property
    def listeners(self) -> tuple[Listen, ...]:
        """All that take statistics, the one on `port` included."""
        default = () if self.port == "off" else (Listen(udp=self.port, tcp=self.port),)
        return tuple(
            msgspec.structs.replace(listen, interface=listen.interface or self.interface)
            for listen in default + self.listen
        )


def load_config(file: Path) -> Config:
    try:
        return _convert(tomllib.loads(read_text(file)), Config, file.absolute().parent)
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
                value = _convert(value, get_type_hints(type(section), include_extras=True)[name], folder)
            section = msgspec.structs.replace(section, **{name: value})
        except ValueError as error:
            raise SetupError(f"{value!r} won't do for `{key}`: {error}") from None
    return section


def _convert(value: object, kind: Any, folder: Path) -> Any:
    def decode(kind: Any, value: Any) -> object:
        return folder / Path(value).expanduser() if kind is Path else kind.parse(value)

    try:
        return msgspec.convert(value, kind, dec_hook=decode)
    except msgspec.ValidationError as error:
        text = str(error).replace("Object contains unknown field", "unknown setting")
        raise ValueError(text.replace(" - at `$.", ", at `").replace("`object", "`table")) from None
