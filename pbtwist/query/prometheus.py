"""Answers a query in Prometheus's text format: a gauge for each aggregate, with the group as its labels."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import IO

from pbtwist.query.engine import Engine, Job
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField
from pbtwist.query.layouts import AnswerFormat
from pbtwist.query.plan import Plan
from pbtwist.query.values import NUMBERS, SqlValue, as_text, first, literal

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_TEXT_LABEL = "value"
_ABSENT_LABEL = "pbtwist_absent"


def answer(engine: Engine, plan: Plan, job: Job) -> IO[bytes]:
    """Return the answer as `Engine.keep` does."""
    keys = [(field, value) for field, _, value in plan.outputs if not field.is_aggregate]
    gauges = [(field, value) for field, _, value in plan.outputs if field.is_aggregate]
    if not gauges:
        raise QueryError("select an aggregate, such as RATE(in_octets) * 8 AS in_bps, which becomes a gauge")
    for field, _, _ in plan.outputs:
        if field.function == "PERCENTILES":
            raise QueryError(f"a gauge is one number, and {field.key!r} is several; select P95(x) and the like")
        if field.name in ("T", "UUID") and not field.is_aggregate:
            raise QueryError(f"{field.key!r} can't be a label, as it would make new series at every scrape")
    has_text = any(value.keys() - {*NUMBERS, "bool"} for _, value in gauges)
    names = _names([field for field, _ in keys], "label", [_ABSENT_LABEL, *[_TEXT_LABEL] * has_text])
    labels = [_label(name, value) for name, (_, value) in zip(names, keys, strict=True)]
    labels.append(_absences(names, [value for _, value in keys]))
    metrics = _names([field for field, _ in gauges], "gauge")
    samples = [_sample(name, labels, value) for name, (_, value) in zip(metrics, gauges, strict=True)]
    types = ", ".join(f"'# TYPE {name} gauge' || chr(10)" for name in metrics)
    # The format wants each gauge's samples together, after its type.
    sql = f"""SELECT text FROM (
            SELECT unnest([{types}]) AS text, unnest(range({len(metrics)})) AS gauge, 0 AS part
            UNION ALL SELECT unnest(texts), unnest(range({len(metrics)})), 1
            FROM ({plan.sql([f"[{', '.join(samples)}] AS texts"], engine.limits.rows)})
        ) ORDER BY gauge, part, text"""
    layout = AnswerFormat(MEDIA_TYPE, "text", b"", lambda _: b"")
    return engine.keep(lambda session: session.texts(session.run_plan(plan, sql), layout), job)


def _names(fields: Sequence[SelectedField], what: str, taken: Sequence[str] = ()) -> list[str]:
    """A field without AS is named after what it is, so that `RATE(in_octets)` is `rate_in_octets`."""
    names = []
    for field in fields:
        own = field.key.lower() if field.is_aggregate else field.key.rpartition(".")[2]
        names.append(name := field.alias or "_".join(re.findall("[a-zA-Z0-9]+", own)))
        if not re.fullmatch(rf"(?!__)[a-zA-Z_][\w{':' * field.is_aggregate}]*", name, re.ASCII):
            raise QueryError(f"{name or field.key!r} can't name a {what}; after AS, use letters, digits and _")
    if twice := [name for name, count in Counter([*names, *taken]).items() if count > 1]:
        raise QueryError(f"two {what}s would be called {twice[0]!r}; rename one with AS")
    return names


def _label(name: str, value: SqlValue) -> str:
    text = as_text(value)
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n")):
        text = f"replace({text}, {literal(special)}, {literal(escaped)})"
    return f"""'{name}="' || {text} || '"'"""


def _absences(names: Sequence[str], values: Sequence[SqlValue]) -> str:
    """Prometheus takes an empty label for an absent one, and would keep only one of two groups that differ in that.

    So a group that lacks any of its fields has one more label, which names them.
    """
    lacking = [
        f"CASE WHEN {as_text(value)} IS NULL THEN '{name}' END" for name, value in zip(names, values, strict=True)
    ]
    return f"""'{_ABSENT_LABEL}="' || nullif(concat_ws(',', {", ".join([*lacking, "NULL"])}), '') || '"'"""


def _sample(name: str, labels: Sequence[str], value: SqlValue) -> str:
    """A value that is no number, such as the LAST of a state, goes in one more label, and the gauge is 1."""

    def line(number: str, *more: str) -> str:
        return f"'{name}{{' || concat_ws(',', {', '.join([*labels, *more, 'NULL'])}) || '}} ' || {number} || chr(10)"

    return first(
        line(f"{sql}::INTEGER::VARCHAR" if kind == "bool" else as_text({kind: sql}))
        if kind in (*NUMBERS, "bool")
        else line(f"(CASE WHEN {sql} IS NOT NULL THEN '1' END)", _label(_TEXT_LABEL, {kind: sql}))
        for kind, sql in value.items()
    )
