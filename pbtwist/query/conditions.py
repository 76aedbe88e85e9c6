"""Turns the terms of `where` and `filter` into SQL, and into hints that let a store read less.

A term's value is text, which is read according to the kind that it is compared with. Two kinds exist only here: "time"
is an integer that counts microseconds since 1970, and "seconds" is a double that is a length of time.
"""

import base64
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from ipaddress import ip_network
from uuid import UUID

import numpy as np

from pbtwist.core.durations import parse_seconds
from pbtwist.core.numbers import NUMBER_TEXT
from pbtwist.core.rows import Column
from pbtwist.query.errors import QueryError
from pbtwist.query.names import Columns
from pbtwist.query.request import AnyOf, Term
from pbtwist.query.terms import OPPOSITES, Op
from pbtwist.query.values import DECIMAL, TIMESTAMP_TEXT, SqlValue, as_text, literal, numbers

# With the option 's', a dot in a regular expression also matches a newline.
_ON_TEXT = {
    Op.PREFIX: "starts_with({}, {})",
    Op.REGEX: "regexp_full_match({}, {}, 's')",
    Op.CONTAINS: "contains({}, {})",
}
_EXPECTED = {
    "bool": "true or false",
    "bytes": "base64",
    "uuid": "a UUID",
    "time": "a time such as now-1h, or microseconds",
    **dict.fromkeys(("decimal", "seconds"), "seconds, or a length of time such as 500ms"),
}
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
            if term.op == Op.EQUAL and not term.period and len(kinds) == 1 and (column := kinds[0]).tag:
                if column.kind == "string":
                    tags[column] = term.value
                elif column.kind in ("int", "uint") and re.fullmatch("[0-9]{1,18}", term.value):
                    tags[column] = int(term.value)
        alternatives.append(tags)
    return alternatives if all(alternatives) else []


def _join(word: str, conditions: Iterable[str]) -> str:
    return f"({f' {word} '.join(conditions)})"


def _term(term: Term, value: SqlValue) -> str:
    positive, tests = replace(term, op=OPPOSITES.get(term.op, term.op)), []
    for kind, sql in value.items():
        with suppress(ValueError, ArithmeticError):  # The term's value may suit only some of the kinds.
            if kind.endswith("[]"):
                on_item = _test(replace(term, op=Op.EQUAL) if term.op == Op.CONTAINS else positive, kind[:-2], "item")
                tests.append(f"len(list_filter({sql}, lambda item: {on_item})) > 0")
            else:
                tests.append(_test(positive, kind, sql))
    if not tests:
        given = " and ".join(repr(text[:200]) for text in (term.value, term.value2) if text) or "''"
        expected = _EXPECTED.get(next(iter(value)).removesuffix("[]"), "a number")
        if positive.op == Op.IN_NETWORK:
            expected = "a column of addresses, and a network such as 10.0.0.0/8"
        elif expected == "a number" and re.fullmatch(r"[\d.]+ ?[^\W\d]+", term.value):
            expected = "a number without a unit, as only a Duration's unit is known"
        raise QueryError(f"the term on {term.name!r} needs {expected}, and has {given}")
    if term.op not in OPPOSITES:
        return _join("OR", tests)
    present = _join("OR", (f"{sql} IS NOT NULL" for sql in value.values()))
    return f"({present} AND {_join('OR', tests)} IS NOT TRUE)"


def _test(term: Term, kind: str, sql: str) -> str:
    """Return SQL for a term whose operator is a positive one, or raise ValueError if it doesn't suit the kind."""
    if term.op in _ON_TEXT:
        return _ON_TEXT[term.op].format(as_text({kind: sql}), literal(term.value))
    if term.op == Op.IN_NETWORK:
        return _in_network(term.value, kind, sql)
    low, high = term.value, term.value2 if term.op == Op.IN_RANGE else term.value
    if kind == "string":
        return _on_text(term, sql, low, high)
    if kind == "time" and term.period:
        return _compare(term.op, sql, f"({-(-term.period[0] // 1000)})", f"({term.period[1] // 1000})")
    if kind in ("decimal", "seconds"):
        low, high = _in_seconds(low), _in_seconds(high)
    if kind in ("double", "seconds"):
        return _on_doubles(term.op, sql, float(low), float(high))
    return _compare(term.op, sql, _bound(kind, low, ROUND_CEILING), _bound(kind, high, ROUND_FLOOR))


def _compare(op: Op, sql: str, low: str, high: str) -> str:
    """Every value stands for a range from `low` to `high`, as a date does for its day. Mostly the two are equal."""
    one_sided = {Op.AT_MOST: f"<= {high}", Op.BELOW: f"< {low}", Op.AT_LEAST: f">= {low}", Op.ABOVE: f"> {high}"}
    return f"({sql} {one_sided.get(op, f'= {low}' if low == high else f'BETWEEN {low} AND {high}')})"


def _on_text(term: Term, sql: str, low: str, high: str) -> str:
    """Text is ordered as numbers or as instants, if the term's values are such."""
    as_it_stands = _compare(term.op, sql, literal(low), literal(high))
    if term.period:
        stored = f"regexp_full_match({sql}, '{TIMESTAMP_TEXT}')"
        written = f"regexp_matches({sql}, '^[0-9]{{4}}-..-..[T ]..:..')"
        rewritten = f"strftime(TRY_CAST({sql} AS TIMESTAMPTZ), '%Y-%m-%dT%H:%M:%S.%f000Z')"
        instant = f"(CASE WHEN {stored} THEN {sql} WHEN {written} THEN {rewritten} END)"
        as_instants = _compare(term.op, instant, *map(_timestamp, term.period))
        if term.op == Op.EQUAL:
            return f"({as_it_stands} OR {as_instants})"
        return f"coalesce({as_instants}, {as_it_stands} AND regexp_matches({sql}, '^[0-9]'))"  # It may be a bare date.
    if term.op != Op.EQUAL and all(re.fullmatch(NUMBER_TEXT, each) for each in (low, high)):
        return _join("OR", (_test(term, *each) for each in numbers({"string": sql}, term.name).items()))
    return as_it_stands


def _timestamp(nanoseconds: int) -> str:
    """Return the text that a Timestamp is stored as, which sorts as time does."""
    seconds, rest = divmod(nanoseconds, 10**9)
    return f"'{(datetime(1970, 1, 1) + timedelta(seconds=seconds)).isoformat()}.{rest:09}Z'"


def _on_doubles(op: Op, sql: str, low: float, high: float) -> str:
    """A `float` field that was set to -2.3 holds -2.299999952316284, so that value is taken for the term's own."""
    constant = "'{!r}'::DOUBLE".format
    floats = {single: each for each in (low, high) if (single := _as_float(each)) != each and not math.isnan(each)}
    cases = " ".join(f"WHEN {constant(single)} THEN {constant(each)}" for single, each in floats.items())
    test = _compare(op, f"(CASE {sql} {cases} ELSE {sql} END)" if floats else sql, constant(low), constant(high))
    # DuckDB puts NaN above infinity.
    return f"({test} AND NOT isnan({sql}))" if op in (Op.AT_LEAST, Op.ABOVE) else test


def _as_float(number: float) -> float:
    """Return what a `float` holds that is written as this number. If none is, return the number itself.

    A whole number of many digits is left alone too, as the float's value is then just another likely count.
    """
    with np.errstate(over="ignore"):
        single = np.float32(number)
    is_short = not number.is_integer() or float(f"{number:.6g}") == number
    return float(single) if is_short and float(str(single)) == number else number


def _in_seconds(text: str) -> str:
    sign, length = ("-", text[1:]) if text.startswith("-") else ("", text)
    with suppress(ValueError):
        return f"{sign}{parse_seconds(length):f}"
    return text


def _in_network(text: str, kind: str, sql: str) -> str:
    """Addresses are compared as hexadecimal digits. Text that equals the term's own also matches, as a route's does."""
    network = ip_network(text)
    if kind not in ("string", "bytes"):
        raise ValueError(kind)
    low, high = (each.packed.hex() for each in (network.network_address, network.broadcast_address))
    digits = f"lower({f'hex({sql})' if kind == 'bytes' else (_ipv4 if network.version == 4 else _ipv6)(sql)})"
    inside = f"(len({digits}) = {len(low)} AND {digits} BETWEEN '{low}' AND '{high}')"
    return inside if kind == "bytes" else f"({inside} OR {sql} = {literal(text)})"


def _ipv4(sql: str) -> str:
    digits = _respelled(sql, ".", "lpad(hex(TRY_CAST(part AS UTINYINT)), 2, '0')")
    return f"CASE WHEN regexp_full_match({sql}, '([0-9]+[.]){{3}}[0-9]+') THEN {digits} END"


def _ipv6(sql: str) -> str:
    """Zeros fill the gap that "::" leaves between the groups before it and those after."""
    head, tail = (_respelled(f"split_part({sql}, '::', {side})", ":", "lpad(part, 4, '0')") for side in (1, 2))
    filled = f"if(contains({sql}, '::'), rpad({head}, (32 - len({tail}))::INT, '0') || {tail}, {head})"
    return f"CASE WHEN regexp_full_match({sql}, '(?i)([0-9a-f]{{0,4}}:){{2,7}}[0-9a-f]{{0,4}}') THEN {filled} END"


def _respelled(sql: str, separator: str, part: str) -> str:
    return f"array_to_string(list_transform(string_split({sql}, '{separator}'), lambda part: {part}), '')"


def _bound(kind: str, text: str, rounding: str) -> str:
    """Return a SQL constant of that kind. Rounding towards the inside of the range keeps a comparison exact."""
    match kind:
        case "bytes":
            return f"from_hex('{base64.b64decode(text, validate=True).hex()}')"
        case "uuid":
            return f"'{UUID(text)}'::UUID"
        case "bool":
            return str(bool(["false", "true", "0", "1"].index(text.lower()) % 2))
    if math.isnan(float(text)):
        raise ValueError(text)
    step = Decimal("1e-9" if kind == "decimal" else 1)
    number = max(-_BEYOND, min(Decimal(text), _BEYOND)).quantize(step, rounding, Context(prec=38))
    return f"'{number:f}'::{DECIMAL}" if kind == "decimal" else f"({number:f})"
