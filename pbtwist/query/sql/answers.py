"""Runs a statement, and writes its answer as JSON, CSV or Arrow."""

import json
from collections.abc import Mapping, Sequence
from typing import IO

from pbtwist.query import layouts
from pbtwist.query.database import SqlType
from pbtwist.query.engine import Engine, Job
from pbtwist.query.errors import QueryError
from pbtwist.query.request import MAX_FIELDS
from pbtwist.query.session import Pieces, Session
from pbtwist.query.sql.lookups import Lookup
from pbtwist.query.sql.statement import Statement
from pbtwist.query.values import SqlValue, as_json, json_object

FORMATS = {"json": layouts.JSON, "csv": layouts.CSV, "arrow": "application/vnd.apache.arrow.stream"}

_KINDS = {"boolean": "bool", "float": "double", "double": "double", "blob": "bytes", "bignum": "int"}
_KINDS |= {f"{sign}{size}": "int" for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")}
_KINDS |= {"hugeint": "int", "uhugeint": "int"}


def answer(
    engine: Engine, text: str, lookups: Mapping[str, Lookup], now: int, style: str, job: Job, described: bool = False
) -> IO[bytes]:
    """Return the answer as `Engine.keep` does. If `described`, JSON also lists the columns, with their types."""
    statement = Statement(text, lookups, now)

    def work(session: Session) -> Pieces:
        sql = statement.prepare(session)
        given, types = zip(*session.db.describe(sql), strict=True)
        if len(given) > MAX_FIELDS:
            raise QueryError(f"an answer may have at most {MAX_FIELDS:,} columns")
        names = _distinct(given)
        if style == "arrow":
            return session.arrow(session.run(sql), names)
        members = [(name, _value(kind, f"c{n}")) for n, (name, kind) in enumerate(zip(names, types, strict=True))]
        layout = layouts.csv_of(members) if style == "csv" else layouts.json_of(members)
        if described:
            columns = [{"name": name, "type": kind.text} for name, kind in zip(names, types, strict=True)]
            layout = layout._replace(head=f'{{"columns": {json.dumps(columns)}, "value": ['.encode())
        aliases = ", ".join(f"c{n}" for n in range(len(names)))
        return session.texts(session.run(f"SELECT {layout.row} FROM ({sql}) AS answer({aliases})"), layout)

    try:
        return engine.keep(work, job, statement.explained, isolated=True)
    except RecursionError:
        raise QueryError("the statement is nested too deeply") from None


def _distinct(names: Sequence[str]) -> list[str]:
    """A join may select one name twice. The second `port` is then `port_1`."""
    found: dict[str, None] = {}
    for name in names:
        own, count = name, 0
        while own in found or (count and own in names):
            own = f"{name}_{(count := count + 1)}"
        found[own] = None
    return list(found)


def _value(kind: SqlType, sql: str) -> SqlValue:
    """Return a value of any of DuckDB's types as one of the kinds that the other language's answers have."""
    if kind.text == "JSON":
        return {"json": f"json({sql})"}
    if kind.id in _KINDS:
        return {_KINDS[kind.id]: sql}
    if kind.id.startswith("timestamp"):
        moment = f"strftime(make_timestamp(epoch_us({sql})), '%Y-%m-%dT%H:%M:%S.%fZ')"
        return {"string": f"(CASE WHEN isfinite({sql}) THEN {moment} ELSE {sql}::VARCHAR END)"}
    if kind.id == "decimal":
        return {"decimal" if kind.scale else "int": f"{sql}::DECIMAL(38, {kind.scale})"}
    if kind.id in ("list", "array", "map", "struct", "tuple"):
        return {"json": f"(CASE WHEN {sql} IS NOT NULL THEN {_nested(kind, sql)} END)"}
    return {"string": f"{sql}::VARCHAR"}


def _nested(kind: SqlType, sql: str) -> str:
    """DuckDB's own to_json would write NaN as no parser reads it, and times and bytes in other ways than ours."""
    if kind.id in ("struct", "tuple"):
        places = enumerate(kind.parts, 1)
        return json_object(
            [(name or str(n), _value(part, f"struct_extract_at({sql}, {n})")) for n, (name, part) in places]
        )
    item = as_json(_value(kind.parts[-1][1], "item.value" if kind.id == "map" else "item"))
    brackets, item = "[]", f"coalesce({item}, 'null')"
    if kind.id == "map":
        brackets, sql, item = "{}", f"map_entries({sql})", f"to_json(item.key::VARCHAR) || ': ' || {item}"
    items = f"coalesce(list_aggregate(list_transform({sql}, lambda item: {item}), 'string_agg', ', '), '')"
    return f"('{brackets[0]}' || {items} || '{brackets[1]}')"
