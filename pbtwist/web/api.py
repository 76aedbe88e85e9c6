"""The routes under /analytics."""

import io
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TypeVar
from weakref import WeakSet

from klein import Klein
from twisted.internet.defer import CancelledError
from twisted.internet.threads import blockingCallFromThread
from twisted.logger import Logger
from twisted.python.failure import Failure
from twisted.web.server import Request
from werkzeug.exceptions import HTTPException

from pbtwist.core.text import printable
from pbtwist.journal.journal import Journal
from pbtwist.query import layouts, listings
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField
from pbtwist.query.names import find_table
from pbtwist.query.plan import Plan
from pbtwist.query.request import Query, parse_query, series_query
from pbtwist.query.times import SECOND, parse_time
from pbtwist.series.compactor import Compactor
from pbtwist.series.views import SeriesStore
from pbtwist.sources.senders import Senders
from pbtwist.stores.contract import StoreAway, Table
from pbtwist.web.http import Outlet, as_error, as_json, base_url, chunks, hang_up, parameters
from pbtwist.web.runner import KeptAnswers, QueryRunner

T = TypeVar("T")

MAX_VALUES = 10_000
"""A listing gives at most this many values of one column."""
MAX_HEADER_WARNINGS = 2
"""Proxies allow headers only a few kilobytes."""

log = Logger()


class Api:
    app = Klein()

    def __init__(
        self, series: SeriesStore, compactor: Compactor, scratch: Path, journal: Journal, senders: Senders
    ) -> None:
        context, settings = journal.context, journal.context.config.api
        limits = Limits(settings.query_memory, settings.query_disk, threads=settings.query_threads)
        self._reactor, self._time_of_day = context.reactor, context.now
        self._series, self._store, self._compactor = series, series.store, compactor
        self._engine = Engine(series, scratch, limits)
        self._runner = QueryRunner(context)
        self._kept = KeptAnswers(context.reactor, settings.query_disk)
        self._journal = journal
        self._senders = senders
        self._catalogue = context.worker(context.reactor, "catalogue", 2)  # A listing must not wait behind queries.
        self._exports: WeakSet[Outlet] = WeakSet()

    @app.handle_errors(Exception)  # type: ignore[arg-type]
    def failed(self, request: Request, failure: Failure) -> bytes:
        if failure.check(CancelledError):
            return b""
        if not request.startedWriting:
            return as_error(request, *_explained(failure.value))
        if not failure.check(QueryError):
            log.failure("An answer was cut short", failure)
        hang_up(request)
        return b""

    @app.route("/", methods=["GET"], strict_slashes=False)
    def index(self, request: Request) -> bytes:
        names = ("tables", "query", "series", "export", "senders", "rejects")
        return as_json(request, [{"name": name, "href": f"{base_url(request)}/analytics/{name}"} for name in names])

    # Queries.

    @app.route("/query", methods=["POST"])
    async def query(self, request: Request) -> bytes | None:
        lay_out = self._choose(request, {"json": layouts.contrail, "csv": layouts.csv})
        plan = await self._plan(lambda: parse_query(_body(request), self._now()))
        if (request.getHeader(b"expect") or b"").lower() != b"202-accepted":
            await self._answer(request, plan, lay_out(plan))
            return None
        name = self._kept.add(self._runner.run(partial(self._engine.answer, plan, layouts.contrail(plan))))
        request.setResponseCode(202)
        return as_json(request, {"href": f"/analytics/query/{name}"})

    @app.route("/query/<name>", methods=["GET"])
    def progress(self, request: Request, name: str) -> bytes:
        if not self._kept.answer(name):
            return as_json(request, {"progress": 0, "chunks": []})
        return as_json(request, {"progress": 100, "chunks": [{"href": f"/analytics/query/{name}/chunk-final/0"}]})

    @app.route("/query/<name>/chunk-final/0", methods=["GET"])
    async def chunk(self, request: Request, name: str) -> None:
        if not (answer := self._kept.answer(name)):
            raise QueryError("the query is still running; wait for its progress to reach 100")
        await self._send(request, answer, layouts.JSON)

    @app.route("/series", methods=["GET"])
    async def series(self, request: Request) -> None:
        plan = await self._plan(lambda: series_query(parameters(request), self._now()))
        request.setHeader("x-bucket-seconds", str((plan.query.fields[0].bucket or 0) // SECOND))
        await self._answer(request, plan, layouts.series(plan))

    @app.route("/export", methods=["POST"])
    async def export(self, request: Request) -> None:
        stream = self._choose(request, {"arrow": self._engine.stream_arrow, "csv": self._engine.stream_csv})
        plan = await self._plan(lambda: replace(parse_query(_body(request), self._now()), merge=False))
        if plan.query.sort_fields or plan.query.descending:
            raise QueryError("an export comes in the store's order, and can't be sorted")
        is_csv = stream == self._engine.stream_csv
        request.setHeader("content-type", layouts.CSV if is_csv else "application/vnd.apache.arrow.stream")
        with Outlet(request, self._reactor) as outlet:
            self._exports.add(outlet)
            write = partial(blockingCallFromThread, self._reactor, outlet.write)  # type: ignore[arg-type]
            await self._runner.run(lambda job: stream(plan, job, write), timed=False)

    @app.route("/compact", methods=["POST"])
    @app.route("/table/<name>/compact", methods=["POST"])
    async def compact(self, request: Request, name: str | None = None) -> bytes:
        if parameters(request) or _body(request):
            raise QueryError("compaction takes no parameters; for one table, POST to /analytics/table/NAME/compact")
        await self._compactor.caught_up()
        tables = [await self._table(name)] if name else await self._catalogue(self._store.tables)
        return as_json(request, {"rows": await self._compactor.finish([table.name for table in tables])})

    # Listings.

    @app.route("/tables", methods=["GET"])
    async def tables(self, request: Request) -> bytes:
        base, details = base_url(request), _details(request)

        def describe() -> list[dict[str, object]]:
            tables = sorted(self._store.tables(), key=lambda table: table.name)
            return [listings.describe(self._series, table, base, details) for table in tables]

        return as_json(request, await self._catalogue(describe))

    @app.route("/table/<name>", methods=["GET"])
    async def table(self, request: Request, name: str) -> bytes:
        link = listings.href(base_url(request), await self._table(name))
        return as_json(request, [{"name": part, "href": f"{link}/{part}"} for part in ("schema", "column-values")])

    @app.route("/table/<name>", methods=["DELETE"])
    async def drop(self, request: Request, name: str) -> bytes:
        table = await self._table(name)
        if str(table.name) != name:
            raise QueryError(f"to drop a table, give its whole name: {table.name}")
        await self._catalogue(self._store.drop, table.name)
        log.info("Dropped {table}, as asked through the API", table=printable(name))
        return as_json(request, {"dropped": name})

    @app.route("/table/<name>/schema", methods=["GET"])
    async def schema(self, request: Request, name: str) -> bytes:
        table, details = await self._table(name), {"columns", *_details(request)}
        return as_json(
            request, await self._catalogue(listings.describe, self._series, table, base_url(request), details)
        )

    @app.route("/table/<name>/column-values", methods=["GET"])
    async def tags(self, request: Request, name: str) -> bytes:
        table = await self._table(name)
        link = listings.href(base_url(request), table)
        return as_json(request, [{"name": tag, "href": f"{link}/column-values/{tag}"} for tag in listings.tags(table)])

    @app.route("/table/<name>/column-values/<column>", methods=["GET"])
    async def column_values(self, request: Request, name: str, column: str) -> None:
        def query() -> Query:
            everything = Query(name, [SelectedField(column, column)], limit=MAX_VALUES)
            given = parameters(request)
            start, end = (
                max(0, parse_time(given[key][0], self._now(), 1000)) if key in given else default
                for key, default in (("from", everything.start), ("to", everything.end))
            )
            return replace(everything, start=start, end=min(end, everything.end))

        plan = await self._plan(query)
        await self._answer(request, plan, layouts.bare_values(plan))

    @app.route("/senders", methods=["GET"])
    def senders(self, request: Request) -> bytes:
        senders = [
            {"address": address, "last_seen": int(sender.last_seen * SECOND), "messages": sender.messages}
            for address, sender in self._senders.by_address.items()
        ]
        return as_json(request, senders)

    @app.route("/rejects", methods=["GET"])
    async def rejects(self, request: Request) -> bytes:
        shown = ("reason", "detail", "sender", "arrived")
        rejects = [
            {"id": number, "size": size} | {name: getattr(reject, name) for name in shown}
            for number, size, reject in await self._journal.rejects({}, with_data=False)
        ]
        return as_json(request, rejects)

    async def stop(self) -> None:
        # The threads of exports may be waiting for a client to read.
        for outlet in list(self._exports):
            outlet.stopProducing()
        await self._runner.stop()

    def _now(self) -> int:
        return int(self._time_of_day() * SECOND)

    def _choose(self, request: Request, formats: dict[str, T]) -> T:
        name = parameters(request).get("format", list(formats))[0]
        if name not in formats:
            raise QueryError(f"there is no format {name!r}; try {' or '.join(formats)}")
        return formats[name]

    async def _table(self, name: str) -> Table:
        return await self._catalogue(lambda: find_table(self._store.tables(), name))

    async def _plan(self, query: Callable[[], Query]) -> Plan:
        try:
            return await self._catalogue(lambda: self._engine.plan(query()))
        except Exception as error:
            self._runner.count(error)
            raise

    async def _answer(self, request: Request, plan: Plan, layout: layouts.AnswerFormat) -> None:
        def work(job: Job) -> tuple[IO[bytes], list[str]]:
            return self._engine.answer(plan, layout, job), job.warnings()

        answer, warnings = await self._runner.run(work)
        if warnings:
            request.setHeader("x-warnings", json.dumps(warnings[:MAX_HEADER_WARNINGS]))
        with answer:
            await self._send(request, answer, layout.media_type)

    async def _send(self, request: Request, answer: IO[bytes], media_type: str) -> None:
        request.setHeader("content-type", media_type)
        request.setHeader("content-length", str(answer.seek(0, io.SEEK_END)))
        with Outlet(request, self._reactor) as outlet:
            for data in chunks(answer):
                await outlet.write(data)


def _explained(error: BaseException | None) -> tuple[int, str]:
    """Return the status and the text with which to answer an error."""
    if isinstance(error, HTTPException):
        return error.code or 500, f"{error.name.lower()}: GET /analytics lists what there is"
    if isinstance(error, StoreAway):
        return 503, f"the store is away: {error}"
    if isinstance(error, QueryError):
        return error.status, str(error)
    log.failure("A request to the API failed", Failure(error))
    return 500, "the collector failed to answer; its log says why"


def _body(request: Request) -> bytes:
    assert request.content
    return request.content.read()


def _details(request: Request) -> set[str]:
    details = {detail for text in parameters(request).get("with", ()) for detail in text.split(",")}
    if unknown := details - set(listings.DETAILS):
        raise QueryError(f"`with` takes {' and '.join(listings.DETAILS)}, and has {unknown.pop()!r}")
    return details
