"""The `pbtwist` command. A subcommand's module is imported only when it is used."""

import importlib
from typing import Any

import click

from pbtwist.cli.parameters import forgiving, tidy_word
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable, suggestions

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
    "move": "move",
    "shell": "shell",
    "check": "check",
    "protos": "protos",
}
"""This names the module of each subcommand, in the order of the help."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if module := _MODULES.get(name := tidy_word(cmd_name)):
            return forgiving(getattr(importlib.import_module(f"{__name__}.{module}"), name))
        if not ctx.resilient_parsing:
            ctx.fail(f"there is no command {cmd_name!r}; try {suggestions(name, list(_MODULES))}")
        return None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "token_normalize_func": tidy_word},
)
@click.version_option(package_name="pbtwist")
def main() -> None:
    """Send to, query and look inside a collector. The collector itself is `twistd pbcollector`."""
