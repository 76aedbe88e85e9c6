"""The flags of `twistd pbcollector`."""

import os
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace
from twisted.python import usage

from pbtwist.config.settings import Config, load_config, with_flags
from pbtwist.core.errors import SetupError


def _list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


class Options(usage.Options):
    parent: Any
    longdesc = "Flags override the config file, and all are optional. etc/pbtwist.toml explains every setting."
    optParameters: ClassVar[list[list[Any]]] = [
        ["config", "c", None, "A TOML file of settings."],
        ["port", "p", None, "UDP and TCP port for self-describing messages, or 'off'. [default: 3333]"],
        ["grpc-port", None, None, "TCP port for Cisco's, Huawei's and gNMI's gRPC dial-out. [default: none]"],
        ["interface", "i", None, "The address that data ports listen on. [default: all, IPv4 and IPv6]"],
        ["data-dir", None, None, "Holds the journal and the embedded store. [default: ./pbtwist-data]"],
        ["cassandra", None, None, "HOST[:PORT],... Store rows in Cassandra.", _list],
        ["keyspace", None, None, "Cassandra's keyspace. [default: pbtwist]"],
        ["ves-port", None, None, "TCP port for VES events. [default: off]"],
        ["kafka", None, None, "HOST:PORT,... Kafka's brokers, for VES events, `publish` and [[consume]].", _list],
        ["hv-ves-config", None, None, "Run as HV-VES would, from its JSON file and environment."],
        ["api", None, None, "Query API and page: a loopback port, HOST:PORT or 'off'. [default: 8081]"],
        ["metrics", None, None, "Metrics and health: a loopback port, HOST:PORT or 'off'. [default: 6060]"],
    ]
    _KEYS: ClassVar[dict[str, str]] = {
        "port": "port",
        "interface": "interface",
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
        self["schemas"] = None
        self._started_in = Path.cwd()

    def opt_schemas(self, path: str) -> None:
        """A .proto file, a descriptor set, or a folder that imports start from. May be repeated."""
        self["schemas"] = [*(self["schemas"] or ()), path]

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

            config = load_hv_ves_config(here / self["hv-ves-config"], os.environ)
        else:
            config = load_config(here / self["config"]) if self["config"] else Config()
        flags = {key: self[flag] for flag, key in self._KEYS.items() if self[flag] is not None}
        flags["data_dir"] = self["data-dir"] or str(config.data_dir)
        config = with_flags(config, flags, here)
        if self["grpc-port"] is not None:
            (added,) = with_flags(config, {"listen": [{"grpc": self["grpc-port"]}]}, here).listen
            if added.grpc not in [each.grpc for each in config.listen]:  # One in the file keeps its `tls` and `allow`.
                config = replace(config, listen=(*config.listen, added))
        config.check_brokers()
        return config
