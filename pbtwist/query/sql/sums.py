"""Makes each `sum(rate)` the rate of its whole group, whatever else the SELECT has.

The rates of series don't simply add up: one that takes over from another would count twice in their last bucket. Where
`totals` can't have `rates()` give just the groups, the rows of the series stay, and each sum gets a column of its own.
"""

from collections.abc import Collection, Sequence

from pbtwist.query.sql.scopes import Scope
from pbtwist.query.sql.stored import RatesTable
from pbtwist.query.sql.syntax import RANDOM, Node, Writer, arguments, called, folded, is_constant, references, walk

PLAIN_SUM = (
    "The statement sums the rates of single series that come through a subquery or a CTE. One that takes over from"
    " another, or that starts or stops, then counts for the whole of its bucket. For a group's rate, take sum(rate) in"
    " the SELECT that names rates()."
)


class SumsRewriter:
    """Making it looks at the SELECT. `use` changes it, once `TotalsRewriter` has had its turn."""

    def __init__(self, scope: Scope, writer: Writer, aggregates: Collection[str]) -> None:
        self._writer = writer
        self._sums: list[tuple[RatesTable, Node, set[int]]] = []
        """Each has its table, its `rate`, and the ids of the nodes in its FILTER."""
        self._aggregated: set[int] = set()  # These nodes are about groups, and so have no say in what the groups are.
        tables = [each for each in scope.relations if isinstance(each, RatesTable)]
        if not tables or scope.node["sample"] or any(called(node) in RANDOM for node in walk(scope.node)):
            return
        nodes = (node for clause in scope.clauses() for node in walk(clause, into_queries=False))
        calls = [node for node in nodes if called(node) in aggregates]
        self._aggregated = {id(node) for call in calls for node in walk(call)}
        self._aggregated |= set(map(id, references(scope.node["having"]))) if scope.node["having"] else set()
        for table in tables:
            for call in calls:
                if (node := summed(scope, table, call)) and (table, "rate") in scope.bound(node):
                    self._sums.append((table, node, set(map(id, walk(call["filter"]))) if call["filter"] else set()))

    def use(self) -> None:
        for table, node, in_filter in self._sums:
            own = (
                each for each in table.mentions if id(each.node) in in_filter or id(each.node) not in self._aggregated
            )
            deciding = {each.column for each in own} - {"T"}
            if not table.whole and deciding < set(table.grouped_by()):
                self._writer.replace(node, table.rate_by(frozenset(deciding)))


def has_plain_sum(scopes: Sequence[Scope], aggregates: Collection[str]) -> bool:
    """Say whether one SELECT hands the rates of series on, and another sums them. Columns are followed by name."""
    names: set[str] = set()

    def handed_on(scope: Scope, root: Node) -> list[Node]:
        """Return the references to rates that are in no aggregate."""
        calls = (node for node in walk(root, into_queries=False) if called(node) in aggregates)
        inner = {id(node) for call in calls for node in references(call)}
        return [node for node in references(root) if id(node) not in inner and is_rate(scope, node)]

    def is_rate(scope: Scope, node: Node) -> bool:
        if bound := scope.bound(node):
            return any(isinstance(table, RatesTable) and column == "rate" for table, column in bound)
        return folded(node["column_names"][-1]) in names

    # A CTE's scope comes before those that use it, and a subquery's after.
    for scope in [*scopes, *reversed(scopes)]:
        for item in scope.node["select_list"]:
            if item["class"] == "STAR" and any(isinstance(each, RatesTable) for each in scope.relations):
                names.add("rate")
            elif (item["alias"] or item["class"] == "COLUMN_REF") and handed_on(scope, item):
                names.add(folded(item["alias"] or item["column_names"][-1]))
    return any(
        not scope.bound(node)
        for scope in (scopes if names else ())
        for clause in scope.clauses()
        for call in walk(clause, into_queries=False)
        if called(call) == "sum"
        for given in arguments(call)
        for node in handed_on(scope, given)
    )


def summed(scope: Scope, table: RatesTable, call: Node) -> Node | None:
    """If the call is a sum of the table's `rate` or `increase`, perhaps times or over constants, return that column."""
    is_plain = not (call["distinct"] or call["export_state"] or call["order_bys"]["orders"])
    if not (is_plain and called(call) == "sum" and len(arguments(call)) == 1):
        return None
    (node,) = arguments(call)
    while called(node) in ("*", "/"):
        left, right = arguments(node)
        if not (is_constant(right) or (called(node) == "*" and is_constant(left))):
            return None
        node = left if is_constant(right) else right
    return node if any(own is table and column in RatesTable.RESULTS for own, column in scope.bound(node)) else None
