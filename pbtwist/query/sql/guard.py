"""Refuses whatever in a statement could do more than work out an answer.

This is the first of two defences. The second is the engine's database, which holds nothing, has no access to files or
the network, and has its settings locked. How much a statement may take is left to the limits of its process.
"""

import re
from difflib import get_close_matches
from typing import NamedTuple

from cachetools import cached

from pbtwist.query.database import Database
from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.sql.syntax import (
    RANDOM,
    READ_ONLY,
    Node,
    called,
    folded,
    is_query,
    reference,
    walk,
)

TABLE_FUNCTIONS = ("rates", "latest", "range", "generate_series", "unnest", "json_each", "json_tree")
_QUERIES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE")
_SYNTAX = ("unnest", "unlist", "grouping", "grouping_id", "date", "coalesce", "ifnull")  # The catalogue lacks these.
_INTERNAL = (
    r"(__|pg_|duckdb_|has_)\w+|current_setting|getvariable|json_(de)?serialize_\w+|index_key|get_block_size"
    r"|finalize|combine(_aggr)?|to_aggregate_state|variant_bytes_to_variant|format_type"
)


class Functions(NamedTuple):
    """These are the names of DuckDB's functions that a statement may call, and of the aggregates."""

    allowed: frozenset[str]
    aggregates: frozenset[str]

    @classmethod
    @cached({}, key=lambda *_: 0)  # Every database has the same, and listing them takes longer than a query.
    def of(cls, db: Database) -> "Functions":
        listed = db.rows(
            """SELECT lower(function_name), bool_or(function_type = 'aggregate'), bool_or(has_side_effects),
                coalesce(string_agg(lower(macro_definition), ' '), '')
            FROM duckdb_functions() WHERE function_type IN ('scalar', 'aggregate', 'window', 'macro') GROUP BY ALL"""
        )
        barred = {name for name, _, acts, _ in listed if acts or re.fullmatch(_INTERNAL, name)} - RANDOM
        aggregates = {name for name, is_aggregate, _, _ in listed if is_aggregate}
        calls = {name: set(re.findall(r'(\w+)"?\(', body)) for name, _, _, body in listed if body}
        for _ in range(2):  # A macro may call another.
            aggregates |= {name for name, own in calls.items() if own & aggregates}
        return cls(frozenset({name for name, *_ in listed} - barred | set(_SYNTAX)), frozenset(aggregates))


def check(query: Node, functions: Functions) -> None:
    """Raise QueryError unless all of the query is allowed. A call such as `x.lower()` becomes `lower(x)`."""
    tables: set[int] = set()
    for node in walk(query):
        if is_query(node) and node["type"] not in _QUERIES:
            raise QueryError(READ_ONLY)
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
