"""`pbtwist move` takes the embedded store's history to Cassandra. `ops/moving/` does the work."""

from collections.abc import Sequence

import click

from pbtwist.cli.progress import interrupt_on_sigterm, progress
from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.core.text import counted, printable


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--delete", is_flag=True, help="Then delete the embedded store, if Cassandra has all its rows.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def move(delete: bool, flags: Sequence[str]) -> None:
    """Copy the embedded store's rows to Cassandra, with their UUIDs and times of arrival.

    FLAGS are those of the collector that now uses Cassandra, which may be running. Rows that Cassandra has are left
    out, so this may be interrupted and run again.

    \b
      pbtwist move --config /etc/pbtwist/pbtwist.toml
      pbtwist move --cassandra db1 --data-dir /var/lib/pbtwist --delete
    """
    from twisted.python.usage import UsageError

    from pbtwist.options import Options
    from pbtwist.runtime.ownership import make_files_private
    from pbtwist.stores.contract import StoreAway

    options = Options()
    try:
        options.parseOptions(flags)
    except UsageError as error:
        raise click.UsageError(f"{printable(str(error))}; see twistd pbcollector --help") from None
    make_files_private()
    interrupt_on_sigterm()
    try:
        _move(options.load(), delete)
    except StoreAway as away:
        raise SetupError(f"{away}. Nothing is lost, and this can be run again") from None
    except OSError as error:
        raise SetupError(f"{error.filename or 'the data folder'}: {error.strerror or error}") from None


def _move(config: Config, delete: bool) -> None:
    from pbtwist.ops.backup_files import MOVE
    from pbtwist.ops.moving import folder
    from pbtwist.ops.moving.tables import Mover, count_rows
    from pbtwist.ops.moving.writes import Writes
    from pbtwist.series.views import SeriesStore

    scratch, keyspace = config.data_dir / MOVE, config.cassandra.keyspace
    with folder.opened(config) as (source, destination):
        series, tables = SeriesStore(source, lambda: config.types), source.tables()
        writes = Writes(destination, scratch / f"{keyspace}.arrow")
        writes.finish_interrupted()
        with progress(count_rows(series), lambda rows: counted(rows, "row")) as advance:
            mover = Mover(series, destination, writes, scratch / "present", advance)
            for table in tables:
                mover.move(table)
        outcome = mover.outcome
        click.echo(
            f"Moved {counted(outcome.moved, 'row')} of {counted(len(tables), 'table')} to the keyspace {keyspace}"
            + f", which had {outcome.present:,} already" * bool(outcome.present)
        )
        if outcome.expired:
            click.echo(f"Left out {counted(outcome.expired, 'row')} that `retention` no longer keeps")
        for fault in outcome.faults:
            click.echo(printable(fault), err=True)
        if outcome.faults:
            raise SetupError("some rows are not moved, so keep the embedded store")
        if delete:
            folder.delete(source, config.data_dir)
        click.echo("Deleted the embedded store" if delete else "To delete the embedded store, run this with --delete")
