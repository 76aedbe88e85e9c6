"""Talks to a running collector through the socket in its data folder.

Each request and each reply is one line of JSON. A reply that holds an error is raised as SetupError.
"""

import contextlib
import json
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from pbtwist.core.addresses import sender_name
from pbtwist.core.errors import SetupError
from pbtwist.runtime.datadir import CONTROL_SOCKET, DEFAULT_DATA_DIR

data_dir_option = click.option(
    "--data-dir",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    default=DEFAULT_DATA_DIR,
    envvar="PBTWIST_DATA_DIR",
    help="The collector's data folder.",
)
sender_option = click.option(
    "--sender",
    type=sender_name,
    help="Only those from this sender, as `pbtwist top` lists it: an IP address, or kafka:TOPIC. No name is looked up.",
    metavar="SENDER",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")


class Control(contextlib.AbstractContextManager["Control"]):
    def __init__(self, data_dir: Path, command: str, **arguments: object) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with contextlib.chdir(data_dir):  # A socket's path may have only about 100 bytes.
                self._socket.connect(CONTROL_SOCKET)
        except PermissionError:
            raise SetupError(f"only the collector's own user may look inside {data_dir}") from None
        except OSError:
            raise SetupError(f"no collector is running on {data_dir}; name its folder with --data-dir") from None
        self._lines = self._socket.makefile("rb")
        self.send(command=command, **arguments)

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        self._socket.close()

    def __iter__(self) -> Iterator[Any]:
        while "done" not in (reply := self.receive()):
            yield reply

    def send(self, **request: object) -> None:
        with contextlib.suppress(ConnectionError):  # The next `receive` reports it.
            self._socket.sendall(json.dumps(request).encode() + b"\n")

    def receive(self) -> Any:
        line = b""
        with contextlib.suppress(ConnectionError):
            line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise SetupError("the collector closed the connection")
        reply = json.loads(line)
        if "error" in reply:
            raise SetupError(reply["error"])
        return reply
