"""A batch's form on disk."""

from typing import Any

import lz4.frame
import pyarrow as pa
import xxhash

_PLAIN = b"pbtwist\0"
_PLAIN_HEAD = len(_PLAIN) + 8
_SAMPLE = 64 << 10  # LZ4 looks no further back than this.


class _Pieces(list[Any]):
    """A file for Arrow to write to, which keeps the buffers that it is given rather than copy them."""

    closed = False
    write = list.append


def pack(frames: pa.RecordBatch) -> list[Any]:
    """Return the buffers of an Arrow IPC stream, which is in an LZ4 frame with checksums, or follows a mark and a hash.

    The second form is for a large batch of which a sample won't halve: such bytes are also the slowest to compress.
    """
    pieces = _Pieces()
    with pa.ipc.new_stream(pieces, frames.schema) as writer:
        writer.write_batch(frames)
    data = memoryview(max(pieces, key=len))
    sample = data[len(data) // 2 :][:_SAMPLE]
    if len(sample) < _SAMPLE or len(lz4.frame.compress(sample)) < _SAMPLE // 2:
        frame = lz4.frame.LZ4FrameCompressor(lz4.frame.BLOCKSIZE_MAX4MB, False, block_checksum=True, auto_flush=True)
        return [frame.begin(sum(map(len, pieces))), *map(frame.compress, pieces), frame.flush()]
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return [_PLAIN + digest.digest(), *pieces]


def unpack(packed: bytes | memoryview) -> pa.RecordBatch:
    """Undo `pack`, or raise RuntimeError if the bytes are damaged."""
    if packed[: len(_PLAIN)] == _PLAIN:
        stream = pa.py_buffer(packed)[_PLAIN_HEAD:]
        if packed[:_PLAIN_HEAD] != _PLAIN + xxhash.xxh3_64_digest(stream):
            raise RuntimeError("the hash differs")
    else:
        try:  # Unlike the lz4 package, Arrow does not copy the result.
            stream = pa.decompress(packed, lz4.frame.get_frame_info(packed)["content_size"], "lz4")
        except OSError as error:
            raise RuntimeError(error) from None
    return pa.ipc.open_stream(stream).read_next_batch()
