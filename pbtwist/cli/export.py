"""`pbtwist export` streams a table's rows from the API into a file, in bounded memory."""

import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import IO, Any

import click

from pbtwist.cli.answers import copy_csv
from pbtwist.cli.api_client import BROKEN_OFF, ApiClient, calls_api, pieces, show_warnings
from pbtwist.cli.progress import interrupt_on_sigterm
from pbtwist.cli.selection import ListCommand, Selection, selects_rows
from pbtwist.core.errors import SetupError
from pbtwist.core.text import counted
from pbtwist.query.fields import parse_field

_ROW_GROUP_BYTES = 64 << 20


@click.command(cls=ListCommand)
@selects_rows(None)
@click.option("--output", "-o", required=True, type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
              help="FILE.parquet, FILE.csv, or - for standard output.")  # fmt: skip
@click.option("--format", "-f", "style", type=click.Choice(["parquet", "csv"], case_sensitive=False),
              help="[default: by the file's name]")  # fmt: skip
@click.option("--force", is_flag=True, help="Replace the file if there is one.")
@calls_api
def export(client: ApiClient, selection: Selection, output: Path, style: str | None, force: bool) -> None:
    """Write a table's rows to Parquet or CSV, by default all of them.

    Rows stream in the store's order, however many there are.

    \b
    pbtwist export ingress_stats -o ports.parquet
    pbtwist export ingress_stats -o ports.csv --last 1d --select T if_name if_octets
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    style = style or ("csv" if str(output) == "-" else output.suffix.lower().lstrip("."))
    if style not in ("parquet", "csv"):
        raise click.UsageError("end the file's name in .parquet or .csv, or give --format")
    if str(output) != "-" and output.is_file() and not force:
        raise SetupError(f"{output} exists; give --force to replace it")
    interrupt_on_sigterm()
    body = selection.body
    plain = not any(parse_field(field).is_aggregate for field in selection.fields)

    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), "rows", TimeRemainingColumn())
    written = 0
    with _writing(output) as file, Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        if style == "parquet" and file.isatty():
            raise click.UsageError("Parquet is not text, and a terminal would act on it; write it to a file or a pipe")
        task = bar.add_task("", total=None)
        if is_counted := console.is_terminal and plain:
            bar.update(task, total=_count(client, body))
        with client.call("POST", f"export?format={'csv' if style == 'csv' else 'arrow'}", body) as response:
            for written in (copy_csv if style == "csv" else _write_parquet)(response, file):
                bar.update(task, completed=written)
            list(pieces(response))  # Arrow's stream ends first, and the warnings are ready when the response has.
    click.echo(f"Wrote {counted(written, 'row')}" + f" to {output}" * (str(output) != "-"), err=True)
    if not plain and (name := response.headers.get("x-export-id")):
        show_warnings(_warnings(client, name))
    if not written and not is_counted:
        with suppress(click.ClickException):  # Only a query looks for the reason why it has no rows.
            list(client.rows(body | {"limit": 1}))


def _warnings(client: ApiClient, export_id: str) -> list[str]:
    """The file is whole by now, so it is no failure if a proxy sends this request to another collector."""
    try:
        return list(client.get(f"export/{export_id}")["warnings"])
    except (click.ClickException, SetupError) as error:
        return [f"The export is whole, but its warnings, if it has any, could not be fetched: {error}"]


def _count(client: ApiClient, body: dict[str, Any]) -> int | None:
    """Count the rows for the progress bar. If the collector refuses, the export goes on without a total."""
    try:
        total = sum(json.loads(row)["COUNT(*)"] for row in client.rows(body | {"select_fields": ["COUNT(*)"]}))
    except click.ClickException:
        return None
    return min(total, body["limit"] or total)


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for writing. It gets its name only once it is whole, even if another export has the same in mind."""
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    is_device = path.exists() and not path.is_file()
    target = path if is_device else Path(os.path.realpath(path))  # A link stays, and its file is replaced.
    partial = target if is_device else target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        old = target.stat() if target.is_file() else None
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)) as file:
            if old:
                _copy_access(old, file.fileno())
            yield file
        partial.replace(target)
    except OSError as error:
        raise SetupError(f"can't write {path}: {error.strerror or error}") from None
    finally:
        if not is_device:
            partial.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """Whoever could not read the old file must not be able to read the new one, so no other group gets its rights."""
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with suppress(OSError):  # A user may choose only among their own groups, and only root may give a file away.
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, old.st_mode & (0o777 if os.fstat(descriptor).st_gid == old.st_gid else 0o707))


def _write_parquet(response: HTTPResponse, file: IO[bytes]) -> Iterator[int]:
    """Write the response's Arrow stream as Parquet, and yield the number of rows so far."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = size = 0
    group = []
    try:
        with (
            pa.ipc.open_stream(response) as reader,
            pq.ParquetWriter(file, reader.schema, compression="zstd") as writer,
        ):
            for batch in reader:
                group.append(batch)
                rows, size = rows + len(batch), size + batch.nbytes
                if size >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
                yield rows
            writer.write_table(pa.Table.from_batches(group, reader.schema))
    except (HTTPException, ConnectionError, pa.ArrowInvalid):
        raise SetupError(BROKEN_OFF) from None
