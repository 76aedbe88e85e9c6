"""The `pbtwist` command. Each subcommand is the module of its name, imported only when it is used."""

import importlib
from typing import Any

import click

from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable

_COMMANDS = (
    "send",
    "demo",
    "tables",
    "query",
    "export",
    "drop",
    "tail",
    "top",
    "rejects",
    "discard",
    "shell",
    "check",
    "protos",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="pbtwist")
def main() -> None:
    """Send to, query and look inside a collector. The collector itself is `twistd pbcollector`."""
