"""What the journal holds, and a batch's form on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import lz4.frame
import pyarrow as pa
import xxhash

FRAMES = pa.schema([("data", pa.binary()), ("sender", pa.dictionary(pa.int32(), pa.string())), ("arrived", pa.int64())])
"""A frame's bytes, its sender's IP address, and its arrival time in microseconds."""

STORE = "store"
"""The sink that turns frames into rows."""

_PLAIN = b"pbtwist\0"
_PLAIN_HEAD = len(_PLAIN) + 8
_SAMPLE = 64 << 10  # as far back as LZ4 looks


class Reject(NamedTuple):
    """A message that was set aside."""

    reason: str
    detail: str
    sender: str
    arrived: int
    kind: str
    data: bytes
    sink: str = ""  # the sink that a retry goes to; empty where no retry could help


@dataclass(frozen=True)
class Batch:
    kind: str  # how to read the frames: a format, then perhaps a colon and its argument, as in "bare:acme.Stats"
    frames: pa.RecordBatch
    run: int = 0  # `run` and `number` are set in batches that were read from the journal
    number: int = 0

    @classmethod
    def of(cls, kind: str, rejects: Sequence[Reject]) -> Self:
        return cls(kind, pa.record_batch([[getattr(each, name) for each in rejects] for name in FRAMES.names], FRAMES))

    def __len__(self) -> int:
        return len(self.frames)

    def reject(self, index: int, reason: str, detail: str, sink: str = "") -> Reject:
        data, sender, arrived = (column[index].as_py() for column in self.frames.columns)
        return Reject(reason, detail, sender, arrived, self.kind, data, sink)


class _Pieces(list[Any]):
    """A file for Arrow to write to, which keeps the buffers that it is given rather than copy them."""

    closed = False
    write = list.append


def pack(frames: pa.RecordBatch) -> list[Any]:
    """Buffers that make an Arrow IPC stream: in an LZ4 frame with checksums, or after a mark and a hash.

    The second form is for a large batch of which a sample won't halve: such bytes are also the slowest to compress.
    """
    pieces = _Pieces()
    with pa.ipc.new_stream(pieces, FRAMES) as writer:
        writer.write_batch(frames)
    data = memoryview(max(pieces, key=len))
    sample = data[len(data) // 2 :][:_SAMPLE]
    if len(sample) < _SAMPLE or len(lz4.frame.compress(sample)) < _SAMPLE // 2:
        return [lz4.frame.compress(b"".join(pieces), block_size=lz4.frame.BLOCKSIZE_MAX4MB, block_checksum=True)]
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return [_PLAIN + digest.digest(), *pieces]


def unpack(packed: bytes | memoryview) -> pa.RecordBatch:
    """Raises RuntimeError if the bytes are damaged."""
    if packed[: len(_PLAIN)] == _PLAIN:
        stream = pa.py_buffer(packed)[_PLAIN_HEAD:]
        if packed[:_PLAIN_HEAD] != _PLAIN + xxhash.xxh3_64_digest(stream):
            raise RuntimeError("the hash differs")
    else:
        stream = lz4.frame.decompress(packed)
    return pa.ipc.open_stream(stream).read_next_batch()
