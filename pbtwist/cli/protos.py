"""`pbtwist protos` copies the .proto files that come with the package into a folder."""

from pathlib import Path

import click

from pbtwist.wire.protofiles import OWN_PROTOS


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files of the same names that differ.")
def protos(folder: Path, force: bool) -> None:
    """Write the .proto files of the envelope, VES, perf3gpp and the vendors into FOLDER, to generate code from."""
    copies = {file: folder / file.name for file in sorted(OWN_PROTOS.glob("*.proto"))}
    try:
        others = [
            str(copy) for file, copy in copies.items() if copy.exists() and copy.read_bytes() != file.read_bytes()
        ]
        if others and not force:
            raise click.ClickException(f"{', '.join(others)} would be overwritten; --force does that")
        folder.mkdir(parents=True, exist_ok=True)
        for file, copy in copies.items():
            copy.write_bytes(file.read_bytes())
            click.echo(copy)
    except OSError as error:
        raise click.ClickException(f"can't write {error.filename}: {error.strerror}") from None
