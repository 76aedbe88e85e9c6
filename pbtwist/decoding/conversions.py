"""Converts the array that the reader gives for a field to its column's type, without losing anything."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.descriptor import FieldDescriptor as F

from pbtwist.core.rows import KINDS
from pbtwist.decoding.reader import Slot, reader_for
from pbtwist.decoding.structs import JSON_TYPES, to_json
from pbtwist.decoding.values import or_zero, text

Convert = Callable[[pa.Array, list[int]], pa.Array]
"""Such a function keeps nulls, and adds to the list the place of each value that is malformed."""

TIMESTAMP = "google.protobuf.Timestamp"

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
        return Conversion("string", partial(to_json, message_name))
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


def _cast(type: pa.DataType, values: pa.Array, _: list[int]) -> pa.Array:
    return values if values.type == type else values.cast(type)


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
