"""Gives the commands a client of the API, with the options that find the collector."""

import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from pbtwist.cli.parameters import EXISTING_FILE, Command, option_group
from pbtwist.core.addresses import with_port
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable
from pbtwist.query.errors import QueryError
from pbtwist.query.remote import BROKEN_OFF, DEFAULT_URL, Remote, pieces, token_from, warnings_in

__all__ = ["BROKEN_OFF", "ApiClient", "calls_api", "complete_column", "complete_table", "pieces", "show_warnings"]

_add_options = option_group(
    click.option("--api", metavar="URL", envvar="PBTWIST_API", default=DEFAULT_URL, show_default=True,
                 show_envvar=True, help="The collector's API."),
    click.option("--token-file", type=EXISTING_FILE, envvar="PBTWIST_TOKEN_FILE",
                 help="Holds the API's token. Or set PBTWIST_TOKEN."),
    click.option("--ca", type=EXISTING_FILE, envvar="PBTWIST_CA", show_envvar=True,
                 help="Authorities to trust for https, in place of the system's."),
    click.option("--cert", type=EXISTING_FILE, help="A client certificate, if the API asks for one."),
    click.option("--key", type=EXISTING_FILE, help="Its key, unless that is in the same file."),
    # contrail-stats spells the address this way.
    click.option("--analytics-api-ip", "--opserver-ip", "ip", hidden=True),
    click.option("--analytics-api-port", "--opserver-port", "port", type=int, hidden=True),
)  # fmt: skip
_PARAMETERS = ("api", "token_file", "ca", "cert", "key", "ip", "port")


class ApiClient:
    def __init__(self, options: Mapping[str, Any]) -> None:
        url = options["api"] or DEFAULT_URL
        if options["ip"] or options["port"]:
            url = with_port(options["ip"] or "127.0.0.1", options["port"] or 8081)
        tls = options["ca"], options["cert"], options["key"]
        self._remote = Remote(url, token_from(options["token_file"]), *tls, option="--{}")

    def get(self, path: str) -> Any:
        with self.call("GET", path) as response:
            return json.load(response)

    def table(self, name: str, span: bool = False) -> dict[str, Any]:
        """Return the table's whole name and its columns, and with `span`, its first and last time."""
        return self.get(f"table/{quote(name, safe='')}/schema" + "?with=span" * span)

    def rows(self, query: Mapping[str, object], path: str = "query") -> Iterator[str]:
        """Yield the JSON text of each row of the answer, with every digit as the collector wrote it."""
        with self.call("POST", path, query) as response:
            begun: list[bytes] = []
            for data in pieces(response):
                *lines, rest = data.split(b"\n")
                if lines:
                    lines[0], begun = b"".join([*begun, lines[0]]), []
                begun.append(rest)
                yield from (line.rstrip(b",").decode() for line in lines if line != b'{"value": [' and line[:1] != b"]")

    @contextmanager
    def call(self, method: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
        try:
            with self._remote.call(method, path, body) as response:
                yield response
        except QueryError as error:
            raise click.ClickException(str(error)) from None
        show_warnings(warnings_in(response))


def show_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


def calls_api(command: Command) -> Command:
    """Add the options that find the collector, and pass the command an ApiClient as its first argument."""

    @functools.wraps(command)
    def call(**options: Any) -> None:
        command(ApiClient({name: options.pop(name) for name in _PARAMETERS}), **options)

    return _add_options(call)


def _client_for_completion(context: click.Context) -> ApiClient:
    options = {name: context.params.get(name) for name in _PARAMETERS}
    return ApiClient({name: value if isinstance(value, str | int | Path) else None for name, value in options.items()})


def complete_table(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with suppress(SetupError, click.ClickException):
        names = (table["name"].split(".") for table in _client_for_completion(context).get("tables"))
        # Whichever tail the user has begun is completed.
        tails = ((".".join(parts[start:]) for start in range(len(parts))) for parts in names)
        return sorted(
            {printable(tail) for each in tails if (tail := next((t for t in each if t.startswith(typed)), ""))}
        )
    return []


def complete_column(context: click.Context, _: click.Parameter | None, typed: str) -> list[str]:
    with suppress(SetupError, click.ClickException):
        for table in filter(None, (context.params.get(name) for name in ("table", "table_option"))):
            columns = _client_for_completion(context).table(table)["columns"]
            return [printable(column["short_name"]) for column in columns if column["short_name"].startswith(typed)]
    return []
