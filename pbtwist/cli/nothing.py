"""Finds out why an answer is empty, by asking smaller questions: is it the time range, a term, or the aggregate?"""

import json
from collections.abc import Sequence
from difflib import SequenceMatcher
from heapq import nlargest
from typing import Any

import click

from pbtwist.cli.api_client import ApiClient
from pbtwist.cli.grid import local_time
from pbtwist.cli.selection import Selection, alternatives
from pbtwist.core.text import printable
from pbtwist.query.fields import parse_field
from pbtwist.query.terms import Op

_MOST_VALUES = 10_000
_MOST_TRIED = 8
"""At most this many conditions are tried one by one, and as many of a condition's terms."""
_ORDERING = (Op.IN_RANGE, Op.AT_MOST, Op.AT_LEAST, Op.ABOVE, Op.BELOW)


def explain_nothing(client: ApiClient, selection: Selection) -> None:
    try:
        reason = _Inquiry(client, selection).reason()
    except click.ClickException:  # The answer itself was given, so a refusal of these questions is no error.
        reason = ""
    click.echo(printable(f"No rows. {reason}".strip()), err=True)


class _Inquiry:
    def __init__(self, client: ApiClient, selection: Selection) -> None:
        self._client, self._selection = client, selection

    def reason(self) -> str:
        selection, conditions = self._selection, self._selection.conditions
        if not self._has_rows([]):
            return self._about_time()
        for count, text in enumerate(conditions[:_MOST_TRIED]):
            if not self._has_rows(conditions[: count + 1]):
                others = " that meet the terms before it" * bool(count)
                return f"None of the rows in this time range{others} meets {text}.{self._about_terms(count)}"
        if selection.filters and self._ask(selection.fields, where=alternatives(conditions), limit=1):
            return f"None meets the filter {' '.join(selection.filters)}."
        operands = [each for field in selection.fields for each in parse_field(field).operands if each.is_aggregate]
        needs = dict.fromkeys(_needs(each.function, each.name) for each in operands)
        return f"Some rows match, but {'; and '.join(needs)}." if needs else ""

    def _ask(self, fields: Sequence[str], **more: object) -> list[dict[str, Any]]:
        kept = {key: self._selection.body[key] for key in ("table", "start_time", "end_time")}
        return [json.loads(row) for row in self._client.rows(kept | {"select_fields": fields} | more)]

    def _has_rows(self, conditions: Sequence[str]) -> bool:
        return bool(self._ask(["COUNT(*)"], where=alternatives(conditions)))

    def _about_time(self) -> str:
        if not (span := self._client.table(self._selection.table, span=True)["span"]):
            return "The table has none."
        hint = "" if self._selection.body["start_time"] == 0 else "; see --last, --start-time and --all"
        return f"The table's are from {local_time(span[0])} to {local_time(span[1])}{hint}."

    def _about_terms(self, place: int) -> str:
        """Describe the values of the first term of a condition that no row meets, of those that the others leave."""
        before = alternatives(self._selection.conditions[:place])
        terms = [term for own in alternatives([self._selection.conditions[place]]) for term in own]
        for term in terms[:_MOST_TRIED]:
            if len(terms) == 1 or not self._ask(["COUNT(*)"], where=[[*own, term] for own in before]):
                return self._about_values(term, before)
        return ""

    def _about_values(self, term: dict[str, Any], where: object) -> str:
        name = term["name"]
        quoted = '"' + name.replace('"', '""') + '"'
        rows = self._ask([f"{quoted} AS value"], where=where, limit=_MOST_VALUES)
        if not (values := [row["value"] for row in rows if "value" in row]):
            return f" None of them has {name}."
        if (term["op"] in _ORDERING or name == "T") and not isinstance(values[0], list):
            (ends,) = self._ask([f"MIN({quoted}) AS low", f"MAX({quoted}) AS high"], where=where)
            low, high = (local_time(end) if name == "T" else _shown(end) for end in ends.values())
            return f" In those rows {name} runs from {low} to {high}."
        nearest = nlargest(3, values, key=lambda value: _likeness(term["value"], value))
        hint = ""
        if sum(part.strip() in map(str, values) for part in term["value"].split(",")) > 1:
            hint = " To ask for several, join terms with OR."
        return f" The nearest values of {name} are {', '.join(map(_shown, nearest))}.{hint}"


def _needs(function: str | None, name: str) -> str:
    if function in ("RATE", "INCREASE"):
        return f"a rate needs two readings of {name} from one series, as numbers"
    if function == "LAST":
        return f"LAST needs a series whose latest row with {name} matches"
    return f"{function} needs a number in {name}"


def _likeness(wanted: str, value: object) -> float:
    try:
        return -abs(float(wanted) - value)  # type: ignore[operator]
    except (ValueError, TypeError):
        return SequenceMatcher(None, wanted.lower()[:100], str(value).lower()[:100]).ratio()


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
