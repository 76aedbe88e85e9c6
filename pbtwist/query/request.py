"""Reads a query from its JSON, or raises QueryError. Its structure is checked here, and its names in `plan`."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import msgspec

from pbtwist.core.rows import LATEST_TIME
from pbtwist.core.text import suggestions, unknown_field, validation_text
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField, parse_field
from pbtwist.query.terms import Op
from pbtwist.query.times import parse_time

MAX_FIELDS = 2048
MAX_TERMS = 1000

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _JsonTerm(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: object
    op: Annotated[int, msgspec.Meta(ge=min(Op).value, le=max(Op).value)]
    value2: object = None
    suffix: "_JsonTerm | None" = None  # This is Contrail's way to AND a second tag.


class _JsonQuery(msgspec.Struct, forbid_unknown_fields=True):
    table: str
    start_time: int | float | str
    end_time: int | float | str
    select_fields: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_FIELDS)]
    where: list[list[_JsonTerm] | _JsonTerm] | None = None
    filter: list[list[_JsonTerm] | _JsonTerm] | None = None
    sort_fields: Annotated[list[str], msgspec.Meta(max_length=MAX_FIELDS)] | None = None
    sort: Literal[0, 1, 2] | None = None
    limit: _Count | None = None
    top: _Count | None = None
    # Contrail's clients send these with every query, though they concern only its flow tables.
    dir: object = None
    session_type: object = None
    is_service_instance: object = None


@dataclass(frozen=True)
class Term:
    name: str
    op: Op
    value: str
    value2: str = ""


AnyOf = Sequence[Sequence[Term]]
"""A row matches if it meets all the terms of any one list. With no lists, every row matches."""


@dataclass(frozen=True)
class Query:
    table: str
    fields: Sequence[SelectedField]
    start: int = 0
    end: int = LATEST_TIME
    where: AnyOf = ()
    filter: AnyOf = ()
    sort_fields: Sequence[str] = ()
    descending: bool = False
    limit: int | None = None
    top: int | None = None
    merge: bool = True  # If set, equal rows become one even where there is no aggregate.


def parse_query(text: bytes, now: int) -> Query:
    try:
        # A Decimal keeps all the digits of a number in a condition.
        return read_query(msgspec.json.Decoder(float_hook=Decimal).decode(text.removeprefix(codecs.BOM_UTF8)), now)
    except (msgspec.DecodeError, UnicodeError, RecursionError, ArithmeticError) as error:
        raise QueryError(f"the query is not valid JSON: {error}") from None


def read_query(document: object, now: int) -> Query:
    try:
        body = msgspec.convert(document, _JsonQuery, strict=False)
    except msgspec.ValidationError as error:
        raise QueryError(_explain(error)) from None
    start, end = (parse_time(str(time), now, unit=1) for time in (body.start_time, body.end_time))
    if start > end:
        raise QueryError(f"the start, {body.start_time}, is after the end, {body.end_time}")
    return Query(
        body.table,
        [parse_field(text) for text in body.select_fields],
        min(max(start, 0), LATEST_TIME + 1),
        min(max(end, 0), LATEST_TIME),
        _any_of(body.where or [], "where"),
        _any_of(body.filter or [], "filter"),
        body.sort_fields or (),
        body.sort == 2,
        body.limit or None,
        body.top or None,
    )


def _explain(error: msgspec.ValidationError) -> str:
    text = validation_text(error, "the query")
    if not (unknown := unknown_field(error)):
        return text
    name, is_nested = unknown
    return f"{text}; try {suggestions(name, (_JsonTerm if is_nested else _JsonQuery).__struct_fields__)}"


def _any_of(items: list[list[_JsonTerm] | _JsonTerm], clause: str) -> AnyOf:
    lists = [item for item in items if isinstance(item, list)]
    if lists and len(lists) < len(items):
        raise QueryError(f"`{clause}` must be a list of terms or a list of such lists, and is a mixture")
    lists = lists or [[item for item in items if isinstance(item, _JsonTerm)]]
    any_of = [[term for each in all_of for term in _terms(each)] for all_of in lists]
    if sum(map(len, any_of)) > MAX_TERMS:
        raise QueryError(f"`{clause}` has more than {MAX_TERMS} terms")
    return any_of if all(any_of) else ()


def _terms(term: _JsonTerm) -> list[Term]:
    def text(value: object, key: str) -> str:
        if not isinstance(value, str | int | float | Decimal):
            raise QueryError(f"the term on {term.name!r}, with op {term.op}, needs a string or a number as `{key}`")
        return str(value).lower() if isinstance(value, bool) else str(value)

    second = text(term.value2, "value2") if term.op in (Op.IN_RANGE, Op.NOT_IN_RANGE) else ""
    own = Term(term.name, Op(term.op), text(term.value, "value"), second)
    return [own, *(_terms(term.suffix) if term.suffix else ())]
