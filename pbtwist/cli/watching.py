"""`pbtwist tail` and `pbtwist top` show what a collector is doing, through its control socket."""

import json
import re
import shutil
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from pbtwist.cli.control import Control, data_dir_option, json_option, sender_option
from pbtwist.cli.grid import local_time, show_grid
from pbtwist.cli.parameters import seconds
from pbtwist.core.text import printable


@click.command()
@click.argument("table", required=False)
@sender_option
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many rows.")
@json_option
@data_dir_option
def tail(table: str | None, sender: str | None, count: int | None, as_json: bool, data_dir: Path) -> None:
    """Show rows as they are stored.

    TABLE is a table's name, the end of one, or a pattern with *. If rows come faster than they are read, some are
    skipped here, and the collector is not slowed.
    """
    shown = 0
    with Control(data_dir, "tail", table=table, sender=sender) as control:
        control.receive()
        click.echo("Waiting for rows. Ctrl-C stops.", err=True)
        for reply in control:
            rows = reply["rows"][: count and count - shown]
            if rows:
                click.echo("\n".join(json.dumps(row) if as_json else _line(**row) for row in rows))
            if (shown := shown + len(rows)) == count:
                return
            if reply["skipped"]:
                click.echo(f"({reply['skipped']:,} rows skipped)", err=True)


def _line(table: str, row: dict[str, Any]) -> str:
    head = f"{local_time(row.pop('T'), 'milliseconds')} {row.pop('Source')} {table.removeprefix('StatTable.')}"
    values = (f"{name}={_word(value)}" for name, value in row.items())
    return f"{click.style(head, dim=True)} {printable(' '.join(values))}"


def _word(value: object) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./:+-]+", value)
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@click.command()
@click.option("--interval", type=seconds(0.1), default="2s", help="The time over which rates are taken.")
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many reports.")
@click.option("--lines", type=click.IntRange(1), help="Lines in each of the lists. [default: what fits]")
@json_option
@data_dir_option
def top(interval: float, count: int | None, lines: int | None, as_json: bool, data_dir: Path) -> None:
    """Show live rates by sender and type, the backlog, losses and their senders, and the state of each gNMI target."""
    lines = lines or max(3, (shutil.get_terminal_size().lines - 14) // 3)
    with Control(data_dir, "top", interval=interval, lines=lines) as control:
        for report in islice(control, count):
            if as_json:
                click.echo(json.dumps(report))
                continue
            if sys.stdout.isatty() and count != 1:
                click.clear()
            _show(report)


def _show(report: dict[str, Any]) -> None:
    def listed(counts: dict[str, int]) -> str:
        return printable(", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)) or "none"

    click.echo(
        f"In       {report['messages_per_second']:,.1f} messages/s, making {report['rows_per_second']:,.1f} rows/s"
    )
    click.echo(f"Backlog  {listed(report['backlog'])}; the journal holds {decimal(report['journal_bytes'])}")
    if report["lag"]:
        click.echo(f"Lag      {listed(report['lag'])}")
    click.echo(f"Losses   {listed(report['losses'])}")
    for trouble in report["trouble"]:
        click.secho(f"Trouble  {printable(trouble)}", fg="red")
    click.echo()
    senders = [
        [
            each["sender"],
            f"{each['messages_per_second']:,.1f}",
            f"{each['messages']:,}",
            f"{max(0, each['silent_seconds']):,.0f}",
        ]
        for each in report["senders"]
    ]
    show_grid(["sender", "messages/s", "since start", "silent for (s)"], senders, right=(1, 2, 3))
    click.echo()
    types = [
        [each["type"], f"{each['messages_per_second']:,.1f}", f"{each['rows_per_second']:,.1f}"]
        for each in report["types"]
    ]
    show_grid(["type", "messages/s", "rows/s"], types, right=(1, 2))
    if report["sender_losses"]:
        click.echo()
        losses = [[each["sender"], each["text"], local_time(each["last"])] for each in report["sender_losses"]]
        show_grid(["sender", "loss", "last at"], losses)
    if report["targets"]:
        click.echo()
        targets = [
            [
                each["target"],
                str(each["subscription"]),
                each["state"],
                f"{each['error_seconds_ago']:,.0f} s ago: {each['last_error']}" if each["last_error"] else "",
            ]
            for each in report["targets"]
        ]
        show_grid(["gNMI target", "subscription", "state", "last error"], targets, right=(1,))
