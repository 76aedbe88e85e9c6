"""A Python prompt inside the collector: for `pbtwist shell`, and over SSH."""

import ast
import inspect
import io
import itertools
import rlcompleter
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, NamedTuple

from twisted.internet.defer import CancelledError, Deferred

from pbtwist.ops.control import Client


class ShellName(NamedTuple):
    value: object
    about: str


def banner(shell_names: Mapping[str, ShellName]) -> str:
    lines = [f"  {name:<14} {about}" for name, (value, about) in shell_names.items() if value is not None]
    return "\n".join(
        ["This is Python, in the running collector. Code that blocks here stops the collector too.", *lines]
    )


def namespace(shell_names: Mapping[str, ShellName]) -> dict[str, Any]:
    def leave(*_: object) -> None:  # The built-in one closes the collector's standard input.
        raise SystemExit

    values = {name: each.value for name, each in shell_names.items()}
    return {"__name__": "__shell__", "exit": leave, "quit": leave, **values}


async def shell(shell_names: Mapping[str, ShellName], client: Client) -> None:
    names = namespace(shell_names)
    client.send({"banner": banner(shell_names)})
    while True:
        request = await client.receive()
        if "complete" in request:
            completer = rlcompleter.Completer(names)
            matches = (completer.complete(request["complete"], place) for place in itertools.count())
            client.send({"matches": list(itertools.takewhile(bool, matches))})
            continue
        output = io.StringIO()
        names["print"] = partial(print, file=output)  # After an `await`, sys.stdout is the collector's again.
        failure, leave = None, False
        try:
            await _run(request["source"], names, output)
        except CancelledError:
            raise
        except SystemExit:
            leave = True
        except BaseException as error:
            failure = _explain(error)
        client.send(
            {"output": output.getvalue().encode(errors="backslashreplace").decode(), "failure": failure, "leave": leave}
        )


async def _run(source: str, names: dict[str, Any], output: io.StringIO) -> None:
    """Show the value of each expression, as a prompt does. A Deferred or a coroutine is waited for."""
    for statement in ast.parse(source, "<shell>").body:
        shown = isinstance(statement, ast.Expr)
        tree = ast.Expression(statement.value) if isinstance(statement, ast.Expr) else ast.Module([statement], [])
        code = compile(tree, "<shell>", "eval" if shown else "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with _captured(output):
            value = eval(code, names)
        while inspect.iscoroutine(value) or isinstance(value, Deferred):
            value = await value
        if shown and value is not None:
            names["_"] = value
            output.write(f"{value!r}\n")


@contextmanager
def _captured(output: io.StringIO) -> Iterator[None]:
    stdin, sys.stdin = sys.stdin, io.StringIO()  # Otherwise input() would hang the reactor.
    try:
        with redirect_stdout(output), redirect_stderr(output):
            yield
    finally:
        sys.stdin = stdin


def _explain(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    own = itertools.dropwhile(lambda frame: frame.filename != "<shell>", report.stack)
    report.stack = traceback.StackSummary.from_list(list(own))
    return "".join(report.format())
