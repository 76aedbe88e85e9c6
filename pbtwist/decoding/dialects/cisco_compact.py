"""Reads the rows of Cisco's compact GPB, whose names are in the device's .proto files, into a tree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import Descriptor

from pbtwist.core.errors import Refusal
from pbtwist.decoding.dialects.vendor import by_text, fields_of, own_times, where
from pbtwist.decoding.limits import MAX_DEPTH
from pbtwist.decoding.schema import Schema
from pbtwist.decoding.trees.arrays import items_of
from pbtwist.decoding.trees.paths import TreeTooLarge, spell
from pbtwist.decoding.trees.tree import TOO_DEEP, Nodes, Tree, Use
from pbtwist.decoding.type_index import TypeIndex
from pbtwist.decoding.values import is_set, or_zero, text

_ROW = fields_of("cisco.TelemetryRowGPB", "timestamp", "delete", "keys", "content")
_MALFORMED = Refusal("malformed", "a row of `data_gpb` is not a valid TelemetryRowGPB")
_KEYS = "_KEYS"


def add_compact_rows(
    tree: Tree,
    messages: Nodes,
    data: pa.Array,
    encoding_paths: pa.Array,
    type_index: TypeIndex,
    type_at: Callable[[str], str],
) -> Iterator[None]:
    """The first arrays have an item for each row. `type_at` gives the type that the settings name for a path."""
    if not len(data):
        return
    stamps, deleted, keys, content = tree.group.read(_ROW, data, messages.owner, _MALFORMED)
    rows = tree.add_rows(messages._replace(time=own_times(stamps, messages.time)))
    tree.add_deletes(rows.take(where(deleted)))
    # Content that is all zeros is sent as nothing at all. Only a delete and a bare time really have none.
    has_content = is_set(content) | is_set(keys)
    has_content[np.setdiff1d(where(deleted), where(pc.greater(pc.binary_length(content), 0)))] = False
    for path, which in by_text(encoding_paths):
        yield
        package = spell(path).lower()
        named = [name.removesuffix(_KEYS) for name in type_index.types_in(package) if name.endswith(_KEYS)]
        name = type_at(path) or next(iter(named), "")
        if not (found := type_index.find(name)):
            tree.group.refuse(rows.owner[which], _unknown(path, package))
            continue
        if key_type := found.schema.find(name + _KEYS):
            yield from _Walk(tree, found.schema, True).add(key_type, rows.take(which), keys.take(which))
            keyed = which if key_type.fields else which[:0]
        else:
            keyed = which[where(pc.greater(pc.binary_length(keys.take(which)), 0))]
            tree.add_named(rows.take(keyed), "keys", tree.values.add(text(keys.take(keyed))), Use.KEY)
        tree.identified.append(rows.row[keyed])
        filled = which[has_content[which]]
        tree.wanted.append(rows.row[np.intersect1d(keyed, filled) if not found.descriptor.fields else which[:0]])
        yield from _Walk(tree, found.schema, False).add(found.descriptor, rows.take(filled), content.take(filled))


@dataclass(frozen=True)
class _Walk:
    tree: Tree
    schema: Schema
    of_keys: bool  # Every leaf is a key of the row at the top.

    def add(self, message_type: Descriptor, nodes: Nodes, data: pa.Array, depth: int = 1) -> Iterator[None]:
        try:
            if depth > MAX_DEPTH:
                self.tree.group.refuse(nodes.owner, TOO_DEEP)
            elif len(data):
                yield from self._level(message_type, nodes, or_zero(data), depth)
        except TreeTooLarge:
            raise
        except Refusal as refusal:
            self.tree.group.refuse(nodes.owner, refusal)

    def _level(self, message_type: Descriptor, nodes: Nodes, data: pa.Array, depth: int) -> Iterator[None]:
        tree, layout = self.tree, self.schema.layout(message_type)
        tree.spend(len(data) * max(1, len(layout.fields)))
        wrong = Refusal("malformed", f"a row is not a valid {layout.name}; is the schema that of the device's release?")
        columns = tree.group.read(layout.reader, data, nodes.owner, wrong)
        tree.group.sample_unknown(layout, data, nodes.owner)
        yield
        for field, values in zip(layout.fields, columns, strict=True):
            values = or_zero(values) if field.zero_if_unset else values
            if field.value is None:
                single = is_set(values)
                parent_of, inner = items_of(values) if field.slot.repeated else (single, values.drop_null())
                children = nodes.take(parent_of)
                children = children._replace(path=tree.paths.below(children.path, field.name))
                children = children if self.of_keys else tree.add_rows(children)
                yield from self.add(field.message_type, children, inner, depth + 1)
                continue
            malformed: list[int] = []
            values = field.value.convert(values, malformed)
            tree.group.refuse(nodes.owner[malformed], wrong)
            if field.slot.repeated:  # kvGPB has no way to send an empty list.
                values = pc.if_else(pc.greater(pc.list_value_length(values), 0), values, None)
            use = (
                Use.KEY if self.of_keys and not field.slot.repeated else Use.NARROW if field.value.narrow else Use.VALUE
            )
            tree.add_named(nodes, field.name, tree.values.add(values), use)


def _unknown(path: str, package: str) -> Refusal:
    return Refusal(
        "unknown_type",
        f"compact GPB needs the device's schema for {path[:200]}: add the .proto file of the package {package[:200]} to"
        " `schemas`, or have the device send kvGPB. For NX-OS, also give its type this `path` under [types]",
    )
