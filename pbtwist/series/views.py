"""Opens a table for reading, whatever mixture of raw rows and blocks it is."""

import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from cachetools import TTLCache

from pbtwist.config.settings import TypeSettings
from pbtwist.core.rows import ARRIVED, LATEST_TIME, SYSTEM_COLUMNS, Column, TableName
from pbtwist.series.arrays import Ints, Mask, count_in
from pbtwist.series.blocks import Block, Header, read_section
from pbtwist.series.frames import Frame, field, whole
from pbtwist.series.identity import Identity, configured_keys, variant_of
from pbtwist.series.shards import Share, bits_of, read_shards
from pbtwist.stores.contract import Bundle, Scan, Snapshot, Store, Table

CACHE_BYTES = 96 << 20
"""This much is kept of blocks' directories, and of when each series has readings. No answer is ever kept."""
_CACHE_SECONDS = 7 * 86_400
"""What has not been used for this long goes, as most of it is about blocks that have been merged or have expired."""

PIECE_BYTES = 16 << 20
SORT_BYTES = 40 << 20
"""About this much is put in order at once."""


class Condition(NamedTuple):
    """`test` is given a frame with any of these columns that are not null, and says which of its rows match."""

    columns: Sequence[Column]
    test: Callable[[Frame], Mask]


class SeriesStore:
    """A store, with what is known of its series. Its methods block, and several threads may call them at once."""

    def __init__(
        self,
        store: Store,
        types: Callable[[], Mapping[str, TypeSettings]] = dict,
        steady: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store = store
        self._types = types
        self._cache: TTLCache[Hashable, tuple[Any, int]] = TTLCache(
            CACHE_BYTES, _CACHE_SECONDS, steady, lambda item: item[1] + 1000
        )
        self._lock = threading.Lock()

    def keys(self, table: TableName) -> frozenset[str]:
        return configured_keys(table, self._types())

    @contextmanager
    def view(
        self, table: TableName, start: int = 0, end: int = LATEST_TIME, progress: Callable[[int], None] = lambda _: None
    ) -> Iterator["View"]:
        """`progress` is told of the rows that are read, and may raise to stop the work."""
        keys = self.keys(table)
        with self.store.snapshot(table, variant_of(keys), start, end) as snapshot:
            yield View(self, table, keys, snapshot, progress)

    def remember(self, key: Hashable, make: Callable[[], tuple[Any, int]]) -> Any:
        with self._lock:
            if found := self._cache.get(key):
                self._cache[key] = found
        return found[0] if found else self.keep(key, *make())

    def keep(self, key: Hashable, value: Any, size: int) -> Any:
        with self._lock:
            self._cache[key] = value, min(size, CACHE_BYTES // 2)
        return value


class View:
    """One table at one moment, for one thread."""

    def __init__(
        self,
        series: SeriesStore,
        name: TableName,
        keys: frozenset[str],
        snapshot: Snapshot,
        progress: Callable[[int], None],
    ) -> None:
        self.series, self.name, self.snapshot, self.progress = series, name, snapshot, progress
        self.variant = variant_of(keys)
        self._keys = keys

    @cached_property
    def lineage(self) -> list[Table]:
        """It has the table and those above it. It is read after the snapshot, and so has every column of its rows."""
        own, path = self.name.stat_name, f"{self.name.path}."
        tables = self.series.store.tables()
        return [each for each in tables if each.name.stat_name == own and path.startswith(f"{each.name.path}.")]

    @cached_property
    def table(self) -> Table:
        return next((each for each in self.lineage if each.name == self.name), Table(self.name, SYSTEM_COLUMNS))

    @cached_property
    def identity(self) -> Identity:
        return Identity(self.table, self._keys)

    def measuring(self, name: str) -> "View":
        """Return a view in which that column's values are readings, though it may be a level's first tag."""
        if not self.identity.is_first_tag(name):
            return self
        view = copy(self)
        view.identity, view.variant = Identity(self.table, self._keys, name), f"{self.variant} {name}"
        return view

    def in_order(self, bundle: Bundle) -> bool:
        """Say whether it is a block that was made with today's keys."""
        return bool(bundle.header) and Header.parse(bundle.header).variant == self.variant

    def shards(self, bundle: Bundle) -> dict[int, Bundle]:
        """Return a bundle's shards by the numbers of their shares. Most bundles are their own only one."""
        if not bundle.header or not (header := Header.parse(bundle.header)).bits:
            return {0: bundle}

        def load() -> tuple[Any, int]:
            listing = read_section(f"{bundle.id} of {self.name}", partial(self.snapshot.open, bundle), header.layout)
            return read_shards(listing), 4 * len(listing)

        return {
            each.number: replace(bundle, header=each.header, first=each.first, last=each.last, rows=each.rows)
            for each in self.series.remember((self.name, bundle.header), load)
        }

    def shards_within(self, start: int = 0, end: int = LATEST_TIME) -> list[Bundle]:
        """Return the shards that may have rows in a time range. Those of one share follow one another."""
        bundles = (each for each in self.snapshot.bundles if each.last >= start and each.first <= end)
        numbered = sorted((item for each in bundles for item in self.shards(each).items()), key=itemgetter(0))
        return [each for _, each in numbered if each.last >= start and each.first <= end]

    def shard_with(self, bundle: Bundle, share: Share) -> Bundle | None:
        """Return the shard that has all a block's rows of a share, if it has any. No shard may be finer than that."""
        return self.shards(bundle).get(share.among(bits_of(bundle)))

    def block(self, bundle: Bundle) -> Block:
        """Open one of `shards`."""

        def remember(part: str, make: Callable[[], tuple[Any, int]]) -> Any:
            return self.series.remember((self.name, self.variant, bundle.header, part), make)

        header = Header.parse(bundle.header)
        block = Block(
            f"{bundle.id} of {self.name}", header, partial(self.snapshot.open, bundle), self.identity, remember
        )
        if header.arrivals[0] < self.snapshot.expired_until:
            block.expired_until = self.snapshot.expired_until
        return block

    def sortable(self, bundle: Bundle) -> list[Bundle]:
        """Cut a block that must be put in another order into ranges of time, each small enough for that."""
        count = -(-bundle.rows * Header.parse(bundle.header).width // SORT_BYTES) if bundle.header else 1
        cuts = sorted({bundle.first + (bundle.last + 1 - bundle.first) * n // count for n in range(count + 1)})
        return [replace(bundle, first=first, last=end - 1, rows=bundle.rows // count) for first, end in pairwise(cuts)]

    def frames(self, bundle: Bundle, columns: Sequence[Column]) -> Generator[Frame, None, None]:
        """Give the rows of any bundle, or of what `sortable` has cut from one."""
        if bundle.header:
            fields = list(map(field, columns))
            for block in map(self.block, self.shards(bundle).values()):
                for frame in self.block_rows(block, np.arange(block.header.entries), fields, bundle.first, bundle.last):
                    present = [column for column in columns if field(column) in frame.column_names]
                    yield _frame(present, [whole(frame[field(column)]) for column in present])
            return
        with closing(self.snapshot.scan([bundle], Scan(self.name, columns, encoded=True))) as batches:
            for batch in batches:
                self.progress(len(batch))
                yield _frame(columns, batch.columns)

    def block_rows(self, block: Block, entries: Ints, fields: Sequence[str], start: int, end: int) -> Iterator[Frame]:
        """Give the rows of some ascending entries that are in a time range, and have not expired."""
        needed = [*fields, *[field(ARRIVED)] * bool(block.expired_until)]
        for starts, counts in self.block_ranges(block, entries, fields, start, end):
            frame = block.rows(needed, starts, counts)
            if len(frame := frame.filter(block.unexpired(frame)) if block.expired_until else frame):
                yield frame

    def block_ranges(
        self, block: Block, entries: Ints, fields: Sequence[str], start: int, end: int
    ) -> Iterator[tuple[Ints, Ints]]:
        """Give the starts and counts of those entries' rows in the time range, as many as may be read at once."""
        directory = block.directory
        entries = entries[(directory.last[entries] >= start) & (directory.first[entries] <= end)]
        if start > end or not len(entries):
            return
        inside = (directory.first[entries] >= start).all() and (directory.last[entries] <= end).all()
        most = min(1 << 18, max(1, PIECE_BYTES // (block.width + block.tag_width(fields))))
        for starts, counts in block.in_pieces(entries, most):
            if not inside:
                times, bounds, alike, _ = block.shared_times(starts, counts)
                early = count_in(times < start, bounds)[alike]
                counts = counts - early - count_in(times > end, bounds)[alike]
                starts, counts = (starts + early)[counts > 0], counts[counts > 0]
            self.progress(counts.sum())
            if len(counts):
                yield starts, counts


def _frame(columns: Sequence[Column], arrays: Sequence[pa.Array]) -> Frame:
    """Tags that are text have dictionaries, and nothing else has, so that any two frames can be joined."""
    return pa.table(
        {
            field(column): values.dictionary_encode() if column.is_text_tag else values.cast(column.type)
            for column, values in zip(columns, arrays, strict=True)
            if values.null_count < len(values)
        }
    )
