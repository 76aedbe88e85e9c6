"""The options of the commands that send."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from pbtwist.core.errors import SetupError

F = TypeVar("F", bound=Callable[..., Any])

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def destination_options(command: F) -> F:
    """Adds `to`, and `ca`, `cert` and `key`, which a Sender takes under those names."""
    for option in (
        click.option("--key", type=_FILE, help="The key of --cert, unless it is in that file."),
        click.option("--cert", type=_FILE, help="A client certificate, for TLS."),
        click.option("--ca", type=_FILE, help="The authority that signed the collector's certificate, for TLS."),
        click.option(
            "--to",
            default="localhost",
            envvar="PBTWIST_TO",
            help="HOST[:PORT] for TCP, or that after udp:// or tls://. The default port is 3333; with --ves, 6061.",
        ),
    ):
        command = option(command)
    return command


@contextmanager
def send_errors() -> Iterator[None]:
    from pbtwist.sending.links import SendError

    try:
        yield
    except SendError as error:
        raise SetupError(str(error)) from None
