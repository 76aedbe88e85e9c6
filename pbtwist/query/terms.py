"""Defines the operators of conditions, and parses the short way of writing one that `contrail-stats` has."""

import re
from enum import IntEnum

from pbtwist.query.errors import QueryError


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


_SIGNS = {
    "==": Op.EQUAL,
    "!==": Op.NOT_EQUAL,
    "!=": Op.NOT_EQUAL,
    "<=": Op.AT_MOST,
    ">=": Op.AT_LEAST,
    "~": Op.REGEX,
    "=": Op.EQUAL,
}


def parse_term(text: str) -> dict[str, object]:
    """Turn a condition such as `a=v` or `a<=5` into the API's `{name, op, value, value2}`."""
    match = re.fullmatch(rf"\s*([^\s=!<>~]+)\s*({'|'.join(_SIGNS)})(.*)", text, re.DOTALL)
    if not match:
        raise QueryError(f"{text!r} is not a condition: write a=v, a=prefix*, a=low<high, a!=v, a<=v, a>=v or a~regex")
    name, sign, value = match.groups()
    if sign in ("==", "!==", "~"):  # After these, the value is taken as it stands.
        return {"name": name, "op": _SIGNS[sign], "value": value}
    value = value.strip()
    if sign in ("=", "!=") and "<" in value:
        low, high = map(str.strip, value.split("<", 1))
        return {"name": name, "op": Op.IN_RANGE if sign == "=" else Op.NOT_IN_RANGE, "value": low, "value2": high}
    if sign == "=" and value.endswith("*"):
        return {"name": name, "op": Op.PREFIX, "value": value[:-1]}
    if sign == "!=" and value.endswith("*"):
        raise QueryError(f"{text!r}: a prefix works only with =")
    return {"name": name, "op": _SIGNS[sign], "value": value}
