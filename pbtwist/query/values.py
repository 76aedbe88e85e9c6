"""Writes SQL expressions for the values of columns.

A field whose type changed has several kinds, and no SQL type holds them all exactly. So a value is a set of
expressions, one for each kind, of which at most one is not null in any row. Nearly always there is just one.

The kinds are those of `rows.KINDS`, with "int" for integers of any width, and also "uuid" and "json".
"""

import json
from collections.abc import Iterable, Mapping, Sequence

from pbtwist.core.numbers import NUMBER_TEXT, WHOLE_TEXT
from pbtwist.query.errors import QueryError

SqlValue = Mapping[str, str]
"""A value maps each of its kinds to a SQL expression."""

NUMBERS = ("int", "decimal", "double")
DECIMAL = "DECIMAL(38, 9)"
WIDE = {"int": "HUGEINT", "decimal": DECIMAL, "double": "DOUBLE"}
TIMESTAMP_TEXT = "[0-9]{4}-..-..T..:..:..[.][0-9]{9}Z"
"""This matches the text that a Timestamp is stored as."""

_TEXT_AS = WIDE | {"uint": "HUGEINT", "bool": "BOOLEAN"}


def literal(text: str) -> str:
    """Return a string constant. Users' text reaches SQL only through here, as hex, so it needs no escaping."""
    return f"decode(from_hex('{text.encode().hex()}'))"


def merge(stored: Mapping[str, str]) -> SqlValue:
    """Make a value from an expression for each stored kind. Equal numbers become equal, however they were stored."""
    stored = _without_respelled(stored)
    value = {kind: sql for kind, sql in sorted(stored.items()) if kind not in ("int", "uint", "decimal")}
    exact = [stored[kind] for kind in ("int", "uint", "decimal") if kind in stored]
    if not exact:
        return value
    kind = "decimal" if "decimal" in stored else "int"
    if real := stored.get("double"):
        is_whole = f"{real} = floor({real}) AND abs({real}) < 1e20"
        exact.append(f"(CASE WHEN {is_whole} THEN {real} END)::HUGEINT")
        value["double"] = f"(CASE WHEN NOT ({is_whole}) THEN {real} END)"
    return {kind: exact[0] if len(exact) == 1 else first(f"{sql}::{WIDE[kind]}" for sql in exact), **value}


def _without_respelled(stored: Mapping[str, str]) -> Mapping[str, str]:
    """Where a field has been text and also a number or a bool, "500" becomes 500. Text such as "0500" stays text."""
    kinds = [kind for kind in _TEXT_AS if kind in stored]
    if not kinds or not (text := stored.get("string")):
        return stored
    result, taken = dict(stored), "false"
    for kind in kinds:
        cast = f"TRY_CAST({text} AS {_TEXT_AS[kind]})"
        spellings = f"{text}, {text} || '.0'" if kind == "double" else text
        same = f"coalesce({_text(kind, cast)} IN ({spellings}), false)"
        result[kind] = f"coalesce({stored[kind]}, CASE WHEN {same} AND NOT ({taken}) THEN {cast} END)"
        taken += f" OR {same}"
    return result | {"string": f"(CASE WHEN NOT ({taken}) THEN {text} END)"}


def first(expressions: Iterable[str]) -> str:
    listed = list(expressions)
    return f"({listed[0]})" if len(listed) == 1 else f"coalesce({', '.join(listed)})"


def named(value: SqlValue, prefix: str) -> SqlValue:
    """Return the value as an enclosing query refers to it, once a subquery has given its expressions names."""
    return {kind: f"{prefix}_{number}" for number, kind in enumerate(value)}


def numbers(value: SqlValue, purpose: str) -> SqlValue:
    """Return the value as numbers, with NaN as null. There is at most one exact kind, and it comes first.

    True is 1 and false is 0. Text that is a number is that number, and other text is null.
    """
    found = {kind: [value[kind]] if kind in value else [] for kind in NUMBERS}
    if truth := value.get("bool"):
        found["int"].append(f"{truth}::BIGINT")
    if text := value.get("string"):
        is_whole, is_number = (f"regexp_full_match({text}, '{each}')" for each in (WHOLE_TEXT, NUMBER_TEXT))
        found["int"].append(f"(CASE WHEN {is_whole} THEN TRY_CAST({text} AS HUGEINT) END)")
        found["double"].append(f"(CASE WHEN {is_number} AND NOT {is_whole} THEN TRY_CAST({text} AS DOUBLE) END)")
    if found["decimal"]:
        found["decimal"] += [f"{sql}::{DECIMAL}" for sql in found.pop("int")]
    if not any(found.values()):
        raise QueryError(f"{purpose} needs numbers, and this column holds {' and '.join(value)}")
    return without_nan({kind: first(own) for kind, own in found.items() if own})


def without_nan(value: SqlValue) -> SqlValue:
    return {kind: f"nullif({sql}, 'NaN'::DOUBLE)" if kind == "double" else sql for kind, sql in value.items()}


def as_double(value: SqlValue) -> str:
    return first(f"{value[kind]}::DOUBLE" for kind in NUMBERS if kind in value)


def sort_keys(value: SqlValue, descending: bool = False) -> list[str]:
    """What a row lacks sorts last, either way."""
    keys = list(value.values())
    if len(value.keys() & NUMBERS) > 1:
        keys.insert(0, as_double(value))
    return [f"{key} {'DESC' if descending else 'ASC'} NULLS LAST" for key in keys]


def as_text(value: SqlValue) -> str:
    return first(_text(kind, sql) for kind, sql in value.items())


def as_json(value: SqlValue) -> str:
    return first(_json(kind, sql) for kind, sql in value.items())


def json_object(members: Sequence[tuple[str, SqlValue]]) -> str:
    """Members that are null are left out."""
    pairs = [f"{literal(json.dumps(key, ensure_ascii=False) + ': ')} || {as_json(value)}" for key, value in members]
    return f"('{{' || concat_ws(', ', {', '.join(pairs) or 'NULL'}) || '}}')"


def _text(kind: str, sql: str) -> str:
    if kind.endswith("[]"):
        items = f"list_transform({sql}, lambda item: {_json(kind[:-2], 'item')})"
        return f"('[' || array_to_string({items}, ', ') || ']')"
    if kind == "double":
        return f"to_json({sql})::VARCHAR"  # Unlike a cast, this spells out NaN and Infinity.
    if kind == "decimal":
        return f"rtrim(rtrim({sql}::VARCHAR, '0'), '.')"
    return f"to_base64({sql})" if kind == "bytes" else f"{sql}::VARCHAR"


def _json(kind: str, sql: str) -> str:
    text = _text(kind, sql)
    quoted = f"to_json({text})::VARCHAR"
    if kind == "double":
        return f"(CASE WHEN isfinite({sql}) THEN {text} ELSE {quoted} END)"
    return quoted if kind in ("string", "bytes", "uuid") else text
