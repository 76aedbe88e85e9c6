"""`pbtwist shell` reads Python statements here, and has the collector run them."""

import codeop
import sys
from pathlib import Path

import click

from pbtwist.cli.control import Control, data_dir_option
from pbtwist.core.text import printable_lines


@click.command()
@data_dir_option
def shell(data_dir: Path) -> None:
    """Open a Python prompt inside a running collector.

    Piped input runs as a script, which shows the value of each expression and stops at the first error.

    \b
      echo 'journal.backlogs' | pbtwist shell
    """
    with Control(data_dir, "shell") as control:
        banner = control.receive()["banner"]
        if not sys.stdin.isatty():
            sys.exit(_run(control, sys.stdin.read())["failure"] is not None)
        click.echo(banner)
        _complete_through(control)
        try:
            while not _run(control, _read_statement())["leave"]:
                pass
        except EOFError:
            click.echo()


def _run(control: Control, source: str) -> dict[str, object]:
    control.send(source=source)
    reply = control.receive()
    for text, is_error in ((reply["output"], False), (reply["failure"] or "", True)):
        click.echo(printable_lines(text.expandtabs()), nl=False, err=is_error)
    return reply


def _read_statement() -> str:
    lines: list[str] = []
    while True:
        try:
            lines.append(input("... " if lines else ">>> "))
            if codeop.compile_command("\n".join(lines)):
                break
        except KeyboardInterrupt:
            click.echo("\nKeyboardInterrupt")
            lines = []
        except (SyntaxError, ValueError):  # The collector explains the error, or runs the line if it is an `await`.
            break
    return "\n".join(lines)


def _complete_through(control: Control) -> None:
    import readline

    matches: list[str] = []

    def complete(text: str, place: int) -> str | None:
        if not text:
            matches[:] = ["    "]
        elif place == 0:
            control.send(complete=text)
            matches[:] = control.receive()["matches"]
        return matches[place] if place < len(matches) else None

    readline.set_completer(complete)
    readline.parse_and_bind("bind ^I rl_complete" if "libedit" in (readline.__doc__ or "") else "tab: complete")
