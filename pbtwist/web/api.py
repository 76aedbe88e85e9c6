"""The routes under /analytics."""

import io
import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO
from weakref import WeakSet

from cachetools import TTLCache
from klein import Klein
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.threads import blockingCallFromThread
from twisted.logger import Logger
from twisted.python.failure import Failure
from twisted.web.server import Request
from werkzeug.exceptions import HTTPException

from pbtwist.core.addresses import sender_name
from pbtwist.core.text import printable
from pbtwist.query import layouts, listings, prometheus
from pbtwist.query.emptiness import explained_answer
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.errors import CannotStart, Gone, QueryError
from pbtwist.query.names import find_table
from pbtwist.query.plan import Plan
from pbtwist.query.request import Query, parse_query
from pbtwist.query.sql import answers
from pbtwist.query.sql.lookups import Lookup
from pbtwist.query.times import SECOND
from pbtwist.runtime.twisted_internals import socket_of
from pbtwist.series.compactor import Compactor
from pbtwist.series.views import SeriesStore
from pbtwist.status.overview import Overview
from pbtwist.stores.contract import StoreAway, Table
from pbtwist.web import requests
from pbtwist.web.access import Tokens, may_see_all, require_owner
from pbtwist.web.http import Outlet, as_error, as_json, base_url, chunks, hang_up
from pbtwist.web.requests import takes
from pbtwist.web.runner import KEEP_SECONDS, MAX_KEPT, Answer, KeptAnswers, QueryRunner

MAX_HEADER_WARNINGS = 2
"""Proxies allow headers only a few kilobytes."""
_WITHHELD = "the token for reading doesn't show why"

log = Logger()


class Api:
    app = Klein()
    lookups: Mapping[str, Lookup]  # A reload may change these, and the tokens.
    tokens: Tokens

    def __init__(self, series: SeriesStore, compactor: Compactor, scratch: Path, overview: Overview) -> None:
        context, settings = overview.context, overview.context.config.api
        limits = Limits(settings.query_memory, settings.query_disk, threads=settings.query_threads)
        self._reactor, self._time_of_day = context.reactor, context.now
        self._series, self._store, self._compactor = series, series.store, compactor
        self._engine = Engine(series, scratch, limits)
        self._runner = QueryRunner(context)
        self._kept = KeptAnswers(context.reactor, settings.query_disk)
        self._overview = overview
        self._catalogue = context.worker(context.reactor, "catalogue", 2)  # A listing must not wait behind queries.
        self._listings = context.worker(context.reactor, "listings")  # Nor may a query wait behind a long listing.
        self._exports: WeakSet[Outlet] = WeakSet()
        self._exported: TTLCache[str, list[str]] = TTLCache(MAX_KEPT, KEEP_SECONDS, context.reactor.seconds)

    @app.handle_errors(Exception)  # type: ignore[arg-type]
    def failed(self, request: Request, failure: Failure) -> bytes:
        if failure.check(CancelledError):
            return b""
        if not request.startedWriting:
            return as_error(request, *_explained(failure.value, may_see_all(request, self.tokens)))
        if not failure.check(QueryError):
            log.failure("An answer was cut short", failure)
        hang_up(request)
        return b""

    @app.route("/", methods=["GET"], strict_slashes=False)
    @takes()
    def index(self, request: Request) -> bytes:
        names = ("tables", "query", "sql", "series", "prometheus", "export", "status", "senders", "rejects")
        return as_json(request, [{"name": name, "href": f"{base_url(request)}/analytics/{name}"} for name in names])

    # Queries.

    @app.route("/query", methods=["POST"])
    @takes("format", "with", with_body=True)
    async def query(self, request: Request) -> bytes | None:
        is_async = (request.getHeader(b"expect") or b"").lower() == b"202-accepted"
        style = requests.chosen_format(request, ["json"] if is_async else ["json", "csv"])
        totals = bool(requests.details(request, ["totals"]))
        plan = await self._plan(lambda: replace(parse_query(requests.body(request), self._now()), totals=totals))
        if not is_async:
            await self._answer(request, plan, layouts.csv(plan) if style == "csv" else layouts.contrail(plan))
            return None
        name = self._kept.add(
            self._run(partial(explained_answer, self._engine, self._store, plan, layouts.chunk(plan)))
        )
        request.setResponseCode(202)
        return as_json(request, {"href": f"/analytics/query/{name}"})

    @app.route("/query/<name>", methods=["GET"])
    @takes()
    def progress(self, request: Request, name: str) -> bytes:
        if not (answer := self._kept.answer(name)):
            return as_json(request, {"progress": 0, "chunks": []})
        done = {"progress": 100, "chunks": [{"href": f"/analytics/query/{name}/chunk-final/0"}]}
        return as_json(request, done | ({"warnings": answer.warnings} if answer.warnings else {}))

    @app.route("/query/<name>/chunk-final/0", methods=["GET"])
    @takes()
    async def chunk(self, request: Request, name: str) -> None:
        if not (answer := self._kept.answer(name)):
            raise QueryError("the query is still running; wait for its progress to reach 100")
        await self._send(request, answer, layouts.JSON)

    @app.route("/sql", methods=["POST"])
    @takes("format", "with", with_body=True)
    async def sql(self, request: Request) -> None:
        style, text = requests.chosen_format(request, answers.FORMATS), requests.statement(request)
        if (described := bool(requests.details(request, ["columns"]))) and style != "json":
            raise QueryError("`with` is only for JSON")
        work = partial(answers.answer, self._engine, text, self.lookups, self._now(), style, described=described)
        await self._reply(request, work, answers.FORMATS[style])

    @app.route("/series", methods=["GET"])
    @takes("table", "select", "where", "from", "to", "points", "top")
    async def series(self, request: Request) -> None:
        plan = await self._plan(lambda: requests.series_query(request, self._now()))
        request.setHeader("x-bucket-seconds", str((plan.query.fields[0].bucket or 0) // SECOND))
        await self._answer(request, plan, layouts.series(plan))

    @app.route("/prometheus", methods=["GET"])
    @takes("table", "select", "where", "last")
    async def gauges(self, request: Request) -> None:
        plan = await self._plan(lambda: requests.gauges_query(request, self._now()))
        await self._reply(request, partial(prometheus.answer, self._engine, plan), prometheus.MEDIA_TYPE)

    @app.route("/export", methods=["POST"])
    @takes("format", with_body=True)
    async def export(self, request: Request) -> None:
        style = requests.chosen_format(request, ["arrow", "csv"])
        plan = await self._plan(lambda: replace(parse_query(requests.body(request), self._now()), merge=False))
        if plan.query.sort_fields or plan.query.descending:
            raise QueryError("an export comes in the store's order, and can't be sorted")
        request.setHeader("content-type", answers.FORMATS[style])
        stream = self._engine.stream_csv if style == "csv" else self._engine.stream_arrow
        # The headers go before the rows are read, so they can only say where the warnings will be.
        request.setHeader("x-export-id", name := secrets.token_hex(16))
        with Outlet(request, self._reactor) as outlet:
            self._exports.add(outlet)
            write = partial(blockingCallFromThread, self._reactor, outlet.write)  # type: ignore[arg-type]

            def work(job: Job) -> list[str]:
                stream(plan, job, write)
                return job.warnings()

            self._exported[name] = await self._runner.run(work, timed=False)

    @app.route("/export/<name>", methods=["GET"])
    @takes()
    def exported(self, request: Request, name: str) -> bytes:
        if (warnings := self._exported.get(name)) is None:
            raise Gone(f"no export {name[:100]!r} has ended in the last {KEEP_SECONDS} s")
        return as_json(request, {"warnings": warnings})

    @app.route("/compact", methods=["POST"])
    @app.route("/table/<name>/compact", methods=["POST"])
    @takes()
    async def compact(self, request: Request, name: str | None = None) -> bytes:
        await self._compactor.caught_up()
        tables = [await self._table(name)] if name else await self._catalogue(self._store.tables)
        return as_json(request, {"rows": await self._compactor.finish([table.name for table in tables])})

    # Listings.

    @app.route("/tables", methods=["GET"])
    @takes("with")
    async def tables(self, request: Request) -> bytes:
        base, details = base_url(request), requests.details(request, listings.DETAILS)

        def describe() -> list[dict[str, object]]:
            tables = sorted(self._store.tables(), key=lambda table: table.name)
            return [listings.describe(self._series, table, base, details) for table in tables]

        return as_json(request, await (self._listings if details else self._catalogue)(describe))

    @app.route("/table/<name>", methods=["GET"])
    @takes()
    async def table(self, request: Request, name: str) -> bytes:
        link = listings.href(base_url(request), await self._table(name))
        return as_json(request, [{"name": part, "href": f"{link}/{part}"} for part in ("schema", "column-values")])

    @app.route("/table/<name>", methods=["DELETE"])
    @takes()
    async def drop(self, request: Request, name: str) -> bytes:
        if not any(self.tokens):
            await self._catalogue(require_owner, socket_of(request.channel.transport))
        table = await self._table(name)
        if str(table.name) != name:
            raise QueryError(f"to drop a table, give its whole name: {table.name}")
        note = await self._catalogue(self._store.drop, table.name)
        log.info("Dropped {table}, as asked through the API", table=printable(name))
        return as_json(request, {"dropped": name} | ({"note": note} if note else {}))

    @app.route("/table/<name>/schema", methods=["GET"])
    @takes("with")
    async def schema(self, request: Request, name: str) -> bytes:
        table, details = await self._table(name), {"columns", *requests.details(request, listings.DETAILS)}
        return as_json(
            request, await self._catalogue(listings.describe, self._series, table, base_url(request), details)
        )

    @app.route("/table/<name>/column-values", methods=["GET"])
    @takes()
    async def tags(self, request: Request, name: str) -> bytes:
        table = await self._table(name)
        link = listings.href(base_url(request), table)
        return as_json(request, [{"name": tag, "href": f"{link}/column-values/{tag}"} for tag in listings.tags(table)])

    @app.route("/table/<name>/column-values/<column>", methods=["GET"])
    @takes("from", "to", "where", "limit")
    async def column_values(self, request: Request, name: str, column: str) -> None:
        plan = await self._plan(lambda: requests.values_query(request, self._now(), name, column))
        await self._reply(request, partial(self._engine.answer, plan, layouts.bare_values(plan)), layouts.JSON)

    # Senders and losses.

    @app.route("/senders", methods=["GET"])
    @takes()
    def senders(self, request: Request) -> bytes:
        senders = [
            {"address": address, "last_seen": int(sender.last_seen * SECOND), "messages": sender.messages}
            for address, sender in self._overview.senders.by_address.items()
        ]
        return as_json(request, senders)

    @app.route("/rejects", methods=["GET"])
    @takes("sender", "reason")
    async def rejects(self, request: Request) -> bytes:
        match = requests.reject_match(request)
        return as_json(request, await self._overview.newest_rejects(match, may_see_all(request, self.tokens)))

    @app.route("/status", methods=["GET"])
    @takes()
    def status(self, request: Request) -> bytes:
        return as_json(request, self._overview.summary(may_see_all(request, self.tokens)))

    @app.route("/status/senders", methods=["GET"])
    @takes("search")
    async def status_of_senders(self, request: Request) -> bytes:
        search = requests.one(request, "search")
        return as_json(request, await self._overview.list_senders(may_see_all(request, self.tokens), search))

    @app.route("/status/senders/<path:address>", methods=["GET"])
    @takes()
    async def status_of_sender(self, request: Request, address: str) -> bytes:
        if found := await self._overview.sender(sender_name(address), may_see_all(request, self.tokens)):
            return as_json(request, found)
        why = "Check its destination and the path to it. Behind NAT or a proxy, it has another address."
        return as_error(request, 404, f"Nothing is known of {address[:100]}. {why}")

    @app.route("/status/rejects", methods=["GET"])
    @takes("sender", "reason")
    async def reject_groups(self, request: Request) -> bytes:
        match = requests.reject_match(request)
        return as_json(request, await self._overview.reject_groups(match, may_see_all(request, self.tokens)))

    async def stop(self) -> None:
        # The threads of exports may be waiting for a client to read.
        for outlet in list(self._exports):
            outlet.stopProducing()
        await self._runner.stop()

    def _now(self) -> int:
        return int(self._time_of_day() * SECOND)

    async def _table(self, name: str) -> Table:
        return await self._catalogue(lambda: find_table(self._store.tables(), name))

    async def _plan(self, query: Callable[[], Query]) -> Plan:
        try:
            return await self._catalogue(lambda: self._engine.plan(query()))
        except Exception as error:
            self._runner.count(error)
            raise

    def _run(self, work: Callable[[Job], IO[bytes]]) -> Deferred[Answer]:
        return self._runner.run(lambda job: Answer(work(job), job.warnings()))

    async def _answer(self, request: Request, plan: Plan, layout: layouts.AnswerFormat) -> None:
        await self._reply(
            request, partial(explained_answer, self._engine, self._store, plan, layout), layout.media_type
        )

    async def _reply(self, request: Request, work: Callable[[Job], IO[bytes]], media_type: str) -> None:
        answer = await self._run(work)
        with answer.file:
            await self._send(request, answer, media_type)

    async def _send(self, request: Request, answer: Answer, media_type: str) -> None:
        if answer.warnings:
            request.setHeader("x-warnings", json.dumps(answer.warnings[:MAX_HEADER_WARNINGS]))
        request.setHeader("content-type", media_type)
        request.setHeader("content-length", str(answer.file.seek(0, io.SEEK_END)))
        with Outlet(request, self._reactor) as outlet:
            for data in chunks(answer.file):
                await outlet.write(data)


def _explained(error: BaseException | None, private: bool) -> tuple[int, str]:
    """Return the status and the text with which to answer an error. Only a `private` one names servers or files."""
    if isinstance(error, HTTPException):
        return error.code or 500, f"{error.name.lower()}: GET /analytics lists what there is"
    if isinstance(error, StoreAway):
        return 503, f"the store is away: {error if private else _WITHHELD}"
    if isinstance(error, CannotStart) and not private:
        return error.status, f"the collector can't run SQL: {_WITHHELD}"
    if isinstance(error, QueryError):
        return error.status, str(error)
    log.failure("A request to the API failed", Failure(error))
    return 500, "the collector failed to answer; its log says why"
