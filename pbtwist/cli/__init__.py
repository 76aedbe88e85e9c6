"""The `pbtwist` command. A subcommand's module is imported only when it is used."""

import importlib
from typing import Any

import click

from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable

_MODULES = {
    "send": "send",
    "demo": "demo",
    "tables": "tables",
    "query": "query",
    "sql": "sql",
    "export": "export",
    "drop": "tables",
    "compact": "compact",
    "tail": "watching",
    "top": "watching",
    "rejects": "rejects",
    "discard": "discard",
    "backup": "backup",
    "shell": "shell",
    "check": "check",
    "protos": "protos",
}
"""This names the module of each subcommand, in the order of the help."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _MODULES.get(cmd_name)
        return getattr(importlib.import_module(f"{__name__}.{module}"), cmd_name) if module else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="pbtwist")
def main() -> None:
    """Send to, query and look inside a collector. The collector itself is `twistd pbcollector`."""
