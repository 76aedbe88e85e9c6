"""Reads settings from HV-VES's own files and environment variables.

Its YAML file overrides its JSON file, key by key. Unknown keys are ignored, as HV-VES ignores them, unless one
is plainly a known key in the wrong spelling. No error made here quotes a value that could be a password.
"""

import json
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from pbtwist.config.api import ApiSettings
from pbtwist.config.files import read_text
from pbtwist.config.forms import PORT, SIZE, Form, loosely
from pbtwist.config.kafka import KafkaSettings
from pbtwist.config.settings import Config, JournalSettings
from pbtwist.config.ves import Domain, JavaStores, VesSettings
from pbtwist.core.errors import SetupError
from pbtwist.core.text import validation_text

DEFAULT_YAML = "/app-config/application_config.yaml"
_STORE_KEYS = [f"security.keys.{store}Store{file}" for store in ("key", "trust") for file in ("File", "PasswordFile")]

T = TypeVar("T")
_Positive = Annotated[int, msgspec.Meta(gt=0)]


class _Secret(str):
    def __repr__(self) -> str:
        return "<secret>"


class _Login(KafkaSettings, frozen=True, kw_only=True):
    """HV-VES has its passwords inline, which a TOML file may not."""

    secret: _Secret

    def has_password(self) -> bool:
        return True

    def password(self) -> str:
        return str(self.secret)


class _Credentials(Struct):
    username: Annotated[str, msgspec.Meta(min_length=1)]
    password: Annotated[str, msgspec.Meta(min_length=1)]


class _KafkaInfo(Struct):
    bootstrap_servers: str
    topic_name: str
    max_payload_size_bytes: _Positive = 1 << 20


class _Stream(Struct):
    kafka_info: _KafkaInfo
    aaf_credentials: _Credentials | None = None


class _Document(Struct):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = field(name="server.listenPort", default=6061)
    idle: Annotated[int, msgspec.Meta(ge=0)] = field(name="server.idleTimeoutSec", default=60)
    reread: _Positive = field(name="cbs.requestIntervalSec", default=5)
    plain: bool = field(name="security.sslDisable", default=False)
    streams_publishes: dict[str, dict[str, Any]] = {}


_KEYS = [(key,) for key in (*_Document.__struct_encode_fields__, *_STORE_KEYS)]
_STREAM_KEYS = [
    *(("kafka_info", key) for key in _KafkaInfo.__struct_fields__),
    *(("aaf_credentials", key) for key in _Credentials.__struct_fields__),
    ("type",),
]


class _TextLoader(yaml.SafeLoader):
    """This loader leaves numbers and dates as they were typed, so that a password of 0123 stays that."""


for _kind in ("int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def load_hv_ves_config(file: Path, environ: Mapping[str, str]) -> Config:
    yaml_file = Path(environ.get("CBS_CLIENT_CONFIG_PATH") or DEFAULT_YAML)
    settings: dict[str, object] = {}
    for source, keys in ((file, _read_json(file)), (yaml_file, _read_yaml(yaml_file, environ))):
        _check_spelling(keys, _KEYS, str(source))
        settings |= keys
    files = f"{file} or {yaml_file}"
    document = _convert(settings, _Document, files)
    for name, stream in document.streams_publishes.items():
        if "kafka_info" in stream and loosely(stream.get("type")) not in ("kafka", "messagerouter", "datarouter"):
            raise SetupError(f"the stream {name!r} of {yaml_file} has `kafka_info`, so it needs `type: kafka`")
        _check_spelling(stream, _STREAM_KEYS, f"the stream {name!r} of {yaml_file}")
    streams = {
        name: _convert(stream, _Stream, f"the stream {name!r} of {yaml_file}")
        for name, stream in document.streams_publishes.items()
        if loosely(stream.get("type")) == "kafka"
    }
    if not streams:
        raise SetupError(f"{yaml_file} has no route: `streams_publishes` needs a stream with `type: kafka`")
    try:
        ves = VesSettings(
            port=document.port,
            java_stores=None if document.plain else _stores(settings, file.absolute().parent),
            idle_timeout=document.idle or None,
            max_payload=max(stream.kafka_info.max_payload_size_bytes for stream in streams.values()),
            rows=False,
            default_routes=False,
            domains={name: _route(stream, environ) for name, stream in streams.items()},
            reread=document.reread,
        )
    except ValueError as error:
        raise SetupError(f"{files}: {error}") from None
    health = _variable(environ, "VESHV_HEALTH_CHECK_API_PORT", PORT) or 6060
    size = _variable(environ, "PBTWIST_JOURNAL_MAX_SIZE", SIZE)
    return Config(
        port="off",
        api=ApiSettings(listen="off"),
        metrics=f"{'tcp6' if socket.has_dualstack_ipv6() else 'tcp'}:{health}",
        journal=JournalSettings(max_size=size) if size else JournalSettings(),
        ves=ves,
    )


def _read_json(file: Path) -> dict[str, object]:
    try:
        return _convert(json.loads(read_text(file)), dict[str, Any], str(file))
    except json.JSONDecodeError as error:
        raise SetupError(f"{file} is not JSON: {error}") from None


def _read_yaml(file: Path, environ: Mapping[str, str]) -> dict[str, object]:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in environ:
            raise SetupError(f"{file} uses the environment variable {match[1]}, which is not set")
        return environ[match[1]]

    def substitute(value: object) -> object:
        if isinstance(value, dict):
            return {substitute(key): substitute(item) for key, item in value.items() if item is not None}
        return re.sub(r"\$\{([^}]+)\}", variable, value) if isinstance(value, str) else value

    if not file.exists():
        raise SetupError(f"{file}, which should hold the routes, is missing; CBS_CLIENT_CONFIG_PATH names another file")
    try:
        document = yaml.load(read_text(file), _TextLoader)
    except yaml.YAMLError as error:  # The error's own text quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise SetupError(f"{file} is not YAML{where}; check indents (no tabs), colons and quotes") from None
    return _convert(substitute(document or {}), dict[str, Any], str(file))


def _convert(value: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where}: {validation_text(error)}") from None


def _check_spelling(table: Mapping[str, object], known: Sequence[tuple[str, ...]], where: str) -> None:
    """Refuse a known key in another case or at another depth, as `server: {listenPort: 1}` for `server.listenPort`."""

    def paths(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        yield path
        for key, item in value.items() if isinstance(value, Mapping) else ():
            yield from paths(item, (*path, str(key)))

    meant = {loosely(".".join(path)): path for path in known}
    for path in paths(table, ()):
        if (right := meant.get(loosely(".".join(path)), path)) != path:
            raise SetupError(f"{where}: HV-VES would ignore `{': '.join(path)}`; write it as `{': '.join(right)}`")


def _stores(settings: Mapping[str, object], folder: Path) -> JavaStores:
    if missing := [key for key in _STORE_KEYS if not settings.get(key)]:
        raise ValueError(f"TLS needs {', '.join(missing)}; or set security.sslDisable to true")
    files = {key: folder / str(settings[key]) for key in _STORE_KEYS}
    for key, file in files.items():
        if not os.path.exists(file):  # noqa: PTH110 (Path.exists raises if a folder is closed to this user)
            raise ValueError(
                f"TLS is on, and its {key}, {file}, is missing or out of reach; for plain text, as HV-VES's own image"
                " has by default, set security.sslDisable to true"
            )
    return JavaStores(*files.values())


def _route(stream: _Stream, environ: Mapping[str, str]) -> Domain:
    brokers = tuple(stream.kafka_info.bootstrap_servers.replace(",", " ").split())
    if not brokers:
        raise ValueError(f"`bootstrap_servers` is empty for the topic {stream.kafka_info.topic_name}")
    if environ.get("USE_SCRAM", "").strip().lower() == "true":
        jaas = environ.get("JAAS_CONFIG", "")
        user, password = _jaas(jaas, "username"), _jaas(jaas, "password")
        kafka: KafkaSettings = _Login(brokers=brokers, user=user, secret=_Secret(password))
    elif login := stream.aaf_credentials:
        kafka = _Login(brokers=brokers, user=login.username, secret=_Secret(login.password), mechanism="PLAIN")
    else:
        kafka = KafkaSettings(brokers=brokers)
    return Domain(topic=stream.kafka_info.topic_name, kafka=kafka)


def _jaas(line: str, wanted: str) -> str:
    """Return one option of a line such as `ScramLoginModule required username="u" password="p";`."""
    for name, double, single, bare in re.findall(
        r"""(\w+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;]+))""", line
    ):
        if name == wanted and (value := double or single or bare):
            return re.sub(r"\\(.)", r"\1", value)
    raise SetupError(f'USE_SCRAM is true, so JAAS_CONFIG should be a JAAS line with {wanted}="..."')


def _variable(environ: Mapping[str, str], name: str, form: Form) -> Any:
    try:
        return form.read(environ[name], name) if environ.get(name) else None
    except ValueError as error:
        raise SetupError(str(error)) from None
