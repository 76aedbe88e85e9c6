"""`make soak`"""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from testbed import disks
from testbed.cassandra import Cassandra
from testbed.kafka import Kafka
from testbed.soak.run import Soak


@click.command()
@click.option("--seed", default=1, help="Chooses the faults, their order and their moments.")
@click.option(
    "--kills",
    default=100,
    type=click.IntRange(0, 500),
    help="How often the collector is killed, for each store. A longer run would pass the limit on rejects.",
)
@click.option(
    "--store", "stores", multiple=True, type=click.Choice(["embedded", "cassandra"]), default=["embedded", "cassandra"]
)
@click.option(
    "--bin",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Run another install's collector, from the folder that has its `twistd` and `pbtwist`.",
)
def main(seed: int, kills: int, stores: list[str], bin: Path | None) -> None:
    """Kill the collector, change its settings, stop its servers and fill its disk, then audit every message."""
    if bin:
        os.environ.pop("PYTHONPATH", None)  # it could make that install run this checkout's code
    if not disks.available():
        click.echo("Without root the disk is not filled.")
    failed = False
    for store in stores:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            kafka = stack.enter_context(Kafka(folder / "kafka"))
            cassandra = stack.enter_context(Cassandra(folder / "cassandra")) if store == "cassandra" else None
            disk = stack.enter_context(disks.small_disk(folder / "disk", 512)) if disks.available() else None
            soak = Soak(folder / "collector", seed, cassandra, kafka, disk, bin=bin)
            outcome = soak.run(soak.plan(kills), click.echo)
        click.echo(
            f"{store}: {outcome.messages:,} messages and {outcome.rejects:,} rejects through {dict(outcome.faults)}"
        )
        click.echo(f"The stops under a backlog left {outcome.backlogs} messages in the journal.")
        click.echo(f"A Sender was given {outcome.given:,} of them, and held {outcome.outstanding:,} across a restart.")
        verdict = f"0 lost, doubled or misread; {outcome.repeated_events:,} events reached Kafka more than once"
        click.echo("\n".join(outcome.complaints) or verdict)
        failed |= bool(outcome.complaints)
    sys.exit(failed)


main()
