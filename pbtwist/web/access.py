"""Decides who may use the API.

If a token is set, whoever has it may. Otherwise only this machine's programs and the collector's own page may.
"""

import hmac
import re
from ipaddress import ip_address
from pathlib import Path

from twisted.web.server import Request

from pbtwist.config.values import read_secret
from pbtwist.core.errors import SetupError
from pbtwist.query.errors import QueryError


class Unauthorized(QueryError):
    status = 401


class Forbidden(QueryError):
    status = 403


def read_token(path: Path) -> bytes:
    token = read_secret(path).strip()
    if not re.fullmatch("[!-~]+", token):
        raise SetupError(f"{path} must hold one token, of ASCII letters, digits and punctuation")
    return token.encode()


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def check(request: Request, token: bytes | None) -> None:
    def header(name: bytes) -> bytes:
        return request.getHeader(name) or b""

    if token:
        # A browser adds neither header by itself, so another site's page gains nothing from the user's.
        scheme, _, bearer = header(b"authorization").partition(b" ")
        given = bearer.strip() if scheme.lower() == b"bearer" else header(b"x-auth-token")
        if not hmac.compare_digest(given, token):
            request.setHeader(b"www-authenticate", b'Bearer realm="pbtwist"')
            raise Unauthorized("the token is wrong" if given else "this API needs a token: Authorization: Bearer TOKEN")
        return
    # Another site can point its own name at 127.0.0.1, and then it is the same origin.
    host = header(b"host")
    if not is_loopback(re.sub(r":\d*$", "", host.decode("latin-1"))):
        raise Forbidden("without `token_file`, the API answers only to localhost or a loopback address")
    foreign = header(b"origin") not in (b"", b"http://" + host, b"https://" + host)
    if foreign or header(b"sec-fetch-site") not in (b"", b"same-origin", b"none"):
        raise Forbidden("a page from another site may not use this API")
