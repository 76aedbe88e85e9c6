"""The command `pbtwist top`."""

import json
import shutil
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from pbtwist.cli.control import Control, data_dir_option, json_option
from pbtwist.cli.grid import show_grid
from pbtwist.core.text import printable


@click.command()
@click.option("--interval", type=click.FloatRange(0.1), default=2.0, help="Seconds over which rates are taken.")
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many reports.")
@click.option("--lines", type=click.IntRange(1), help="Senders and types to list. [default: what fits]")
@json_option
@data_dir_option
def top(interval: float, count: int | None, lines: int | None, as_json: bool, data_dir: Path) -> None:
    """Show live rates by sender and type, the backlog, and what was dropped."""
    lines = lines or max(3, (shutil.get_terminal_size().lines - 12) // 2)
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
        return printable(", ".join(f"{name}: {count:,}" for name, count in counts.items())) or "none"

    click.echo(
        f"In       {report['messages_per_second']:,.1f} messages/s, making {report['rows_per_second']:,.1f} rows/s"
    )
    click.echo(f"Backlog  {listed(report['backlog'])}; the journal holds {decimal(report['journal_bytes'])}")
    click.echo(f"Losses   {listed(report['losses'])}")
    for trouble in report["trouble"]:
        click.secho(f"Trouble  {printable(trouble)}", fg="red")
    click.echo()
    senders = [
        [
            each["sender"],
            f"{each['messages_per_second']:,.1f}",
            f"{each['messages']:,}",
            f"{each['silent_seconds']:,.0f}",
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
