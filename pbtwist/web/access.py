"""Decides who may use the API.

If any token is set, whoever has one may, but the one for reading can change nothing. Otherwise only this machine's
programs and the collector's own page may, and only those of the collector's user or root may drop a table.
"""

import hmac
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from twisted.web.server import Request

from pbtwist.config.api import ApiSettings
from pbtwist.config.files import read_secret
from pbtwist.core.errors import SetupError
from pbtwist.query.errors import QueryError
from pbtwist.runtime.ports import is_loopback
from pbtwist.web.peers import peer_user

_QUESTIONS = ([b"query"], [b"sql"], [b"export"])  # A POST to one of these only reads.


class Forbidden(QueryError):
    status = 403


class Tokens(NamedTuple):
    full: bytes | None
    reading: bytes | None


def read_tokens(settings: ApiSettings) -> Tokens:
    tokens = Tokens(*(_read_token(path) if path else None for path in (settings.token_file, settings.read_token_file)))
    if tokens.full and tokens.full == tokens.reading:
        raise SetupError("`read_token_file` holds the same token as `token_file`, which can drop tables")
    return tokens


def _read_token(path: Path) -> bytes:
    token = read_secret(path).strip()
    if not re.fullmatch("[!-~]+", token):
        raise SetupError(f"{path} must hold one token, of ASCII letters, digits and punctuation")
    return token.encode()


def _given_token(request: Request) -> bytes:
    scheme, _, bearer = (request.getHeader(b"authorization") or b"").partition(b" ")
    return bearer.strip() if scheme.lower() == b"bearer" else request.getHeader(b"x-auth-token") or b""


def _is(given: bytes, token: bytes | None) -> bool:
    return token is not None and hmac.compare_digest(given, token)


def may_see_all(request: Request, tokens: Tokens) -> bool:
    """The token for reading shows senders' data, and nothing of how the collector is set up."""
    return not any(tokens) or _is(_given_token(request), tokens.full)


def require_owner(sock: socket.socket) -> None:
    """Raise Forbidden unless the connection comes from a user who could as well delete the data folder. It blocks."""
    if (user := peer_user(sock)) is None:
        raise Forbidden("this system doesn't tell which user is asking; to drop a table, set `token_file` in [api]")
    if user not in (0, os.geteuid()):
        raise Forbidden(
            "only the collector's own user and root may drop a table; to let others, set `token_file` in [api]"
        )


def refusal(request: Request, tokens: Tokens) -> tuple[int, str] | None:
    """Return the status and the text with which to refuse a request, or None if it may go on."""

    def header(name: bytes) -> bytes:
        return request.getHeader(name) or b""

    if any(tokens):
        # A browser adds neither header by itself, so another site's page gains nothing from the user's.
        given = _given_token(request)
        is_full, is_reading = (_is(given, token) for token in tokens)
        if not (is_full or is_reading):
            request.setHeader(b"www-authenticate", b'Bearer realm="pbtwist"')
            return 401, "the token is wrong" if given else "this API needs a token: Authorization: Bearer TOKEN"
        is_question = request.method == b"POST" and (request.postpath or [])[1:] in _QUESTIONS
        if not (is_full or is_question or request.method in (b"GET", b"HEAD")):
            return 403, "this token can only read; to change anything, use the one in `token_file`"
        return None
    # Another site can point its own name at 127.0.0.1, and then it is the same origin.
    host = header(b"host")
    if not is_loopback(re.sub(r":\d*$", "", host.decode("latin-1"))):
        return 403, "without `token_file`, the API answers only to localhost or a loopback address"
    foreign = header(b"origin") not in (b"", b"http://" + host, b"https://" + host)
    if foreign or header(b"sec-fetch-site") not in (b"", b"same-origin", b"none"):
        return 403, "a page from another site may not use this API"
    return None
