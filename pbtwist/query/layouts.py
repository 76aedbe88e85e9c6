"""Defines the formats in which an answer is written. DuckDB makes each row's text, so no row passes through Python."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField
from pbtwist.query.plan import Plan
from pbtwist.query.values import SqlValue, as_json, as_text, first, json_object, literal

JSON = "application/json"
CSV = "text/csv; charset=utf-8"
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


def typed_columns(plan: Plan) -> list[tuple[str, str, None]]:
    """Return each Arrow column's name and SQL. A field whose type changed needs a column for each kind."""
    columns = []
    for field, _, value in plan.outputs:
        for kind, sql in value.items():
            if field.is_time:
                sql = f"make_timestamptz({sql})"
            columns.append((field.key if len(value) == 1 else f"{field.key} ({kind})", sql, None))
    return columns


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
