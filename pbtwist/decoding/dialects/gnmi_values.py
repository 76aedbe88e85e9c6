"""Reads gNMI's typed values, and opens those that are JSON."""

import base64
import re
import struct
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.errors import Refusal
from pbtwist.decoding.dialects.vendor import fields_of, opened
from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.limits import MAX_DEPTH
from pbtwist.decoding.marking import last_word
from pbtwist.decoding.trees.arrays import items_of
from pbtwist.decoding.trees.cells import NO_VALUE, Cells
from pbtwist.decoding.trees.tagging import names_something
from pbtwist.decoding.trees.tree import TOO_DEEP, Nodes, Tree, Use
from pbtwist.decoding.values import is_set, or_zero, text

# Reading costs as much for a field that is absent. So the rarer kinds are looked for only in values that seem empty.
_UPDATE = fields_of("gnmi.Update", "path", val=("string_val", "int_val", "uint_val"))
_UPDATE_VALUE = fields_of("gnmi.Update", "val")
_SCALARS = (
    "string_val",
    "ascii_val",
    "int_val",
    "uint_val",
    "bool_val",
    "bytes_val",
    "proto_bytes",
    "double_val",
    "float_val",
)
_COMPOUNDS = ("decimal_val", "leaflist_val", "any_val", "json_val", "json_ietf_val")
_VALUE = fields_of("gnmi.TypedValue", *_SCALARS, *_COMPOUNDS)
_DECIMAL = fields_of("gnmi.Decimal64", "digits", "precision")
_LIST = fields_of("gnmi.ScalarArray", "element")
_ANY = fields_of("gnmi.Any", "type_url", "value")
_MALFORMED = Refusal("malformed", "an update, or its value, is not valid gNMI")
_NOT_JSON = Refusal("malformed", "a `json_val` or `json_ietf_val` is not valid JSON")
_NESTED = Refusal("malformed", "an element of a `leaflist_val` is not a single value")

_OBJECTS_AT_ONCE = 2000
_QUOTED_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,19})|-?(?:0|[1-9][0-9]{0,19})\.[0-9]{1,9}0*")
_LABELS = frozenset(
    ["version", "ver", "revision", "rev", "release", "firmware", "description", "serial", "no", "port", "interface"]
)
"""A leaf whose name ends in one of these words is no quantity, so its "1.10" is not its "1.1"."""
_LONGEST_WORD = 32
_POWER_READING = re.compile(r"\.power_supply\.state\.(capacity|(input|output)_(current|voltage|power))\Z")
_FLOAT_IN_BASE64 = re.compile(r"[A-Za-z0-9+/]{6}==")


class TypedValues(NamedTuple):
    cells: Cells  # A value that is in `trees` has none.
    trees: dict[int, list[dict[str, Any]]]  # The values at these places are JSON objects, or lists of them.
    is_list: Indexes  # It says which of the values in `trees` were lists.
    type_urls: Cells  # An Any has one.
    columns: Indexes  # These are the numbers of the values' paths.

    @classmethod
    def of(cls, cells: Cells, columns: Indexes) -> "TypedValues":
        return cls(cells, {}, np.zeros(len(columns), bool), Cells.empty(len(columns)), columns)


def read_updates(tree: Tree, updates: pa.Array, owners: Indexes) -> tuple[pa.Array, Cells]:
    """Return the paths of some Update messages, and those of their values that are text or integers."""
    paths, common = tree.group.read(_UPDATE, updates, owners, _MALFORMED)
    words, *integers = opened(common)
    return paths, tree.values.add(text(words), *integers)


def read_rarer_values(tree: Tree, updates: pa.Array, owners: Indexes, columns: Indexes, cells: Cells) -> TypedValues:
    """Add the other values to the `cells` that `read_updates` gave."""
    found = TypedValues.of(cells, columns)
    if len(rest := np.flatnonzero(found.cells.kind == NO_VALUE)):
        (data,) = tree.group.read(_UPDATE_VALUE, updates.take(rest), owners[rest], _MALFORMED)
        _read_values(tree, data, rest, owners, found)
    return found


def _read_values(
    tree: Tree, data: pa.Array, rest: Indexes, owners: Indexes, found: TypedValues, in_list: bool = False
) -> None:
    """Put TypedValue messages into `found`, at the places in `rest`."""
    group, values, cells = tree.group, tree.values, found.cells
    read = group.read(_VALUE, data, owners[rest], _MALFORMED)
    words, ascii, *plain, single, decimals, lists, boxed, json, ietf = read
    cells.put(rest, values.add(text(words), text(ascii), *plain, single.cast("double")))

    if len(at := rest[is_set(decimals)]):
        digits, precision = map(or_zero, group.read(_DECIMAL, decimals.drop_null(), owners[at], _MALFORMED))
        cells.put(at, values.add_objects(list(map(_decimal, digits.to_pylist(), precision.to_pylist()))))
    if len(at := rest[is_set(boxed)]):
        urls, payloads = map(or_zero, group.read(_ANY, boxed.drop_null(), owners[at], _MALFORMED))
        cells.put(at, values.add(payloads))
        found.type_urls.put(at, values.add(text(urls)))
    if in_list:
        group.refuse(owners[rest[is_set(lists)]], _NESTED)
    elif len(at := rest[is_set(lists)]):
        list_of, items = items_of(group.read(_LIST, lists.drop_null(), owners[at], _MALFORMED)[0])
        tree.spend(len(items))
        inner = TypedValues.of(Cells.empty(len(items)), found.columns[at][list_of])
        _read_values(tree, items, np.arange(len(items)), owners[at][list_of], inner, in_list=True)
        cells.put(at, values.add_lists(inner.cells, list_of, len(at)))
    if len(at := rest[is_set(texts := pc.coalesce(json, ietf))]):
        _read_json(tree, texts.drop_null(), at, owners, in_list, found)


def _read_json(tree: Tree, texts: pa.Array, at: Indexes, owners: Indexes, in_list: bool, found: TypedValues) -> None:
    """Put the JSON values that are at these places into `found`."""
    tree.spend(pc.sum(pc.binary_length(texts)).as_py() / 4)
    leaves = []
    for place, column, data in zip(at.tolist(), found.columns[at].tolist(), texts.to_pylist(), strict=True):
        value = _parse(tree, data, owners[place])
        if in_list and isinstance(value, list | dict):
            tree.group.refuse(owners[[place]], _NESTED)
            value = None
        if objects := _objects(value):
            found.trees[place], found.is_list[place] = objects, isinstance(value, list)
        leaves.append(None if objects else _leaf(tree.paths.names[column], value))
    found.cells.put(at, tree.values.add_objects(leaves))


def add_json(tree: Tree, nodes: Nodes, objects: list[dict[str, Any]], is_entry: list[bool]) -> Iterator[None]:
    """Add JSON objects, each of which is at one of the nodes and has that node's row, a level at a time."""
    for _ in range(MAX_DEPTH):
        if not objects:
            return
        level = _Level()
        for place, each in enumerate(objects):
            level.add(place, each, is_entry[place])
            if place % _OBJECTS_AT_ONCE == _OBJECTS_AT_ONCE - 1:
                yield
        leaves = nodes.take(np.array(level.leaf_parents, np.int64))
        columns = tree.paths.below(leaves.path, pa.array(level.leaf_names, pa.string()))
        uses = np.zeros(len(columns), np.int8)
        uses[level.sole_numbers] = Use.ID
        add_leaves(tree, leaves, columns, tree.values.add_objects(level.leaves), uses)

        nodes = nodes.take(np.array(level.parents, np.int64))
        nodes = tree.add_rows(nodes._replace(path=tree.paths.below(nodes.path, pa.array(level.names, pa.string()))))
        objects, is_entry = level.objects, level.is_entry
        tree.identified.append(nodes.row[~np.array(is_entry, bool)])
        yield
    tree.group.refuse(nodes.owner, TOO_DEEP)


def add_leaves(tree: Tree, nodes: Nodes, columns: Indexes, cells: Cells, uses: Use | Indexes = Use.VALUE) -> None:
    """Add leaves to the rows of these nodes. OpenConfig's power readings are floats that come as four bytes."""
    if len(at := np.flatnonzero(tree.paths.having(_POWER_READING.search)[columns])):
        cells.put(at, tree.values.add_objects(list(map(_power_reading, tree.values.objects(cells.take(at))))))
    if (nameless := columns == nodes.path).any():
        columns[nameless] = tree.paths.below(columns[nameless], "value")
    tree.add_leaves(nodes.row, columns, cells, uses)


class _Level:
    """The members of some JSON objects: leaves, and the objects of the next level."""

    def __init__(self) -> None:
        self.leaf_parents: list[int] = []
        self.leaf_names: list[str] = []
        self.leaves: list[object] = []
        self.sole_numbers: list[int] = []
        self.parents: list[int] = []
        self.names: list[str] = []
        self.objects: list[dict[str, Any]] = []
        self.is_entry: list[bool] = []

    def add(self, place: int, members: dict[str, Any], is_entry: bool) -> None:
        leaves, children = len(self.leaves), len(self.objects)
        for name, value in members.items():
            if objects := _objects(value):
                self.parents += [place] * len(objects)
                self.names += [name] * len(objects)
                self.objects += objects
                self.is_entry += [isinstance(value, list)] * len(objects)
            else:
                self.leaf_parents.append(place)
                self.leaf_names.append(name)
                self.leaves.append(_leaf(name, value))
        # In OpenConfig an entry holds only its keys and containers, so a lone number beside containers is its key.
        if (
            is_entry
            and len(self.objects) > children
            and len(self.leaves) == leaves + 1
            and type(self.leaves[-1]) is int
        ):
            self.sole_numbers.append(leaves)


def _parse(tree: Tree, data: bytes, owner: int) -> object:
    try:
        return msgspec.json.decode(data) if data else None
    except RecursionError:
        tree.group.refuse([owner], TOO_DEEP)
    except (msgspec.DecodeError, UnicodeDecodeError):
        tree.group.refuse([owner], _NOT_JSON)
    return None


def _objects(value: object) -> list[dict[str, Any]] | None:
    """Return the objects that a JSON value is or lists, if it has nothing else."""
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else None


def _leaf(name: str, value: object) -> object:
    """Return a JSON value as a leaf's. JSON_IETF quotes large numbers, and writes a leaf without a value as [null]."""
    if isinstance(value, str):
        return _unquoted(value, name)
    if not isinstance(value, list):
        return value
    if value == [None]:
        return True
    if any(isinstance(item, list | dict) for item in value):  # YANG has no such list.
        return msgspec.json.encode(value).decode()
    numbers = [_unquoted(item, name) if isinstance(item, str) else item for item in value]
    return (value if any(isinstance(item, str) for item in numbers) else numbers) or None


def _unquoted(value: str, name: str = "") -> object:
    """Text stays text unless a number holds all that it says, as none does for "007", or for the version "17.10"."""
    number = _QUOTED_NUMBER.fullmatch(value)
    if not number:
        return value
    if number[1]:
        return int(value)
    return value if _is_label(name[-_LONGEST_WORD:]) else Decimal(value[: value.index(".") + 10])


@lru_cache(maxsize=4096)
def _is_label(name: str) -> bool:
    return names_something(name) or last_word(name) in _LABELS


def _decimal(digits: int, precision: int) -> object:
    """A column of decimals has nine places. A value that needs more is kept exactly, as text."""
    if precision > 40:
        return f"{digits}e-{precision}"
    exact = f"{Decimal(digits).scaleb(-precision):f}"
    return _unquoted(exact if "." in exact else f"{exact}.0")


def _power_reading(value: object) -> object:
    raw = base64.b64decode(value) if isinstance(value, str) and _FLOAT_IN_BASE64.fullmatch(value) else value
    return struct.unpack(">f", raw)[0] if isinstance(raw, bytes) and len(raw) == 4 else value
