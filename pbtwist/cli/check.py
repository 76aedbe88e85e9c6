"""`pbtwist check` builds the collector as a start would, and asks each component to check itself."""

import sys
from collections.abc import Sequence

import click

from pbtwist.cli.collector_flags import parse_flags
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable


# With a short option of its own, click would find -h in -c/home/pbtwist.toml. It is left to the collector's flags.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.option("--print-cql", is_flag=True, help="Only print the CQL that creates the Cassandra keyspace and tables.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def check(print_cql: bool, flags: Sequence[str]) -> None:
    """Check the settings, schemas and certificates, and reach Cassandra, Kafka and gNMI targets. Nothing is changed.

    FLAGS are those that `twistd pbcollector` would get.

    \b
      pbtwist check --config /etc/pbtwist/pbtwist.toml
      pbtwist check --print-cql --keyspace telemetry
    """
    from pbtwist.runtime.component import Finding
    from pbtwist.tap import Collector

    options = parse_flags(flags)
    if print_cql:
        from pbtwist.stores.cassandra.cluster import schema_cql
        from pbtwist.stores.retention import Retention

        config = options.load()
        click.echo(schema_cql(config.cassandra, Retention.of(config).longest))
        return
    failed = False
    for component in Collector(options.load).walk():
        try:
            component.configure()
            findings = list(component.findings())
        except SetupError as error:
            findings = [Finding(component.title, str(error), is_fault=True)]
        for title, text, is_fault in findings:
            verdict = click.style("FIX", fg="red") if is_fault else click.style("ok ", fg="green")
            first, *notes = [text] if is_fault else text.split("\n")
            click.echo(f"{verdict}  {printable(f'{title}: {first}')}")
            click.echo("".join(f"       {printable(note)}\n" for note in notes), nl=False)
            failed |= is_fault
    sys.exit(failed)
