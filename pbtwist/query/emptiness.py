"""Finds out why an answer is empty, by asking smaller questions: is it the time range, a term, or the aggregate?"""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from difflib import SequenceMatcher
from heapq import nlargest
from threading import Timer
from typing import IO, Any

from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job
from pbtwist.query.errors import QueryError, QueryTooLarge
from pbtwist.query.fields import SelectedField, parse_field
from pbtwist.query.plan import Plan
from pbtwist.query.request import AnyOf, Query, Term
from pbtwist.query.terms import Op, written
from pbtwist.query.times import EPOCH
from pbtwist.stores.contract import Store, StoreAway

_PATIENCE = 3
"""The search for a reason may delay an answer by this many seconds."""
_MOST_VALUES, _MOST_TERMS = 10_000, 8
_ORDERING = (Op.IN_RANGE, Op.AT_MOST, Op.AT_LEAST, Op.ABOVE, Op.BELOW)


def explained_answer(engine: Engine, store: Store, plan: Plan, layout: layouts.AnswerFormat, job: Job) -> IO[bytes]:
    """Do as `Engine.answer` does. An answer with no rows and no other warning gets one that starts with "No rows"."""
    file = engine.answer(plan, layout, job)
    if job.warnings() or file.seek(0, io.SEEK_END) > len(layout.head + layout.tail([])):
        return file
    file.close()
    inquiry = Job()
    timer = Timer(_PATIENCE, inquiry.stop, [QueryTooLarge()])
    timer.start()
    try:
        with suppress(QueryError, StoreAway):  # The answer itself was found, so a failure here is no error.
            job.warnings_by_counter[""] = [f"No rows{_Inquiry(engine, store, plan, inquiry).reason()}"]
    finally:
        timer.cancel()
    return io.BytesIO(layout.head + layout.tail(job.warnings()))


class _Inquiry:
    def __init__(self, engine: Engine, store: Store, plan: Plan, job: Job) -> None:
        self._engine, self._store, self._plan, self._query, self._job = engine, store, plan, plan.query, job

    def reason(self) -> str:
        """Return the rest of a sentence that starts with "No rows"."""
        query = self._query
        if not self._has_rows(()):
            span = self._store.span(self._plan.table)
            return " are in this time range. The table" + (
                f"'s are from {_time(span[0])} to {_time(span[1])}." if span else " has none."
            )
        if query.where and not self._has_rows(query.where):
            several = " any of the alternatives. In the first, none meets" * (len(query.where) > 1)
            return f" in this time range meet{several} {self._about_terms(query.where[0])}"
        if query.filter and self._rows(replace(query, filter=(), top=None, sort_fields=(), limit=1)):
            return f" meet the filter {' OR '.join(map(_written, query.filter))[:300]}."
        operands = [each for field in query.fields for each in field.operands if each.is_aggregate]
        needs = list(dict.fromkeys(map(_needs, operands)))[:3]
        return f" are in the answer. Some match, but {'; and '.join(needs)}." if needs else " match."

    def _rows(self, query: Query) -> list[dict[str, Any]]:
        plan = self._engine.plan(query)
        with self._engine.answer(plan, layouts.contrail(plan), self._job) as file:
            file.seek(0)
            return json.load(file)["value"]

    def _ask(self, fields: Sequence[str], where: AnyOf) -> list[dict[str, Any]]:
        query, parsed = self._query, list(map(parse_field, fields))
        return self._rows(Query(query.table, parsed, query.start, query.end, where, limit=_MOST_VALUES))

    def _has_rows(self, where: AnyOf) -> bool:
        return bool(self._ask(["COUNT(*)"], where))

    def _about_terms(self, terms: Sequence[Term]) -> str:
        """No row meets all these terms. Name the first that leaves none, and describe the values that it met."""
        for count, term in enumerate(terms[:_MOST_TERMS]):
            if count + 1 == len(terms) or not self._has_rows([terms[: count + 1]]):
                before = [terms[:count]] if count else []
                others = f", of those that meet {_written(terms[:count])}" * bool(count)
                return f"{_written([term])}{others}. {self._about_values(term, before)}"
        return "all the terms."

    def _about_values(self, term: Term, where: AnyOf) -> str:
        name, quoted = term.name[:200], '"' + term.name.replace('"', '""') + '"'
        kinds = self._plan.kinds(SelectedField(term.name, term.name))
        if (
            (term.op in _ORDERING or name == "T")
            and kinds
            and not any(kind.endswith(("[]", "bytes")) for kind in kinds)
        ):
            ends = [end for row in self._ask([f"MIN({quoted})", f"MAX({quoted})"], where) for end in row.values()]
            if ends:
                low, high = map(_time if name == "T" else _shown, ends)
                return f"In those rows {name} runs from {low} to {high}."
        if not (values := [row["value"] for row in self._ask([f"{quoted} AS value"], where) if row]):
            return f"None of those rows has {name}."
        nearest = nlargest(3, values, key=lambda value: _likeness(term.value, value))
        is_a_list = len({part.strip() for part in term.value.split(",")} & set(map(str, values))) > 1
        hint = " To ask for several, join terms with OR." * is_a_list
        return f"The nearest values of {name} are {', '.join(map(_shown, nearest))}.{hint}"


def _needs(operand: SelectedField) -> str:
    if operand.function in ("RATE", "INCREASE"):
        return f"a rate needs two readings of {operand.name} from one series, as numbers"
    if operand.function == "LAST":
        return f"LAST needs a series whose latest row with {operand.name} matches"
    return f"{operand.function} needs a number in {operand.name}"


def _written(terms: Sequence[Term]) -> str:
    return " AND ".join(written(term.name, term.op, term.value, term.value2)[:100] for term in terms)


def _time(microseconds: int) -> str:
    return f"{EPOCH + timedelta(microseconds=microseconds):%Y-%m-%dT%H:%M:%SZ}"


def _likeness(wanted: str, value: Any) -> float:
    try:
        return -abs(float(wanted) - value)
    except (ValueError, TypeError):
        return SequenceMatcher(None, wanted.lower()[:40], str(value).lower()[:40]).ratio()


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
