"""Has DuckDB parse a statement into a tree, and write a tree as SQL again.

The tree is what `json_serialize_sql` gives. DuckDB may change its shape between major versions, which the tests of this
package would show.
"""

import re
import secrets
import string
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import msgspec

from pbtwist.query.database import Database
from pbtwist.query.errors import QueryError

Node = dict[str, Any]

MAX_LENGTH = 100_000
_MOST_WRITTEN = 32_000_000  # A part of a statement is written once more for each subquery around it.
READ_ONLY = "SQL here can only read: write one SELECT. A PIVOT needs its values listed, after IN"
MOMENT = "epoch_us({}::TIMESTAMPTZ)"
LENGTH = "epoch_us({}::INTERVAL)"
"""These are formulas for `Writer.number`."""
RANDOM = frozenset(("random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "error"))
"""These functions are allowed, but it matters how often they are called."""
UNNAMED = ("STAR", "POSITIONAL_REFERENCE")
"""Nodes of these classes stand for columns without naming them."""
_KEYWORDS = ("current_timestamp", "current_date", "localtimestamp")  # These parse as the names of columns.
_LEAVES = ("CONSTANT", "COLUMN_REF")
_GAP = re.compile(r"gap_[0-9a-f]{16}_\w+")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def parse(db: Database, text: str) -> Node:
    """Return the query of the one statement in the text."""
    if len(text) > MAX_LENGTH or "\0" in text:
        raise QueryError(f"a statement may have at most {MAX_LENGTH:,} characters, none of which is NUL")
    text = text.removeprefix("\ufeff")
    [(parsed,)] = db.rows("SELECT json_serialize_sql(?)", [text])
    tree = msgspec.json.decode(parsed)
    if tree["error"]:
        if tree["error_type"] != "parser":
            raise QueryError(READ_ONLY)
        raise QueryError(tree["error_message"][:300] + _place(text, int(tree.get("position", -1))))
    if len(tree["statements"]) != 1:
        raise QueryError(f"give one statement, and not {len(tree['statements'])}")
    return tree["statements"][0]["node"]


def _place(text: str, position: int) -> str:
    if position < 0:
        return ""
    before = text.encode()[:position].decode(errors="ignore").split("\n")
    return f", in line {len(before)}" + f", after {before[-1][-40:].strip()!r}" * bool(before[-1].strip())


def folded(name: str) -> str:
    """Return a name as DuckDB compares it. Only ASCII letters have a case there."""
    return name.translate(_LOWER)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def is_query(node: Node) -> bool:
    return "cte_map" in node


def children(node: Node | list[Any]) -> list[Node]:
    found = []
    for value in node.values() if isinstance(node, dict) else node:
        if type(value) is dict:
            found.append(value)
        elif type(value) is list and value:
            found += children(value)
    return found


def walk(root: Node, into_queries: bool = True) -> list[Node]:
    """List a node and all below it, each before its parts. Without `into_queries`, a query below it has no parts."""
    found = [root]
    for node in found:
        if node.get("class") not in _LEAVES and (into_queries or node is root or not is_query(node)):
            found += children(node)
    return found


def copied(node: Node) -> Node:
    return msgspec.json.decode(msgspec.json.encode(node))


def conjuncts(node: Node | None) -> list[Node]:
    """Return the conditions that AND joins."""
    if node and node["type"] == "CONJUNCTION_AND":
        return [part for each in node["children"] for part in conjuncts(each)]
    return [node] if node else []


def called(node: Node) -> str:
    """Return the name of the function that a node calls, or nothing. A window function does not count."""
    return folded(node["function_name"]) if node.get("class") == "FUNCTION" else ""


def arguments(call: Node) -> list[Node]:
    return [each["expression"] for each in call["arguments"]]


def literal_of(node: Node, *kinds: str) -> str | None:
    """Return a constant's text, if it is of one of these kinds: STRING, INTEGER or NUMERIC."""
    return node["literal"]["text"] if node.get("class") == "CONSTANT" and node["literal"]["kind"] in kinds else None


def is_steady(root: Node) -> bool:
    """Say whether an expression depends only on the columns that it names, and perhaps on the time."""
    nodes = walk(root, into_queries=False)
    return not any(is_query(node) or called(node) in RANDOM or node.get("class") in UNNAMED for node in nodes)


def references(root: Node) -> list[Node]:
    return [node for node in walk(root, into_queries=False) if node.get("class") == "COLUMN_REF"]


def is_constant(root: Node) -> bool:
    return is_steady(root) and all(folded(".".join(each["column_names"])) in _KEYWORDS for each in references(root))


def reference(*names: str, alias: str = "") -> Node:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": alias, "column_names": list(names)}


def become(node: Node, other: Node) -> None:
    """Change a node in place, so that whatever holds it holds the other. It keeps its alias."""
    alias = node["alias"]
    node.clear()
    node.update(other, alias=alias)


def without_gaps(message: str) -> str:
    return _GAP.sub("...", message)


class Writer:
    """It writes trees as SQL. A *gap* is a name in a tree that stands for some SQL of ours, which can come later.

    A gap's name has a random part, so nothing in a user's statement is taken for one. Each call to DuckDB has a cost,
    so `text` and `number` only take note, and the first answer that is wanted brings all the others with it.
    """

    def __init__(self, db: Database) -> None:
        self.gaps: dict[str, str] = {}
        self._db = db
        self._prefix, self._count = f"gap_{secrets.token_hex(8)}_", count()
        self._trees: list[str] = []
        self._written = 0
        self._texts: list[str] = []
        self._formulas: list[Callable[[], str]] = []
        self._numbers: list[int | None] = []

    def name(self) -> str:
        """Return a name that nothing else has."""
        return f"{self._prefix}{next(self._count)}"

    def replace(self, node: Node, sql: str) -> None:
        self.gaps[name := self.name()] = sql
        become(node, reference(name))

    def text(self, expression: Node) -> Callable[[], str]:
        """Promise the SQL of an expression, as it is now and with its gaps open."""
        promise = self._promise(_SELECT | {"select_list": [expression | {"alias": ""}]})
        return lambda: promise().removeprefix("SELECT ")

    def number(self, constant: Node, formula: str) -> Callable[[], int | None]:
        """Promise the value of a formula, in which `{}` stands for a constant expression."""
        place, text = len(self._formulas), self.text(constant)
        self._formulas.append(lambda: formula.format(f"({text()})"))

        def value() -> int | None:
            if waiting := [formula() for formula in self._formulas[len(self._numbers) :]]:
                self._numbers += self._db.rows(f"SELECT {', '.join(waiting)}")[0]
            return self._numbers[place]

        return value

    def statement(self, query: Node) -> str:
        return self.filled(self._promise(query)(), self.gaps)

    def filled(self, sql: str, gaps: Mapping[str, str]) -> str:
        return _GAP.sub(lambda match: gaps.get(match[0], match[0]), sql)

    def _promise(self, query: Node) -> Callable[[], str]:
        place = len(self._trees)
        self._trees.append(msgspec.json.encode({"error": False, "statements": [{"node": query}]}).decode())
        self._written += len(self._trees[-1])
        if self._written > _MOST_WRITTEN:
            raise QueryError("the statement is nested too deeply for its length")

        def text() -> str:
            if waiting := self._trees[len(self._texts) :]:
                calls = ", ".join(["json_deserialize_sql(?)"] * len(waiting))
                self._texts += self._db.rows(f"SELECT {calls}", waiting)[0]
            return self._texts[place]

        return text


_SELECT: Node = {
    "type": "SELECT_NODE",
    "cte_map": {},
    "from_table": {"type": "EMPTY"},
    "aggregate_handling": "STANDARD_HANDLING",
}
