"""Writes a block and its summaries, a slab of whole series at a time. `blocks` defines the format."""

import io
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from pbtwist.core.rows import ARRIVED, SYSTEM_COLUMNS
from pbtwist.series.arrays import (
    HOUR,
    Ints,
    Mask,
    Numbers,
    among,
    count_in,
    mix,
    numbered,
    offsets,
    owners,
    ranges,
    runs,
)
from pbtwist.series.blocks import EXTENT_FIELDS, BlockLayout, BlockSection, Header
from pbtwist.series.frames import NUMBER_KINDS, Counted, Frame, T, column_of, compacted, field, joined, numbers, whole
from pbtwist.series.identity import TIES
from pbtwist.series.linking import Scale, find_links
from pbtwist.series.ordered import Directory, Spans
from pbtwist.series.packing import PACKED_KINDS, pack
from pbtwist.series.thinning import Grid, Thinner, is_calm, present, skips
from pbtwist.series.totals import TOTALLED_KINDS, totals_of
from pbtwist.stores.contract import NewBlock

PAGE_ROWS = 1 << 16
_PAGE_BYTES = 8 << 20
_SHORTER = 4
"""Pages of times are this many times shorter. Series share them, so they are few, and most queries need only one."""
_BUFFERED_BYTES = 24 << 20
"""Summaries wait for a full page, unless all of them together take more than this."""

_SYSTEM = {*map(field, SYSTEM_COLUMNS)}
_HOURS = Grid(width=HOUR)
_LARGEST_DOUBLE = 1e290
_WORTHWHILE = 4
"""A summary must be this many times shorter than its rows."""
_SUMMARISED_ROWS = 8192
"""A smaller block is as quick to read whole."""
_FEW_HOURS = 3
"""Where no series has more, the summary of hours is nearly as short as that of the ends, and serves as both."""


class BlockWriter:
    """Rows have `fields`, the first of which is their time. The block's series have so many `rows` and `hours`."""

    def __init__(self, path: Path, fields: Sequence[str], rows: Ints, hours: Ints) -> None:
        self._path, self._fields = path, list(fields)
        self._summarise = rows.sum() >= max(_SUMMARISED_ROWS, 8 * hours.sum())
        self._is_short = hours.max() <= _FEW_HOURS
        self._parquet: pq.ParquetWriter | None = None
        self._rest = path.with_suffix(".sections").open("w+b")
        self._sections: dict[str, list[BlockSection]] = defaultdict(list)
        self._waiting: dict[str, list[Frame]] = defaultdict(list)
        self._directory: list[Frame] = []
        self._lines: dict[str, bytearray] = defaultdict(bytearray)
        self._counters: dict[str, list[str]] = defaultdict(list)
        for name in fields:
            if name not in (*_SYSTEM, field(TIES)) and column_of(name).kind in NUMBER_KINDS:
                self._counters[column_of(name).name].append(name)
        self._untotalled: set[str] = set()
        self._rows = self._times = self._bytes = self._longest = 0
        self._arrivals: list[int] = []
        self._on_the_hour = False

    def close(self) -> None:
        self._rest.close()
        if self._parquet:
            self._parquet.close()

    def add(self, rows: Frame, directory: Directory) -> None:
        times, bounds = whole(rows[T]).to_numpy(), directory.bounds
        self._write_rows(rows, bounds)
        self._rows, self._bytes = self._rows + len(rows), self._bytes + rows.nbytes
        self._longest = max(self._longest, int(np.diff(bounds[runs(directory.keys.key)]).max()))
        self._arrivals += pc.min_max(rows[field(ARRIVED)]).as_py().values()

        hour = times // HOUR
        self._on_the_hour |= bool((hour * HOUR == times).any())
        hours = runs(owners(bounds), hour)
        if self._summarise:
            self._add("hours", T=times[hours[:-1]], count=np.diff(hours))
        extents = (
            directory.counts,
            directory.first,
            directory.last - directory.first,
            np.diff(hours.searchsorted(bounds)),
            self._add_times(times, directory),
        )
        tags = directory.tags
        self._directory.append(
            pa.table([*map(compacted, tags.columns), *extents], [*tags.column_names, *EXTENT_FIELDS])
        )
        thinner = Thinner(times, bounds, directory.keys, _HOURS)
        for fields in self._counters.values():
            self._add_counter(Counted(fields), rows, directory, thinner, hours)
        if sum(each.get_total_buffer_size() for frames in self._waiting.values() for each in frames) > _BUFFERED_BYTES:
            self._flush(*self._waiting)

    def finish(self, variant: str) -> NewBlock | None:
        """Return the block, unless it has no rows."""
        if not self._parquet:
            return None
        self._parquet.close()
        self._flush(*self._waiting)
        for section, lines in self._lines.items():
            self._put(section, lines)
        directory = joined(self._directory).unify_dictionaries().combine_chunks()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(stream := pa.BufferOutputStream(), directory.schema, options=options) as writer:
            writer.write_table(directory)
        self._put("directory", stream.getvalue())

        with self._path.open("r+b") as file:
            end = file.seek(-8, io.SEEK_END) + 8
            start = file.seek(end - 8 - int.from_bytes(file.read(4), "little"))  # Parquet ends with its footer's size.
            footer = BlockSection(start, end - start, xxhash.xxh3_64_intdigest(file.read()), 0)
            sections = {
                name: [each._replace(offset=end + each.offset) for each in own]
                for name, own in self._sections.items()
                if name.removeprefix("totals ") not in self._untotalled
            }
            for name in self._fields if self._is_short else ():
                sections[f"ends {name}"] = sections.get(f"hourly {name}", [])
            layout = msgspec.msgpack.encode(BlockLayout(self._fields, sections | {"footer": [footer]}))
            self._rest.seek(0)
            shutil.copyfileobj(self._rest, file)
            last = BlockSection(file.tell(), file.write(layout), xxhash.xxh3_64_intdigest(layout), 0)

        first, length = (directory[name].to_numpy() for name in ("first", "length"))
        arrivals, width = (min(self._arrivals), max(self._arrivals)), self._bytes // self._rows
        size = last.offset + last.size
        header = Header(variant, last, size, len(first), self._longest, width, arrivals, self._on_the_hour)
        times = int(first.min()), int((first + length).max())
        return NewBlock(self._path, variant, msgspec.msgpack.encode(header), self._rows, times, arrivals)

    def _write_rows(self, rows: Frame, bounds: Ints) -> None:
        arrays, encodings = {}, {}
        for place, (name, values) in enumerate(zip(self._fields[1:], rows.columns[1:], strict=True), 1):
            if name in _SYSTEM:  # The compressor then finds that neighbouring series have nearly the same.
                encodings[str(place)] = "BYTE_STREAM_SPLIT"
            elif column_of(name).kind in PACKED_KINDS:
                encodings[str(place)] = "DELTA_BINARY_PACKED"
                values, recipes = pack(whole(values), bounds)
                self._add_lines(f"recipes {name}", recipes)
            arrays[str(place)] = values
        named = pa.table(arrays)
        self._parquet = self._parquet or _parquet_writer(self._path, named.schema, encodings, write_page_checksum=True)
        pages = max(round(len(rows) / PAGE_ROWS), -(-rows.nbytes // _PAGE_BYTES), 1)
        self._parquet.write_table(named, -(-len(rows) // pages))

    def _add_times(self, times: Ints, directory: Directory) -> Ints:
        """Store the times of each entry, unless an earlier one has the same. Return where each entry's are."""
        starts, counts = directory.bounds[:-1], directory.counts
        alike, firsts = numbered(mix(np.add.reduceat(times, starts).view(np.uint64)) + counts.view(np.uint64))
        model = firsts[alike]
        same = times.take(ranges(starts[model], counts), mode="clip") == times
        model = np.where(
            (count_in(~same, directory.bounds) == 0) & (counts[model] == counts), model, np.arange(len(model))
        )
        stored = counts * (model == np.arange(len(model)))
        self._add("times", T=times[ranges(starts, stored)])
        places, self._times = self._times + offsets(stored)[model], self._times + int(stored.sum())
        return places

    def _add_counter(self, counter: Counted, rows: Frame, directory: Directory, thinner: Thinner, hours: Ints) -> None:
        fields, (values, usable) = counter.fields, numbers(rows, counter)
        times, bounds = present(whole(rows[T]).to_numpy(), directory.bounds, usable)
        hourly = ends = calm = np.zeros(len(bounds) - 1, np.int64)
        thinner = thinner if usable is None else Thinner(times, bounds, directory.keys, _HOURS)
        linked = _linked(times, values, bounds, directory, thinner.doubtful(values), counter.unit)
        if len(fields) == 1:
            calm = is_calm(values, bounds) & (np.diff(bounds) == directory.counts) & ~thinner.flapping
        if self._summarise and len(fields) == 1:
            kept, hourly = thinner.thin(values, linked)
            gaps = skips(kept)
            if len(kept) * _WORTHWHILE > len(times):  # It is a gauge, or wraps too often.
                short = np.repeat(worthwhile := hourly * _WORTHWHILE <= np.diff(bounds), hourly)
                kept, gaps, hourly = kept[short], gaps[short], hourly * worthwhile
            thinned = whole(rows[fields[0]]).take(kept if usable is None else np.flatnonzero(usable)[kept])
            self._add(f"hourly {fields[0]}", T=times[kept], value=thinned, skips=gaps)
            ends = hourly
            if not self._is_short:
                again = Thinner(times[kept], offsets(hourly), directory.keys._replace(soft={}), Grid(), gaps)
                fewer, ends = again.thin(values[kept], linked | thinner.flapping)
                gaps = gaps[fewer] | skips(fewer)
                self._add(f"ends {fields[0]}", T=times[kept[fewer]], value=thinned.take(fewer), skips=gaps)
            self._add_totals(fields[0], rows, hours)
        spans, start, end = Spans.of(times, values, bounds), directory.first, directory.last
        lines = np.column_stack(
            [*np.subtract(spans, [0 * start, start, end] * 2), hourly, ends, linked, thinner.flapping, calm]
        )
        self._add_lines(f"spans {counter.name}", lines)

    def _add_totals(self, name: str, rows: Frame, hours: Ints) -> None:
        """Doubles have no totals if a sum might not be finite."""
        column = column_of(name)
        if column.kind == "double" and (pc.max(pc.abs(rows[name])).as_py() or 0) > _LARGEST_DOUBLE:
            self._untotalled.add(name)
        if column.kind not in TOTALLED_KINDS or name in self._untotalled:
            return
        self._add(f"totals {name}", **totals_of(whole(rows[name]), ("sum", "min", "max"), hours[:-1]))

    def _add_lines(self, section: str, lines: Ints) -> None:
        self._lines[section] += pa.compress(lines.ravel().view(np.uint8), "zstd", asbytes=True)

    def _add(self, section: str, **columns: Any) -> None:
        if len(frame := pa.table(columns)):
            self._waiting[section].append(frame)
            if sum(map(len, self._waiting[section])) >= PAGE_ROWS // (_SHORTER if section == "times" else 1):
                self._flush(section)

    def _flush(self, *sections: str) -> None:
        for section in sections:
            frame, page = joined(self._waiting.pop(section)).combine_chunks(), pa.BufferOutputStream()
            schema = pa.schema(each.with_nullable(False) for each in frame.schema)
            encodings = {name: "BYTE_STREAM_SPLIT" for name in frame.column_names if _is_varied(frame[name])}
            with _parquet_writer(page, schema, encodings) as writer:
                writer.write_table(frame.cast(schema))
            self._put(section, page.getvalue(), len(frame))

    def _put(self, section: str, data: Any, rows: int = 0) -> None:
        offset = self._rest.tell()
        self._sections[section].append(
            BlockSection(offset, self._rest.write(data), xxhash.xxh3_64_intdigest(data), rows)
        )


def _linked(times: Ints, values: Numbers, bounds: Ints, directory: Directory, doubtful: Mask, unit: int) -> Mask:
    """Say which entries are of a family that has a link. Only some whole families are looked at."""
    if not doubtful.any():
        return doubtful
    keys, counts = directory.keys.take(np.flatnonzero(doubtful)), np.diff(bounds)[doubtful]
    rows, series = ranges(bounds[:-1][doubtful], counts), runs(keys.key)
    keys, of = keys.take(series[:-1]), owners(offsets(counts)[series])
    scale = Scale(unit, np.ones(len(keys.key), bool))  # It is safe to suppose that any counter may wrap.
    before, _ = find_links(times[rows], values[rows], of, keys, scale)
    return among(directory.keys.family, keys.family[of[before]])


def _is_varied(values: pa.ChunkedArray) -> bool:
    """The extremes of a gauge with few decimal places are mostly the same few doubles, which a dictionary suits."""
    if values.type == pa.float64():
        return bool(4 * pc.count_distinct(values).as_py() > len(values))
    return bool(values.type != pa.bool_())


def _parquet_writer(sink: Any, schema: pa.Schema, encodings: dict[str, str], **options: Any) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        column_encoding=encodings,
        use_dictionary=[name for name in schema.names if name not in encodings],
        write_batch_size=8192,
        max_rows_per_page=2 * PAGE_ROWS,
        write_statistics=False,
        store_schema=False,
        **options,
    )
