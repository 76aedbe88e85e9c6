"""The command `pbtwist discard`."""

from pathlib import Path

import click

from pbtwist.cli.control import Control, data_dir_option


@click.command()
@click.argument("sink")
@click.confirmation_option("--yes", "-y", prompt="Delete those messages for good?", help="Don't ask.")
@data_dir_option
def discard(sink: str, data_dir: Path) -> None:
    """Delete the backlog of a sink that the settings no longer have.

    The log and `pbtwist top` name each such SINK, as in kafka:perf3gpp.
    """
    with Control(data_dir, "discard", sink=sink) as control:
        click.echo(f"Discarded {control.receive()['discarded']:,} messages")
