"""Declares parameters that several commands share, and a way to apply several as one decorator."""

import functools
from collections.abc import Callable
from pathlib import Path

import click

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def option_group(*options: Decorator) -> Decorator:
    """Return one decorator that adds these options. The help lists them in this order."""
    return lambda command: functools.reduce(lambda function, option: option(function), reversed(options), command)


# A Sender takes `ca`, `cert` and `key` under the same names, so commands pass them on as they are.
destination_options = option_group(
    click.option(
        "--to",
        default="localhost",
        envvar="PBTWIST_TO",
        help="HOST[:PORT] for TCP, or that after udp:// or tls://. The default port is 3333; with --ves, 6061.",
    ),
    click.option("--ca", type=EXISTING_FILE, help="The authority that signed the collector's certificate, for TLS."),
    click.option("--cert", type=EXISTING_FILE, help="A client certificate, for TLS."),
    click.option("--key", type=EXISTING_FILE, help="The key of --cert, unless it is in that file."),
)
