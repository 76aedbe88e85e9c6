"""Turns a query and a table's columns into one SQL statement, and the scans that it reads. Nothing here does I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from pbtwist.query import aggregates
from pbtwist.query.aggregates import Grouping, Selected, Subquery
from pbtwist.query.arithmetic import calculate
from pbtwist.query.conditions import condition
from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.fields import BUCKET, EVERY_COLUMN, Formula, Operation, SelectedField, parse_field
from pbtwist.query.inputs import LatestInput, RateInput, RowInput
from pbtwist.query.names import UUID, Columns
from pbtwist.query.request import MAX_FIELDS, Query
from pbtwist.query.spreads import SpreadInput
from pbtwist.query.values import SqlValue, json_object, named, sort_keys, without_nan
from pbtwist.stores.contract import Table

MAX_PASSES = 16
MAX_LATEST = 64
_RATES = ("RATE", "INCREASE")
_PERCENTILES = ("01", "05", "25", "50", "75", "95", "99")
_CALL = re.compile(r"\w\s*\(")
_Input = TypeVar("_Input", bound=RowInput | RateInput)


class Plan:
    """Making a Plan raises QueryError for whatever can be known to be wrong before a row is read.

    The select fields are made of *operands*, which are columns and functions of columns. Those that are no aggregates
    form the group. Formulas are worked out last, from each group's operands.
    """

    def __init__(self, query: Query, table: Table) -> None:
        self.query = query
        self.table = table.name
        self.columns = Columns(table)
        self._exact_name = cache(self.columns.find)
        fields = list(dict.fromkeys(self._spelled_out(query.fields)))
        self._selected = [Selected(field, self._column(field), f"f{n}") for n, field in enumerate(fields)]
        self._operands: dict[object, Selected] = {}
        for each in (each for field in fields for operand in field.operands for each in _singly(operand)):
            self._operands.setdefault(
                self._meaning(each), Selected(each, self._column(each), f"o{len(self._operands)}")
            )
        self._check()

        self._aggregates = [each for each in self._operands.values() if each.field.is_aggregate]
        self._keys = [each for each in self._operands.values() if not each.field.function]
        self._time = next((each for each in self._keys if each.column == "T"), None)
        self._uuid = next((each for each in self._keys if each.column == UUID), None)
        if self._uuid and not self._time:  # The default order needs the time, which splits no group here.
            self._time = Selected(SelectedField("T", "T"), "T", "time")
            self._keys.append(self._time)
        self._ranked_by = self._ranking() if query.top else None

        for term in (term for all_of in query.where for term in all_of if _CALL.search(term.name)):
            raise BadField(f"`where` is about single rows; put the term on {term.name[:200]!r} in `filter`")
        # A filter that names an aggregate is about the answer's rows. Any other is about the table's.
        late = any(self._is_result(term.name) for all_of in query.filter for term in all_of)
        self._early = replace(query, filter=()) if late else query
        self.inputs: list[RowInput | RateInput] = []
        self._groups = self._group(Grouping(self._keys, self._time), self.inputs)
        self._values = self._groups.values
        self._having = condition(query.filter if late else (), self._filtered)
        self._order = self._sorting()
        self.ranking: tuple[str, list[RowInput | RateInput]] | None = None
        """A `top` with buckets first finds its groups and the next, as the table `ranked`, of which `best` has all but
        that next one. This has the SQL for `ranked`, and its inputs."""
        if self._ranked_by and self._time:
            self._rank_first()
        elif query.totals:
            raise QueryError("`with=totals` needs `top`, and a time bucket such as T=60")

    @property
    def outputs(self) -> list[tuple[SelectedField, str | None, SqlValue]]:
        """This lists each field, the exact name of its column, and its value for `sql` to select."""
        return [(field, column, self._values[label]) for field, column, label in self._selected]

    def kinds(self, operand: SelectedField) -> list[str]:
        """Return the kinds that an operand's column has had."""
        return [each.kind for each in self.columns.by_name.get(self._column(operand) or "", ())]

    def sql(self, selection: Iterable[str], most: int | None) -> str:
        """Return the statement that selects these expressions.

        It stops at `most` + 1 rows, which shows the caller that there are too many, unless the query's own limit is
        lower. If `most` is None, the rows come in any order.
        """
        rows = f"FROM ({self._groups.sql}) WHERE {self._having}" if self._ranked_by is None else self._top()
        limit = self.query.limit
        if most is None:
            return f"SELECT {', '.join(selection)} FROM ({rows}) {f'LIMIT {limit}' if limit else ''}"
        order = f"ORDER BY {', '.join(self._order)}" if self._order else ""
        if limit and limit <= most:
            return f"SELECT {', '.join(selection)} FROM (FROM ({rows}) {order} LIMIT {limit}) {order}"
        return f"SELECT {', '.join(selection)} FROM ({rows} LIMIT {most + 1}) {order}"

    def _spelled_out(self, fields: Sequence[SelectedField]) -> Iterator[SelectedField]:
        """Replace `*` with each column that is not selected by its name."""
        by_name = [field for field in fields if not field.function and not field.formula]
        for field in fields:
            if field.name == EVERY_COLUMN and not field.function:
                taken = {self._column(each) for each in by_name if each.name != EVERY_COLUMN}
                yield from (SelectedField(short, name) for name, short in self.columns.every() if name not in taken)
            else:
                yield field

    def _column(self, field: SelectedField) -> str | None:
        if field.function == "CLASS" and field.name.startswith(BUCKET):
            return "T"
        if field.function != "COUNT":
            return self._exact_name(field.name)
        found = None if field.name == "*" else self._exact_name(field.name, or_table=True)
        return found if found in self.columns.by_name else None

    def _meaning(self, formula: Formula) -> object:
        """Return something that is equal for all spellings of a field."""
        if isinstance(formula, Operation):
            return formula.sign, self._meaning(formula.left), self._meaning(formula.right)
        if not isinstance(formula, SelectedField):
            return formula
        if formula.formula:
            return self._meaning(formula.formula)
        return formula.function, self._column(formula), formula.bucket

    def _check(self) -> None:
        fields, operands = [each.field for each in self._selected], self._operands.values()
        if repeated := [key for key, count in Counter(field.key for field in fields).items() if count > 1]:
            raise QueryError(f"two select fields are called {repeated[0]!r}; drop one, or rename it with AS")
        if sum(len(field.operands) for field in fields) > MAX_FIELDS:
            raise QueryError(f"the select fields name more than {MAX_FIELDS} columns; select fewer")
        if sum(column == "T" and not field.function for field, column, _ in operands) > 1:
            raise QueryError("select the time once: either T or T=")
        if all(field.function == "CLASS" for field, _, _ in operands):
            raise QueryError("CLASS needs other select fields, of which it is a hash")
        for field, column, _ in operands:
            if field.function in (*_RATES, "LAST") and column == UUID:
                raise QueryError(f"{field.key!r} needs numbers, and this column holds uuid")
        shown = {self._meaning(field) for field in fields}
        mixed = [field for field in fields if len(field.operands) > 1]
        for field in mixed if any(field.is_aggregate for field in fields) else ():
            for each in field.operands:
                if not each.function and self._meaning(each) not in shown:
                    raise QueryError(
                        f"{field.key!r} would split the groups by {each.key} unseen;"
                        f" write an aggregate such as LAST({each.key}) or SUM({each.key}), or select {each.key} too"
                    )

    def _group(self, grouping: Grouping, inputs: list[RowInput | RateInput]) -> Subquery:
        """Return the SQL that makes a row of each group, and add what it reads to `inputs`."""
        counters, spreads = (defaultdict[str, list[Selected]](list) for _ in range(2))
        latest, others = list[Selected](), list[Selected]()
        for each in self._aggregates:
            if each.field.function in _RATES:
                counters[each.column or ""].append(each)
            elif each.field.percentile is not None:
                spreads[each.column or ""].append(each)
            else:
                (latest if each.field.function == "LAST" else others).append(each)
        if len(counters) + len(spreads) > MAX_PASSES:
            raise QueryError(f"a query may have rates or percentiles of at most {MAX_PASSES} columns")
        if len(latest) > MAX_LATEST:
            raise QueryError(f"a query may have LAST of at most {MAX_LATEST} columns")

        def read(kind: Callable[..., _Input], *details: object) -> _Input:
            inputs.append(source := kind(f"input{len(inputs)}", self.columns, self._early, *details))
            return source

        passes = [aggregates.percentiles(read(SpreadInput, column), grouping, of) for column, of in spreads.items()]
        passes += [aggregates.rates(read(RateInput, column), grouping, of) for column, of in counters.items()]
        passes += [aggregates.latest(read(LatestInput, each.column, grouping.width), grouping, each) for each in latest]
        if others or not passes:
            passes.append(aggregates.plain(read(RowInput), grouping, others, self.query.merge and not self._uuid))
        return self._with_fields(aggregates.together(passes, grouping))

    def _with_fields(self, groups: Subquery) -> Subquery:
        """Add each select field's value to a subquery that has the operands."""

        def of_operand(operand: SelectedField, percentile: str) -> SqlValue:
            if operand.function == "PERCENTILES":
                operand = operand._replace(function=f"P{percentile}")
            _, column, label = self._operands[self._meaning(operand._replace(formula=None))]
            if operand.function != "CLASS":
                return groups.values[label]
            others = [groups.values[key.label] for key in self._keys if key.column not in (column, "T", UUID)]
            return aggregates.class_of(others)

        def of_field(field: SelectedField, percentile: str = "") -> SqlValue:
            if _is_several(field) and not percentile:
                members = json_object([(each, of_field(field, each)) for each in _PERCENTILES])
                return {"json": f"nullif({members}, '{{}}')"}
            if field.formula:
                return calculate(field.formula, partial(of_operand, percentile=percentile))
            return of_operand(field, percentile)

        values = {label: of_field(field) for field, _, label in self._selected}
        made = {label: values[label] for field, _, label in self._selected if field.formula}
        sql = f"SELECT {aggregates.select_list(made, ['*'])} FROM ({groups.sql})" if made else groups.sql
        return Subquery(sql, groups.values | values | {label: named(value, label) for label, value in made.items()})

    def _find(self, spelled: str, purpose: str) -> Selected:
        """Find a selected field, by its key in the answer or by any other spelling.

        `T` also finds the bucket. Where `RATE(x) * 8` is selected, `RATE(x)` finds the rate before it is multiplied.
        """
        if found := next((each for each in self._selected if each.field.key == spelled), None):
            return found
        field = parse_field(spelled)
        meaning, known = self._meaning(field), [*self._selected, *self._keys, *self._aggregates]
        alike = [each for each in known if self._meaning(each.field) == meaning]
        if not alike and self._time and meaning == (None, "T", None):
            return self._time
        if not alike:
            keys = ", ".join(each.field.key for each in self._selected)
            raise BadField(f"{purpose} {spelled!r}, which is not among the select fields: {keys}")
        return alike[0]

    def _is_result(self, spelled: str) -> bool:
        made = (field.key for field, _, _ in self._selected if field.alias or field.bucket or field.formula)
        return bool(_CALL.search(spelled)) or spelled in made

    def _filtered(self, spelled: str) -> SqlValue:
        selected = self._find(spelled, "a filter on aggregates also names")
        value = self._comparable(selected, "filter by")
        if selected.field.is_time:
            return {"time": value["int"]}
        is_average = selected.field.function == "AVG" and not selected.field.formula
        return {"seconds": value["double"]} if is_average and self.kinds(selected.field) == ["decimal"] else value

    def _comparable(self, selected: Selected, purpose: str) -> SqlValue:
        if _is_several(selected.field):
            raise QueryError(f"can't {purpose} {selected.field.key!r}, which is several numbers")
        return self._values[selected.label]

    def _ranking(self) -> Selected:
        """Return what `top` ranks by: the first aggregate that the answer is sorted by, or else the first selected."""
        for each in [*(self._find(name, "the sort is by") for name in self.query.sort_fields), *self._selected]:
            if each.field.is_aggregate and not _is_several(each.field):
                return each
        raise QueryError("`top` needs an aggregate to rank by, such as SUM(name) or RATE(name)")

    def _best(self, groups: Subquery, more: int = 0) -> str:
        """Return SQL for the rows of the groups that rank highest, each with its `place`."""
        assert self._ranked_by and self.query.top
        order = sort_keys(without_nan(self._values[self._ranked_by.label]), descending=True)
        order += [each for key in self._keys if key is not self._time for each in sort_keys(self._values[key.label])]
        best = f"FROM ({groups.sql}) WHERE {self._having} ORDER BY {', '.join(order)} LIMIT {self.query.top + more}"
        return f"SELECT *, row_number() OVER (ORDER BY {', '.join(order)}) AS place FROM ({best})"

    def _rank_first(self) -> None:
        """Ranking over the whole range can use summaries, and then only the best groups are read in detail."""
        inputs: list[RowInput | RateInput] = []
        self.ranking = self._best(self._group(Grouping(self._keys, self._time, timeless=True), inputs), more=1), inputs
        if tags := [key for key in self._keys if self.columns.is_tag(key.column or "")]:
            for source in self.inputs:
                for each in source.filters:
                    each.require(partial(aggregates.among_best, Grouping(tags, None)))

    def _top(self) -> str:
        if not self.ranking:
            return self._best(self._groups)
        names = aggregates.names({key.label: self._values[key.label] for key in self._keys if key is not self._time})
        same = " AND ".join(f"groups.{name} IS NOT DISTINCT FROM best.{name}" for name in names) or "true"
        placed = f"SELECT groups.*, place FROM ({self._groups.sql}) AS groups JOIN best ON {same}"
        return f"FROM ({placed}) WHERE {self._having}" + " UNION ALL BY NAME FROM ranked" * self.query.totals

    def _sorting(self) -> list[str]:
        """Every tie is broken, so that an answer doesn't depend on the order in which a store gave its rows."""
        query = self.query
        asked = [self._comparable(self._find(name, "the sort is by"), "sort by") for name in query.sort_fields]
        order = [key for value in asked for key in sort_keys(without_nan(value), query.descending)]
        descending = query.descending and not asked
        rest = [self._uuid] if self._uuid else [key for key in self._keys if key is not self._time]
        if self._time:
            order += sort_keys(self._values[self._time.label], descending)
        if query.top:
            order.append("place")
        return order + [key for each in rest for key in sort_keys(self._values[each.label], descending)]


def _is_several(field: SelectedField) -> bool:
    return any(each.function == "PERCENTILES" for each in field.operands)


def _singly(operand: SelectedField) -> list[SelectedField]:
    """Return the operands that stand for this one, each of which is a single value."""
    return [operand._replace(function=f"P{each}") for each in _PERCENTILES] if _is_several(operand) else [operand]
