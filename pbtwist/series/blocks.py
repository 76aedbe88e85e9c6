"""A *block* is one file of a table's rows, in order of series and time. This reads blocks, and defines their format.

The file starts as a Parquet file of the rows, without their times or the tags that the directory has. Then come
*sections*, each with a hash. The last of them is the layout, which says where the others are, and the header that the
store keeps points at it.

    directory      the entries' tags and extents, as an Arrow stream
    times          each entry's times, where entries that have the same, as a message's rows do, share them
    recipes FIELD  for each entry, a line of 64-bit integers that says how `packing` has changed a field's numbers
    spans NAME     another such line, about the readings of one counter
    hourly FIELD   that counter's readings, thinned to hours
    ends FIELD     the same, thinned as far as they can be, or in a block of a few hours the very same pages
    hours          a row for each hour of each entry, with its first time and its number of rows
    totals FIELD   for each of those hours, one column's count, sum, minimum and maximum

The last four are summaries, and are missing if they would save little. They and the times have pages, which are Parquet
files. A block with very many series is several of these in one file, as `shards` says.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pbtwist.series.arrays import Ints, Mask, mix, numbered, offsets, ranges
from pbtwist.series.frames import Counted, Frame, T, column_of, whole
from pbtwist.series.identity import Identity
from pbtwist.series.ordered import Directory, Ordered, Pages, Spans
from pbtwist.series.packing import unpack
from pbtwist.stores.contract import StoreAway

EXTENT_FIELDS = ("rows", "first", "length", "hours", "times")
SPAN_FIELDS = len(Spans._fields) + 5


class BlockSection(NamedTuple):
    offset: int
    size: int
    hash: int
    rows: int


class Header(msgspec.Struct, array_like=True):
    """It has what is needed to plan work on a block without opening it."""

    variant: str
    layout: BlockSection
    size: int  # This is in bytes on disk.
    entries: int
    longest: int  # This is how many rows the longest series has.
    width: int
    arrivals: tuple[int, int]
    on_the_hour: bool  # Some row's time is a whole hour.
    bits: int = 0  # Unless this is 0, the file is cut into `shards`, and `layout` is the list of those.
    fullest: int = 0  # One of those has this many entries, and none has more.
    start: int = 0  # A shard starts here in its file, and counts its offsets from here.

    @classmethod
    def parse(cls, data: bytes) -> "Header":
        return msgspec.msgpack.decode(data, type=cls)


class BlockLayout(msgspec.Struct):
    fields: list[str]  # The time is first. In Parquet the others are called by their places, as "1" and "2".
    sections: dict[str, list[BlockSection]]


class Knowledge(NamedTuple):
    """What a block knows of one counter. Each array has an item for each entry."""

    spans: Spans
    hourly: Ints  # This and the next count its readings in each summary. With none, they must be read from the rows.
    ends: Ints
    linked: Mask  # Its family has links that thinning would hide, so no reading may be left out.
    flapping: Mask  # Its family's key changes now and then, so all its entries must be thinned together.
    calm: Mask  # Every row has a reading, and none falls or leaves zero, so its times alone say which may be left out.
    narrow: Mask  # It may wrap at 32 bits.


class SharedTimes(NamedTuple):
    """The times of some ranges of rows. Ranges with the same times, as a router's ports have, share one run of them."""

    times: Ints
    bounds: Ints  # These are the offsets of the runs.
    alike: Ints  # Each range has its run.
    models: Ints  # Each run has its first range.

    def spread(self, places: Ints, starts: Ints) -> tuple[Ints, Ints, Ints]:
        """Repeat some ascending places in `times` for each range, as if the ranges began at `starts`.

        Return those rows, which of the places each stands for, and how many each range has.
        """
        own = places.searchsorted(self.bounds)
        counts = np.diff(own)[self.alike]
        repeated = ranges(own[self.alike], counts)
        rows = places[repeated]
        rows += np.repeat(starts - self.bounds[self.alike], counts)
        return rows, repeated, counts


Remember = Callable[[str, Callable[[], tuple[Any, int]]], Any]
"""It returns what was made under a name before, or else calls a function that makes it and gives its size."""


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise StoreAway(f"the block {name} is damaged or missing: {str(error).splitlines()[0]}") from None


def read_section(name: str, open: Callable[[], pa.NativeFile], section: BlockSection, start: int = 0) -> bytes:
    with _reading(name):
        data = open().read_at(section.size, start + section.offset)
        if xxhash.xxh3_64_intdigest(data) != section.hash:
            raise OSError("a hash differs")
    return data


class _Part(io.RawIOBase):
    """Part of a file, as a file of its own. Parquet can't be written anywhere but at the start of one."""

    def __init__(self, file: pa.NativeFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        return self._file.read_at(size, self._start + self.seek(size, io.SEEK_CUR) - size)


class Block(Ordered):
    def __init__(
        self, name: str, header: Header, open: Callable[[], pa.NativeFile], identity: Identity, remember: Remember
    ) -> None:
        self.header = header
        self._name, self._open, self._identity, self._remember = name, open, identity, remember
        self.layout, self._metadata, counts = remember("layout", self._load_layout)
        self._summaries: dict[str, Pages] = {}
        directory, self.hours, self.timelines = remember("directory", self._load_directory)
        """These two say where each entry starts in the summary of hours, and in the times."""
        super().__init__(directory, self.layout.fields, Pages(counts, self._read_rows), header.width)

    def shared_times(self, starts: Ints, counts: Ints) -> "SharedTimes":
        """Return the times of some ranges of rows, each of which lies within one entry."""
        entries = self.directory.entry_of(starts)
        skipped = starts - self.directory.bounds[entries]
        alike, models = numbered(mix((self.timelines[entries] + skipped).view(np.uint64)) + counts.astype(np.uint64))
        times = self._times(entries[models], skipped[models], counts[models])
        return SharedTimes(times, offsets(counts[models]), alike, models)

    def _times(self, entries: Ints, skipped: Ints, counts: Ints) -> Ints:
        """Return so many times of each of these entries, after some that are skipped."""
        starts = self.timelines[entries] + skipped
        order = np.argsort(starts)
        reached = np.maximum.accumulate((starts + counts)[order])
        new = np.flatnonzero(np.append(True, starts[order[1:]] > reached[:-1]))  # Ranges that overlap are read as one.
        lows = starts[order[new]]
        sizes = reached[np.append(new[1:], len(order)) - 1] - lows
        read = whole(self.summary("times").take(["T"], lows, sizes)["T"]).to_numpy()
        within = lows.searchsorted(starts, "right") - 1
        places = offsets(sizes)[within] + starts - lows[within]
        return read if len(read) == counts.sum() and (np.diff(places) > 0).all() else read[ranges(places, counts)]

    def pick(self, name: str, entries: Ints, rows: Ints, counts: Ints) -> Frame:
        """Return a field of single rows, of which each of these entries has so many."""
        return self._unpacked(self.pages.pick([name], rows), entries, counts)

    def _stored(self, fields: Sequence[str], starts: Ints, counts: Ints) -> Frame:
        entries, stored = self.directory.entry_of(starts), [name for name in fields if name != T]
        frame = self._unpacked(self.pages.take(stored, starts, counts), entries, counts) if stored else pa.table({})
        times = {T: self._times(entries, starts - self.directory.bounds[entries], counts)} if T in fields else {}
        return pa.table(times | dict(zip(stored, frame.columns, strict=True)))

    def _unpacked(self, frame: Frame, entries: Ints, counts: Ints) -> Frame:
        for place, name in enumerate(frame.column_names):
            if (section := f"recipes {name}") in self.layout.sections:
                recipes = self._remember(section, partial(self._load_lines, section, 2))
                values = unpack(whole(frame[name]), column_of(name).type, recipes[entries], counts)
                frame = frame.set_column(place, name, values)
        return frame

    def knowledge(self, counter: Counted) -> Knowledge:
        return self._remember(f"spans {counter.name}", partial(self._load_knowledge, counter))

    def spans(self, counter: Counted) -> Spans:
        return self.knowledge(counter).spans

    def summary(self, name: str) -> Pages:
        if name not in self._summaries:
            sections = self.layout.sections[name]
            counts = [section.rows for section in sections]
            self._summaries[name] = Pages(counts, lambda page, fields: self._read_page(sections[page], fields))
            self._summaries[name].keep(self.pages.room)
        return self._summaries[name]

    def keep_pages(self, count: int) -> None:
        for pages in (self.pages, *self._summaries.values()):
            pages.keep(count)

    @cached_property
    def _file(self) -> pa.NativeFile:
        return self._open()

    @cached_property
    def _parquet(self) -> pq.ParquetFile:
        file = _Part(self._file, self.header.start, self.header.size) if self.header.start else self._file
        return pq.ParquetFile(file, metadata=self._metadata, page_checksum_verification=True, pre_buffer=False)

    def _read(self, section: BlockSection) -> bytes:
        return read_section(self._name, lambda: self._file, section, self.header.start)

    def _read_rows(self, page: int, fields: Sequence[str]) -> Frame:
        places = {name: place for place, name in enumerate(self.fields)}
        with _reading(self._name):
            read = self._parquet.read_row_group(page, [str(places[name]) for name in fields], use_threads=False)
        return read.rename_columns(fields)

    def _read_page(self, section: BlockSection, fields: Sequence[str]) -> Frame:
        return pq.ParquetFile(pa.BufferReader(self._read(section)), pre_buffer=False).read(fields, use_threads=False)

    def _load_layout(self) -> tuple[Any, int]:
        layout = msgspec.msgpack.decode(self._read(self.header.layout), type=BlockLayout)
        (footer,) = layout.sections["footer"]
        metadata = pq.read_metadata(pa.BufferReader(self._read(footer)))
        counts = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        return (layout, metadata, counts), 8 * (footer.size + self.header.layout.size)

    def _load_directory(self) -> tuple[Any, int]:
        (section,) = self.layout.sections["directory"]
        frame = pa.ipc.open_stream(self._read(section), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        counts, first, length, hours, times = (whole(frame[name]).to_numpy() for name in EXTENT_FIELDS)
        tags = frame.drop_columns(list(EXTENT_FIELDS))
        directory = Directory(tags, offsets(counts), first, first + length, self._identity.keys(tags))
        return (directory, offsets(hours), times), directory.nbytes

    def _load_lines(self, name: str, width: int) -> tuple[Ints, int]:
        lines = np.zeros((self.header.entries, width), np.int64)
        for section in self.layout.sections.get(name, ()):
            lines = np.frombuffer(pa.decompress(self._read(section), lines.nbytes, "zstd"), np.int64).reshape(
                lines.shape
            )
        return lines, lines.nbytes

    def _load_knowledge(self, counter: Counted) -> tuple[Knowledge, int]:
        """Times are stored as their distances from the entry's own, which are nearly all 0."""
        narrow = self._identity.narrow(self.directory.tags, counter.name)
        texts = (name for name in self.fields if column_of(name).kind == "string")
        if {T, *texts, *self.directory.tags.column_names}.intersection(counter.fields):  # Nothing is stored of these.
            none = np.zeros(self.header.entries, np.int64)
            return Knowledge(super().spans(counter), none, none, none == 0, none > 0, none > 0, narrow), 64 * len(none)
        lines, _ = self._load_lines(f"spans {counter.name}", SPAN_FIELDS)
        readings, first, last, nonzero, first_nonzero, last_nonzero, hourly, ends, linked, flapping, calm = lines.T
        start, end = self.directory.first, self.directory.last
        shifted = zip((start, end) * 2, (first, last, first_nonzero, last_nonzero), strict=True)
        first, last, first_nonzero, last_nonzero = (own + shift if shift.any() else own for own, shift in shifted)
        readings, nonzero, hourly, ends = (counts.astype(np.int32) for counts in (readings, nonzero, hourly, ends))
        spans = Spans(readings, first, last, nonzero, first_nonzero, last_nonzero)
        size = sum(each.nbytes for each in spans if each is not start and each is not end) + 12 * len(start)
        return Knowledge(spans, hourly, ends, linked > 0, flapping > 0, calm > 0, narrow), size
