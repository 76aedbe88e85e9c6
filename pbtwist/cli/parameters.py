"""Declares parameters that several commands share, and has every command read its flags as the settings are read."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pbtwist.config.forms import Form, whole_number
from pbtwist.core.durations import LENGTHS, parse_seconds
from pbtwist.core.text import printable

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class FormType(click.ParamType):  # type: ignore[type-arg]
    """A flag of this type is read by a form, whose error says what to write."""

    def __init__(self, name: str, form: Form) -> None:
        self.name, self._form = name, form

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._form.read(value, "it")
        except ValueError as error:
            self.fail(printable(str(error)), param, ctx)


def seconds(least: float) -> FormType:
    """Return the type of a flag that takes a length of time, in which a number alone is seconds."""

    def parse(value: object) -> float:
        text = str(value).strip()
        if (length := float(parse_seconds(text + "s" * bool(re.fullmatch(r"[\d.]+", text))))) < least:
            raise ValueError
        return length

    return FormType("length", Form(f"{least:g} seconds or more: a number of seconds, or {LENGTHS}", parse))


# To the resolver, a number alone would be an IPv4 address: 3333 is 0.0.13.5.
_DESTINATION = FormType(
    "address", Form("", lambda text: re.sub(r"^(\w+://)?:?(?=\d+$)", r"\1localhost:", text.strip()))
)


def tidy_word(word: str) -> str:
    """Click passes the names of commands and flags, and choices, through this before it compares them."""
    return word.strip().lower().replace("_", "-")


def forgiving(command: click.Command) -> click.Command:
    """Have a command read whole numbers as the settings do, and find `~` in a path where the shell has left it."""
    for parameter in command.params:
        kind = parameter.type
        if isinstance(kind, click.types.IntParamType):
            most = getattr(kind, "max", None)
            parameter.type = FormType("number", whole_number(getattr(kind, "min", None) or 0, most))
        elif type(kind) is click.Path:
            parameter.type = _HomePath(kind)
    return command


class _HomePath(click.Path):
    def __init__(self, plain: Any) -> None:
        vars(self).update(vars(plain))

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111 (it leaves an unknown user alone)


def option_group(*options: Decorator) -> Decorator:
    """Return one decorator that adds these options. The help lists them in this order."""
    return lambda command: functools.reduce(lambda function, option: option(function), reversed(options), command)


# A Sender takes `ca`, `cert` and `key` under the same names, so commands pass them on as they are.
destination_options = option_group(
    click.option(
        "--to",
        type=_DESTINATION,
        default="localhost",
        envvar="PBTWIST_TO",
        help="HOST[:PORT] for TCP, or that after udp:// or tls://. The default port is 3333; with --ves, 6061.",
    ),
    click.option("--ca", type=EXISTING_FILE, help="The authority that signed the collector's certificate, for TLS."),
    click.option("--cert", type=EXISTING_FILE, help="A client certificate, for TLS."),
    click.option("--key", type=EXISTING_FILE, help="The key of --cert, unless it is in that file."),
)
