"""Reads a table's rows, or totals of them, and uses the blocks' directories and summaries to read less."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import SOURCE, TIME, Column
from pbtwist.series.arrays import HOUR, NEVER, Ints, offsets, owners, portions, runs
from pbtwist.series.blocks import Block
from pbtwist.series.frames import T, field, only, plain, whole
from pbtwist.series.totals import Statistic, Totals, condensed, totals_of
from pbtwist.series.views import PIECE_BYTES, Condition, View
from pbtwist.stores.contract import Scan


@dataclass(frozen=True)
class Grouped:
    """A reader that groups rows by the scan's columns, and by buckets of time, can take many rows as one.

    It gets a field for each of the `statistics` after those columns, and `T` is then the time of any of those rows.
    """

    statistics: Sequence[Statistic] = ()
    width: int = NEVER


def scan(
    view: View, wanted: Scan, narrowing: Condition | None = None, grouped: Grouped | None = None
) -> Generator[pa.RecordBatch, None, None]:
    """Give batches in no particular order and in bounded memory. Rows that fail `narrowing` may be left out."""
    statistics = grouped.statistics if grouped else ()
    columns = list(dict.fromkeys([*wanted.columns, *(each.column for each in statistics)]))

    def of_rows(arrays: Sequence[pa.Array]) -> pa.RecordBatch:
        own = [each.of_each(arrays[columns.index(each.column)]) for each in statistics]
        return _batch([*(arrays[columns.index(column)] for column in wanted.columns), *own])

    bundles = view.shards_within(wanted.start, wanted.end)
    for block, entries in _matching((view.block(each) for each in bundles if each.header), narrowing):
        rest = yield from _without_rows(view, block, entries, wanted, grouped)
        for own, start, end in rest:
            if grouped and _has_totals(block, wanted, grouped):
                yield from map(
                    _batch, _totals_of_rows(view, block, own, replace(wanted, start=start, end=end), grouped)
                )
                continue
            for frame in view.block_rows(block, own, list(map(field, columns)), start, end):
                yield of_rows(plain(frame, columns)) if columns else frame.combine_chunks().to_batches()[0].select([])

    raw = [each for each in bundles if not each.header]
    with closing(view.snapshot.scan(raw, replace(wanted, columns=columns))) as batches:
        for batch in batches:
            view.progress(len(batch))
            yield of_rows(batch.columns) if columns else batch


def _batch(arrays: Sequence[pa.Array]) -> pa.RecordBatch:
    return pa.record_batch(arrays, [f"c{place}" for place in range(len(arrays))])


def _without_rows(
    view: View, block: Block, entries: Ints, wanted: Scan, grouped: Grouped | None
) -> Generator[pa.RecordBatch, None, list[tuple[Ints, int, int]]]:
    """Give what a block's directory or summaries can. Return the entries and time ranges that are left to read."""
    start, end = wanted.start, wanted.end
    if not grouped or not _describes(block, wanted):
        return [(entries, start, end)]
    if not grouped.statistics and grouped.width == NEVER:
        listed = _heard(block, entries, start, end)
        yield from map(_batch, _listing(block, entries[listed], wanted))
        return [(entries[~listed], start, end)]
    low, high = -(-start // HOUR) * HOUR, _last_hour(block, end)
    if low >= high or (grouped.width != NEVER and grouped.width % HOUR) or not _has_totals(block, wanted, grouped):
        return [(entries, start, end)]
    yield from map(_batch, _totals(view, block, entries, replace(wanted, start=low, end=high - 1), grouped))
    return [(entries, start, low - 1), *[(entries, high, end)] * (high != end or block.header.on_the_hour)]


def _matching(blocks: Iterable[Block], condition: Condition | None) -> Iterator[tuple[Block, Ints]]:
    """Give each block with its entries that may meet the condition. One day's are often just as the last day's."""
    tested, found = None, np.empty(0, np.int64)
    for block in blocks:
        if not (condition and block.describes(condition.columns)):
            yield block, np.arange(block.header.entries)
            continue
        tags = only(block.directory.tags, map(field, [SOURCE, *condition.columns]))
        if tested is None or not tags.equals(tested):
            tested, found = tags, np.flatnonzero(condition.test(tags))
        yield block, found


def _heard(block: Block, entries: Ints, start: int, end: int) -> Ints:
    """Say which entries are sure to have a row in the time range."""
    first, last = block.directory.first[entries], block.directory.last[entries]
    return ((start <= first) & (first <= end)) | ((start <= last) & (last <= end))


def _tags(block: Block, entries: Ints, times: Ints, columns: Sequence[Column]) -> list[pa.Array]:
    tags = only(block.directory.tags, map(field, columns))
    return plain(pa.table({name: tags[name].take(entries) for name in tags.column_names} | {T: times}), columns)


def _most_rows(block: Block, wanted: Scan) -> int:
    return min(1 << 17, PIECE_BYTES // (64 + block.tag_width(list(map(field, wanted.columns)))))


def _listing(block: Block, entries: Ints, wanted: Scan) -> Iterator[list[pa.Array]]:
    for some in portions(np.ones(len(entries), np.int64), _most_rows(block, wanted)):
        yield _tags(block, entries[some], np.full(len(entries[some]), wanted.start), wanted.columns)


def _last_hour(block: Block, end: int) -> int:
    """Return the end of the last whole hour up to this time. A range may also take in all the rest of the block."""
    return (end + 1) // HOUR * HOUR if end < block.directory.last.max() else NEVER


def _describes(block: Block, wanted: Scan) -> bool:
    return not block.expired_until and block.describes([each for each in wanted.columns if each != TIME])


def _has_totals(block: Block, wanted: Scan, grouped: Grouped) -> bool:
    """A column with no summary may have numbers whose sums are not finite."""
    sections = map(_section, [TIME, *(each.column for each in grouped.statistics)])
    return _describes(block, wanted) and set(sections) <= block.layout.sections.keys()


def _section(column: Column) -> str:
    return "hours" if column == TIME else f"totals {field(column)}"


def _totals(view: View, block: Block, entries: Ints, wanted: Scan, grouped: Grouped) -> Iterator[list[pa.Array]]:
    """Give a row for each entry and bucket, from the summaries of hours."""
    functions = _functions(grouped)
    functions[TIME] = ["T", *functions.get(TIME, ())]
    starts, counts = block.hours[entries], np.diff(block.hours)[entries]
    for some in portions(counts, _most_rows(block, wanted)):
        read = {}
        for column, names in functions.items():
            frame = block.summary(_section(column)).take(names, starts[some], counts[some])
            read[column] = {name: whole(frame[name]).to_numpy() for name in names}
        view.progress(len(times := read[TIME].pop("T")))
        inside = np.flatnonzero((times >= wanted.start) & (times <= wanted.end))
        if not len(inside):
            continue
        entry, times = np.repeat(entries[some], counts[some])[inside], times[inside]
        firsts = runs(entry, times // grouped.width)[:-1]
        totals = {
            column: condensed({name: values[inside] for name, values in own.items()}, firsts)
            for column, own in read.items()
            if own
        }
        yield _tags(block, entry[firsts], times[firsts], wanted.columns) + _statistics(totals, grouped)


def _totals_of_rows(
    view: View, block: Block, entries: Ints, wanted: Scan, grouped: Grouped
) -> Iterator[list[pa.Array]]:
    """Give a row for each entry and bucket, from the rows. They are in order, so that is quicker here than in SQL."""
    functions = _functions(grouped)
    fields = [field(column) for column in functions if column != TIME]
    for starts, counts in view.block_ranges(block, entries, list(map(field, wanted.columns)), wanted.start, wanted.end):
        shared, frame = block.shared_times(starts, counts), block.rows(fields, starts, counts) if fields else None
        cells = runs(owners(shared.bounds), shared.times // grouped.width)[:-1]
        firsts, places, own = shared.spread(cells, offsets(counts)[:-1])
        totals = {
            column: totals_of(whole(frame[field(column)]), names, firsts)
            if frame and column != TIME
            else {"count": np.diff(firsts, append=counts.sum())}
            for column, names in functions.items()
        }
        entry = np.repeat(block.directory.entry_of(starts), own)
        yield _tags(block, entry, shared.times[cells][places], wanted.columns) + _statistics(totals, grouped)


def _functions(grouped: Grouped) -> dict[Column, list[str]]:
    functions: dict[Column, list[str]] = {}
    for column, function in grouped.statistics:
        functions[column] = list(dict.fromkeys([*functions.get(column, ()), "count", function]))
    return functions


def _statistics(totals: Mapping[Column, Totals], grouped: Grouped) -> list[pa.Array]:
    def array(column: Column, function: str) -> pa.Array:
        counts = totals[column]["count"]
        return pa.array(
            totals[column][function], mask=None if function in ("count", "carry") or counts.all() else counts == 0
        )

    return [array(*each) for each in grouped.statistics]
