"""Writes Struct, ListValue and Value messages as JSON text, with sorted keys and no spaces.

All the messages are read together, one depth of nesting at a time, into dicts and lists that msgspec then writes.
"""

import json
from collections.abc import Iterator
from functools import cache
from itertools import islice, repeat

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import struct_pb2
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from pbtwist.decoding.reader import Slot, as_list, reader_for
from pbtwist.decoding.values import is_set, or_zero, text
from pbtwist.wire.protofiles import build_pool, message_class

Objects = npt.NDArray[np.object_]

JSON_TYPES = _STRUCT, _VALUE, _LIST = "google.protobuf.Struct", "google.protobuf.Value", "google.protobuf.ListValue"

_ITEMS = (Slot(1, F.TYPE_MESSAGE, repeated=True),)  # A Struct has its entries there, and a ListValue its values.
_KINDS = tuple(map(Slot.of, struct_pb2.Value.DESCRIPTOR.fields))
_ENTRY = (Slot(1, F.TYPE_BYTES), Slot(2, F.TYPE_BYTES, inner=_KINDS))
_NONE = pa.array([], pa.binary())
_write_lines = msgspec.json.Encoder(order="sorted").encode_lines


def to_json(type_name: str, messages: pa.Array, malformed: list[int]) -> pa.Array:
    """Keep nulls, and add to `malformed` the place of each message that doesn't parse, which becomes null too."""
    wanted = is_set(messages)
    bad = np.flatnonzero(wanted)[list(_malformed(type_name, messages.drop_null()))]
    malformed += bad.tolist()
    wanted[bad] = False
    if not wanted.any():
        return pa.nulls(len(messages), pa.string())
    good = messages.filter(wanted)
    if type_name == _VALUE:
        plain = _values(reader_for(_KINDS).read(good).columns)
    else:
        plain = np.concatenate(_containers(good, _NONE) if type_name == _STRUCT else _containers(_NONE, good))
    lines = pc.split_pattern(pa.array([_write_lines(plain.tolist())], pa.string()), "\n").values
    return lines.take(pa.array(np.cumsum(wanted) - 1, mask=~wanted))


def depths(texts: pa.Array) -> npt.NDArray[np.int64]:
    """Say how deeply each JSON text is nested. None may be null.

    With all but its brackets taken out, {"a":[[1],"]"]} is {[[]]}, whose running sum is 1 2 3 2 1 0.
    """
    brackets = pc.replace_substring_regex(texts, r'(?:"(?:[^"\\]|\\.)*"|[^\[\]{}"])+', "")
    owners = np.repeat(np.arange(len(texts)), pc.binary_length(brackets).to_numpy())
    opens = np.isin(np.frombuffer(brackets.buffers()[2], np.uint8, len(owners)), list(b"[{"))
    np.maximum.at(found := np.zeros(len(texts), np.int64), owners, np.cumsum(2 * opens - 1))
    return found


@cache
def _lenient_types() -> DescriptorPool:
    """Return struct.proto with bytes for its strings and a list for its map, so that bad UTF-8 parses.

    Each type also gets another that is a list of it, such as ManyStruct.
    """
    file = FileDescriptorProto.FromString(struct_pb2.DESCRIPTOR.serialized_pb)
    struct, value, _ = file.message_type
    entry = struct.nested_type[0]
    entry.ClearField("options")
    for field in (*entry.field, *value.field):
        if field.type == field.TYPE_STRING:
            field.type = field.TYPE_BYTES
    for name in JSON_TYPES:
        many = file.message_type.add(name=f"Many{name.rpartition('.')[2]}")
        many.field.add(name="all", number=1, label="LABEL_REPEATED", type_name=f".{name}")
    return build_pool([file])


def _malformed(type_name: str, messages: pa.Array) -> Iterator[int]:
    """Yield the places of the messages that have a fault at any depth, or are nested more deeply than upb allows."""
    one, many = (message_class(_lenient_types(), name) for name in (type_name, type_name.replace("buf.", "buf.Many")))
    try:
        many.FromString(as_list(messages)[0])
    except DecodeError:
        for place, data in enumerate(messages.to_pylist()):
            try:
                one.FromString(data)
            except DecodeError:
                yield place


def _containers(structs: pa.Array, lists: pa.Array) -> tuple[Objects, Objects]:
    """Return a dict for each Struct, and a list for each ListValue.

    Their members are converted in one call, or the calls could double at each depth. Each container then takes as many
    from the front as it has. Of two entries with one key, a dict keeps the last, as protobuf does.
    """
    (items,) = reader_for(_ITEMS).read(pa.concat_arrays([structs, lists])).columns
    offsets, members = items.offsets.to_numpy(), items.values
    lengths, entries = np.diff(offsets).tolist(), offsets[len(structs)]
    keys: list[str] = []
    values = [reader_for(_KINDS).read(members[entries:]).columns] if entries < len(members) else []
    if entries:
        names, own = reader_for(_ENTRY).read(members[:entries]).columns
        distinct = or_zero(names).dictionary_encode()
        keys = _strings(distinct.dictionary)[distinct.indices.to_numpy()].tolist()
        values.insert(0, own.flatten())
    plain = _values(list(map(pa.concat_arrays, zip(*values, strict=True)))).tolist() if values else []
    pairs, rest = zip(keys, plain, strict=False), iter(plain[entries:])
    return (
        np.fromiter(map(dict, map(islice, repeat(pairs), lengths[: len(structs)])), object),
        np.fromiter(map(list, map(islice, repeat(rest), lengths[len(structs) :])), object),
    )


def _values(kinds: list[pa.Array]) -> Objects:
    """Convert Values, from a column for each member of their oneof."""
    _, numbers, strings, truths, structs, lists = kinds
    plain = np.full(len(numbers), None)
    for column, convert in ((numbers, _numbers), (strings, _strings), (truths, _truths)):
        if column.null_count < len(column):
            plain[is_set(column)] = convert(column.drop_null())
    if min(structs.null_count, lists.null_count) < len(plain):
        plain[is_set(structs)], plain[is_set(lists)] = _containers(structs.drop_null(), lists.drop_null())
    return plain


def _strings(values: pa.Array) -> Objects:
    return text(values).to_numpy(zero_copy_only=False)


def _truths(values: pa.Array) -> Objects:
    return values.to_numpy(zero_copy_only=False).astype(object)


def _numbers(values: pa.Array) -> Objects:
    """A whole number loses its point, and one that JSON lacks becomes text, such as "NaN".

    A number with an exponent is stored as Python spells it, which is 1e-05 where msgspec would write 0.00001.
    """
    numbers = values.to_numpy()
    plain, sizes, finite = numbers.astype(object), np.abs(numbers), np.isfinite(numbers)
    with np.errstate(invalid="ignore"):  # Rounding a signalling NaN would print a warning.
        whole = (numbers == np.rint(numbers)) & (sizes < 2**53)
    plain[whole] = numbers[whole].astype(np.int64)
    has_exponent = finite & ~whole & ((sizes < 1e-4) | (sizes >= 1e16))
    plain[has_exponent] = np.fromiter(map(msgspec.Raw, map(repr, plain[has_exponent])), object)
    distinct, which = np.unique(numbers[~finite], return_inverse=True)
    plain[~finite] = np.array([json.dumps(each) for each in distinct.tolist()], object)[which]
    return plain
