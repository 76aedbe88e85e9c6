"""Finds what each name in a statement refers to, and puts a gap in the place of each table that the engine supplies.

Every name in a FROM is settled here. It is one of the statement's own CTEs, a lookup or a stored table, or else an
error, so DuckDB's catalogue and files are out of reach.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.sql.relations import Derived, Join, Relation, Supplied, behind, relations_in
from pbtwist.query.sql.syntax import UNNAMED, Node, Writer, called, children, folded, is_query, walk

_Ctes = Mapping[str, Derived]


class Bound(NamedTuple):
    table: Supplied
    column: str


class _Merged(NamedTuple):
    """A join's USING has made one column of this name, which has the values of the columns of `meant`."""

    name: str
    joined: list[Relation]
    meant: list[Relation]

    def covers(self, name: str, relations: Sequence[Relation]) -> bool:
        return folded(name) == self.name and any(each in self.joined for each in relations)


class Scope:
    """It stands for one SELECT."""

    def __init__(self, node: Node, outer: "Scope | None") -> None:
        self.node, self.outer = node, outer
        self.source: Join | Relation = Derived()
        self.relations: list[Relation] = []
        self.aliases = {folded(item["alias"]) for item in node.get("select_list", ())}
        self._bound: dict[int, tuple[Node, list[Bound]]] = {}
        self._merged: list[_Merged] = []

    def bound(self, node: Node) -> list[Bound]:
        """If a node is just a column of this FROM's supplied tables, return it. After USING, it is one of each."""
        return self._bound.get(id(node), (node, []))[1]

    def clauses(self) -> list[Node]:
        """Return the parts that come after FROM."""
        return children([value for key, value in self.node.items() if key not in ("cte_map", "from_table")])

    def joined(self, join: Join) -> None:
        """Take note of what a join does to the names that come after it."""
        kind, names = join.node["join_type"], join.node["using_columns"]
        left, right = relations_in(join.left), relations_in(join.right)
        for name in names:
            first, second = ([each for own in self._meanings(name, side) for each in own] for side in (left, right))
            if join.node["ref_type"] == "ASOF" and name == names[-1]:
                meant = first  # The two are not equal, and the name stands for the left one.
            else:
                join.equal.append((name, first, second))
                meant = first + second
            self._merged = [each for each in self._merged if not each.covers(name, left + right)]
            self._merged.append(_Merged(folded(name), left + right, meant))
        if kind in ("SEMI", "ANTI"):
            self.relations = [each for each in self.relations if each not in right]

    def _meanings(self, name: str, relations: Sequence[Relation]) -> list[list[Relation]]:
        """List whose columns a name may stand for. One that USING has made comes before any other."""
        return [each.meant for each in self._merged if each.covers(name, relations)] or [[each] for each in relations]

    def resolve(self, node: Node, is_own: bool = True) -> None:
        """Take note of a reference to a column, with the innermost table that has it."""
        first, *rest = names = node["column_names"]
        named = [each for each in self.relations if folded(each.alias) == folded(first)]
        place = int(bool(named and rest))
        with suppress(*[BadField] * (folded(first) in self.aliases and not rest)):
            offers = {each: each.offer(names[place], node) for each in (named if place else self.relations)}
            if found := {each: name for each, name in offers.items() if name}:
                meant, *others = [list(found)] if place else self._meanings(first, list(found))
                # A name that is ambiguous must stay in the statement, for DuckDB to refuse.
                if is_own and not others and len(names) == place + 1:
                    supplied = (each for each in meant if isinstance(each, Supplied) and each in found)
                    self._bound[id(node)] = node, [Bound(each, each.find(names[place]) or "") for each in supplied]
                names[place] = next(iter(found.values()))
                return
        if named and not rest:
            _want_all(named)  # It is a whole row.
        elif self.outer and not named and folded(first) not in self.aliases:
            self.outer.resolve(node, is_own=False)


class Binder:
    """`table` is given a name in a FROM, and `function` a call of one of our table functions.

    `check` is called often, and raises an error if the query has been stopped.
    """

    def __init__(
        self,
        writer: Writer,
        table: Callable[[str], Supplied],
        function: Callable[[Node], Supplied],
        check: Callable[[], None],
    ) -> None:
        self.scopes: list[Scope] = []
        self.titles: list[tuple[Node, Callable[[], str]]] = []
        """These selected expressions have no alias, and must be named after what they were before any change."""
        self._writer, self._table, self._function, self._check = writer, table, function, check

    def query(self, node: Node, ctes: _Ctes, outer: Scope | None) -> Derived:
        for each in node["cte_map"]["map"]:
            made = self.query(each["value"]["query_node"], ctes, outer)
            ctes = {**ctes, folded(each["key"]): made.called(each["key"], each["value"]["aliases"])}
        if node["type"] == "SELECT_NODE":
            return self._select(Scope(node, outer), ctes)
        if node["type"] == "RECURSIVE_CTE_NODE":
            parts = [self.query(node["left"], ctes, outer).called(node["cte_name"], node["aliases"])]
            self.query(node["right"], {**ctes, folded(node["cte_name"]): parts[0]}, outer)
        else:
            parts = [self.query(each, ctes, outer) for each in node["children"]]
        scope = Scope(node, outer)
        scope.relations = [result := Derived(starred=parts)]
        for each in children([node["modifiers"], node.get("key_targets", [])]):
            self._expression(each, scope, ctes)
        return result

    def _select(self, scope: Scope, ctes: _Ctes) -> Derived:
        self.scopes.append(scope)
        items = scope.node["select_list"]
        for item in items:
            is_many = called(item) == "unnest" or any(each.get("class") == "STAR" for each in walk(item, False))
            if not (item["alias"] or is_many or item["class"] == "COLUMN_REF"):
                self.titles.append((item, self._writer.text(item)))
        spelled = [item.get("column_names", [""])[-1] for item in items]
        scope.source = self._source(scope.node["from_table"], scope, ctes)
        for clause in scope.clauses():
            self._expression(clause, scope, ctes)
        for item, name in zip(items, spelled, strict=True):
            if name and folded(name) != folded(item["column_names"][-1]):
                item["alias"] = item["alias"] or name
        stars = (folded(item["relation_name"]) for item in items if item["class"] == "STAR")
        starred = [each for star in stars for each in scope.relations if star in ("", folded(each.alias))]
        return Derived([item["alias"] or name for item, name in zip(items, spelled, strict=True)], starred)

    def _source(self, node: Node, scope: Scope, ctes: _Ctes) -> Join | Relation:
        if node["type"] == "JOIN":
            return self._join(node, scope, ctes)
        relation = self._relation(node, scope, ctes)
        relation.alias = node["alias"] or relation.alias
        if isinstance(relation, Supplied):
            relation.whole = bool(node["column_name_alias"])
            kept = {"sample": node["sample"], "column_name_alias": node["column_name_alias"]}
            node.clear()
            node.update(kept, type="BASE_TABLE", alias=relation.alias, qualified_name={"path": [relation.gap]})
            node["table_name"] = relation.gap
            if any(kept.values()):  # Conditions are about a sample of its rows, or about columns under other names.
                relation = Derived(kept["column_name_alias"], [relation], relation.alias)
        scope.relations.append(relation)
        return relation

    def _relation(self, node: Node, scope: Scope, ctes: _Ctes) -> Relation:
        names = node.get("column_name_alias", [])
        match node["type"]:
            case "BASE_TABLE":
                path = node["qualified_name"]["path"]
                if node.get("at_clause"):
                    raise QueryError("a table has no versions; put a condition on T in WHERE")
                if len(path) == 1 and folded(path[0]) in ctes:
                    return ctes[folded(path[0])].called(path[0], names)
                (table := self._table(".".join(path))).alias = path[-1]
                return table
            case "TABLE_FUNCTION" if (name := called(node["function"])) in ("rates", "latest"):
                (table := self._function(node["function"])).alias = name
                return table
            case "TABLE_FUNCTION":
                self._expression(node["function"], scope, ctes)
                return Derived([*names, called(node["function"])], alias=called(node["function"]))
            case "SUBQUERY":
                return self.query(node["subquery"]["node"], ctes, scope).called("", names)
            case "PIVOT":
                inner = Scope({}, scope)
                self._source(node["source"], inner, ctes)
                _want_all(inner.relations)
                for each in children([node["aggregates"], node["pivots"]]):
                    self._expression(each, inner, ctes)
                return Derived(names, inner.relations)
            case "SHOW_REF" if node["query"]:
                self.query(node["query"], ctes, scope.outer)
                return Derived()
            case "EXPRESSION_LIST" | "EMPTY":
                for each in children(node.get("values", [])):
                    self._expression(each, scope, ctes)
                return Derived(names)
        raise QueryError("SQL here has no catalogue; `pbtwist tables` lists the tables, and DESCRIBE NAME shows one")

    def _join(self, node: Node, scope: Scope, ctes: _Ctes) -> Join:
        join = Join(node, self._source(node["left"], scope, ctes), self._source(node["right"], scope, ctes))
        relations = relations_in(join)
        if node["ref_type"] == "NATURAL":
            _want_all(relations)
        for name in node["using_columns"]:
            if any(folded(each.offer(name, None) or name) != folded(name) for each in relations):
                raise QueryError(f"two columns are called {name!r}, apart from their case; join with ON, not USING")
        if node["condition"]:
            self._expression(node["condition"], scope, ctes)
        scope.joined(join)
        return join

    def _expression(self, root: Node, scope: Scope, ctes: _Ctes) -> None:
        skipped: set[int] = set()
        for node in walk(root, into_queries=False):
            self._check()
            if is_query(node):
                self.query(node, ctes, scope)
            elif node.get("type") == "ORDER_MODIFIER" and node is root:
                # ORDER BY ALL, or by an alias, is about what is selected.
                skipped = {id(each["expression"]) for each in node["orders"] if _is_output(each["expression"], scope)}
            elif id(node) in skipped:
                continue
            elif node.get("class") == "COLUMN_REF":
                scope.resolve(node)
            elif node.get("class") in UNNAMED:
                name = folded(node.get("relation_name", ""))
                _want_all([each for each in scope.relations if name in ("", folded(each.alias))])


def _is_output(node: Node, scope: Scope) -> bool:
    if node["class"] == "STAR":
        return not node.get("expr")
    return len(names := node.get("column_names", ())) == 1 and folded(names[0]) in scope.aliases


def _want_all(relations: list[Relation]) -> None:
    for each in behind(relations):
        if isinstance(each, Supplied):
            each.whole = True
