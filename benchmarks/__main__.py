"""`make bench`"""

import importlib
from collections.abc import Iterator, Sequence

import click

from benchmarks.figures import Figure, show
from testbed import jvm

NEED_JAVA = ("cassandra", "kafka", "ves", "ves_connections")
PARTS = ("ingest", "interfaces", "series", "questions", "queries", "vendors", "grpc_streams", *NEED_JAVA)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--quick", is_flag=True, help="Smaller loads: minutes rather than an hour, and rougher.")
def main(parts: Sequence[str], quick: bool) -> None:
    """Run the benchmarks, or the named ones, and print one table."""

    def figures() -> Iterator[Figure]:
        for part in parts or PARTS:
            if part in NEED_JAVA and not jvm.available():
                yield Figure(part, "not run: it needs Java and Maven")
            else:
                yield from importlib.import_module(f"benchmarks.{part}").measure(quick)

    show(figures())


main()
