"""Rewrites some bundles as blocks, one for each day, in bounded memory.

Raw rows are put in order a chunk at a time, and if there are several, each waits in a scratch file. Then the chunks,
and any blocks among the bundles, are merged a slab of whole series at a time. Of rows that are equal in their `UUID`
and all else, one is kept. Nothing here changes the store.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial, reduce
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.roles import is_marker
from pbtwist.series.arrays import DAY, HOUR, Ints, Mask, numbered, offsets, order_within, portions, ranges, runs
from pbtwist.series.block_writer import BlockWriter
from pbtwist.series.blocks import Header
from pbtwist.series.frames import Frame, T, column_of, distinct, expanded_size, field, joined, only, plain, whole
from pbtwist.series.identity import Keys
from pbtwist.series.ordered import Directory, Ordered, Pages, arrange, id_halves, ranked, units
from pbtwist.series.shards import Share, bits_for, bits_of, join_shards
from pbtwist.series.views import SORT_BYTES, View
from pbtwist.stores.contract import Bundle, NewBlock

_SLAB_ROWS, _SLAB_BYTES = 1 << 18, 16 << 20
_FEW_ROWS, _FEW_DAYS = 4096, 4
"""Where more than a few days have only a few rows each, as random times give, they share one block."""


class Load(NamedTuple):
    """What some bundles would ask of one compaction."""

    rows: int = 0
    entries: int = 0
    longest: int = 0  # The longest series may take this many bytes, and is held in memory whole.

    @classmethod
    def of(cls, block: Bundle) -> "Load":
        header = Header.parse(block.header)
        return cls(block.rows, header.entries, header.longest * header.width)

    @classmethod
    def of_rows(cls, rows: Ordered) -> "Load":
        bounds, keys = rows.directory.bounds, rows.directory.keys
        return cls(int(bounds[-1]), len(keys.key), int(np.diff(bounds[runs(keys.key)]).max()) * rows.width)

    def plus(self, other: "Load") -> "Load":
        return Load(*map(sum, zip(self, other, strict=True)))

    def fits(self) -> bool:
        return all(own <= limit for own, limit in zip(self, MOST, strict=True))


MOST = Load(rows=32_000_000, entries=2_000_000, longest=64 << 20)


def day_of(bundle: Bundle) -> int | None:
    """Return the day that all its rows are in, if there is one."""
    return bundle.first // DAY if bundle.first // DAY == bundle.last // DAY else None


def compact(view: View, bundles: Sequence[Bundle], scratch: Path, room: int) -> tuple[list[Bundle], list[NewBlock]]:
    """Return the bundles that were used, and the blocks that replace them. The caller empties `scratch` afterwards.

    Raw bundles are taken in the order given, until the work would pass MOST, or scratch files `room` bytes.
    """
    sources: dict[int | None, list[Bundle | Ordered]] = defaultdict(list)
    used, load, paths = [], Load(), (scratch / str(number) for number in count())
    is_pile = bool(bundles[0].pile)  # The store keeps these apart from their days, and takes one block for them.
    for bundle in bundles:
        if view.in_order(bundle) and (is_pile or day_of(bundle) is not None) and _has_every_tag(view, bundle):
            sources[None if is_pile else day_of(bundle)].append(bundle)
            used.append(bundle)
            load = load.plus(Load.of(bundle))

    rest = [each for each in bundles if each not in used]
    for frame, taken in _chunks(view, rest):
        used += rest[: len(taken)]
        rest = rest[len(taken) :]
        chunk = {day: _arranged(view, part) for day, part in _by_day(frame, is_pile)}
        del frame
        load = reduce(Load.plus, map(Load.of_rows, chunk.values()), load)
        room -= sum(2 * int(rows.directory.bounds[-1]) * rows.width for rows in chunk.values())
        is_last = bool(taken) and not (rest and load.fits() and room > 0)
        is_only = is_last and not any(scratch.iterdir())
        for day in list(chunk):
            sources[day].append(chunk.pop(day) if is_only else _spilled(chunk.pop(day), next(paths)))
        if is_last:
            break
    blocks = (_block_of(view, own, paths) for own in sources.values())
    return used, list(filter(None, blocks))


def _has_every_tag(view: View, block: Bundle) -> bool:
    """A block's directory lacks one if a newer schema has made a tag of one of its fields."""
    return all(view.block(each).describes(view.identity.columns) for each in view.shards(block).values())


def _chunks(view: View, bundles: Sequence[Bundle]) -> Iterator[tuple[Frame, list[Bundle]]]:
    """Give the rows about SORT_BYTES at a time. A chunk that ends with a bundle comes with all that it completes."""
    frames, size, complete = list[Frame](), 0, list[Bundle]()
    for bundle in bundles:
        for part in (parts := view.sortable(bundle)):
            for frame in view.frames(part, view.table.columns):
                frames.append(frame)
                size += expanded_size(frame)
            complete += [bundle] * (is_end := part is parts[-1])
            if size >= SORT_BYTES or (is_end and bundle is bundles[-1]):
                yield _drained(frames), complete if is_end else []
                size, complete = 0, [] if is_end else complete


def _drained(frames: list[Frame]) -> Frame:
    """Join the frames into one whose fields are each one array. Each field is let go as soon as it has been copied."""
    frame = joined(frames) if frames else pa.table({T: pa.array([], pa.int64())})
    pieces = dict(zip(frame.column_names, frame.columns, strict=True))
    frames.clear()
    del frame
    return pa.table({name: whole(pieces.pop(name)) for name in list(pieces)})


def _by_day(frame: Frame, is_pile: bool) -> Iterator[tuple[int | None, Frame]]:
    days = whole(frame[T]).to_numpy() // DAY
    if len(days) and (is_pile or days.min() == days.max()):
        yield None if is_pile else int(days[0]), frame
        return
    found, counts = np.unique(days, return_counts=True)
    if (few := counts < _FEW_ROWS).sum() > _FEW_DAYS:
        yield None, frame.filter(np.isin(days, found[few]))
        found = found[~few]
    for day in found.tolist():
        yield day, frame.filter(days == day)


def _arranged(view: View, frame: Frame) -> Ordered:
    return arrange(frame, view.identity, view.identity.describing, [T, *frame.column_names])


def _spilled(rows: Ordered, path: Path) -> Ordered:
    starts, counts = rows.pages.bounds[:-1], np.diff(rows.pages.bounds)
    pages = (rows.pages.take(rows.fields, starts[n : n + 1], counts[n : n + 1]) for n in range(len(counts)))
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, (first := next(pages)).schema) as writer:
        writer.write_table(first)
        for page in pages:
            writer.write_table(page)
    reader = pa.ipc.open_file(pa.OSFile(str(path)))
    spilled = Pages(counts.tolist(), lambda page, fields: pa.table(reader.get_batch(page).select(fields)))
    return Ordered(rows.directory, rows.fields, spilled, rows.width)


def _block_of(view: View, sources: Sequence[Bundle | Ordered], paths: Iterator[Path]) -> NewBlock | None:
    """Merge blocks and ordered rows. If they have very many series, that is done a share at a time."""
    headers = [Header.parse(each.header) for each in sources if isinstance(each, Bundle)]
    keys = [each.directory.keys.key for each in sources if isinstance(each, Ordered)]
    series = len(numbered(np.concatenate(keys))[1]) if keys else 0
    bits = max([bits_for(series), *(max(each.bits, bits_for(each.entries)) for each in headers)])

    def opened(share: Share) -> Iterator[tuple[Ordered, Ints]]:
        for source in sources:
            if isinstance(source, Ordered):
                yield source, share.of(source.directory.keys, 0)
            elif shard := view.shard_with(source, share):
                yield (block := view.block(shard)), share.of(block.directory.keys, bits_of(source))

    def merge(share: Share) -> NewBlock | None:
        parts = [(rows, entries) for rows, entries in opened(share) if len(entries)]
        return _merge(view, parts, next(paths)) if parts else None

    if not bits:
        return merge(Share())
    return join_shards(next(paths), bits, ((share, block) for share in Share.all(bits) if (block := merge(share))))


def _merge(view: View, parts: Sequence[tuple[Ordered, Ints]], path: Path) -> NewBlock | None:
    """Each part has some rows, and those of their entries that are to be merged."""
    sources, directories = [rows for rows, _ in parts], [(rows.directory, own) for rows, own in parts]
    fields = list(dict.fromkeys([T, *(name for rows in sources for name in rows.fields)]))
    tags = joined([each.tags.drop_columns(only(each.tags, fields).column_names).take(own) for each, own in directories])
    tags, keys = tags.combine_chunks(), Keys.joined([each.keys.take(own) for each, own in directories])
    source = np.repeat(np.arange(len(sources)), [len(own) for _, own in parts])
    extents = ((each.bounds[own], each.counts[own], each.first[own], each.last[own]) for each, own in directories)
    start, counts, first, last = map(np.concatenate, zip(*extents, strict=True))
    series, alike = ranked(keys), distinct(tags)[0]
    order = np.lexsort([first, series])
    bounds = runs(series[order])
    sizes = np.add.reduceat(counts[order], bounds[:-1])
    hours = (np.maximum.reduceat(last[order], bounds[:-1]) - first[order[bounds[:-1]]]) // HOUR + 1

    width = max(rows.width + rows.tag_width(fields) + 8 * (len(fields) - len(rows.fields)) for rows in sources)
    most = min(_SLAB_ROWS, _SLAB_BYTES // width + 1)
    cuts = units(keys.family[order[bounds[:-1]]], sizes, most)
    with closing(BlockWriter(path, fields, sizes, hours)) as writer:
        for slab in portions(np.diff(offsets(sizes)[cuts]), most):
            entries = order[bounds[cuts[slab.start]] : bounds[cuts[slab.stop]]]
            frame, rows, live = _gather(sources, fields, source[entries], start[entries], counts[entries])
            view.progress(len(frame))
            entry = np.repeat(entries, counts[entries])[live[rows]]
            if not len(rows := rows[live[rows]]):
                continue
            times = whole(frame[T]).to_numpy()[rows]
            if (places := order_within(runs(series[entry]), times, partial(id_halves, frame, rows))) is not None:
                rows, entry, times = rows[places], entry[places], times[places]
                if len(repeats := _repeats(frame, rows, tags, entry, times)):
                    rows, entry, times = (np.delete(each, repeats) for each in (rows, entry, times))
            edges = runs(alike[entry])
            own = entry[edges[:-1]]
            directory = Directory(tags.take(own), edges, times[edges[:-1]], times[edges[1:] - 1], keys.take(own))
            writer.add(frame.take(rows), directory)
        return writer.finish(view.variant)


def _repeats(frame: Frame, rows: Ints, tags: Frame, entry: Ints, times: Ints) -> Ints:
    """Of rows in order of series, time and id, return the places of those that Kafka has delivered again.

    A repeat has its original's time, so only rows that tie are looked at, and where no time stalls this is not called.
    An id proves nothing by itself, since any producer may write that header. So every value must be equal too, and all
    the `tags` of the row's `entry`. Only markers may differ, as two collectors may choose different ones.
    """
    tied = np.flatnonzero(times[1:] == times[:-1]) + 1
    (high, low), (high_before, low_before) = id_halves(frame, rows[tied]), id_halves(frame, rows[tied - 1])
    if not len(tied := tied[(high == high_before) & (low == low_before)]):
        return tied
    suspects, values = np.union1d(tied - 1, tied), dict[str, pa.Array]()
    for part in (frame.take(rows[suspects]), tags.take(entry[suspects])):
        columns = [column for column in map(column_of, part.column_names) if not is_marker(column)]
        values |= dict(zip(map(field, columns), plain(part, columns), strict=True))
    return np.delete(suspects, distinct(pa.table(values))[1])


def _gather(
    sources: Sequence[Ordered], fields: Sequence[str], source: Ints, starts: Ints, counts: Ints
) -> tuple[Frame, Ints, Mask]:
    """Read some entries. Return their rows, the order that has the entries as given, and which have not expired."""
    order, columns = np.lexsort([starts, source]), list(map(column_of, fields))
    frames, live = [], []
    for own in np.split(order, runs(source[order])[1:-1]):
        rows = sources[source[own[0]]]
        frame = rows.rows(fields, starts[own], counts[own])
        frames.append(frame if frame.column_names == fields == rows.fields else pa.table(plain(frame, columns), fields))
        live.append(rows.unexpired(frame))
    places = np.argsort(order)
    return (
        pa.concat_tables(frames).combine_chunks(),
        ranges(offsets(counts[order])[places], counts),
        np.concatenate(live),
    )
