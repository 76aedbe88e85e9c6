"""Calls a collector's API for the commands, and turns each failure into an error that says what to do.

It uses the standard library's HTTP client, so that commands start quickly.
"""

import functools
import json
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, InvalidURL
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import click

from pbtwist.cli.parameters import EXISTING_FILE, Command, option_group
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable, printable_lines
from pbtwist.runtime.client_tls import client_context, wrong_name

DEFAULT_URL = "http://127.0.0.1:8081"
BROKEN_OFF = "the collector broke off its answer; its log may say why"
_CONNECT_SECONDS = 10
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
            host = options["ip"] or "127.0.0.1"
            url = f"{f'[{host}]' if ':' in host else host}:{options['port'] or 8081}"
        elif url.isdecimal():
            url = f"127.0.0.1:{url}"
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._options = options

    def get(self, path: str) -> Any:
        with self.call("GET", path) as response:
            return json.load(response)

    def table(self, name: str, span: bool = False) -> dict[str, Any]:
        """Return the table's whole name and its columns, and with `span`, its first and last time."""
        return self.get(f"table/{quote(name, safe='')}/schema" + "?with=span" * span)

    def rows(self, query: Mapping[str, object]) -> Iterator[str]:
        """Yield the JSON text of each row of the answer, with every digit as the collector wrote it."""
        with self.call("POST", "query", query) as response:
            rest = b""
            for data in pieces(response):
                *lines, rest = (rest + data).split(b"\n")
                yield from (line.rstrip(b",").decode() for line in lines if line != b'{"value": [' and line[:1] != b"]")

    @contextmanager
    def call(self, method: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
        """Make a request. No proxy is used and no redirect is followed, so the token goes nowhere else."""
        headers = {"Content-Type": "application/json"}
        if token := self._token():
            headers["Authorization"] = f"Bearer {token}"
        with closing(self._connect()) as connection:
            try:
                data = None if body is None else json.dumps(body)
                connection.request(method, f"{urlsplit(self.url).path}/analytics/{path}", data, headers)
                response = connection.getresponse()
            except (OSError, HTTPException) as error:
                hint = "" if self.url.startswith("https") else "; if it uses TLS, write https://"
                raise SetupError(f"{self.url} gave no answer ({printable(str(error))}){hint}") from None
            if response.status == 401 and not token:
                raise SetupError(f"{self.url} needs a token: give --token-file, or set PBTWIST_TOKEN")
            if response.status != 200:
                text = response.read(1 << 16).decode(errors="replace").strip() or response.reason
                raise click.ClickException(printable_lines(text))
            yield response
            for warning in json.loads(response.headers.get("x-warnings", "[]")):
                click.echo(f"Warning: {printable(warning)}", err=True)

    def _token(self) -> str:
        token = os.environ.get("PBTWIST_TOKEN", "").strip()
        if path := self._options["token_file"]:
            token = path.read_text("utf-8-sig", "replace").strip()
        if not (token.isascii() and token.isprintable()):
            raise SetupError("the token must be one line of ASCII text")
        return token

    def _connect(self) -> HTTPConnection:
        try:
            url = urlsplit(self.url)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("it should look like http://HOST:PORT")
            if url.scheme == "https":
                tls = client_context(self._options["ca"], self._options["cert"], self._options["key"])
                connection: HTTPConnection = HTTPSConnection(
                    url.hostname, url.port or 443, timeout=_CONNECT_SECONDS, context=tls
                )
            else:
                connection = HTTPConnection(url.hostname, url.port or 80, timeout=_CONNECT_SECONDS)
            connection.connect()
        except ConnectionRefusedError:
            raise SetupError(f"no collector answers at {self.url}; start one, or give its address with --api") from None
        except ssl.SSLCertVerificationError as error:
            hint = "" if self._options["ca"] else "; give its authority with --ca"
            cause = wrong_name(error, url.hostname) or error.verify_message + hint
            raise SetupError(f"can't trust {self.url}: {cause}") from None
        except (OSError, ValueError, InvalidURL) as error:
            raise SetupError(f"can't reach {self.url}: {error}") from None
        connection.sock.settimeout(None)  # The collector limits a query's time.
        return connection


def pieces(response: HTTPResponse) -> Iterator[bytes]:
    """Yield the response's body in pieces, and raise SetupError if it was cut short."""
    with suppress(OSError, HTTPException):
        while data := response.read(1 << 18):
            yield data
        if not response.length:
            return
    raise SetupError(BROKEN_OFF)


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
