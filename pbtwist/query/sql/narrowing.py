"""Finds the conditions on time and tags that a stored table's rows must meet, so that the store reads no others.

They come from the WHERE and the joins of the SELECT that names the table. Where a join makes two columns equal, a
condition on one holds for the other too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from pbtwist.core.rows import LATEST_TIME, Column
from pbtwist.query.inputs import Fields
from pbtwist.query.sql.relations import Join, LookupTable, Relation, Supplied, relations_in
from pbtwist.query.sql.scopes import Bound, Scope
from pbtwist.query.sql.stored import RatesTable, Stored, Wanted
from pbtwist.query.sql.syntax import (
    MOMENT,
    Node,
    Writer,
    become,
    called,
    conjuncts,
    copied,
    is_constant,
    is_steady,
    literal_of,
    reference,
    references,
    walk,
)

# For `T <op> x`, these are what to add to x for the earliest and for the latest time that meets it.
_LIMITS: dict[str, tuple[int | None, int | None]] = {
    "COMPARE_EQUAL": (0, 0),
    "COMPARE_GREATERTHAN": (1, None),
    "COMPARE_GREATERTHANOREQUALTO": (0, None),
    "COMPARE_LESSTHAN": (None, -1),
    "COMPARE_LESSTHANOREQUALTO": (None, 0),
}
_CLOCK = re.compile(r"now|today|age|ago|(get_)?current_\w+|transaction_timestamp")
_MOST_HINTS = 1000


class _TimeTest(NamedTuple):
    moment: Callable[[], int | None]
    earliest: int | None
    latest: int | None


class _TagTest(NamedTuple):
    sql: Callable[[], str]
    gaps: Sequence[str]  # There is one for each of its columns.
    values: Sequence[Node]  # If there are any, the condition is that its column equals one of these.
    absent: bool  # An outer join may make up a row without the table's columns, which could meet the condition.


class _Test(NamedTuple):
    table: Stored
    columns: tuple[str, ...]
    what: _TimeTest | _TagTest


class Narrowing:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._tests: dict[Stored, list[_Test]] = defaultdict(list)
        self._on_time: list[tuple[Stored, Node, list[_TimeTest]]] = []

    def survey(self, scope: Scope) -> None:
        first, tests = leading(scope.source), []
        outer = any(each.node["join_type"] in ("LEFT", "RIGHT", "FULL", "OUTER") for each in _joins(scope.source))
        find = partial(self._tests_in, scope, lambda table: outer and table is not first)
        where = conjuncts(scope.node["where_clause"])
        equal = list(_equalities(scope, where))
        for condition in where:
            tests += (found := list(find(condition)))
            own = [each.what for each in found if each.table is first]
            if isinstance(first, Stored) and (on_time := [each for each in own if isinstance(each, _TimeTest)]):
                self._on_time.append((first, condition, on_time))
            elif isinstance(first, RatesTable) and 0 < len(own) == len(found):
                self._remove(first, condition)  # The series are chosen before their rates are added up.
        self._pass_down(scope, scope.source, _with_derived(tests, equal), find)

    def remove_times(self) -> None:
        """Take out of each WHERE the conditions on time that all rows from the store meet."""
        for table, condition, tests in self._on_time:
            if all(test.moment() is not None for test in tests):
                self._remove(table, condition)

    def _remove(self, table: Stored, condition: Node) -> None:
        table.forget(references(condition))
        self._writer.replace(condition, "true")

    def wanted(self, table: Stored) -> Wanted:
        start, end, conditions, hints = 0, LATEST_TIME, [], [dict[Column, object]()]
        for _, columns, test in self._tests[table]:
            if isinstance(test, _TagTest):
                conditions.append(partial(self._condition, table, columns, test))
                column, values = _hinted(table, columns[0], test.values)
                if column not in hints[0] and 0 < len(hints) * len(values) <= _MOST_HINTS:
                    hints = [each | {column: value} for each in hints for value in values]
            elif (moment := test.moment()) is not None:  # NULL and infinity compare alike with every row.
                start = start if test.earliest is None else max(start, moment + test.earliest)
                end = end if test.latest is None else min(end, moment + test.latest)
        return Wanted(start, end, conditions, hints if all(hints) else ())

    def _condition(self, table: Stored, columns: Sequence[str], test: _TagTest, fields: Fields) -> str:
        values = [table.typed(column, fields.value(column)) for column in columns]
        cases = [values, [f"(CASE WHEN false THEN {sql} END)" for sql in values]] if test.absent else [values]
        texts = (self._writer.filled(test.sql(), dict(zip(test.gaps, each, strict=True))) for each in cases)
        sql = f"({' OR '.join(f'({text})' for text in texts)})"
        # A cast may fail on a series that the statement would never come to. Except for rates, the condition is
        # still in the statement, so such a series can be left for that to decide.
        return sql if isinstance(table, RatesTable) else f"coalesce(TRY({sql} IS TRUE), true)"

    def _tests_in(self, scope: Scope, may_be_absent: Callable[[Stored], bool], condition: Node) -> Iterator[_Test]:
        if limits := _time_limits(scope, condition):
            tests = [_TimeTest(self._writer.number(moment, MOMENT), *offsets) for moment, *offsets in limits[1]]
            for table, _ in scope.bound(limits[0]):
                if isinstance(table, Stored) and table.narrows_by("T"):
                    yield from (_Test(table, ("T",), test) for test in tests)
            return
        bound = [dict(scope.bound(each)) for each in references(condition)]
        if not bound or not is_steady(condition) or any(_CLOCK.fullmatch(called(each)) for each in walk(condition)):
            return
        test = None
        for table in (each for each in bound[0] if isinstance(each, Stored) and all(each in own for own in bound)):
            columns, absent = tuple(own[table] for own in bound), may_be_absent(table)
            if all(each != "T" and table.narrows_by(each) for each in columns) and not (absent and len({*columns}) > 1):
                test = test or self._tag_test(condition)
                yield _Test(table, columns, test._replace(absent=absent))

    def _tag_test(self, condition: Node) -> _TagTest:
        gaps, template = [], copied(condition)
        for node in references(template):
            gaps.append(self._writer.name())
            become(node, reference(gaps[-1]))
        return _TagTest(self._writer.text(template), gaps, _values(condition), absent=False)

    def _pass_down(
        self, scope: Scope, source: Join | Relation, tests: list[_Test], find: Callable[[Node], Iterator[_Test]]
    ) -> None:
        if not isinstance(source, Join):
            if isinstance(source, Stored):
                self._tests[source] += [each for each in tests if each.table is source]
            return
        kind, how = source.node["join_type"], source.node["ref_type"]
        left, right = relations_in(source.left), relations_in(source.right)
        on = conjuncts(source.node["condition"])
        # A right side that only decides about the left one's rows must keep those that fail a later condition.
        seen = left if how == "ASOF" or kind in ("SEMI", "ANTI") else left + right
        tests = [each for each in tests if each.table in seen]
        own = [each for condition in on for each in find(condition) if each.table in left + right and how != "ASOF"]
        equal = [*_equalities(scope, on), *(pair for each in source.equal for pair in _using(*each))]
        equal = [(a, b) for a, b in equal if a.table in left + right and (a.table in left) != (b.table in left)]
        if kind in ("INNER", "SEMI"):
            tests = _with_derived(tests + own, equal)
        else:
            optional = {"LEFT": right, "ANTI": right, "RIGHT": left}.get(kind, [])
            tests = _with_derived(tests, equal) + [each for each in own if each.table in optional]
        for side in (source.left, source.right):
            self._pass_down(scope, side, tests if how in ("REGULAR", "CROSS", "NATURAL", "ASOF") else [], find)


def leading(source: Join | Relation) -> Relation | None:
    """Return the first table, if each row of the FROM comes from one of its rows."""
    while isinstance(source, Join):
        by_value = source.node["ref_type"] in ("REGULAR", "CROSS", "ASOF")
        if not by_value or source.node["join_type"] not in ("INNER", "LEFT", "SEMI", "ANTI"):
            return None
        source = source.left
    return source


def _joins(source: Join | Relation) -> list[Join]:
    return [source, *_joins(source.left), *_joins(source.right)] if isinstance(source, Join) else []


def _time_limits(scope: Scope, condition: Node) -> tuple[Node, list[tuple[Node, int | None, int | None]]] | None:
    """If a condition compares T with constants, return that T, and each constant with its `_LIMITS`."""
    forms: list[tuple[Node, list[tuple[Node, int | None, int | None]]]] = []
    if condition["type"] == "COMPARE_BETWEEN":
        forms = [(condition["input"], [(condition["lower"], 0, None), (condition["upper"], None, 0)])]
    elif limits := _LIMITS.get(condition["type"]):
        earliest, latest = (each and -each for each in reversed(limits))
        left, right = condition["left"], condition["right"]
        forms = [(left, [(right, *limits)]), (right, [(left, earliest, latest)])]
    for time, moments in forms:
        if any(each.column == "T" for each in scope.bound(time)) and all(is_constant(each[0]) for each in moments):
            return time, moments
    return None


def _equalities(scope: Scope, conditions: Sequence[Node]) -> Iterator[tuple[Bound, Bound]]:
    for each in conditions:
        if each["type"] == "COMPARE_EQUAL":
            yield from _pairs(scope.bound(each["left"]), scope.bound(each["right"]))


def _using(name: str, *sides: Sequence[Relation]) -> Iterator[tuple[Bound, Bound]]:
    left, right = (
        [Bound(each, column) for each in side if isinstance(each, Supplied) and (column := each.find(name))]
        for side in sides
    )
    return _pairs(left, right)


def _pairs(left: Sequence[Bound], right: Sequence[Bound]) -> Iterator[tuple[Bound, Bound]]:
    """Give the equal columns both ways round. A lookup's column that must equal text is then read as text."""
    for first, second in (pair for a in left for b in right for pair in ((a, b), (b, a))):
        if isinstance(first.table, LookupTable) and _kinds(second) == ["string"]:
            first.table.as_written.add(first.column)
        yield first, second


def _kinds(bound: Bound) -> list[str]:
    stored: Mapping[str, list[Column]] = bound.table.stored.by_name if isinstance(bound.table, Stored) else {}
    return [each.kind for each in stored.get(bound.column, ())]


def _with_derived(tests: Sequence[_Test], equal: Sequence[tuple[Bound, Bound]]) -> list[_Test]:
    found = list(tests)
    for test in found:  # It grows meanwhile, so that a condition passes along a chain of equalities.
        for known, other in equal:
            if known.table is test.table and {known.column} == {*test.columns} and isinstance(other.table, Stored):
                alike = _kinds(known) == _kinds(other) and (known.column == "T") == (other.column == "T")
                derived = _Test(other.table, (other.column,) * len(test.columns), test.what)
                if alike and other.table.narrows_by(other.column) and derived not in found:
                    found.append(derived)
    return found


def _values(condition: Node) -> list[Node]:
    """Return the constants in `column = 1` or `column IN (1, 2)`."""
    if condition["type"] == "COMPARE_EQUAL":
        column, *values = sorted([condition["left"], condition["right"]], key=lambda each: each["class"] == "CONSTANT")
    elif condition["type"] == "COMPARE_IN":
        column, *values = condition["children"]
    else:
        return []
    return values if column["class"] == "COLUMN_REF" else []


def _hinted(table: Stored, name: str, constants: Sequence[Node]) -> tuple[Column, list[object]]:
    """Return a tag, and the constants as its values. There are none, unless they are plainly of its one kind."""
    column, *others = table.stored.by_name[name]
    texts = list(
        dict.fromkeys(literal_of(each, "STRING" if column.kind == "string" else "INTEGER") for each in constants)
    )
    if others or not column.tag or None in texts:
        return column, []
    if column.kind in ("int", "uint") and all(re.fullmatch("0|[1-9][0-9]{0,17}", text or "") for text in texts):
        return column, [int(text or "") for text in texts]
    return column, [text for text in texts if column.kind == "string"]
