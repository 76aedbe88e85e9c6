"""Calls a collector's API, for the commands and for `pbtwist.client.sql`. Each failure says what to do.

It uses the standard library's HTTP client, so that commands start quickly.
"""

import json
import os
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, InvalidURL
from pathlib import Path
from urllib.parse import urlsplit

from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable, printable_lines
from pbtwist.query.errors import QueryError
from pbtwist.runtime.client_tls import client_context, wrong_name

DEFAULT_URL = "http://127.0.0.1:8081"
BROKEN_OFF = "the collector broke off its answer; its log may say why"
_CONNECT_SECONDS = 10


@dataclass
class Remote:
    """`option` spells the name of an option as the caller's user would write it, for errors."""

    url: str
    token: str = ""
    ca: Path | str | None = None
    cert: Path | str | None = None
    key: Path | str | None = None
    option: str = "{}="

    def __post_init__(self) -> None:
        url = f"127.0.0.1:{self.url}" if self.url.isdecimal() else self.url
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        if not (self.token.isascii() and self.token.isprintable()):
            raise SetupError("the token must be one line of ASCII text")

    def __repr__(self) -> str:
        return f"Remote({self.url!r})"

    @contextmanager
    def call(self, method: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
        """Make a request. No proxy is used and no redirect is followed, so the token goes nowhere else.

        If the collector refuses it, this raises QueryError, and if there is no answer, SetupError.
        """
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        with closing(self._connect()) as connection:
            try:
                data = None if body is None else json.dumps(body)
                connection.request(method, f"{urlsplit(self.url).path}/analytics/{path}", data, headers)
                response = connection.getresponse()
            except (OSError, HTTPException) as error:
                hint = "" if self.url.startswith("https") else "; if it uses TLS, write https://"
                raise SetupError(f"{self.url} gave no answer ({printable(str(error))}){hint}") from None
            if response.status == 401 and not self.token:
                raise SetupError(f"{self.url} needs a token: give {self._named('token_file')}, or set PBTWIST_TOKEN")
            if response.status != 200:
                text = response.read(1 << 16).decode(errors="replace").strip() or response.reason
                (refusal := QueryError(printable_lines(text))).status = response.status
                raise refusal
            yield response

    def _named(self, name: str) -> str:
        return self.option.format(name.replace("_", "-") if self.option.startswith("-") else name)

    def _connect(self) -> HTTPConnection:
        try:
            url = urlsplit(self.url)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("it should look like http://HOST:PORT")
            if url.scheme == "https":
                tls = client_context(self.ca, self.cert, self.key)
                connection: HTTPConnection = HTTPSConnection(
                    url.hostname, url.port or 443, timeout=_CONNECT_SECONDS, context=tls
                )
            else:
                connection = HTTPConnection(url.hostname, url.port or 80, timeout=_CONNECT_SECONDS)
            connection.connect()
        except ConnectionRefusedError:
            advice = f"start one, or give its address with {self._named('api')}"
            raise SetupError(f"no collector answers at {self.url}; {advice}") from None
        except ssl.SSLCertVerificationError as error:
            hint = "" if self.ca else f"; give its authority with {self._named('ca')}"
            cause = wrong_name(error, url.hostname) or error.verify_message + hint
            raise SetupError(f"can't trust {self.url}: {cause}") from None
        except (OSError, ValueError, InvalidURL) as error:
            raise SetupError(f"can't reach {self.url}: {error}") from None
        connection.sock.settimeout(None)  # The collector limits a query's time.
        return connection


def token_from(file: Path | str | None) -> str:
    """Return the token in the file, or without one, that in the environment."""
    try:
        return (Path(file).read_text("utf-8-sig", "replace") if file else os.environ.get("PBTWIST_TOKEN", "")).strip()
    except OSError as error:
        raise SetupError(f"can't read {file}: {error.strerror}") from None


def pieces(response: HTTPResponse) -> Iterator[bytes]:
    """Yield the response's body in pieces, and raise SetupError if it was cut short."""
    with suppress(OSError, HTTPException):
        while data := response.read(1 << 18):
            yield data
        if not response.length:
            return
    raise SetupError(BROKEN_OFF)


def warnings_in(response: HTTPResponse) -> list[str]:
    return json.loads(response.headers.get("x-warnings", "[]"))
