"""The header that Confluent's serialiser puts before a message.

It is a zero, the schema's id in the registry in four bytes, and the type's path in its file: a count, and so many
numbers, all as zigzag varints. The path [1, 0] is the first type inside the file's second. The count 0 stands for [0].
"""

import re
from contextlib import suppress
from typing import Self

import msgspec
from google.protobuf.descriptor import Descriptor

_VARINT = r"[\x80-\xff]{0,4}[\x00-\x7f]"
_DEEPEST = 16

PATTERN = r"(?s)^\x00.{4}(?:" + "|".join(rf"\x{2 * n:02x}(?:{_VARINT}){{{n}}}" for n in range(_DEEPEST + 1)) + ")"
LONGEST = 6 + 5 * _DEEPEST


class ConfluentHeader(msgspec.Struct, frozen=True):
    """It is the frame's metadata in the journal, and goes with the frame if that is published again."""

    schema_id: int
    type_path: tuple[int, ...]

    @classmethod
    def parse(cls, header: bytes) -> Self:
        """The bytes must be a match of PATTERN."""
        varints = re.findall(_VARINT.encode(), header[6:])
        zigzags = (sum((byte & 0x7F) << 7 * place for place, byte in enumerate(each)) for each in varints)
        return cls(int.from_bytes(header[1:5]), tuple(each >> 1 ^ -(each & 1) for each in zigzags) or (0,))

    def to_metadata(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def from_metadata(cls, metadata: bytes) -> Self | None:
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            return msgspec.json.decode(metadata, type=cls)
        return None


def type_path(descriptor: Descriptor) -> tuple[int, ...]:
    if parent := descriptor.containing_type:
        return *type_path(parent), [each.name for each in parent.nested_types].index(descriptor.name)
    return (list(descriptor.file.message_types_by_name).index(descriptor.name),)
