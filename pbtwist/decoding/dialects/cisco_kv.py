"""Reads the rows of Cisco's kvGPB, in which each node carries its name, into a tree."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.errors import Refusal
from pbtwist.decoding.dialects.vendor import fields_of, own_times, where
from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.limits import MAX_DEPTH
from pbtwist.decoding.trees.arrays import distinct, distinct_pairs, items_of
from pbtwist.decoding.trees.cells import NO_VALUE, STRING, Cells
from pbtwist.decoding.trees.tagging import names_something
from pbtwist.decoding.trees.tree import NO_ROW, TOO_DEEP, Nodes, Tree, Use
from pbtwist.decoding.values import is_set, or_zero, text

# Reading costs as much for a field that is absent. So the rarer values are looked for only in nodes that seem empty.
_FIELD = fields_of(
    "cisco.TelemetryField", "timestamp", "name", "fields", "delete", "string_value", "uint32_value", "uint64_value"
)
_RARER = fields_of(
    "cisco.TelemetryField", *(f"{kind}_value" for kind in ("bytes", "bool", "sint32", "sint64", "double", "float"))
)
_MALFORMED = Refusal("malformed", "a node of `data_gpbkv` is not a valid TelemetryField")


class _Fields(NamedTuple):
    """The TelemetryFields of one depth."""

    stamps: pa.Array
    names: pa.DictionaryArray
    children: pa.Array
    deleted: Indexes  # These are places.
    cells: Cells
    narrow: Indexes

    @classmethod
    def read(cls, tree: Tree, data: pa.Array, owners: Indexes) -> "_Fields":
        stamps, names, children, deleted, words, uint32, uint64 = tree.group.read(_FIELD, data, owners, _MALFORMED)
        cells, narrow = tree.values.add(text(words), uint32, uint64), is_set(uint32)
        if len(at := np.flatnonzero((cells.kind == NO_VALUE) & (np.diff(children.offsets.to_numpy()) == 0))):
            raw, flag, sint32, sint64, double, single = tree.group.read(_RARER, data.take(at), owners[at], _MALFORMED)
            cells.put(at, tree.values.add(raw, flag, sint32, sint64, double, single.cast("double")))
            narrow[at] = is_set(sint32)
        return cls(stamps, or_zero(names).dictionary_encode(), children, where(deleted), cells, narrow)

    def named(self, *names: bytes) -> Indexes:
        wanted = pc.is_in(self.names.dictionary, pa.array(names)).to_numpy(zero_copy_only=False)
        return wanted.take(self.names.indices.to_numpy())


def add_kv_rows(tree: Tree, messages: Nodes, data: pa.Array, encoding_paths: pa.Array) -> Iterator[None]:
    """Each of the arguments has an item for each entry of `data_gpbkv`."""
    if not len(data):
        return
    fields = _Fields.read(tree, data, messages.owner)
    rows = tree.add_rows(messages._replace(time=own_times(fields.stamps, messages.time)))
    tree.add_deletes(rows.take(fields.deleted))

    # The children of `keys` and of `content` both belong to the row itself. So do any others beside those two.
    row_of, data = items_of(fields.children)
    tree.spend(len(data))
    parts = _Fields.read(tree, data, rows.owner[row_of])
    nodes = rows.take(row_of)
    nodes = nodes._replace(time=own_times(parts.stamps, nodes.time))
    container = parts.cells.kind == NO_VALUE
    is_keys, is_content = parts.named(b"keys") & container, parts.named(b"content") & container
    part_of, members = items_of(parts.children)
    keys, content, others = is_keys[part_of], is_content[part_of], np.flatnonzero(~is_keys & ~is_content)
    keyed = _add_keys(tree, nodes.take(part_of[keys]), members.filter(keys), encoding_paths.take(row_of[part_of[keys]]))
    tree.identified.append(keyed)
    parents = np.r_[part_of[content], others]
    tree.wanted.append(keyed[np.bincount(nodes.row[parents], minlength=tree.size)[keyed] == 0])
    yield
    members = members.filter(content)
    members = pa.concat_arrays([members, data.take(others)]) if len(others) else members
    yield from _add_content(tree, nodes.take(parents), members)


def _add_keys(tree: Tree, parents: Nodes, data: pa.Array, encoding_paths: pa.Array) -> Indexes:
    """Make a key of each leaf under `keys`, however deep. Return the rows that have any."""
    keyed = [parents.row[:0]]
    for _ in range(MAX_DEPTH):
        if not len(data):
            break
        tree.spend(len(data))
        fields = _Fields.read(tree, data, parents.owner)
        nodes = parents._replace(path=tree.paths.below(parents.path, fields.names))
        is_key = fields.cells.kind != NO_VALUE
        is_key[where(pc.equal(fields.names.dictionary_decode(), encoding_paths.cast("binary")))] = False  # NX-OS's.
        keys = nodes.take(is_key)
        tree.add_leaves(keys.row, _columns(tree, keys.path, parents.path[is_key]), fields.cells.take(is_key), Use.KEY)
        keyed.append(keys.row)
        parent_of, data = items_of(fields.children)
        parents, encoding_paths = nodes.take(parent_of), encoding_paths.take(parent_of)
    tree.group.refuse(parents.owner, TOO_DEEP)
    return np.unique(np.concatenate(keyed))


def _add_content(tree: Tree, parents: Nodes, data: pa.Array) -> Iterator[None]:
    """`parents` has an item for each node in `data`, which are all of one depth, as are those of each later turn."""
    objects = np.full(len(data), NO_ROW)  # Within the `attributes` of an object of NX-OS's, this is the object's row.
    for _ in range(MAX_DEPTH):
        if not len(data):
            return
        tree.spend(len(data))
        fields = _Fields.read(tree, data, parents.owner)
        yield
        paths = tree.paths.below(parents.path, fields.names)
        nodes = parents._replace(path=paths, time=own_times(fields.stamps, parents.time))
        is_leaf = fields.cells.kind != NO_VALUE
        _add_leaves(tree, parents, nodes, fields, is_leaf)

        # An object is told from its siblings by one of its attributes, which its children must inherit too.
        naming = np.flatnonzero(fields.named(b"dn", b"rn") & is_leaf & (objects != NO_ROW))
        naming = naming[where(pc.not_equal(tree.values.texts(fields.cells.take(naming)), ""))]
        tree.add_leaves(objects[naming], paths[naming], fields.cells.take(naming), Use.KEY)
        tree.identified += [objects[naming], parents.row[naming]]

        # A node without a name has its parent's path. So each of NX-OS's wrappers is a row of its parent's table.
        containers = np.flatnonzero(~is_leaf)
        rows = tree.add_rows(nodes.take(containers))
        tree.add_deletes(rows.take(np.isin(containers, fields.deleted)))
        within = np.where(fields.named(b"attributes"), parents.row, np.where(fields.named(b""), objects, NO_ROW))
        parent_of, data = items_of(fields.children.take(containers))
        parents, objects = rows.take(parent_of), within[containers][parent_of]
        yield
    tree.group.refuse(parents.owner, TOO_DEEP)


def _add_leaves(tree: Tree, parents: Nodes, nodes: Nodes, fields: _Fields, is_leaf: Indexes) -> None:
    at = slice(None) if is_leaf.all() else is_leaf
    rows, columns = nodes.row[at], _columns(tree, nodes.path[at], parents.path[at])
    cells, uses = Cells(fields.cells.kind[at], fields.cells.item[at]), fields.narrow[at] * np.int8(Use.NARROW)

    # Leaves of one name in one row are a leaf-list. The first of them becomes the list, and the others are emptied.
    pairs = rows << 32 | columns
    if not np.diff(np.sort(pairs)).all():
        _, first, pair_of, counts = np.unique(pairs, return_index=True, return_inverse=True, return_counts=True)
        items = np.flatnonzero(counts[pair_of] > 1)
        lists, list_of = distinct(first[pair_of[items]])
        made = tree.values.add_lists(cells.take(items), list_of, len(lists))
        cells = Cells(cells.kind.copy(), cells.item.copy())
        cells.kind[items], uses[lists] = NO_VALUE, Use.VALUE
        cells.put(lists, made)

    # A reading that was taken at another time than the rest of its row gets a row for that time, with the same tags.
    if fields.stamps.null_count < len(fields.stamps):
        apart = (nodes.time != parents.time)[at] & (cells.kind != STRING) & ~tree.paths.having(names_something)[columns]
        moved = parents._replace(time=nodes.time).take(np.flatnonzero(is_leaf)[apart])
        row_of = distinct_pairs(moved.row, distinct(moved.time)[1])[2]
        added = tree.add_rows(moved.take(np.unique(row_of, return_index=True)[1]))
        rows = rows.copy()
        rows[apart] = added.row[row_of]
    tree.add_leaves(rows, columns, cells, uses)


def _columns(tree: Tree, paths: Indexes, parents: Indexes) -> Indexes:
    """Return the columns of leaves with these paths. One without a name, which has its parent's path, is `value`."""
    if (nameless := paths == parents).any():
        paths = paths.copy()
        paths[nameless] = tree.paths.below(parents[nameless], "value")
    return paths
