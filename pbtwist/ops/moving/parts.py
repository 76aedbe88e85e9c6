"""Cuts a table's rows into writes, in bounded memory, and never through a message.

Entries of a message that tie are told apart by their order in one bundle. Two writes may make two bundles, so a
message that was cut between them would get wrong rates.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.errors import SetupError
from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW
from pbtwist.runtime.datadir import Disk
from pbtwist.series import frames
from pbtwist.series.arrays import Ints, portions, runs, stable_order
from pbtwist.series.frames import Frame
from pbtwist.series.views import View
from pbtwist.stores.contract import Bundle

WRITE_ROWS, WRITE_BYTES = 1 << 19, 64 << 20
"""A write has at most about this much, unless it is one message."""

PACKED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)

_SAMPLE_EVERY = 101
"""It is a prime, so that it is seldom in step with the lengths of a block's series."""


class Part(NamedTuple):
    start: int  # No row of this part, or of any later one, has an earlier `T`.
    frame: Frame


def gathered(view: View, parts: Iterable[Part]) -> Iterator[Part]:
    """Join small parts, since a trickle leaves many, and each write has a fixed cost."""
    waiting, rows, size, most = list[Part](), 0, 0, _most_rows(view)
    for part in parts:
        own = frames.expanded_size(part.frame)
        if waiting and (rows + len(part.frame) > most or size + own > WRITE_BYTES):
            yield _joined(waiting)
            waiting, rows, size = [], 0, 0
        waiting.append(part)
        rows, size = rows + len(part.frame), size + own
    if waiting:
        yield _joined(waiting)


def whole_messages(view: View, bundle: Bundle, scratch: Path) -> Iterator[Part]:
    """Give a bundle's rows in order of arrival. If it is damaged, StoreAway is raised before any are given."""
    for found in _stretches(view, bundle, scratch):
        if not (found and len(frame := frames.joined(found).combine_chunks())):
            continue
        found.clear()
        arrived, high, low = (each.to_numpy() for each in frames.plain(frame, [ARRIVED, ID_HIGH, ID_LOW]))
        order = np.lexsort([low, high, arrived])
        bounds = runs(arrived[order], high[order], low[order] >> ROW_BITS)
        most = min(_most_rows(view), WRITE_BYTES * len(frame) // frames.expanded_size(frame))
        for own in portions(np.diff(bounds), most):
            yield Part(bundle.first, frame.take(order[bounds[own.start] : bounds[own.stop]]))


def _most_rows(view: View) -> int:
    return min(WRITE_ROWS, WRITE_BYTES // (8 * len(view.table.columns)))  # Every write has every column, if as nulls.


def _joined(parts: list[Part]) -> Part:
    return Part(parts[0].start, frames.joined([part.frame for part in parts]))


def _stretches(view: View, bundle: Bundle, scratch: Path) -> Iterator[list[Frame]]:
    """Give all the rows of one stretch of arrivals after another.

    A raw bundle fits in memory, as compaction needs it to. A block may not, and has its rows in order of series, so a
    large one is first dealt to a file for each stretch.
    """
    if not len(cuts := _cuts(view, bundle)):
        yield list(view.frames(bundle, view.table.columns))
        return
    paths = [scratch / f"{number}.stretch" for number in range(len(cuts) + 1)]
    for path in paths:
        path.write_bytes(b"")
    for frame in view.frames(bundle, view.table.columns):
        if (disk := Disk.of(scratch)).free < 2 * disk.floor:
            raise SetupError("the data folder's disk is too full for a move's scratch files; make room, and try again")
        stretch = cuts.searchsorted(_arrivals(frame), "right")
        order = stable_order(stretch)
        for rows in np.split(order, runs(stretch[order])[1:-1]):
            _append(paths[stretch[rows[0]]], frame.take(rows))
    for path in paths:
        yield list(_read(path))
        path.unlink()


def _cuts(view: View, bundle: Bundle) -> Ints:
    """Return the times of arrival at which a block's stretches begin. Each has somewhat less than a write."""
    if not bundle.header:
        return np.empty(0, np.int64)
    fields = list(map(frames.field, view.table.columns))
    width = max(block.width + block.tag_width(fields) for block in map(view.block, view.shards(bundle).values()))
    if bundle.rows <= (most := min(_most_rows(view), WRITE_BYTES // width)):
        return np.empty(0, np.int64)
    samples = [_arrivals(frame)[::_SAMPLE_EVERY].copy() for frame in view.frames(bundle, [ARRIVED])]
    step = max(1, most * 9 // 10 // _SAMPLE_EVERY)
    return np.unique(np.sort(np.concatenate([np.empty(0, np.int64), *samples]))[step::step])


def _arrivals(frame: Frame) -> Ints:
    return frames.plain(frame, [ARRIVED])[0].to_numpy()


def _append(path: Path, frame: Frame) -> None:
    """Each frame is a stream of its own, as frames differ in their fields. Its dictionaries have only what it uses."""
    columns = [frames.compacted(each) if pa.types.is_dictionary(each.type) else each for each in frame.columns]
    frame = pa.table(columns, frame.column_names)
    with path.open("ab") as file, pa.ipc.new_stream(file, frame.schema, options=PACKED) as stream:
        stream.write_table(frame)


def _read(path: Path) -> Iterator[Frame]:
    with pa.OSFile(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()
