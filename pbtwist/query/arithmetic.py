"""Writes the SQL of a formula. Its result is exact unless a division or a double went into it."""

from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from pbtwist.query.fields import Formula, Operation, SelectedField
from pbtwist.query.values import WIDE, SqlValue, numbers


class _Number(NamedTuple):
    """A part of a formula, which may be exact in some rows and a double in others."""

    kind: str | None  # This is the kind of `exact`, unless it is never exact.
    exact: str  # It is null where the number is not exact.
    rough: str | None  # This double is needed only there, so a number that is always exact has none.

    @property
    def double(self) -> str:
        if not self.kind:
            return self.rough or ""
        return f"coalesce({self.exact}::DOUBLE, {self.rough})" if self.rough else f"{self.exact}::DOUBLE"


def calculate(formula: Formula, value_of: Callable[[SelectedField], SqlValue]) -> SqlValue:
    """The result is absent if an operand is, or if a divisor is zero."""
    kind, exact, rough = _number(formula, value_of)
    if not kind:
        return {"double": rough or ""}
    return {kind: exact} | ({"double": f"(CASE WHEN {exact} IS NULL THEN {rough} END)"} if rough else {})


def _number(formula: Formula, value_of: Callable[[SelectedField], SqlValue]) -> _Number:
    if isinstance(formula, Operation):
        return _operation(formula.sign, _number(formula.left, value_of), _number(formula.right, value_of))
    if isinstance(formula, Decimal):
        if formula == int(formula) and abs(formula) < 10**38:
            return _Number("int", f"({int(formula)})", None)
        return _Number(None, "", f"'{formula}'::DOUBLE")
    value = numbers(value_of(formula), f"arithmetic on {formula.key!r}")
    kind = next((kind for kind in value if kind != "double"), None)
    return _Number(kind, value.get(kind or "", ""), value.get("double"))


def _operation(sign: str, left: _Number, right: _Number) -> _Number:
    if sign == "/":
        return _Number(None, "", f"({left.double} / nullif({right.double}, 0))")
    rough = f"({left.double} {sign} {right.double})"
    # The product of two decimals has more places than a decimal holds.
    if not left.kind or not right.kind or (sign == "*" and left.kind == right.kind == "decimal"):
        return _Number(None, "", rough)
    kind = "decimal" if "decimal" in (left.kind, right.kind) else "int"
    whole = "HUGEINT" if kind == "int" else "DECIMAL(38, 0)"
    first, second = (f"{each.exact}::{whole if each.kind == 'int' else WIDE[kind]}" for each in (left, right))
    return _Number(kind, f"({first} {sign} {second})::{WIDE[kind]}", rough if left.rough or right.rough else None)
