"""Writes protobuf's wire format a column at a time. Each function returns a binary array with an item for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import byte_offsets
from pbtwist.wire.framing import PREFIXES

Numbers = npt.NDArray[Any]

_VARINT, _FIXED64, _DELIMITED = 0, 1, 2


def join(*parts: pa.Array | bytes) -> pa.Array:
    return pc.binary_join_element_wise(*parts, b"")


def scalar(field: int, values: Numbers) -> pa.Array:
    """Write doubles, or else unsigned integers. Zeros are left out, as in proto3."""
    values = values.ravel()
    if values.dtype != np.float64:
        return _varints(_key(field, _VARINT), values, values != 0)
    key = np.frombuffer(_key(field, _FIXED64), np.uint8)
    cells = np.hstack([np.tile(key, (len(values), 1)), values.view(np.uint8).reshape(-1, 8)])
    return _cut(cells, (values != 0) * cells.shape[1])


def delimited(field: int, items: pa.Array) -> pa.Array:
    """Write each item as a string or a sub-message."""
    return join(_varints(_key(field, _DELIMITED), np.diff(byte_offsets(items)), True), items)


def choice(field: int, texts: Sequence[str], which: Numbers) -> pa.Array:
    """Write strings, given the place of each one in `texts`."""
    return delimited(field, pa.array(texts, pa.binary())).take(which.ravel())


def repeated(field: int, items: pa.Array, each: int) -> pa.Array:
    """Write every `each` items as one repeated field. They lie end to end already, so only the offsets change."""
    entries = delimited(field, items)
    return _binary(byte_offsets(entries)[::each], entries.buffers()[2])


def len32(messages: pa.Array) -> pa.Array:
    """Put each message after its length, as the collector's TCP port takes it."""
    lengths = np.diff(byte_offsets(messages)).astype(">u4")
    return join(_binary(np.arange(len(messages) + 1) * 4, pa.py_buffer(lengths.view(np.uint8))), messages)


def _key(field: int, wire_type: int) -> bytes:
    return PREFIXES["varint"].write(field << 3 | wire_type)


def _varints(key: bytes, values: Numbers, present: Numbers | bool) -> pa.Array:
    """Each row of a grid gets the key and then seven bits a byte, and is cut after its last byte that is needed.

    With the key 08, the values 5 and 300 give the rows [08 05 00] and [08 AC 02], whose lengths are 2 and 3.
    """
    rest = values.astype(np.uint64)
    cells = np.empty((len(rest), len(key) + int(rest.max()).bit_length() // 7 + 1), np.uint8)
    cells[:, : len(key)] = np.frombuffer(key, np.uint8)
    lengths = np.full(len(rest), len(key) + 1, np.uint8)
    for place in range(len(key), cells.shape[1]):
        low = rest.astype(np.uint8)
        rest >>= np.uint64(7)
        more = (rest != 0).view(np.uint8)
        cells[:, place] = low | more * np.uint8(0x80)
        lengths += more
    return _cut(cells, lengths * present)


def _cut(cells: Numbers, lengths: Numbers) -> pa.Array:
    """Keep that many bytes of each row of a grid, by reading it as items and gaps in turn, and taking the items."""
    starts = np.arange(len(cells), dtype=np.int32) * cells.shape[1]
    offsets = np.stack([starts, starts + lengths], 1).ravel()
    return _binary(offsets, pa.py_buffer(cells)).take(np.arange(0, len(offsets), 2))


def _binary(offsets: Numbers, data: pa.Buffer) -> pa.Array:
    starts = pa.py_buffer(np.ascontiguousarray(offsets, np.int32))
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, starts, data])
