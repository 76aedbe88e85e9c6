"""`pbtwist tables` lists the store's tables, and `pbtwist drop` removes some, through the API."""

import json
import shlex
from typing import Any
from urllib.parse import quote

import click

from pbtwist.cli.api_client import ApiClient, calls_api, complete_table
from pbtwist.cli.grid import local_time, show_grid
from pbtwist.core.durations import in_words
from pbtwist.core.text import counted, printable


@click.command()
@click.argument("text", default="", shell_complete=complete_table)
@click.option("--format", "-f", "style", type=click.Choice(["table", "names", "json"]), default="table",
              help="With columns and time spans, just the names, or a JSON object a line.")  # fmt: skip
@calls_api
def tables(client: ApiClient, text: str, style: str) -> None:
    """List the tables, with their columns, tags and time spans, and what identifies their series.

    With TEXT, list those that have it in their name or in a column's.
    """
    every = client.get("tables?with=columns" + ",span" * (style != "names"))
    found = [
        table for table in every if any(text.lower() in each["name"].lower() for each in (table, *table["columns"]))
    ]
    if text and not found:
        raise click.ClickException(f"no table or column has {text!r} in its name")
    if not every:
        click.echo("There are no tables yet. `pbtwist demo` sends some rows, and `pbtwist send` your own.", err=True)
    for number, table in enumerate(found):
        if style == "table":
            click.echo("\n" * bool(number), nl=False)
            _show(table)
        else:
            click.echo(json.dumps(table) if style == "json" else printable(table["name"]))


def _show(table: dict[str, Any]) -> None:
    click.secho(printable(table["name"]), bold=True, fg="cyan")
    span = f"from {' to '.join(map(local_time, table['span']))}" if table["span"] else "no rows"
    click.echo(f"  {span}" + (f", kept for {in_words(seconds)}" if (seconds := table.get("retention")) else ""))
    short = {each["name"]: printable(each["short_name"]) for each in table["columns"]}
    for series in table["series"]:
        keys, tags = (", ".join(map(short.__getitem__, series[part])) for part in ("keys", "tags"))
        click.echo(f"  a series is {keys}" + f"; and {tags}, where counters run side by side" * bool(tags))
    rows = [
        [each["short_name"], ", ".join(each["kinds"]), "tag" if each["index"] else "counter" * each["counter"]]
        for each in sorted(table["columns"], key=lambda column: not column["index"])
        if each["name"] not in ("T", "UUID")
    ]
    show_grid(["column", "type", ""], rows, indent="  ")


@click.command()
@click.argument("table", required=False, shell_complete=complete_table)
@click.option(
    "--type",
    "type_name",
    metavar="NAME",
    help="Remove all the tables of a type, or of a part of one. Give its whole name, as under [types].",
)
@click.option("--yes", "-y", is_flag=True, help="Don't ask.")  # fmt: skip
@calls_api
def drop(client: ApiClient, table: str | None, type_name: str | None, yes: bool) -> None:
    """Remove one TABLE, or all those of a type, with all their rows, for good.

    A table comes back, empty, if messages of its type still arrive.

    \b
      pbtwist drop --type demo.Router
      pbtwist drop --type gnmi.interfaces
      pbtwist drop queues
    """
    if bool(table) == bool(type_name):
        raise click.UsageError("give either a TABLE or --type NAME")
    covering = _covering_names(client)
    if table:
        doomed = [client.table(table)["name"]]
        own = covering.get(doomed[0], [""])
        path, below = own[0], [name for name, names in covering.items() if names[1:][-len(own) :] == own]
        stays = _listed(
            f"These stay, and repeat its tags; `pbtwist drop --type {shlex.quote(path)}` takes them too:", below
        )
    else:
        doomed, stays = _tables_of(type_name or "", covering), ""
    if not yes:
        described = [f"{printable(name)}, with {_rows(client.table(name, span=True))}" for name in doomed]
        shown = stays if table else "".join(f"{each}\n" for each in described)
        what = described[0] if table else f"{'these ' if len(doomed) > 1 else 'this '}{counted(len(doomed), 'table')}"
        click.confirm(f"{shown}Drop {what}?", abort=True, err=True)
    for name in reversed(doomed):  # No table then outlasts the one above it, even if this is interrupted.
        with client.call("DELETE", f"table/{quote(name, safe='')}") as response:
            click.echo(f"Dropped {printable(name)}")
            note = json.load(response).get("note")
    click.echo(stays * yes + (f"{printable(note)}\n" if note else ""), err=True, nl=False)


def _covering_names(client: ApiClient) -> dict[str, list[str]]:
    """Return, for each table in order, the names by which `--type` would take it."""
    from pbtwist.core.rows import TableName
    from pbtwist.stores.retention import covering_names

    names = sorted(TableName(each["stat_name"], each["display_name"]) for each in client.get("tables"))
    return {str(name): covering_names(name) for name in names}


def _tables_of(type_name: str, covering: dict[str, list[str]]) -> list[str]:
    """Only a whole name will do, as a tail or a package might take in more than was meant."""
    from pbtwist.query.names import nearest

    found = [name for name, names in covering.items() if type_name in names]
    # The type a.b and the field b of the type a have one name. It means the type, as that has no other.
    if found := [name for name in found if covering[name][-1] == type_name] or found:
        return found
    known = {name for names in covering.values() for name in names}
    hint = _listed("; the nearest are:", nearest(type_name, known)).rstrip() or ": nothing has been stored yet"
    raise click.ClickException(f"no stored type has the whole name {type_name!r}{hint}")


def _rows(table: dict[str, Any]) -> str:
    return f"its rows from {' to '.join(map(local_time, table['span']))}" if table["span"] else "no rows"


def _listed(title: str, names: list[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in [title, *(f"  {name}" for name in names)]) if names else ""
