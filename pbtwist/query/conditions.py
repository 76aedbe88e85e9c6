"""Turns the terms of `where` and `filter` into SQL, and into hints that let a store read less."""

import base64
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from uuid import UUID

from pbtwist.core.rows import Column
from pbtwist.query.errors import QueryError
from pbtwist.query.names import Columns
from pbtwist.query.request import AnyOf, Term
from pbtwist.query.terms import Op
from pbtwist.query.values import DECIMAL, SqlValue, as_text, literal

_ON_TEXT = {Op.PREFIX: "starts_with", Op.REGEX: "regexp_full_match", Op.CONTAINS: "contains"}
_OPPOSITES = (Op.NOT_EQUAL, Op.NOT_IN_RANGE)
_EXPECTED = {"bool": "true or false", "bytes": "base64", "uuid": "a UUID"}
_BEYOND = Decimal(10) ** 28  # This exceeds any stored number, and still fits in DECIMAL.


def condition(any_of: AnyOf, value_of: Callable[[str], SqlValue]) -> str:
    """Return SQL that is true for the rows that match. A row that lacks a column meets no term on it."""
    if not any_of:
        return "true"
    return _join("OR", (_join("AND", (_term(term, value_of(term.name)) for term in all_of)) for all_of in any_of))


def hints(any_of: AnyOf, columns: Columns) -> list[dict[Column, object]]:
    """Return the value for `Scan.tags`: sets of tags, of which every matching row has at least one set."""
    alternatives = []
    for all_of in any_of:
        tags: dict[Column, object] = {}
        for term in all_of:
            kinds = columns.by_name[columns.find(term.name)]
            if term.op == Op.EQUAL and len(kinds) == 1 and (column := kinds[0]).tag:
                if column.kind == "string":
                    tags[column] = term.value
                elif column.kind in ("int", "uint") and re.fullmatch("[0-9]{1,18}", term.value):
                    tags[column] = int(term.value)
        alternatives.append(tags)
    return alternatives if all(alternatives) else []


def _join(word: str, conditions: Iterable[str]) -> str:
    return f"({f' {word} '.join(conditions)})"


def _term(term: Term, value: SqlValue) -> str:
    tests = []
    for kind, sql in value.items():
        with suppress(ValueError, ArithmeticError):  # The term's value may suit only some of the kinds.
            if kind.endswith("[]"):
                on_item = _test(term, kind[:-2], "item", whole=term.op == Op.CONTAINS)
                tests.append(f"len(list_filter({sql}, lambda item: {on_item})) > 0")
            else:
                tests.append(_test(term, kind, sql))
    if not tests:
        given = " and ".join(repr(text[:200]) for text in (term.value, term.value2) if text) or "''"
        expected = _EXPECTED.get(next(iter(value)).removesuffix("[]"), "a number")
        raise QueryError(f"the term on {term.name!r} needs {expected}, and has {given}")
    if term.op not in _OPPOSITES:
        return _join("OR", tests)
    present = _join("OR", (f"{sql} IS NOT NULL" for sql in value.values()))
    return f"({present} AND {_join('OR', tests)} IS NOT TRUE)"


def _test(term: Term, kind: str, sql: str, whole: bool = False) -> str:
    """Return SQL for the term, or for its opposite if it is a negative one.

    Every comparison is treated as a range, perhaps with an open end. With `whole`, the term is compared with the whole
    value even if its operator is one for text.
    """
    if term.op in _ON_TEXT and not whole:
        return f"{_ON_TEXT[term.op]}({as_text({kind: sql})}, {literal(term.value)})"
    low = _bound(kind, term.value, ROUND_CEILING)
    high = _bound(kind, term.value2 if term.op in (Op.IN_RANGE, Op.NOT_IN_RANGE) else term.value, ROUND_FLOOR)
    if term.op == Op.AT_MOST:
        return f"{sql} <= {high}"
    if term.op == Op.AT_LEAST:
        # DuckDB puts NaN above infinity.
        return f"{sql} BETWEEN {low} AND 'inf'::DOUBLE" if kind == "double" else f"{sql} >= {low}"
    return f"{sql} = {low}" if low == high else f"{sql} BETWEEN {low} AND {high}"


def _bound(kind: str, text: str, rounding: str) -> str:
    """Return a SQL constant of that kind. Rounding towards the inside of the range keeps a comparison exact."""
    match kind:
        case "string":
            return literal(text)
        case "bytes":
            return f"from_hex('{base64.b64decode(text, validate=True).hex()}')"
        case "uuid":
            return f"'{UUID(text)}'::UUID"
        case "bool":
            return str(bool(["false", "true", "0", "1"].index(text.lower()) % 2))
        case "double":
            return f"'{float(text)}'::DOUBLE"
    if math.isnan(float(text)):
        raise ValueError(text)
    step = Decimal("1e-9" if kind == "decimal" else 1)
    number = max(-_BEYOND, min(Decimal(text), _BEYOND)).quantize(step, rounding, Context(prec=38))
    return f"'{number:f}'::{DECIMAL}" if kind == "decimal" else f"({number:f})"
