"""`pbtwist check`"""

import sys
from collections.abc import Sequence

import click

from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--print-cql", is_flag=True, help="Only print the CQL that creates the Cassandra keyspace and tables.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def check(print_cql: bool, flags: Sequence[str]) -> None:
    """Check the settings, schemas and certificates, and reach Cassandra and Kafka. Nothing is changed.

    FLAGS are those that `twistd pbcollector` would get.

    \b
      pbtwist check --config /etc/pbtwist/pbtwist.toml
      pbtwist check --print-cql --keyspace telemetry
    """
    from twisted.python.usage import UsageError

    from pbtwist.cli.checks import checks
    from pbtwist.options import Options

    options = Options()
    try:
        options.parseOptions(flags)
    except UsageError as error:
        raise click.UsageError(f"{error}; see twistd pbcollector --help") from None
    config = options.load()
    if print_cql:
        from pbtwist.stores.cassandra import schema_cql

        click.echo(schema_cql(config.cassandra, config.retention))
        return
    failed = False
    for subject, test in checks(config):
        try:
            verdict, text = click.style("ok ", fg="green"), test()
        except SetupError as error:
            verdict, text, failed = click.style("FIX", fg="red"), str(error), True
        click.echo(f"{verdict}  {printable(f'{subject}: {text}')}")
    sys.exit(failed)
