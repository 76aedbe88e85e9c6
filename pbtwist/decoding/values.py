"""Converts the array that the reader gives for a field to its column's type, without losing anything."""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import struct_pb2
from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from pbtwist.core.rows import KINDS
from pbtwist.decoding.reader import Slot, reader_for
from pbtwist.wire.protofiles import build_pool, message_class

Convert = Callable[[pa.Array, list[int]], pa.Array]
"""Such a function keeps nulls, and adds to the list the place of each value that is malformed."""

TIMESTAMP = "google.protobuf.Timestamp"
JSON_TYPES = ("google.protobuf.Struct", "google.protobuf.Value", "google.protobuf.ListValue")

_KIND_OF = {
    **dict.fromkeys(
        (F.TYPE_INT32, F.TYPE_INT64, F.TYPE_SINT32, F.TYPE_SINT64, F.TYPE_SFIXED32, F.TYPE_SFIXED64), "int"
    ),
    **dict.fromkeys((F.TYPE_UINT32, F.TYPE_UINT64, F.TYPE_FIXED32, F.TYPE_FIXED64), "uint"),
    **dict.fromkeys((F.TYPE_FLOAT, F.TYPE_DOUBLE), "double"),
    F.TYPE_BOOL: "bool",
    F.TYPE_BYTES: "bytes",
    F.TYPE_STRING: "string",
}
_NARROW = (F.TYPE_INT32, F.TYPE_SINT32, F.TYPE_SFIXED32, F.TYPE_UINT32, F.TYPE_FIXED32)
_WRAPPERS = {
    f"google.protobuf.{name}Value": getattr(F, f"TYPE_{name.upper()}")
    for name in ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
}


class Conversion(NamedTuple):
    kind: str
    convert: Convert
    tag: bool = False
    narrow: bool = False  # It is one 32-bit integer.
    timestamp: bool = False  # It is one Timestamp.


def value_of(type: int, enum: EnumDescriptor | None = None, message_name: str | None = None) -> Conversion | None:
    """Return how one value of a field is converted, or None for a sub-message that makes rows of its own."""
    if enum is not None:
        names = {each.number: each.name for each in reversed(enum.values)}  # The first alias wins.
        return Conversion("string", partial(_enum_names, names), tag=True)
    if message_name is None:
        kind = _KIND_OF[type]
        if kind == "string":
            return Conversion(kind, lambda values, _: text(values), tag=True)
        return Conversion(kind, partial(_cast, KINDS[kind]), narrow=type in _NARROW)
    if message_name in _WRAPPERS and (inner := value_of(_WRAPPERS[message_name])):
        return inner._replace(convert=partial(_unwrap, _WRAPPERS[message_name], inner.convert))
    if message_name in JSON_TYPES:
        return Conversion("string", partial(_json, message_name))
    return {
        TIMESTAMP: Conversion("string", _timestamps, timestamp=True),
        "google.protobuf.Duration": Conversion("decimal", _durations),
    }.get(message_name)


def list_of(value: Conversion) -> Conversion:
    """Return the conversion for a repeated field.

    A bad item is traced to its list through the offsets: with the offsets [0, 2, 5], item 3 is in list 1.
    """

    def convert(lists: pa.Array, malformed: list[int]) -> pa.Array:
        bad: list[int] = []
        items = value.convert(lists.values, bad) if len(lists.values) else pa.array([], KINDS[value.kind])
        malformed += (np.searchsorted(lists.offsets.to_numpy(), bad, "right") - 1).tolist()
        return pa.ListArray.from_arrays(lists.offsets, items)

    return Conversion(f"{value.kind}[]", convert)


def is_set(values: pa.Array) -> npt.NDArray[np.bool_]:
    return values.is_valid().to_numpy(zero_copy_only=False)


def or_zero(values: pa.Array) -> pa.Array:
    if not values.null_count:
        return values
    return values.fill_null(b"" if values.type == pa.binary() else False if values.type == pa.bool_() else 0)


def text(values: pa.Array) -> pa.Array:
    """Decode the values as UTF-8. Bytes that are not valid become \\xNN."""
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([None if each is None else _decode(each) for each in values.to_pylist()], pa.string())


def _cast(type: pa.DataType, values: pa.Array, _: list[int]) -> pa.Array:
    return values if values.type == type else values.cast(type)


def _decode(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _enum_names(names: dict[int, str], numbers: pa.Array, _: list[int]) -> pa.Array:
    distinct = numbers.dictionary_encode()
    spelled = [names.get(number) or str(number) for number in distinct.dictionary.to_pylist()]
    return pa.array(spelled, pa.string()).take(distinct.indices)


def _fields(messages: pa.Array, malformed: list[int], *types: int) -> list[pa.Array]:
    """Read the first fields of a well-known type. They are zero where they, or the message, are unset."""
    reading = reader_for(tuple(Slot(number, type) for number, type in enumerate(types, 1))).read(or_zero(messages))
    malformed += reading.malformed
    return [or_zero(column) for column in reading.columns]


def _where_set(messages: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(messages.is_valid(), values, None) if messages.null_count else values


def _unwrap(type: int, convert: Convert, messages: pa.Array, malformed: list[int]) -> pa.Array:
    return _where_set(messages, convert(_fields(messages, malformed, type)[0], malformed))


def _timestamps(messages: pa.Array, malformed: list[int]) -> pa.Array:
    """Write Timestamps as RFC 3339 with nine digits, which is exact over the type's whole range, and sorts."""
    seconds, nanos = (column.to_numpy() for column in _fields(messages, malformed, F.TYPE_INT64, F.TYPE_INT32))
    carry, nanos = np.divmod(nanos, 10**9)
    distinct, which = np.unique(seconds + carry, return_inverse=True)
    whole = pa.array(distinct.astype("M8[s]").astype("S40"), pa.binary()).cast(pa.string()).take(which)
    digits = pc.ascii_lpad(pa.array(nanos).cast(pa.string()), 9, "0")
    return _where_set(messages, pc.binary_join_element_wise(whole, ".", digits, "Z", ""))


def _durations(messages: pa.Array, malformed: list[int]) -> pa.Array:
    """Return exact seconds. The nanoseconds are summed as a whole decimal, and `view` then moves its point.

    For example, 1 s and 5 ns are 1000000005, whose bytes read as 1.000000005 in a type with nine decimal places.
    """
    seconds, nanos = (c.cast(pa.decimal128(19)) for c in _fields(messages, malformed, F.TYPE_INT64, F.TYPE_INT32))
    return _where_set(messages, pc.add(pc.multiply(seconds, Decimal(10**9)), nanos).view(KINDS["decimal"]))


@cache
def _lenient_struct_types() -> DescriptorPool:
    """Return struct.proto with bytes for its strings and a list for its map, so that bad UTF-8 parses."""
    file = FileDescriptorProto.FromString(struct_pb2.DESCRIPTOR.serialized_pb)
    struct, value, _ = file.message_type
    entry = struct.nested_type[0]
    entry.ClearField("options")
    for field in (*entry.field, *value.field):
        if field.type == field.TYPE_STRING:
            field.type = field.TYPE_BYTES
    return build_pool([file])


def _json(type_name: str, messages: pa.Array, malformed: list[int]) -> pa.Array:
    parse = message_class(_lenient_struct_types(), type_name).FromString
    plain = dict(zip(JSON_TYPES, (_object, _any_value, _array), strict=True))[type_name]
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode
    texts: list[str | None] = []
    for place, data in enumerate(messages.to_pylist()):
        try:
            texts.append(None if data is None else encode(plain(parse(data))))
        except DecodeError:
            texts.append(None)
            malformed.append(place)
    return pa.array(texts, pa.string())


def _object(struct: Any) -> object:
    return {_decode(entry.key): _any_value(entry.value) for entry in struct.fields}


def _array(items: Any) -> object:
    return [_any_value(item) for item in items.values]


def _any_value(value: Any) -> object:
    match value.WhichOneof("kind"):
        case "number_value":
            number = value.number_value
            if not math.isfinite(number):
                return json.dumps(number)
            return int(number) if number.is_integer() and abs(number) < 2**53 else number
        case "string_value":
            return _decode(value.string_value)
        case "bool_value":
            return value.bool_value
        case "struct_value":
            return _object(value.struct_value)
        case "list_value":
            return _array(value.list_value)
    return None
