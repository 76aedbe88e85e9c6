"""Refuses whatever in a statement could do more than work out an answer.

This is the first of two defences. The second is the engine's database, which holds nothing, has no access to files or
the network, and has its settings locked.
"""

import re
from difflib import get_close_matches
from typing import TYPE_CHECKING, NamedTuple

from cachetools import cached

from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.sql.syntax import (
    RANDOM,
    READ_ONLY,
    Node,
    arguments,
    called,
    children,
    folded,
    is_query,
    literal_of,
    reference,
    walk,
)

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_SIZE = 1000
MAX_PARTS = 50_000
MAX_GROUPINGS = 64
TABLE_FUNCTIONS = ("rates", "latest", "range", "generate_series", "unnest", "json_each", "json_tree")
_QUERIES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE")
_SYNTAX = ("unnest", "unlist", "grouping", "grouping_id", "date", "coalesce", "ifnull")  # The catalogue lacks these.
_INTERNAL = (
    r"(__|pg_|duckdb_|has_)\w+|current_setting|getvariable|json_(de)?serialize_\w+|index_key|get_block_size"
    r"|finalize|combine(_aggr)?|to_aggregate_state|variant_bytes_to_variant|format_type"
)
# DuckDB makes a single value outside its limit of memory, and can't be interrupted meanwhile.
_UNBOUNDED = ("repeat", "range", "generate_series", "list_reduce", "array_reduce", "reduce")
_SIZED = {"lpad": 1, "rpad": 1, "list_resize": 1, "array_resize": 1, "bitstring": 1, "to_base": 2, "bar": 3}
_SIZED |= {"equi_width_bins": 2}
_WIDE_FORMAT = r"%[^a-zA-Z%]*(\d{4}|\*)|\{[^}]*(\d{4}|\{)"


class Functions(NamedTuple):
    """These are the names of DuckDB's functions that a statement may call, and of some kinds of them."""

    allowed: frozenset[str]
    aggregates: frozenset[str]
    macros: frozenset[str]

    @classmethod
    @cached({}, key=lambda *_: 0)  # Every database has the same, and listing them takes longer than a query.
    def of(cls, db: "DuckDBPyConnection") -> "Functions":
        listed = db.execute(
            """SELECT lower(function_name), bool_or(function_type = 'aggregate'), bool_or(has_side_effects),
                coalesce(string_agg(lower(macro_definition), ' '), '')
            FROM duckdb_functions() WHERE function_type IN ('scalar', 'aggregate', 'window', 'macro') GROUP BY ALL"""
        ).fetchall()
        barred = {name for name, _, acts, _ in listed if acts or re.fullmatch(_INTERNAL, name)} - RANDOM
        aggregates = {name for name, is_aggregate, _, _ in listed if is_aggregate}
        calls = {name: set(re.findall(r'(\w+)"?\(', body)) for name, _, _, body in listed if body}
        for _ in range(2):  # A macro may call another.
            aggregates |= {name for name, own in calls.items() if own & aggregates}
        return cls(
            frozenset({name for name, *_ in listed} - barred | set(_SYNTAX)), frozenset(aggregates), frozenset(calls)
        )


def check(query: Node, functions: Functions) -> None:
    """Raise QueryError unless all of the query is allowed. A call such as `x.lower()` becomes `lower(x)`."""
    if _parts(query, {}, functions) > MAX_PARTS:
        raise QueryError(f"the statement has over {MAX_PARTS:,} parts, once its aliases and CTEs are written out")
    tables: set[int] = set()
    for node in walk(query):
        if is_query(node) and node["type"] not in _QUERIES:
            raise QueryError(READ_ONLY)
        if len(node.get("group_sets", ())) > MAX_GROUPINGS:
            raise QueryError(f"a GROUP BY may have at most {MAX_GROUPINGS} grouping sets")
        if node.get("ref_type") == "ASOF" and node["join_type"] in ("RIGHT", "FULL", "OUTER"):
            # Now and then, DuckDB 2.0 loses the unmatched rows of such a join, or never ends it.
            raise QueryError("an ASOF join can't be RIGHT or FULL here; write ASOF JOIN or ASOF LEFT JOIN")
        if node.get("class") == "PARAMETER":
            raise QueryError("a statement can't have parameters; write their values in it")
        if node.get("type") == "TABLE_FUNCTION":
            tables.add(id(node["function"]))
            if (name := called(node["function"])) not in TABLE_FUNCTIONS:
                raise QueryError(
                    f"{name[:100]}() can't be a table here. SQL reads stored tables, [lookups] and these functions:"
                    f" {', '.join(TABLE_FUNCTIONS)}"
                )
        elif "function_name" in node and id(node) not in tables:
            _unchain(node)
            _check_call(node, functions)


def _parts(node: Node, named: dict[str, int], functions: Functions) -> int:
    """Count the nodes, as DuckDB may have them once it has written out each CTE, alias and macro where it is used.

    A short chain of those can double at every step, and DuckDB can't be stopped while it follows one. `named` has the
    count for each name that stands for something.
    """
    if node.get("type") == "BASE_TABLE":
        return named.get(f"table {folded(node['table_name'])}", 1)
    if node.get("class") in ("COLUMN_REF", "CONSTANT"):
        return named.get(f"column {folded(node.get('column_names', [''])[0])}", 1)
    total, rest = 1, node
    if is_query(node):
        named, rest = dict(named), {key: value for key, value in node.items() if key not in ("cte_map", "select_list")}
        for each in node["cte_map"]["map"]:
            named[f"table {folded(each['key'])}"] = _parts(each["value"], named, functions)
            total += named[f"table {folded(each['key'])}"]
        for item in node.get("select_list", ()):
            total += (count := _parts(item, named, functions))
            named[f"column {folded(item['alias'])}"] = count if item["alias"] else 1
    total += sum(_parts(each, named, functions) for each in children(rest))
    return total * (2 if called(node) in functions.macros or node.get("class") == "BETWEEN" else 1)


def _unchain(call: Node) -> None:
    *owner, name = call["qualified_name"]["path"]
    if owner and folded(owner[0]) not in ("main", "system", "pg_catalog"):
        call["arguments"].insert(0, {"name": "", "expression": reference(*owner)})
        call.update(qualified_name={"path": [name]}, schema="", catalog="")


def _check_call(call: Node, functions: Functions) -> None:
    name = folded(call["function_name"])
    if name in ("rate", "increase", "rates"):
        raise BadField(f"there is no function {name}; select from a table such as rates('ports', 'in_octets', '5m')")
    if name not in functions.allowed:
        near = get_close_matches(name[:100], sorted(functions.allowed))
        raise BadField(f"there is no function {name[:100]} here" + f"; try {', '.join(near)}" * bool(near))
    if name in _UNBOUNDED:
        hint = f"; select from {name}() as a table" * (name in TABLE_FUNCTIONS)
        raise QueryError(f"{name}() could make one value larger than `query_memory`, and is not allowed{hint}")
    if name in _SIZED:
        for size in arguments(call)[_SIZED[name] :][:1]:
            if (text := literal_of(size, "INTEGER")) is None or float(text) > MAX_SIZE:
                raise QueryError(f"the size in {name}() must be a plain number, of at most {MAX_SIZE:,}")
    if name in ("format", "printf"):
        for pattern in arguments(call)[:1]:
            if (text := literal_of(pattern, "STRING")) is None or re.search(_WIDE_FORMAT, text):
                raise QueryError(f"the pattern in {name}() must be plain text, with widths below {MAX_SIZE:,}")
