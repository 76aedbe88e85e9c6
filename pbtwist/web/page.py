"""Serves the page's files, and passes requests under /analytics to the API once their access is checked."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from twisted.web.resource import IResource, Resource
from twisted.web.server import Request
from twisted.web.static import File

from pbtwist.query.errors import QueryError
from pbtwist.web.api import explain

_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    # Plotly writes its own style sheet.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
    "server": "pbtwist",
}


class _ErrorPage(Resource):
    isLeaf = True

    def __init__(self, error: QueryError) -> None:
        super().__init__()
        self._error = error

    def render(self, request: Request) -> bytes:
        return explain(request, self._error)


class Root(Resource):
    """The page holds no data, so anyone may load it; it asks for the token."""

    def __init__(self, api: IResource, check: Callable[[Request], None]) -> None:
        super().__init__()
        self._api = api
        self._check = check
        plotly = find_spec("plotly")  # It is not imported, as only its JavaScript is used.
        assert plotly and plotly.origin
        files = {path.name: path for path in _STATIC.iterdir()}
        files |= {"": files["index.html"], "plotly.min.js": Path(plotly.origin).parent / "package_data/plotly.min.js"}
        for name, path in files.items():
            self.putChild(name.encode(), File(str(path)))

    def getChildWithDefault(self, path: bytes, request: Request) -> IResource:
        for name, value in _HEADERS.items():
            request.setHeader(name, value)
        if path != b"analytics":
            return super().getChildWithDefault(path, request)
        request.setHeader("cache-control", "no-store")
        try:
            self._check(request)
            b"/".join(request.postpath or ()).decode()  # Klein would log a traceback for a path that is not UTF-8.
        except QueryError as error:
            return _ErrorPage(error)
        except UnicodeError:
            return _ErrorPage(QueryError("the path is not UTF-8"))
        return self._api
