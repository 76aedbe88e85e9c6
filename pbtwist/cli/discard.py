"""The command `pbtwist discard`."""

from pathlib import Path

import click

from pbtwist.cli.control import Control, data_dir_option


@click.command()
@click.argument("sink")
@click.option("--yes", "-y", is_flag=True, help="Don't ask.")
@data_dir_option
def discard(sink: str, yes: bool, data_dir: Path) -> None:
    """Delete the backlog of a sink that the settings no longer have.

    The log and `pbtwist top` name each such SINK, as in kafka:perf3gpp.
    """
    with Control(data_dir, "discard", sink=sink) as control:
        question = f"Delete {control.receive()['stranded']:,} messages for {sink}, for good?"
        control.send(agreed=yes or click.confirm(question, abort=True, err=True))
        click.echo(f"Discarded {control.receive()['discarded']:,} messages")
