"""Serves the page's files, and passes requests under /analytics to the API once their access is checked."""

import time
from pathlib import Path

from twisted.web.resource import IResource, Resource, getChildForRequest
from twisted.web.server import Request
from twisted.web.static import File

from pbtwist.web.access import Tokens, refusal
from pbtwist.web.http import as_error, as_text

_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    # A chart's tip and bars are placed by `style` attributes.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
    "server": "pbtwist",
}


class Root(Resource):
    """The page holds no data, so anyone may load it; it asks for the token."""

    isLeaf = True
    tokens: Tokens  # A reload may change them.

    def __init__(self, api: IResource) -> None:
        super().__init__()
        self._api = api
        self._files = Resource()
        files = {path.name: path for path in _STATIC.iterdir()} | {"": _STATIC / "index.html"}
        for name, path in files.items():
            self._files.putChild(name.encode(), File(str(path)))

    def render(self, request: Request) -> bytes | int:
        for name, value in _HEADERS.items():
            request.setHeader(name, value)
        if request.postpath == [b"clock"]:  # The page goes by this time, and learns from it that the collector answers.
            request.setHeader("cache-control", "no-store")
            return as_text(request, 200, f"{time.time() * 1000:.0f}")
        if not request.postpath or request.postpath[0] != b"analytics":
            return getChildForRequest(self._files, request).render(request)
        request.setHeader("cache-control", "no-store")
        if refused := refusal(request, self.tokens):
            return as_error(request, *refused)
        try:
            b"/".join(request.postpath).decode()  # Klein would log a traceback for a path that is not UTF-8.
        except UnicodeError:
            return as_error(request, 400, "the path is not UTF-8")
        request.prepath = [request.postpath.pop(0)]  # Klein's routes start below this.
        return self._api.render(request)
