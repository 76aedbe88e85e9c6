"""`pbtwist backup` copies a data folder. `ops/backup.py` is the collector's side of it."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import click
from rich.filesize import decimal

from pbtwist.cli.control import Control, data_dir_option
from pbtwist.cli.progress import interrupt_on_sigterm, progress
from pbtwist.core.errors import SetupError
from pbtwist.core.text import counted, printable
from pbtwist.ops.backup_files import JOURNAL, OTHERS, ROWS, STORE, UNFINISHED, BackupFolder, locked, matching
from pbtwist.runtime.datadir import Disk


class _Moment(NamedTuple):
    """It has the files of one moment. Under each one's name in the copy is its path in the data folder."""

    journal: Mapping[str, str]
    rest: Mapping[str, str]
    control: Control | None = None


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, readable=False, path_type=Path))
@data_dir_option
def backup(folder: Path, data_dir: Path) -> None:
    """Copy the data folder, as it is at this moment, to DIR, which must be new or empty.

    The collector may be running, and goes on accepting and storing. To restore, start a collector with DIR, or a copy
    of it, as its --data-dir. Rows in Cassandra and the settings are not in the data folder.
    """
    interrupt_on_sigterm()
    destination = BackupFolder(folder, data_dir)
    try:
        _require_data(data_dir)
        with destination.writing(), _held(data_dir) as moment:
            count, size = _copy(data_dir, moment, destination)
    except OSError as error:
        raise SetupError(f"no backup was made: {error.filename or folder}: {error.strerror}") from None
    click.echo(f"Copied {counted(count, 'file')}, {decimal(size)}, to {printable(str(folder))}")


def _require_data(data_dir: Path) -> None:
    try:
        (data_dir / JOURNAL[0]).stat()
    except PermissionError:
        raise SetupError(f"only the collector's own user may look inside {data_dir}") from None
    except FileNotFoundError:
        raise SetupError(f"{data_dir} is no collector's data folder; name that with --data-dir") from None
    if (data_dir / UNFINISHED).exists():
        raise SetupError(f"{data_dir} is itself a backup that was never finished")


@contextmanager
def _held(data_dir: Path) -> Iterator[_Moment]:
    """A running collector keeps the files as they are. Otherwise the folder's lock keeps one from starting."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(data_dir, fcntl.LOCK_SH))
            control, journal, store = None, matching(data_dir, JOURNAL), None
        except BlockingIOError:
            control = stack.enter_context(Control(data_dir, "backup"))
            journal, store = map(control.receive().get, ("journal", "store"))
        if store is None:  # No collector has it open, but one on Cassandra may have left it behind.
            try:
                with suppress(FileNotFoundError):
                    stack.enter_context(locked(data_dir / ROWS, fcntl.LOCK_SH))
            except BlockingIOError:
                raise SetupError("`pbtwist move` is at work on the data folder; try again when it has ended") from None
            store = matching(data_dir, STORE)
        yield _Moment(journal, store | matching(data_dir, OTHERS), control)


def _copy(data_dir: Path, moment: _Moment, destination: BackupFolder) -> tuple[int, int]:
    """Return how many files and bytes were copied."""
    sizes = {}
    for name, path in {**moment.journal, **moment.rest}.items():
        try:
            sizes[name] = (data_dir / path).stat().st_size
        except FileNotFoundError:  # One lost file must not leave all the others without a backup.
            click.echo(f"Warning: the data folder has lost {printable(name)}, so the backup lacks it too", err=True)
    total, free = sum(sizes.values()), Disk.of(destination.folder).free
    if total > free:
        raise SetupError(f"the backup takes {decimal(total)}, and {destination.folder} has {decimal(free)} free")
    disk = Disk.of(data_dir)
    if destination.folder.stat().st_dev == data_dir.stat().st_dev and disk.free - total < disk.floor + disk.headroom:
        raise SetupError(f"the backup takes {decimal(total)}, which would leave the collector's own disk too full")

    with progress(total, decimal) as show:

        def advance(size: int) -> None:
            show(size)
            if moment.control:
                moment.control.send(progress=size)

        for files in (moment.journal, moment.rest):  # Until the journal is copied, its write-ahead log only grows.
            try:
                for name in filter(sizes.__contains__, files):
                    destination.copy(data_dir / files[name], name, advance)
            except FileNotFoundError:
                _confirm(moment.control)  # If the collector has let go of the files, this says why.
                raise
            _confirm(moment.control)
    return len(sizes), total


def _confirm(control: Control | None) -> None:
    """Only its answer shows that the collector has kept the files as they were, for all this time."""
    if control:
        control.send(copied=True)
        try:
            control.receive()
        except SetupError as error:
            raise SetupError(f"no backup was made: {error}") from None
