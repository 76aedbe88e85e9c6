"""Shows how far a long command has come."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

_LINE_EVERY = 10


@contextmanager
def progress(total: int, describe: Callable[[int], str]) -> Iterator[Callable[[int], None]]:
    """Give a function that counts some more work as done. A terminal gets a bar, and a log a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    console, done, next_line = Console(stderr=True), 0, time.monotonic() + _LINE_EVERY

    def advance(amount: int) -> None:
        nonlocal done, next_line
        done += amount
        bar.update(task, completed=done, description=(text := f"{describe(done)} of {describe(total)}"))
        if not console.is_terminal and time.monotonic() > next_line:
            click.echo(text, err=True)
            next_line = time.monotonic() + _LINE_EVERY

    columns = BarColumn(), "{task.description}", TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)
        yield advance


def interrupt_on_sigterm() -> None:
    """Have `kill`, `timeout` and systemd end the command as Ctrl-C does, so that it tidies up."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
