"""Defines the formats in which an answer is written. DuckDB makes each row's text, so no row passes through Python."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField
from pbtwist.query.plan import Plan
from pbtwist.query.values import (
    DECIMAL,
    TIMESTAMP_TEXT,
    SqlValue,
    as_double,
    as_json,
    as_text,
    first,
    json_object,
    literal,
)

JSON = "application/json"
CSV = "text/csv; charset=utf-8"
OUT_OF_RANGE = "(out of range)"
_FORMULA = r"^[=+\-@\t\r]"  # A spreadsheet would run a cell that starts like this.


class AnswerFormat(NamedTuple):
    media_type: str
    row: str  # This SQL gives a separator and then a row's text, or null to leave the row out.
    head: bytes
    tail: Callable[[Sequence[str]], bytes]  # It is given the warnings.
    skip: int = 0  # This many bytes of separator are cut from the first row.


def contrail(plan: Plan) -> AnswerFormat:
    return json_of(_members(plan))


def json_of(members: Sequence[tuple[str, SqlValue]]) -> AnswerFormat:
    return _json_list(json_object(members))._replace(head=b'{"value": [', tail=_with_warnings)


def chunk(plan: Plan) -> AnswerFormat:
    """Lay out an asynchronous answer. Contrail's client parses each line, and takes a comma only at its start."""
    row = f"',' || {json_object(_members(plan))} || chr(10)"
    return AnswerFormat(JSON, row, b'{"value": [\n', lambda _: b"]}\n", skip=1)


def bare_values(plan: Plan) -> AnswerFormat:
    return _json_list(as_json(plan.outputs[0][2]))


def series(plan: Plan) -> AnswerFormat:
    """Lay out a chart's rows, whose first field is the time bucket.

    Grafana takes a dot in a name for a path, and only a string for a label. So dots are replaced, and keys become text.
    """
    (_, _, time), *outputs = plan.outputs

    def keys(whole: bool) -> list[str]:
        return [_series_key(field, whole).replace(".", "_") for field, _, _ in outputs]

    counts = Counter(["time", *keys(False)])
    chosen = [short if counts[short] == 1 else whole for short, whole in zip(keys(False), keys(True), strict=True)]
    if len({"time", *chosen}) <= len(chosen):
        raise QueryError(f"the names in a series must differ, and are: time, {', '.join(chosen)}; rename one with AS")
    members = [
        (key, value if field.is_aggregate or field.function else {"string": f"coalesce({as_text(value)}, '')"})
        for key, (field, _, value) in zip(chosen, outputs, strict=True)
    ]
    return _json_list(json_object([("time", {"int": f"({time['int']} // 1000)"}), *members]))


def csv(plan: Plan) -> AnswerFormat:
    return csv_of(_members(plan))


def csv_of(members: Sequence[tuple[str, SqlValue]]) -> AnswerFormat:
    """Lay out rows as RFC 4180 says. An absent value is an empty cell, and an empty string is `""`."""
    head = ",".join(_quoted(key) for key, _ in members)
    cells = [f"coalesce({_cell(value)}, '')" for _, value in members]
    row = f"chr(13) || chr(10) || concat_ws(',', {', '.join(cells)})"
    return AnswerFormat(CSV, row, head.encode(), lambda _: b"\r\n")


def typed_columns(plan: Plan) -> list[tuple[str, str, pa.DataType | None]]:
    """Return each Arrow column's name and SQL, and the type to cast it to. A field whose type changed needs several.

    Data frames compute only with 64 bits. A value that needs more is null in its column, and is kept in OUT_OF_RANGE.
    """
    columns: list[tuple[str, str, pa.DataType | None]] = []
    beyond = []
    for field, column, value in plan.outputs:
        value = _of_one_kind(plan, field, value)
        if field.is_time:
            columns.append((field.key, f"make_timestamptz({value['int']})", None))
        elif narrowed := _in_64_bits(plan, field, column, value):
            sql = f"nullif(TRY_CAST({narrowed[0]} AS BIGINT), {-(2**63)})"  # Pandas reads the least of them as absent.
            columns.append((field.key, sql, narrowed[1]))
            beyond.append(
                (field.key, {kind: f"(CASE WHEN {sql} IS NULL THEN {own} END)" for kind, own in value.items()})
            )
        else:
            columns += [(field.key + f" ({kind})" * (len(value) > 1), sql, None) for kind, sql in value.items()]
    return [*columns, (OUT_OF_RANGE, f"nullif({json_object(beyond)}, '{{}}')", None)] if beyond else columns


def _of_one_kind(plan: Plan, field: SelectedField, value: SqlValue) -> SqlValue:
    """An aggregate of text may be a whole number in one row and not in the next, though no field changed its type."""
    if [*value] == ["decimal"] and field.formula:  # Its unit need no longer be the second.
        return {"double": as_double(value)}
    if len(value) == 1 or any(len(plan.kinds(each)) > 1 for each in field.operands):
        return value
    return {"string": as_text(value)} if "string" in value else {"double": as_double(value)}


def _in_64_bits(
    plan: Plan, field: SelectedField, column: str | None, value: SqlValue
) -> tuple[str, pa.DataType] | None:
    """Return SQL for an integer, and its type, if data frames could not compute with the value as it is."""
    (kind, sql), *others = value.items()
    if others:
        return None
    if kind == "string" and column and plan.columns.is_timestamp(column):
        seconds = f"epoch_us(TRY_CAST(left({sql}, 19) AS TIMESTAMP))::HUGEINT * 1000"
        nanoseconds = f"{seconds} + TRY_CAST(substr({sql}, 21, 9) AS BIGINT)"
        return f"CASE WHEN regexp_full_match({sql}, '{TIMESTAMP_TEXT}') THEN {nanoseconds} END", pa.timestamp(
            "ns", "UTC"
        )
    if kind == "decimal" and column and plan.columns.is_duration(column):
        return f"TRY_CAST(replace({sql}::{DECIMAL}::VARCHAR, '.', '') AS HUGEINT)", pa.duration("ns")
    return (sql, pa.int64()) if kind == "int" and (field.formula or field.function in ("SUM", "INCREASE")) else None


def _members(plan: Plan) -> list[tuple[str, SqlValue]]:
    return [(field.key, value) for field, _, value in plan.outputs]


def _series_key(field: SelectedField, whole: bool) -> str:
    """A field of one operand goes by that, so that a chart keeps its name when it is scaled."""
    if field.alias or len(field.operands) > 1:
        return field.key
    name = field.name if whole else field.name.rpartition(".")[2]
    return f"{field.function}({name})" if field.function else name


def _json_list(item: str) -> AnswerFormat:
    """Lay out a list with one item on each line, so that a client can stream the items."""
    return AnswerFormat(JSON, f"',' || chr(10) || {item}", b"[", lambda _: b"\n]\n", skip=1)


def _with_warnings(warnings: Sequence[str]) -> bytes:
    return f'\n], "warnings": {json.dumps(warnings)}}}\n'.encode() if warnings else b"\n]}\n"


def _quoted(key: str) -> str:
    key = "'" * bool(re.match(_FORMULA, key)) + key
    return '"' + key.replace('"', '""') + '"' if set(key) & set('",\r\n') else key


def _cell(value: SqlValue) -> str:
    texts = {kind: as_text({kind: sql}) for kind, sql in value.items()}
    return first(
        _text_cell(text) if kind in ("string", "bytes", "json") or "[]" in kind else text
        for kind, text in texts.items()
    )


def _text_cell(text: str) -> str:
    inert = f"CASE WHEN regexp_matches({text}, {literal(_FORMULA)}) THEN '''' ELSE '' END"
    return f"""('"' || {inert} || replace({text}, '"', '""') || '"')"""
