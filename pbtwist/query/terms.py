"""Defines the operators of conditions, and parses the short way of writing them, which extends `contrail-stats`'s.

A value without quotes runs to the next AND or OR that another term follows, or to the bracket that closes its group.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from ipaddress import ip_network
from typing import Any, NoReturn

from pbtwist.query.errors import QueryError
from pbtwist.query.fields import unquoted

MAX_TERMS = 1000
_MAX_DEPTH, _MAX_LENGTH = 32, 1 << 16


class Op(IntEnum):
    EQUAL = 1
    NOT_EQUAL = 2
    IN_RANGE = 3
    NOT_IN_RANGE = 4
    AT_MOST = 5
    AT_LEAST = 6
    PREFIX = 7
    REGEX = 8
    CONTAINS = 9
    ABOVE = 10
    BELOW = 11
    NOT_REGEX = 12
    IN_NETWORK = 13
    NOT_IN_NETWORK = 14


OPPOSITES = {
    Op.NOT_EQUAL: Op.EQUAL,
    Op.NOT_IN_RANGE: Op.IN_RANGE,
    Op.NOT_REGEX: Op.REGEX,
    Op.NOT_IN_NETWORK: Op.IN_NETWORK,
}

Alternatives = list[list[dict[str, Any]]]
"""This is `where` as the API takes it: an OR of AND-lists of `{name, op, value, value2}`."""

_SIGNS = {
    "==": Op.EQUAL,
    "!==": Op.NOT_EQUAL,
    "=~": Op.REGEX,
    "!~": Op.NOT_REGEX,
    "!=": Op.NOT_EQUAL,
    "<>": Op.NOT_EQUAL,
    "<=": Op.AT_MOST,
    ">=": Op.AT_LEAST,
    "<": Op.BELOW,
    ">": Op.ABOVE,
    "~": Op.REGEX,
    "=": Op.EQUAL,
}
_LOOSE = ("=", "!=", "<>")
_SIGN = "|".join(_SIGNS)
_SUBJECT = re.compile(rf"""((?:"[^"]*+"|[^=!<>~"])++)({_SIGN})""")
_JOINER = r"""\s(?i:AND|OR)\s[\s(]*+(?:"[^"]*+"|[^\s=!<>~"']++(?:\s*+[-+*/]\s*+[^\s=!<>~]++){0,99})\s*+[=!<>~]"""
_QUOTED = r"""\s*+(?P<quote>["'])(?P<text>.*?)(?P=quote)"""
_VALUE_PARTS = re.compile(rf"\\.|\[[^\[\]]*+]|[()]|{_JOINER}", re.DOTALL)


def parse_conditions(texts: Iterable[str]) -> Alternatives:
    """Return what is true where all of these are, such as `a=v`, `b>5 OR c~x.*` and `(d="x y" AND e=*z)`."""
    result: Alternatives = [[]]
    for text in texts:
        result = _both(result, _TermParser(text).whole())
    return result


def written(name: str, op: Op, value: str, value2: str) -> str:
    """Return a term as a person would write it, for a message."""
    if op == Op.CONTAINS:
        return f"{name}=*{value}*"
    sign = next(
        (sign for sign in reversed(_SIGNS) if _SIGNS[sign] == op and sign != "<>"), "!" * (op in OPPOSITES) + "="
    )
    return name + sign + value + "*" * (op == Op.PREFIX) + f"<{value2}" * (op in (Op.IN_RANGE, Op.NOT_IN_RANGE))


def _both(first: list[list[Any]], second: list[list[Any]]) -> list[list[Any]]:
    """Return the AND of two ORs of AND-lists, as one such."""
    if sum(map(len, first)) * len(second) + sum(map(len, second)) * len(first) > MAX_TERMS:
        raise QueryError(f"the condition has more than {MAX_TERMS} terms, once its ORs are multiplied out; use a~x|y|z")
    return [left + right for left in first for right in second]


class _TermParser:
    def __init__(self, text: str) -> None:
        self._text, self._rest, self._depth, self._terms = text, text, 0, 0

    def whole(self) -> Alternatives:
        # With no space before it, `==` takes all the rest as it stands, so that a program need not quote anything.
        if literal := re.fullmatch(r"\s*+([^\s=!<>~]++)(!?==)(.*)", self._text, re.DOTALL):
            name, sign, value = literal.groups()
            if name.count("(") == name.count(")"):
                return [[{"name": unquoted(name), "op": _SIGNS[sign], "value": value}]]
        if len(self._text) > _MAX_LENGTH:
            self._fail(f"it is longer than {_MAX_LENGTH:,} characters")
        result = self._any()
        if self._rest.strip():
            self._fail(f"AND or OR should come before {self._rest.strip()[:40]!r}")
        return result

    def _fail(self, why: str) -> NoReturn:
        raise QueryError(f"{self._text[:200]!r} is not a condition: {why}")

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.match(pattern, self._rest, re.DOTALL):
            self._rest = self._rest[match.end() :]
        return match

    def _any(self) -> Alternatives:
        result = self._all()
        while self._take(r"\s*+(?i:OR)\b"):
            result += self._all()
        return result

    def _all(self) -> Alternatives:
        result = self._one()
        while self._take(r"\s*+(?i:AND)\b"):
            result = _both(result, self._one())
        return result

    def _one(self) -> Alternatives:
        self._terms += 1
        if self._terms > MAX_TERMS or self._depth > _MAX_DEPTH:
            self._fail(f"it has more than {MAX_TERMS} terms, or brackets more than {_MAX_DEPTH} deep")
        if not (subject := _SUBJECT.match(self._rest)) or not subject[1].strip("( \t"):
            self._fail("write a=v, a!=v, a>v, a<=v, a=low<high, a=prefix* or a~regex, and join such with AND or OR")
        name, sign = subject.groups()
        if name.count("(") > name.count(")") and self._take(r"\s*+\("):
            self._depth += 1
            result = self._any()
            self._depth -= 1
            if not self._take(r"\s*+\)"):
                self._fail("a bracket is not closed")
            return result
        self._rest = self._rest[subject.end() :]
        return [self._terms_of(name, sign)]

    def _terms_of(self, subject: str, sign: str) -> list[dict[str, Any]]:
        name, op = unquoted(subject.strip()), _SIGNS[sign]
        end = rf"(?=\s*+$|{_JOINER}" + r"|\s*+\)" * bool(self._depth)
        if quoted := self._take(_QUOTED + end + r"|\s*+<\s*+[\"']" * (sign in _LOOSE) + ")"):
            if high := self._take(rf"\s*+<{_QUOTED}{end})"):
                return [_like(op, Op.IN_RANGE, name, quoted["text"]) | {"value2": high["text"]}]
            return [{"name": name, "op": op, "value": quoted["text"]}]
        value = self._bare_value()
        is_regex = op in (Op.REGEX, Op.NOT_REGEX)
        value = value if is_regex and not subject[-1].isspace() else value.strip()
        if (
            "|" in subject and name == subject.strip()
        ):  # This is how `contrail-stats` writes two terms that must both hold.
            if name.count("|") != value.count("|"):
                self._fail("give as many values as names, as in a|b=x|y")
            return [
                _term(own.strip(), sign, part.strip())
                for own, part in zip(name.split("|"), value.split("|"), strict=True)
            ]
        return [_term(name, sign, value)]

    def _bare_value(self) -> str:
        end, open_brackets = len(self._rest), 0
        for part in _VALUE_PARTS.finditer(self._rest):
            if part[0][0].isspace() or (part[0] == ")" and self._depth and not open_brackets):
                end = part.start()
                break
            open_brackets += (part[0] == "(") - (part[0] == ")")
        value, self._rest = self._rest[:end], self._rest[end:]
        return value.rstrip() if self._rest else value


def _term(name: str, sign: str, value: str) -> dict[str, Any]:
    """After `=` or `!=`, the value's own form may make it a range, a pattern or a network."""
    op = _SIGNS[sign]
    if sign in _LOOSE:
        if "<" in value:
            low, high = map(str.strip, value.split("<", 1))
            return _like(op, Op.IN_RANGE, name, low) | {"value2": high}
        if op == Op.EQUAL and re.fullmatch(r"[^*]*\*", value):
            return {"name": name, "op": Op.PREFIX, "value": value[:-1]}
        if "*" in value:
            return _like(op, Op.REGEX, name, ".*".join(map(re.escape, value.split("*"))))
        with suppress(ValueError):
            if "/" in value and ip_network(value):
                return _like(op, Op.IN_NETWORK, name, value)
    return {"name": name, "op": op, "value": value}


def _like(equality: Op, op: Op, name: str, value: str) -> dict[str, Any]:
    """Make a term with this operator, or with its opposite if `equality` is a negative one."""
    negative = next(each for each, positive in OPPOSITES.items() if positive == op)
    return {"name": name, "op": op if equality == Op.EQUAL else negative, "value": value}
