"""Cisco's model-driven telemetry, as kvGPB or compact GPB. Both give the rows that docs/vendor-rows.md describes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal
from pbtwist.decoding import times
from pbtwist.decoding.dialects.cisco_compact import add_compact_rows
from pbtwist.decoding.dialects.cisco_kv import add_kv_rows
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas, argument_of
from pbtwist.decoding.dialects.vendor import fields_of, refuse_json
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.library import Library
from pbtwist.decoding.trees.arrays import items_of
from pbtwist.decoding.trees.paths import ROOT, spell
from pbtwist.decoding.trees.pivot import TreeReading
from pbtwist.decoding.trees.tree import Nodes, Tree, Use
from pbtwist.decoding.type_index import TypeIndex
from pbtwist.decoding.values import is_set, or_zero, text

_NAME = "cisco"
_TELEMETRY = fields_of("cisco.Telemetry", "node_id_str", "encoding_path", "msg_timestamp", "data_gpbkv", "data_gpb")
_TABLE = fields_of("cisco.TelemetryGPBTable", "row")
_MALFORMED = Refusal("malformed", "the message is not Cisco's Telemetry; check the listener's `format` and `framing`")
_JSON = "set the device's encoding to self-describing-gpb (IOS XR), encode-kvgpb (IOS XE) or GPB (NX-OS)"


class Cisco(Dialect):
    def open(self, batch: Batch, schemas: Schemas) -> Opened:
        return Opened.alike(batch, _CiscoMessages(schemas.library, schemas.library.type_index(argument_of(batch)[1])))


@dataclass(frozen=True)
class _CiscoMessages(Dialect):
    library: Library
    type_index: TypeIndex
    group_scale = 2

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        refuse_json(group, _JSON)
        return TreeReading(_NAME, spell, self.library.keys(_NAME), self._grow).make_rows(
            group, np.arange(len(group.data))
        )

    def _grow(self, tree: Tree, messages: Indexes) -> Iterator[None]:
        group = tree.group
        node, path, stamp, kv, table = group.read(_TELEMETRY, group.some(messages), messages, _MALFORMED)
        (compact,) = group.read(_TABLE, table, messages, _MALFORMED)
        path = text(or_zero(path))
        paths = tree.paths.below(np.full(len(messages), ROOT), path)
        (kv_of, kv), (compact_of, compact) = items_of(kv), items_of(compact)
        tree.spend(len(kv) + len(compact))

        # XR ends a round with a message that has only an end time. One with rows and no path is of another type.
        lacking = paths == ROOT
        lacking[np.setdiff1d(np.flatnonzero(~is_set(node)), np.r_[kv_of, compact_of])] = False
        group.refuse(messages[lacking], _MALFORMED)

        tops = tree.add_rows(Nodes.of_messages(messages, paths, times.from_numbers(stamp, "ms")))
        tree.add_named(tops._replace(path=np.full(len(messages), ROOT)), "node", tree.values.add(text(node)), Use.KEY)
        yield from add_kv_rows(tree, tops.take(kv_of), kv, path.take(kv_of))
        yield from add_compact_rows(
            tree, tops.take(compact_of), compact, path.take(compact_of), self.type_index, self.library.type_at
        )
