"""Prints text in aligned columns. Rich's own tables take about a millisecond a row, which is too slow for an answer."""

from collections.abc import Collection, Sequence
from datetime import UTC, timedelta

import click
from rich.cells import cell_len

from pbtwist.core.text import printable
from pbtwist.query.times import EPOCH


def show_grid(
    head: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = ""
) -> None:
    """`right` holds the places of the columns that are aligned on the right."""
    columns = []
    for place, texts in enumerate(zip(head, *rows, strict=True)):
        cells = [printable(text) for text in texts]
        widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
        widest = max(widths)
        pads = (" " * (widest - width) for width in widths)
        columns.append([pad + cell if place in right else cell + pad for cell, pad in zip(cells, pads, strict=True)])
    title, *lines = (indent + "  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
    click.echo("\n".join([click.style(title, bold=True), *lines]))


def local_time(microseconds: int, precision: str = "seconds") -> str:
    moment = EPOCH + timedelta(microseconds=microseconds)
    return moment.astimezone(UTC if moment.year == 9999 else None).isoformat(" ", precision)
