"""Reads one level of many messages into columns.

upb, the parser inside protobuf, checks all the messages in one call. ptars, which can't be trusted with input that has
not been checked, then turns them into Arrow arrays. It can't settle repeated map keys, or oneofs with two members, so
where there are such, upb first writes the messages afresh. Both work through generated types in which strings and
sub-messages are bytes and enums are numbers, so neither descends nor checks UTF-8.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from ptars import HandlerPool

from pbtwist.core.errors import Refusal
from pbtwist.core.rows import byte_offsets
from pbtwist.wire.protofiles import build_pool, message_class

Offsets = npt.NDArray[np.int32]

_OPAQUE = {F.TYPE_STRING: F.TYPE_BYTES, F.TYPE_MESSAGE: F.TYPE_BYTES, F.TYPE_ENUM: F.TYPE_INT32}
_NOT_PACKED = (F.TYPE_STRING, F.TYPE_BYTES, F.TYPE_MESSAGE)
_WIDER = {F.TYPE_INT32: pa.int64(), F.TYPE_SINT32: pa.int64(), F.TYPE_ENUM: pa.int64(), F.TYPE_UINT32: pa.uint64()}


class Slot(NamedTuple):
    """A Slot is as much of a field as matters to the wire format."""

    number: int
    type: int
    repeated: bool = False
    packed: bool = False
    oneof: int | None = None
    map_of: tuple[int, int] | None = None  # A map has these types of key and value.
    inner: "tuple[Slot, ...]" = ()  # These fields of a single sub-message are read in the same pass, into a struct.

    @classmethod
    def of(cls, field: F) -> Self:
        oneof, kind = field.containing_oneof, field.message_type
        entry = kind if field.is_repeated and kind and kind.GetOptions().map_entry else None
        if entry and sorted(entry.fields_by_number) != [1, 2]:
            raise Refusal("bad_schema", f"{entry.full_name} is a map's entry, and must have just the fields 1 and 2")
        return cls(
            field.number,
            field.type,
            field.is_repeated,
            field.is_packed,
            oneof.index if oneof and len(oneof.fields) > 1 else None,
            (entry.fields_by_number[1].type, entry.fields_by_number[2].type) if entry else None,
        )

    @property
    def is_simple(self) -> bool:
        """This is true if upb checks the field as well by passing over it, which is quicker, as by reading it."""
        has_parts = self.merges or self.map_of or self.inner or (self.repeated and self.type not in _NOT_PACKED)
        return not has_parts and self.oneof is None

    @property
    def merges(self) -> bool:
        """This is true if the field can hold a group, or a sub-message that arrives in pieces."""
        if self.map_of:
            return self.map_of[1] == F.TYPE_MESSAGE
        return self.type == F.TYPE_GROUP or (self.type == F.TYPE_MESSAGE and not self.repeated)


class Reading(NamedTuple):
    columns: list[pa.Array]
    """Each slot has one, null where unset. Strings and sub-messages are binary, and a map is a list of entries."""

    malformed: list[int]
    """These are the places of the messages that don't parse. They read as empty."""


class Reader:
    def __init__(self, slots: tuple[Slot, ...]) -> None:
        self._slots = slots
        every = [*slots, *(inner for slot in slots for inner in slot.inner)]
        self._has_map, self._merges = any(slot.map_of for slot in every), any(slot.merges for slot in every)
        self._is_beyond_ptars = self._has_map or any(slot.type == F.TYPE_GROUP for slot in every)
        file = FileDescriptorProto(name="level.proto", package="level")
        file.message_type.add(name="Unread")
        _declare(file, "Checked", [slot for slot in slots if not slot.is_simple], merging=True)
        _declare(file, "Plain", [slot for slot in slots if slot.type != F.TYPE_GROUP], merging=False)
        for name in ("Checked", "Plain"):
            file.message_type.add(name=f"{name}List").field.add(
                name="items", number=1, label="LABEL_REPEATED", type_name=f".level.{name}"
            )
        pool = build_pool([file])
        self._checked, self._plain = message_class(pool, "level.CheckedList"), message_class(pool, "level.PlainList")
        self._one = message_class(pool, "level.Plain")
        self._to_arrow = _ptars(_shadows(slots))

    def read(self, messages: pa.Array) -> Reading:
        """`messages` is a binary array without nulls."""
        wire, offsets = as_list(messages)
        try:
            return Reading(self._read(messages, wire), [])
        except DecodeError:
            malformed = self._malformed(wire, offsets)
        messages = pc.if_else(np.isin(np.arange(len(messages)), malformed), b"", messages)
        return Reading(self._read(messages, as_list(messages)[0]), malformed)

    def unknown_fields(self, messages: pa.Array) -> Counter[int]:
        """Count the numbers of the messages' unknown fields. This takes Python for each, so give it only a few."""
        offsets = byte_offsets(messages)
        merged = self._one.FromString(messages.buffers()[2][offsets[0] : offsets[-1]].to_pybytes())
        groups = {slot.number for slot in self._slots if slot.type == F.TYPE_GROUP}
        return Counter(each.field_number for each in UnknownFieldSet(merged) if each.field_number not in groups)  # type: ignore[attr-defined]

    def _read(self, messages: pa.Array, wire: memoryview) -> list[pa.Array]:
        merged: Any = self._checked.FromString(wire) if self._merges or not self._has_map else None
        if not self._is_beyond_ptars and not _contested(self._slots, columns := self._columns(messages)):
            return columns
        parsed = merged
        if self._has_map:  # upb turns a faulty entry into an unknown field, which ptars would take for an entry.
            parsed = self._plain.FromString(wire if merged is None else merged.SerializeToString())
            parsed.DiscardUnknownFields()  # In `merged`, this would empty the sub-messages too.
        clean = pa.array([parsed.SerializeToString(deterministic=True)])
        del parsed
        return self._columns(_from_list(clean)["f1"].values, merged)

    def _columns(self, messages: pa.Array, merged: Any = None) -> list[pa.Array]:
        flat = self._to_arrow(messages)
        return [
            _group(merged, slot) if slot.type == F.TYPE_GROUP else _column(flat.column(f"f{slot.number}"), slot)
            for slot in self._slots
        ]

    def _malformed(self, wire: memoryview, offsets: Offsets) -> list[int]:
        """Return the places of the messages that don't parse.

        A failing range is cut in sixteen, so one bad message costs few parses, and all bad ones about one each.
        """
        parse, count, size, failing = self._checked.FromString, len(offsets) - 1, 16, [0]
        while size < count:
            size *= 16
        while size := size // 16:
            firsts = np.add.outer(failing, np.arange(16) * size).ravel()
            firsts, failing = firsts[firsts < count], []
            starts, ends = offsets[firsts].tolist(), offsets.take(firsts + size, mode="clip").tolist()
            for first, start, end in zip(firsts.tolist(), starts, ends, strict=True):
                try:
                    parse(wire[start:end])
                except DecodeError:
                    failing.append(first)
            if not failing:
                break
        return failing


@lru_cache(maxsize=512)
def reader_for(slots: tuple[Slot, ...]) -> Reader:
    """Return a cached reader. Types with the same slots share one, whatever their names."""
    return Reader(slots)


@lru_cache(maxsize=64)
def reader_of_fields(*fields: F) -> Reader:
    """Return a cached reader for fields of pbtwist's own types. The cache would keep a sender's pool alive."""
    return reader_for(tuple(map(Slot.of, fields)))


def _shadows(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    """Return the slots as ptars is to see them. A single sub-message is the list of the pieces in which it came."""
    return tuple(
        Slot(slot.number, kind, slot.repeated or slot.merges, inner=_shadows(slot.inner))
        for slot in slots
        if (kind := _OPAQUE.get(slot.type, slot.type)) != F.TYPE_GROUP
    )


def _ptars(slots: tuple[Slot, ...]) -> Callable[[pa.Array], pa.RecordBatch]:
    """Arrow has no struct without fields, so a type with none gets one that is never sent."""
    file = FileDescriptorProto(name="shadow.proto", package="level")
    _declare(file, "Shadow", list(slots) or [Slot(1, F.TYPE_BOOL)], merging=False)
    shadow = build_pool([file]).FindMessageTypeByName("level.Shadow")
    return HandlerPool([shadow.file]).get_for_message(shadow).array_to_record_batch


def _column(values: pa.Array, slot: Slot) -> pa.Array:
    """Return what ptars has read of a slot, with integers of 64 bits, and each sub-message in one piece.

    Pieces merge by being joined, and they lie end to end already. If three messages have the pieces [ab, c], [] and
    [d], the pieces start at [0, 2, 3] in "abcd". Each message's first is at [0, 2, 2], so they start at [0, 3, 3].
    """
    if slot.inner:
        names = [f"f{each.number}" for each in slot.inner]  # ptars has them in order of their numbers.
        columns = list(map(_column, map(values.field, names), slot.inner))
        return pa.StructArray.from_arrays(columns, names, mask=values.is_null())
    if slot.merges and not slot.repeated:
        firsts = values.offsets.to_numpy()
        present, starts = pa.array(firsts[1:] > firsts[:-1]), byte_offsets(values.values)[firsts]
        buffers = [present.buffers()[1], pa.py_buffer(starts), values.values.buffers()[2]]
        return pa.Array.from_buffers(pa.binary(), len(values), buffers)
    if wider := _WIDER.get(slot.type):
        return values.cast(pa.list_(wider) if slot.repeated else wider)
    return values


def _contested(slots: tuple[Slot, ...], columns: list[pa.Array]) -> bool:
    """Say whether some message has two members of a oneof. Only upb knows which of them came last."""
    members = defaultdict(list)
    for slot, values in zip(slots, columns, strict=True):
        if slot.inner and _contested(slot.inner, values.flatten()):
            return True
        if slot.oneof is not None and values.null_count < len(values):
            members[slot.oneof].append(values.is_valid())
    return any(reduce(pc.or_, own).true_count < sum(each.true_count for each in own) for own in members.values())


def _declare(file: FileDescriptorProto, name: str, slots: list[Slot], merging: bool) -> None:
    """Add a type with these fields."""
    message = file.message_type.add(name=name)
    oneofs = sorted({slot.oneof for slot in slots if slot.oneof is not None})
    for oneof in oneofs:
        message.oneof_decl.add(name=f"oneof{oneof}")
    for slot in slots:
        field = _add_field(message, f"f{slot.number}", slot.number, slot.type, slot.repeated, merging)
        if slot.packed:
            field.options.packed = True
        if slot.oneof is not None:
            field.oneof_index = oneofs.index(slot.oneof)
        if slot.inner:
            _declare(file, f"{name}Field{slot.number}", list(slot.inner), merging)
            field.type, field.type_name = field.TYPE_MESSAGE, f".level.{name}Field{slot.number}"
        if slot.map_of:
            key, value = slot.map_of
            entry = message.nested_type.add(name=f"F{slot.number}Entry", options={"map_entry": True})
            entry.field.add(name="key", number=1, label="LABEL_OPTIONAL", type=key)  # A key can't be bytes.
            _add_field(entry, "value", 2, value, False, merging)
            field.type, field.type_name = field.TYPE_MESSAGE, f".level.{name}.{entry.name}"


def _add_field(
    message: DescriptorProto, name: str, number: int, type: int, repeated: bool, merging: bool
) -> FieldDescriptorProto:
    field: Any = message.field.add(name=name, number=number, label="LABEL_REPEATED" if repeated else "LABEL_OPTIONAL")
    if merging and (type == F.TYPE_GROUP or (type == F.TYPE_MESSAGE and not repeated)):
        field.type, field.type_name = type, ".level.Unread"  # Its fields are all unknown, and pass through.
    else:
        field.type = _OPAQUE.get(type, type)
    return field


_from_list = _ptars((Slot(1, F.TYPE_BYTES, repeated=True),))
"""This undoes `as_list`."""


def _group(merged: Any, slot: Slot) -> pa.Array:
    """Take a group from upb, one message at a time. ptars drops groups, and they are rare."""
    name = f"f{slot.number}"
    if slot.repeated:
        lists = [[each.SerializeToString() for each in getattr(item, name)] for item in merged.items]
        return pa.array(lists, pa.list_(pa.binary()))
    single = [getattr(item, name).SerializeToString() if item.HasField(name) else None for item in merged.items]
    return pa.array(single, pa.binary())


def as_list(messages: pa.Array) -> tuple[memoryview, Offsets]:
    """Return the messages as repeated field 1 of one message, and where each starts in it.

    Each message gets the tag 0x0A and its length as a varint. A varint may be padded, so every length takes four bytes,
    and numpy can make them all at once: each byte gets seven bits, and all but the last get the bit 0x80. The length
    300, which is 2 * 128 + 44, becomes AC 82 80 00.
    """
    count = len(messages)
    n = np.diff(byte_offsets(messages)).view(np.uint32)
    prefixes = np.empty(count, [("tag", "u1"), ("length", "<u4")])
    prefixes["tag"] = 0x0A
    prefixes["length"] = n & 0x7F | n << 1 & 0x7F00 | n << 2 & 0x7F0000 | n << 3 & 0x7F000000 | 0x808080
    starts = np.arange(0, 5 * count + 1, 5, dtype=np.int32)
    heads = pa.Array.from_buffers(
        pa.binary(), count, [None, pa.py_buffer(starts), pa.py_buffer(prefixes.view(np.uint8))]
    )
    in_turn = np.empty(2 * count, np.int32)  # Taking them so is thrice as fast as Arrow's own join.
    in_turn[::2], in_turn[1::2] = np.arange(count), np.arange(count, 2 * count)
    joined = pc.take(pa.concat_arrays([heads, messages]), in_turn, boundscheck=False)
    offsets = byte_offsets(joined)[::2]
    return memoryview(joined.buffers()[2]).cast("B")[: offsets[-1]], offsets
