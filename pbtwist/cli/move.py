"""`pbtwist move` takes the embedded store's history to Cassandra. `ops/moving/` does the work."""

from collections.abc import Sequence

import click

from pbtwist.cli.collector_flags import parse_flags
from pbtwist.cli.progress import interrupt_on_sigterm, progress
from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.core.text import counted, printable


# With a short option of its own, click would find -h in -c/home/pbtwist.toml, and end with its help and success.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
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
    from pbtwist.runtime.ownership import make_files_private
    from pbtwist.stores.contract import StoreAway

    options = parse_flags(flags)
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
    from pbtwist.ops.moving.tables import Mover, Outcome, count_rows
    from pbtwist.ops.moving.writes import Writes
    from pbtwist.series.views import SeriesStore

    scratch, keyspace = config.data_dir / MOVE, config.cassandra.keyspace
    with folder.opened(config) as (source, destination):
        series, tables = SeriesStore(source, lambda: config.types), source.tables()
        folder.require_no_misspelling(source, destination)

        def go_through(writes: Writes | None) -> Outcome:
            with progress(count_rows(series), lambda rows: counted(rows, "row")) as advance:
                mover = Mover(series, destination, writes, scratch / "scratch", advance)
                for table in tables:
                    mover.move(table)
            return mover.outcome

        writes = Writes(destination, scratch / f"{keyspace}.arrow")
        writes.finish_interrupted()
        outcome = go_through(writes)
        click.echo(
            f"Moved {counted(outcome.lacking, 'row')} of {counted(len(tables), 'table')} to the keyspace {keyspace}"
            + f", which had {outcome.present:,} already" * bool(outcome.present)
        )
        if outcome.expired:
            click.echo(f"Left out {counted(outcome.expired, 'row')} that `retention` no longer keeps")
        if delete and outcome.lacking and not outcome.faults:  # A node that is killed forgets its last writes.
            outcome = go_through(None)
            if outcome.lacking:
                outcome.faults.append(
                    f"Cassandra lacks {counted(outcome.lacking, 'row')} that it had, as after a node's crash or a "
                    "`drop`; run this again"
                )
        for fault in outcome.faults:
            click.echo(printable(fault), err=True)
        if outcome.faults:
            raise SetupError("some rows are not moved, so keep the embedded store")
        if delete:
            folder.delete(source, config.data_dir)
        click.echo("Deleted the embedded store" if delete else "To delete the embedded store, run this with --delete")
