"""Huawei's telemetry. Each row of a message holds a message of a type in `schemas`, which makes rows as any would."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal
from pbtwist.core.rows import Column
from pbtwist.decoding import times
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas, argument_of
from pbtwist.decoding.dialects.flatten import Flattener
from pbtwist.decoding.dialects.gnmi_paths import Addresses
from pbtwist.decoding.dialects.vendor import by_text, fields_of, json_refusal, own_times, refuse_json, where
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.library import Library
from pbtwist.decoding.trees.arrays import items_of
from pbtwist.decoding.trees.paths import ROOT, spell, spell_without_module
from pbtwist.decoding.trees.pivot import TreeReading
from pbtwist.decoding.trees.tree import Nodes, Tree, Use
from pbtwist.decoding.type_index import TypeIndex
from pbtwist.decoding.values import is_set, or_zero, text

_TELEMETRY = fields_of(
    "huawei.Telemetry",
    "node_id_str",
    "sensor_path",
    "proto_path",
    "msg_timestamp",
    "data_gpb",
    "data_str",
    "except_desc",
)
_TABLE = fields_of("huawei.TelemetryGPBTable", "row", "delete")
_ROW = fields_of("huawei.TelemetryRowGPB", "timestamp", "content")
_DELETE = fields_of("huawei.DataPath", "timestamp", "path")
_PATH = fields_of("huawei.Path", "node")
_MALFORMED = Refusal("malformed", "the message is not Huawei's Telemetry; check the listener's `format`")
_JSON = "give the device's subscription `encoding gpb`"


class Huawei(Dialect):
    def open(self, batch: Batch, schemas: Schemas) -> Opened:
        return Opened.alike(batch, _HuaweiMessages(schemas.library, schemas.library.type_index(argument_of(batch)[1])))


@dataclass(frozen=True)
class _HuaweiMessages(Dialect):
    library: Library
    type_index: TypeIndex

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        refuse_json(group, _JSON)
        messages = np.arange(len(group.data))
        node, sensor, named, stamp, table, json, trouble = group.read(_TELEMETRY, group.data, messages, _MALFORMED)
        group.refuse(where(pc.greater(pc.binary_length(json), 0)), json_refusal(_JSON))
        group.refuse(np.flatnonzero(~is_set(sensor) & ~is_set(named)), _MALFORMED)
        group.time[:] = times.from_numbers(stamp, "ms")
        rows, deletes = group.read(_TABLE, table, messages, _MALFORMED)
        counts = pc.add(pc.list_value_length(rows), pc.list_value_length(deletes)).to_numpy()
        group.expect(counts)
        troubled = np.flatnonzero(counts == 0)
        for said, which in by_text(text(or_zero(trouble)).take(troubled)):
            if said not in ("", "OK"):
                group.refuse(troubled[which], Refusal("device_error", f"the device reports: {said[:300]}"))

        nodes = text(or_zero(node))
        paths = pc.binary_join_element_wise(text(or_zero(named)), text(or_zero(sensor)), " ")
        for path, which in by_text(paths):
            yield
            if not len(which := which[group.alive[which] & (counts[which] > 0)]):
                continue
            proto_path, sensor_path = path.split(" ", 1)
            name = self.library.type_at(sensor_path) or proto_path or _likely_type(sensor_path)
            if not (found := self.type_index.find(name)):
                why = f"add Huawei's .proto file that defines {name[:200]}, for the device's release, to `schemas`"
                why += (
                    "" if proto_path else f". If {sensor_path[:200]} has another type, give that `path` under [types]"
                )
                group.refuse(which, Refusal("unknown_type", why))
                continue
            root = found.descriptor
            key = "@node" if "node" in root.fields_by_name else "node"
            place, data = items_of(rows.take(which))
            stamps, content = group.read(_ROW, data, owners := which[place], _MALFORMED)
            tags = {Column(f"{root.full_name}.{key}", "string", tag=True, series=True): nodes.take(owners)}
            if len(owners):
                flattener = Flattener(*found, self.library.settings(root.full_name), self.type_index)
                yield from flattener.flatten(group, or_zero(content), tags, owners, times.from_numbers(stamps, "ms"))
            reading = TreeReading(
                root.full_name, spell_without_module, (), _Deletes(deletes, nodes, key).grow, is_type=True
            )
            yield from reading.make_rows(group, which[pc.list_value_length(deletes).to_numpy()[which] > 0])


@dataclass(frozen=True)
class _Deletes:
    """A deleted path becomes a row of the table that the path leads to, with the path's keys."""

    deletes: pa.Array  # This and the next have an item for each message of the group.
    nodes: pa.Array
    key: str

    def grow(self, tree: Tree, messages: Indexes) -> Iterator[None]:
        place, data = items_of(self.deletes.take(messages))
        tree.spend(len(data))
        owners = messages[place]
        stamps, paths = tree.group.read(_DELETE, data, owners, _MALFORMED)
        # The first node is the module's container, which the root type stands for.
        elements = pc.list_slice(tree.group.read(_PATH, paths, owners, _MALFORMED)[0], 1)
        addresses = Addresses.of_elements(tree, elements, owners)
        rows = tree.add_rows(Nodes.of_messages(owners, addresses.path, own_times(stamps, np.zeros_like(owners))))
        column = tree.paths.number(f"{tree.paths.names[ROOT]}.{self.key}")
        tree.add_leaves(rows.row, np.full(len(owners), column), tree.values.add(self.nodes.take(owners)), Use.KEY)
        addresses.add_keys(rows.row, np.arange(len(owners)))
        tree.add_deletes(rows)
        yield


def _likely_type(sensor_path: str) -> str:
    """Older devices give only a path such as `huawei-debug:debug/cpu-infos`, whose type is huawei_debug.Debug."""
    module, _, rest = sensor_path.partition(":")
    words = rest.partition("/")[0].split("-")
    return f"{spell(module)}.{''.join(word[:1].upper() + word[1:] for word in words)}"
