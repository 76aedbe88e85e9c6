"""gNMI's notifications as rows. docs/vendor-rows.md gives the rules."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal
from pbtwist.decoding import times
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas
from pbtwist.decoding.dialects.gnmi_paths import Addresses
from pbtwist.decoding.dialects.gnmi_values import add_json, add_leaves, read_rarer_values, read_updates
from pbtwist.decoding.dialects.vendor import fields_of, opened, refuse_json, where
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.trees.arrays import distinct_pairs, items_of
from pbtwist.decoding.trees.cells import NO_VALUE, Cells
from pbtwist.decoding.trees.paths import ROOT, spell_without_module
from pbtwist.decoding.trees.pivot import TreeReading
from pbtwist.decoding.trees.tree import Nodes, Tree, Use
from pbtwist.decoding.values import is_set, or_zero, text
from pbtwist.wire.vendors import GnmiStream

_NAME = "gnmi"
_RESPONSE = fields_of(
    "gnmi.SubscribeResponse",
    "sync_response",
    "error",
    "extension",
    update=("timestamp", "prefix", "update", "delete", "atomic"),
)
_ERROR = fields_of("gnmi.Error", "code", "message")
_EXTENSION = fields_of("gnmi.Extension", "registered_ext")
_REGISTERED = fields_of("gnmi.RegisteredExtension", "id", "msg")
_JUNOS = fields_of("gnmi.JunosHeader", "system_id", "component_id", "sub_component_id", "component")
_JUNOS_ID = 1
_CONTAINERS = (".state", ".config", ".counters", ".statistics")
"""Nothing says whether a deleted path without keys was a leaf. These names are known to be those of containers."""

_MALFORMED = Refusal("malformed", "the message is not a gNMI SubscribeResponse; check the `format` and `framing`")
_JSON = "send each SubscribeResponse as protobuf; the values inside it may be JSON"


class Gnmi(Dialect):
    def open(self, batch: Batch, schemas: Schemas) -> Opened:
        return Opened.alike(batch, _Responses(schemas.library.keys(_NAME)))


@dataclass(frozen=True)
class _Responses(Dialect):
    keys: frozenset[str]
    group_scale = 2

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        refuse_json(group, _JSON)
        reading = TreeReading(_NAME, spell_without_module, self.keys, _grow)
        return reading.make_rows(group, np.arange(len(group.data)))


def _grow(tree: Tree, messages: Indexes) -> Iterator[None]:
    group = tree.group
    synced, errors, extensions, notes = group.read(_RESPONSE, group.some(messages), messages, _MALFORMED)
    yield
    _refuse_errors(tree, errors, messages)
    stamps, prefixes, updates, deletes, atomic = opened(notes)
    empty = ~is_set(notes) & ~is_set(synced) & (pc.list_value_length(extensions).to_numpy() == 0)
    group.refuse(messages[empty], _MALFORMED)
    (update_of, updates), (delete_of, deletes) = items_of(updates), items_of(deletes)
    tree.spend(len(updates) + len(deletes))
    yield
    paths, cells = read_updates(tree, updates, messages[update_of])
    yield
    # An atomic notification replaces all that is under its prefix, to which an empty path leads.
    message_of = np.r_[update_of, delete_of, where(atomic)]
    if len(message_of) > len(updates):
        paths = pa.concat_arrays([paths, deletes, pa.repeat(pa.scalar(b""), len(where(atomic)))])
    addresses, targets = Addresses.of_paths(tree, prefixes, message_of, paths, messages[message_of])
    yield
    values = read_rarer_values(tree, updates, messages[update_of], addresses.path[: len(updates)], cells)
    nodes = Nodes.of_messages(messages, np.full(len(messages), ROOT), times.from_numbers(stamps, "ns"))
    tops = tree.add_rows(nodes)
    _add_senders(tree, tops, targets, extensions)
    yield

    def add_rows(which: Indexes, tables: Indexes, wildcards: bool = False) -> Nodes:
        rows = tree.add_rows(tops.take(message_of[which])._replace(path=tables))
        addresses.add_keys(rows.row, which, wildcards)
        tree.identified.append(rows.row)
        return rows

    # A leaf is in the table of its parent, and so is a list, whose entries go below. An object is in its own.
    is_object = np.zeros(len(updates), bool)
    is_object[list(values.trees)] = True
    at = np.flatnonzero(is_object | (values.cells.kind != NO_VALUE))
    is_object &= ~values.is_list
    tables = np.where(is_object[at], addresses.path[at], addresses.parent[at])
    row_of = distinct_pairs(message_of[at] * len(tree.paths.names) + tables, addresses.instance[at])[2]
    first = np.flatnonzero(np.diff(np.maximum.accumulate(row_of), prepend=-1))  # Rows are numbered as they first come.
    rows = add_rows(at[first], tables[first]).take(row_of)
    add_leaves(tree, rows, addresses.path[at], values.cells.take(at))
    boxed = values.type_urls.kind[at] != NO_VALUE
    tree.add_named(rows._replace(path=addresses.path[at]).take(boxed), "type_url", values.type_urls.take(at[boxed]))

    if values.trees:
        within = np.repeat(list(values.trees), list(map(len, values.trees.values())))
        nodes, is_entry = (
            rows.take(np.searchsorted(at, within))._replace(path=addresses.path[within]),
            values.is_list[within],
        )
        nodes.row[is_entry] = tree.add_rows(nodes.take(is_entry)).row
        yield from add_json(tree, nodes, [each for found in values.trees.values() for each in found], is_entry.tolist())

    at = len(updates) + np.flatnonzero(addresses.path[len(updates) :] != ROOT)
    at, replacing = np.split(at, [at.searchsorted(len(updates) + len(deletes))])
    whole = addresses.is_entry[at] | tree.paths.having(lambda name: name.endswith(_CONTAINERS))[addresses.path[at]]
    rows = add_rows(at, np.where(whole, addresses.path[at], addresses.parent[at]), wildcards=True)
    # To replace a node, a target deletes it and gives its new contents in one notification. Its counters run on.
    rows, refilled = rows._replace(path=addresses.path[at]), addresses.lead_to(at, np.arange(len(updates)), message_of)
    tree.add_deletes(rows.take(~refilled))
    tree.add_deletes(rows.take(refilled), Use.REPLACED)

    # A sampled value that is left out goes silent, like any other. Only one that lasts until it changes needs an end.
    replacing = replacing[tree.on_change[messages[message_of[replacing]]]]
    tree.add_deletes(add_rows(replacing, addresses.path[replacing]), Use.REPLACED)


def _refuse_errors(tree: Tree, errors: pa.Array, messages: Indexes) -> None:
    if len(at := np.flatnonzero(is_set(errors))):
        codes, texts = map(or_zero, tree.group.read(_ERROR, errors.take(at), messages[at], _MALFORMED))
        for message, code, said in zip(messages[at], codes.to_pylist(), text(texts).to_pylist(), strict=True):
            tree.group.refuse([message], Refusal("device_error", f"the device sent the error {code}: {said[:300]}"))


def _add_senders(tree: Tree, tops: Nodes, prefix_targets: pa.Array, extensions: pa.Array) -> None:
    """Give each message's top row the keys that say who measured: the target and, for Junos, the line card."""
    metadata = tree.group.metadata.take(tops.owner).dictionary_encode()
    streams = [GnmiStream.from_metadata(each) for each in metadata.dictionary.to_pylist()]
    stream_of = metadata.indices.to_numpy()
    tree.on_change[tops.owner] = np.array([stream.on_change for stream in streams])[stream_of]

    top_of, data = items_of(extensions)
    tree.spend(len(data))
    (registered,) = tree.group.read(_EXTENSION, data, tops.owner[top_of], _MALFORMED)
    ids, headers = tree.group.read(_REGISTERED, registered, tops.owner[top_of], _MALFORMED)
    junos = where(pc.equal(ids, _JUNOS_ID))
    top_of, first = np.unique(top_of[junos], return_index=True)
    cards = tops.take(top_of)
    system, component, sub_component, name = tree.group.read(
        _JUNOS, headers.take(junos[first]), cards.owner, _MALFORMED
    )

    # Of these names for the target, the last that is not empty counts.
    targets = Cells.empty(len(tops.row))
    targets.put(top_of, tree.values.add(_unless_empty(text(system))))
    dialled = tree.values.add(pa.array([stream.target or None for stream in streams], pa.string())).take(stream_of)
    for cells in (tree.values.add(_unless_empty(prefix_targets)), dialled):
        targets.put(has := cells.kind != NO_VALUE, cells.take(has))
    tree.add_named(tops, "target", targets, Use.KEY)
    tree.add_named(cards, "component_id", tree.values.add(or_zero(component)), Use.KEY)
    tree.add_named(cards, "sub_component_id", tree.values.add(or_zero(sub_component)), Use.KEY)
    tree.add_named(cards, "component", tree.values.add(text(name)), Use.DESCRIBES)


def _unless_empty(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), None, texts)
