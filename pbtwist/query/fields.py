"""Parses a select field, such as `name`, `T=5m`, `P95(latency)` or `(RATE(rx) + RATE(tx)) * 8 AS bps`.

field    = sum ["AS" name]
sum      = product {("+" | "-") product}
product  = operand {("*" | "/") operand}
operand  = number | column | function "(" column ")" | "T=" length | "(" sum ")" | ("+" | "-") operand
"""

import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple, NoReturn, TypeAlias

from pbtwist.core.text import suggestions
from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.times import SECOND, parse_duration

FUNCTIONS = ("SUM", "MIN", "MAX", "AVG", "LAST", "COUNT", "COUNT_DISTINCT", "PERCENTILES", "CLASS", "RATE", "INCREASE")
BUCKET = "T="
EVERY_COLUMN = "*"
MAX_LENGTH = 4096
MAX_OPERANDS = 100

_WORD = r"""[^\s()*/+\-=!<>~|,."']"""
_PART = rf"(?:{_WORD}++|\((?!\d)[\w.]++\))"
NAME = rf'(?:"(?:[^"]|"")++"|{_PART}(?:\.{_PART})*+)'
"""A column's name may be in double quotes, and an extension's may have brackets, as in `Ext.(zone)`."""

_NUMBER = rf"(?:\d{{1,38}}(?:\.\d{{0,38}})?|\.\d{{1,38}})(?:[eE][-+]?\d\d?)?(?!{_WORD}|\.)"
_PERCENTILE = re.compile(r"P(100|\d\d?(?:\.\d{1,6})?)")
_LENGTH = r"(?:[\d.]++(?:\s*+(?!(?i:AS)\s)[^\W\d]++)?+)++"


class Operation(NamedTuple):
    sign: str
    left: "Formula"
    right: "Formula"


class SelectedField(NamedTuple):
    """It is a column, a function of one, or a formula of those. A formula's other members are its first operand's."""

    key: str  # The answer calls the field this.
    name: str  # This names a column, as the user spelled it.
    function: str | None = None
    bucket: int | None = None  # The length is in microseconds.
    formula: Operation | None = None
    alias: str | None = None

    @property
    def operands(self) -> list["SelectedField"]:
        return list(_operands(self.formula)) if self.formula else [self]

    @property
    def is_aggregate(self) -> bool:
        return any(each.function not in (None, "CLASS") for each in self.operands)

    @property
    def percentile(self) -> Decimal | None:
        match = _PERCENTILE.fullmatch(self.function or "")
        return Decimal(match[1]) if match else None

    @property
    def is_time(self) -> bool:
        """Say whether its values are times, in microseconds."""
        is_a_value = self.function in (None, "MIN", "MAX", "LAST") or self.percentile is not None
        return self.name == "T" and is_a_value and not self.formula

    @property
    def is_quotient(self) -> bool:
        """Say whether a division went into it, so that its last digits say nothing."""
        return any(each.function in ("AVG", "RATE") for each in self.operands) or _divides(self.formula)


Formula: TypeAlias = Operation | SelectedField | Decimal


def parse_field(text: str) -> SelectedField:
    if text.strip() == EVERY_COLUMN:
        return SelectedField(EVERY_COLUMN, EVERY_COLUMN)
    parser = _FieldParser(text)
    formula, alias = parser.field()
    if not (first := next(_operands(formula), None)):
        parser.fail("it names no column")
    if isinstance(formula, Operation):
        key = BUCKET if first.bucket and len(list(_operands(formula))) == 1 else text
        return first._replace(key=alias or key, formula=formula, alias=alias)
    spelled = BUCKET if first.bucket else first.name if text.strip()[0] == '"' else text
    return first._replace(key=alias or spelled, alias=alias)


def split_fields(texts: Iterable[str]) -> list[str]:
    """In a URL or on a command line, commas may separate fields."""
    fields = (field.strip() for text in texts for field in re.findall(r'(?:"[^"]*+"|[^,])++', text))
    return [field for field in fields if field]


def unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if re.fullmatch('"(?:[^"]|"")++"', name) else name


def _operands(formula: Formula) -> Iterator[SelectedField]:
    if isinstance(formula, Operation):
        yield from _operands(formula.left)
        yield from _operands(formula.right)
    elif isinstance(formula, SelectedField):
        yield formula


def _divides(formula: Formula | None) -> bool:
    return isinstance(formula, Operation) and (formula.sign == "/" or any(map(_divides, formula[1:])))


class _FieldParser:
    def __init__(self, text: str) -> None:
        self._text, self._rest, self._operands = text, text.strip(), 0
        if len(text) > MAX_LENGTH:
            self.fail(f"it is longer than {MAX_LENGTH} characters")

    def fail(self, why: str) -> NoReturn:
        raise QueryError(f"{self._text[:200]!r} is not a field, such as name, T=5m or RATE(name) * 8 AS bps: {why}")

    def field(self) -> tuple[Formula, str | None]:
        formula, alias = self._sum(), self._take(r"(?i:AS)\s++(.+)")
        if self._rest:
            self._expected("+, -, *, / or AS")
        return formula, unquoted(alias[1]) if alias else None

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.match(pattern, self._rest):
            self._rest = self._rest[match.end() :].lstrip()
        return match

    def _expected(self, what: str) -> NoReturn:
        self.fail(f"{what} should come " + (f"before {self._rest[:40]!r}" if self._rest else "at its end"))

    def _sum(self) -> Formula:
        return self._chain("[-+]", lambda: self._chain("[*/]", self._operand))

    def _chain(self, signs: str, operand: Callable[[], Formula]) -> Formula:
        formula = operand()
        while sign := self._take(signs):
            formula = Operation(sign[0], formula, operand())
        return formula

    def _operand(self) -> Formula:
        self._operands += 1
        if self._operands > MAX_OPERANDS:
            self.fail(f"it has more than {MAX_OPERANDS} parts")
        if number := self._take(f"[-+]?{_NUMBER}"):
            return Decimal(number[0])
        if sign := self._take("[-+]"):
            return Operation(sign[0], Decimal(0), self._operand())
        if bucket := self._take(rf"T\s*+=\s*+({_LENGTH})"):
            return SelectedField(BUCKET, "T", bucket=self._bucket(bucket[1]))
        if function := self._take(r"(\w++(?:\.\d++)?)\s*+\("):
            return self._call(function[1])
        if name := self._take(NAME):
            return SelectedField(name[0], unquoted(name[0]))
        if not self._take(r"\("):
            self._expected("a column, a function or a number")
        formula = self._sum()
        if not self._take(r"\)"):
            self._expected("')'")
        return formula

    def _call(self, spelled: str) -> SelectedField:
        function = spelled.upper()
        if function not in FUNCTIONS and not _PERCENTILE.fullmatch(function):
            known = suggestions(function, (*FUNCTIONS, "P50", "P95", "P99.9"))
            raise BadField(f"{self._text!r}: there is no function {spelled}; try {known}")
        if not (argument := self._take(rf"(\*|T=(?:{_LENGTH})?|{NAME})\s*+\)")):
            self.fail(f"{function} takes one column, and then ')'. Arithmetic goes outside it, or in SQL")
        return SelectedField(f"{function}({argument[1]})", unquoted(argument[1]), function)

    def _bucket(self, length: str) -> int:
        if re.search(r"(?i)[\d\s](mo|y)", length):
            self.fail("months and years differ in length, so write days, such as T=30d, or use date_trunc in SQL")
        width = int(Decimal(length) * SECOND) if re.fullmatch(r"\d*\.?\d+", length) else parse_duration(length)
        if not 0 < width < 10**11 * SECOND:
            self.fail("a bucket must be longer than 0 seconds, and shorter than 3,000 years")
        return width
