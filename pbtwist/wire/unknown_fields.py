"""Writes fields that no schema describes as Java's protobuf does. Python's leaves them as they were sent."""

import struct
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from pbtwist.wire.framing import write_varint

_VARINT, _FIXED64, _BYTES, _GROUP, _END_OF_GROUP, _FIXED32 = range(6)
_ORDER = (_VARINT, _FIXED32, _FIXED64, _BYTES, _GROUP)


def as_java_writes(fields: bytes) -> bytes:
    """Sort well-formed fields by number, then by wire type, and write every number in as few bytes as it needs."""
    return _written(UnknownFieldSet(Empty.FromString(fields)))


def _written(fields: Any) -> bytes:
    pieces = []
    for field in sorted(fields, key=lambda each: (each.field_number, _ORDER.index(each.wire_type))):
        number, kind, data = field.field_number, field.wire_type, field.data
        pieces.append(write_varint(number << 3 | kind))
        if kind == _VARINT:
            pieces.append(write_varint(data))
        elif kind == _BYTES:
            pieces += write_varint(len(data)), data
        elif kind == _GROUP:
            pieces += _written(data), write_varint(number << 3 | _END_OF_GROUP)
        else:
            pieces.append(struct.pack("<I" if kind == _FIXED32 else "<Q", data))
    return b"".join(pieces)
