"""The flags of `twistd pbcollector`."""

import os
import re
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from os.path import expanduser
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace
from twisted.python import usage

from pbtwist.config.forms import is_off, loosely
from pbtwist.config.listen import Listen
from pbtwist.config.settings import Config, load_config, with_flag
from pbtwist.config.tables import TableReader
from pbtwist.core.errors import SetupError

_TWISTD_FLAGS = ("n", "nodaemon", "pidfile", "l", "logfile", "logger", "syslog", "reactor", "rundir", "uid", "gid")


class Options(usage.Options):
    parent: Any
    longdesc = "Flags override the config file, and all are optional. etc/pbtwist.toml explains every setting."
    optParameters: ClassVar[list[list[Any]]] = [
        ["config", "c", None, "A TOML file of settings."],
        ["port", "p", None, "UDP and TCP port for self-describing messages, or 'off'. [default: 3333]"],
        ["interface", "i", None, "The address that data ports listen on. [default: all, IPv4 and IPv6]"],
        ["data-dir", None, None, "Holds the journal and the embedded store. [default: ./pbtwist-data]"],
        ["keyspace", None, None, "Cassandra's keyspace. [default: pbtwist]"],
        ["ves-port", None, None, "TCP port for VES events. [default: off]"],
        ["hv-ves-config", None, None, "Run as HV-VES would, from its JSON file and environment."],
        ["api", None, None, "Query API and page: a loopback port, HOST:PORT or 'off'. [default: 8081]"],
        ["metrics", None, None, "Metrics and health: a loopback port, HOST:PORT or 'off'. [default: 6060]"],
    ]
    _LISTS = ("schemas", "cassandra", "kafka", "grpc-port")
    _KEYS: ClassVar[dict[str, str]] = {
        "port": "port",
        "interface": "interface",
        "data-dir": "data_dir",
        "schemas": "schemas",
        "cassandra": "cassandra.hosts",
        "keyspace": "cassandra.keyspace",
        "ves-port": "ves.port",
        "kafka": "kafka.brokers",
        "api": "api.listen",
        "metrics": "metrics",
    }

    def __init__(self) -> None:
        super().__init__()
        self.update(dict.fromkeys(self._LISTS))
        self._started_in = Path.cwd()

    def opt_schemas(self, path: str) -> None:
        """A .proto file, a descriptor set, or a folder that imports start from. There may be several."""
        self._add("schemas", path)

    def opt_cassandra(self, hosts: str) -> None:
        """HOST[:PORT],... Store rows in Cassandra; or 'off'."""
        self._add("cassandra", hosts)

    def opt_kafka(self, brokers: str) -> None:
        """HOST:PORT,... Kafka's brokers, for VES events, `publish` and [[consume]]; or 'off'."""
        self._add("kafka", brokers)

    def opt_grpc_port(self, port: str) -> None:
        """TCP port for Cisco's, Huawei's and gNMI's gRPC dial-out. [default: none]"""
        self._add("grpc-port", port)

    def _add(self, flag: str, value: str) -> None:
        self[flag] = [*(self[flag] or ()), value]

    def parseOptions(self, options: Sequence[str] | None = None) -> None:
        """A flag may be in any case, and one that takes a list may be followed by several words, as from `*.proto`."""
        words, flag = iter(sys.argv[1:] if options is None else options), ""
        spelt: list[str] = []
        for word in words:
            if word.startswith("-"):
                attached = re.fullmatch(r"(-[a-z])=?([a-zA-Z_-]*[^a-zA-Z_=-].*)", word)  # As in -p3333.
                name, has_value, value = (attached[1], "=", attached[2]) if attached else word.partition("=")
                flag = self._flag_for(name)
                if flag in ("help", "version"):
                    super().parseOptions([f"--{flag}"])  # This ends the process.
                is_missing = not has_value and (value := next(words, "-")).startswith("-")
                # An empty name, as from a variable that is not set, must not leave the collector without its settings.
                if is_missing or (flag.endswith("config") and not value):
                    raise usage.UsageError(f"--{flag} needs a value")
                if flag == "config" and any(each.startswith("--config=") for each in spelt):
                    raise usage.UsageError("--config is given twice, and only one file is read")
            elif flag in self._LISTS:
                value = word
            else:
                raise usage.UsageError(f"{word!r} follows no flag that takes it; a settings file goes after --config")
            spelt.append(f"--{flag}={value}")
        super().parseOptions(spelt)

    def _flag_for(self, typed: str) -> str:
        """As ever with Twisted, the start of a flag will do if no other starts so.

        A setting's name is not taken for the start of another word, as `--ca` would be for `--cassandra`.
        """
        flags, name = sorted(each.rstrip("=") for each in self.longOpt), loosely(typed)
        exact = {loosely(short): each for short, each in self.synonyms.items()} | {"h": "help"}
        found = [exact[name]] if name in exact else [each for each in flags if loosely(each).startswith(name)]
        if name in _TWISTD_FLAGS:
            raise usage.UsageError(f"{typed} is an option of twistd itself, so it goes before `pbcollector`")
        homes = TableReader(Config, Path()).homes_of(name)
        if len(found) == 1 and (not homes or name in (loosely(found[0]), found[0].partition("-")[0])):
            return found[0]
        if homes:
            raise usage.UsageError(
                f"{typed} is no flag, but a setting for the file that --config names: it goes {homes}"
            )
        close = found or get_close_matches(name, flags) or flags
        raise usage.UsageError(f"there is no flag {typed}; try --{', --'.join(close)}")

    def twistd_option(self, name: str) -> Any:
        """Return one of twistd's own options. There are none under `twist`, or in a .tac file."""
        return self.parent.get(name) if self.parent is not None else None

    def load(self) -> Config:
        """Read the settings. Relative paths start from twistd's --rundir, although it has yet to go there."""
        here = self._started_in / (self.twistd_option("rundir") or ".")
        if self["hv-ves-config"] and self["config"]:
            raise SetupError("give --config or --hv-ves-config, not both")
        if self["hv-ves-config"]:
            from pbtwist.hv_ves.settings import load_hv_ves_config

            config = load_hv_ves_config(here / expanduser(self["hv-ves-config"]), os.environ)  # noqa: PTH111
        else:
            config = load_config(here / expanduser(self["config"])) if self["config"] else Config()  # noqa: PTH111
        config = replace(config, data_dir=here / config.data_dir)
        for flag, key in self._KEYS.items():
            if (value := self[flag]) is not None:
                is_unused = flag in ("cassandra", "kafka") and all(map(is_off, value))
                config = with_flag(config, key, [] if is_unused else value, f"--{flag}", here)
        for text in self["grpc-port"] or ():
            port = with_flag(Config(), "port", text, "--grpc-port", here).port
            # One that is in the file keeps its `tls` and `allow`.
            if port != "off" and port not in [each.grpc for each in config.listen]:
                config = replace(config, listen=(*config.listen, Listen(grpc=port)))
        config.check_brokers()
        return config
