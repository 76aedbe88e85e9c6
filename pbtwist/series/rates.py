"""Adds intervals up into each group's increase and rate, as "INCREASE and RATE" in docs/series.md says.

Time is counted in microseconds, and a range of it includes its start and not its end. An interval is alive from just
after its first reading, up to and including its second, so it has some time in the bucket in which it ends.

A *life* is a stretch of time in which one series is alive, in one group. In a bucket that lies wholly inside a life,
the series has the full weight, whatever the others do, and its rate is simply added. Only a life's first and last
bucket need weighing. A long range is worked through in *windows*, and what is known of a bucket that spans two is
carried over.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import NEVER, Hashes, Ints, Numbers, count_in, look_up, mix, numbered, owners, runs
from pbtwist.series.intervals import Intervals
from pbtwist.series.thinning import Grid

PERIOD_OF = 5
"""A series' period is the median of this many intervals."""

Columns = dict[str, Numbers]


class Lives(NamedTuple):
    intervals: Intervals
    bounds: Ints  # These are the offsets of each life's intervals. The rest have an item for each life.
    group: Ints  # It is negative for a life that the query does not want.
    start: Ints
    end: Ints
    names: tuple[Hashes, Hashes]  # The window before knew the series by the first, and the next will by the second.

    @classmethod
    def of(cls, intervals: Intervals, groups: Ints, names: tuple[Hashes, Hashes], confused: Ints) -> "Lives":
        """`groups` has an item for each interval, and `names` for each series. `confused` is from `find_intervals`."""
        reading, series, start, end, _ = intervals
        followed = np.append((series[1:] == series[:-1]) & (start[1:] == end[:-1]), False)
        lasts = np.flatnonzero(~followed | np.append(groups[1:] != groups[:-1], True))
        recent = lasts[:, None] - np.arange(PERIOD_OF)
        own = (recent >= 0) & (series[recent.clip(0)] == series[lasts, None])
        own &= confused.searchsorted(reading[recent.clip(0)]) == confused.searchsorted(reading[lasts, None])
        lengths = np.sort(np.where(own, end[recent.clip(0)] - start[recent.clip(0)], NEVER), axis=1)
        period = lengths[np.arange(len(lasts)), own.sum(axis=1) // 2]
        following = np.minimum(lasts + 1, len(series) - 1)
        resumes = np.where((following > lasts) & (series[following] == series[lasts]), start[following], NEVER)
        bounds, of = np.append(0, lasts + 1), series[lasts]
        dies = np.minimum(end[lasts] + period, resumes)
        return cls(intervals, bounds, groups[lasts], start[bounds[:-1]] + 1, dies + 1, (names[0][of], names[1][of]))


class Totals(NamedTuple):
    """Each array has an item for each row of the answer. An increase is `high` * 2**32 + `low` + `real`."""

    group: Ints
    bucket: Ints
    rate: Numbers  # It is for each microsecond.
    high: Ints
    low: Ints
    real: Numbers


_NONE = np.empty(0, np.int64)
_NO_NAMES = np.empty(0, np.uint64)
_NO_LIVES = Lives(Intervals(*[_NONE] * 5), np.zeros(1, np.int64), _NONE, _NONE, _NONE, (_NO_NAMES, _NO_NAMES))
_INCREASE = ("high", "low", "real")
_SUMMED = ("rise", "length", "alive", "alive_all", "covered", "covered_all", *_INCREASE)


class Adder:
    """Give it the lives of a window, in any number of calls of `add`, and then call `finish`."""

    def __init__(self, width: int, increases: bool) -> None:
        self._width = width
        self._sums = ("rise", "length", *(_INCREASE if increases else ()))
        self._parts: dict[str, list[Columns]] = defaultdict(list)
        self._carried: tuple[Columns, Columns] | None = None

    @property
    def carries(self) -> bool:
        return self._carried is not None

    def rename(self, names: tuple[Hashes, Hashes]) -> None:
        """Take in both names of some series. One that was carried into the window may have no life in it."""
        if self._carried:
            edges, order = self._carried[0], np.argsort(names[0])
            places, found = look_up(names[0][order], edges["name"])
            edges["next_name"][found] = names[1][order[places[found]]]

    def add(self, lives: Lives, window: Grid) -> None:
        width, (_, _, start, end, exact), firsts = self._width, lives.intervals, lives.bounds[:-1]
        lasts, wanted, rise = lives.bounds[1:] - 1, lives.group >= 0, exact.astype(float)
        extent = {
            "group": lives.group,
            "start": lives.start,
            "end": lives.end,
            "settled": end[firsts],
            "heard": end[lasts],
        }
        known = sum(len(each["group"]) for each in self._parts["lives"])
        self._parts["lives"].append(_where(extent, wanted))
        low, high = np.maximum(lives.start, window.start), np.minimum(lives.end, window.end + 1)
        alive = wanted & (low < high)
        first_bucket, last_bucket = low // width, np.where(alive, (high - 1) // width, -1)
        life, bucket, lengths = owners(lives.bounds), end // width, end - start
        early, late = end < window.start, end > window.end

        # A *cell* is the intervals of one life that end in one bucket.
        cells = runs(life, np.where(early, -1, np.where(late, -2, bucket)) if early.any() or late.any() else bucket)[
            :-1
        ]
        summed = {"rise": rise, "length": lengths, **(_split(exact) if len(self._sums) > 2 else {})}
        sums = {name: _sum_runs(values, cells) for name, values in summed.items()}
        of, at = life[cells], bucket[cells]
        counted = alive[of] & ~(early[cells] | late[cells])
        inner = counted & (at > first_bucket[of]) & (at < last_bucket[of])
        rates = sums["rise"] / sums["length"]
        found = {"group": lives.group[of], "bucket": at, "rate": rates, **{n: sums[n] for n in self._sums[2:]}}
        self._parts["inner"].append(_where(found, inner))

        # An interval covers the buckets between those of its readings, and after the last, that rate goes on.
        long = np.flatnonzero(lengths > width)
        which, own = np.append(long, lasts), np.append(life[long], np.arange(len(lasts)))
        lowest = np.maximum(np.append(start[long] // width, bucket[lasts]), first_bucket[own]) + 1
        beyond = np.minimum(np.append(bucket[long], last_bucket), last_bucket[own])
        covers = {"group": lives.group[own], "from": lowest, "to": beyond, "rate": rise[which] / lengths[which]}
        self._parts["covers"].append(_where(covers, lowest < beyond))

        # An *edge* is a life's first or last bucket, with its cell there if it has one.
        opening, closing = np.flatnonzero(alive), np.flatnonzero(last_bucket > first_bucket)
        own = np.append(opening, closing)
        over = np.append(
            count_in(early, lives.bounds)[opening], (np.diff(lives.bounds) - count_in(late, lives.bounds))[closing]
        )
        covering = np.minimum(firsts[own] + over, lasts[own])
        edge_bucket = np.append(first_bucket[opening], last_bucket[closing])
        edges = {
            "group": lives.group[own],
            "bucket": edge_bucket,
            "life": known + np.cumsum(wanted)[own] - 1,
            "name": lives.names[0][own],
            "next_name": lives.names[1][own],
            "start": np.maximum(low[own], edge_bucket * width),
            "end": np.minimum(high[own], (edge_bucket + 1) * width),
            "rate": rise[covering] / lengths[covering],
        }
        outer = np.flatnonzero(counted & ~inner)
        opens = at[outer] == first_bucket[of[outer]]
        places = np.where(opens, opening.searchsorted(of[outer]), len(opening) + closing.searchsorted(of[outer]))
        for name in self._sums:
            edges[name] = np.zeros(len(own), sums[name].dtype)
            edges[name][places] = sums[name][outer]
        self._parts["edges"].append(edges)

    def finish(self, window: Grid, is_last: bool) -> Iterator[Totals]:
        """Give the rows of all the buckets that end by the window's end."""
        self.add(_NO_LIVES, window)  # Even a window with no readings must finish what was carried into it.
        inner, covers, lives, edges = (_joined(self._parts.pop(name)) for name in ("inner", "covers", "lives", "edges"))
        edges, shares = self._weighed(edges, lives, window)
        if self._carried:
            edges, shares = _joined([self._carried[0], edges]), _joined([self._carried[1], shares])
        edges = _by_series(edges)
        self._carried = None
        if not is_last and (window.end + 1) % self._width:
            unfinished = window.end // self._width
            carried = _where(edges, edges["bucket"] == unfinished)
            carried["name"] = carried["next_name"].copy()
            self._carried = carried, _where(shares, shares["bucket"] == unfinished)
            edges, shares = (_where(each, each["bucket"] != unfinished) for each in (edges, shares))
        if len(inner["group"]) or edges["length"].any():
            yield self._rows(inner, covers, edges, shares)

    def _weighed(self, edges: Columns, lives: Columns, window: Grid) -> tuple[Columns, Columns]:
        """Find how long each edge is alive, and how long any series of its group is, in its bucket and this window.

        Each length comes twice: without the first and last period of its group's stretch, and as `_all`, with them.
        """
        stretch_of, stretches = _stretches(lives)
        stretch = stretch_of[edges.pop("life")]
        own = {name: values[stretch] for name, values in stretches.items()}
        start, end, rate = edges.pop("start"), edges.pop("end"), edges.pop("rate")
        edges["alive"], edges["alive_all"] = _overlap(start, end, own["settled"], own["heard"] + 1), end - start
        edges["covered"], edges["covered_all"] = rate * edges["alive"], rate * edges["alive_all"]

        _, firsts = numbered(_pair(stretch, edges["bucket"]))
        own, bucket = _where(own, firsts), edges["bucket"][firsts]
        low = np.maximum(np.maximum(bucket * self._width, window.start), own["start"])
        high = np.minimum(np.minimum((bucket + 1) * self._width, window.end + 1), own["end"])
        any_alive = _overlap(low, high, own["settled"], own["heard"] + 1)
        return edges, {"group": edges["group"][firsts], "bucket": bucket, "any": any_alive, "any_all": high - low}

    def _rows(self, inner: Columns, covers: Columns, edges: Columns, shares: Columns) -> Totals:
        """Rows are numbered in order of group and bucket, so that a cover is a range of them."""
        groups, buckets = (
            np.concatenate([each[name] for each in (inner, edges, shares)]) for name in ("group", "bucket")
        )
        ticks, firsts = numbered(buckets)
        used = np.sort(buckets[firsts])
        rows, firsts = numbered(codes := groups * len(used) + used.searchsorted(buckets[firsts])[ticks])
        order = np.argsort(codes[firsts])
        firsts, rows, count = firsts[order], np.argsort(order)[rows], len(firsts)
        of_inner, of_edge, of_share = np.split(rows, np.cumsum([len(inner["group"]), len(edges["group"])]))

        rate = np.bincount(of_inner, inner["rate"], count).astype(float)
        starts, ends = (
            codes[firsts].searchsorted(covers["group"] * len(used) + used.searchsorted(covers[n]))
            for n in ("from", "to")
        )
        rate += _spread(starts, ends, covers["rate"], count)
        any_alive, any_at_all = (np.bincount(of_share, shares[name], count)[of_edge] for name in ("any", "any_all"))
        trimmed, ended = any_alive > 0, edges["length"] > 0
        own = edges["rise"] / np.maximum(edges["length"], 1)
        whole = np.where(trimmed, any_alive, any_at_all)
        share, covered = (np.where(trimmed, edges[n], edges[f"{n}_all"]) / whole for n in ("alive", "covered"))
        rate += np.bincount(of_edge, np.where(ended, own * share, covered), count)

        exists = np.zeros(count, bool)
        exists[of_inner] = exists[of_edge[ended]] = True
        increase = [np.zeros(count, kind) for kind in (np.int64, np.int64, float)]
        for total, name in zip(increase, self._sums[2:], strict=False):
            np.add.at(total, np.append(of_inner, of_edge), np.append(inner[name], edges[name]))
        return Totals(*(values[exists] for values in (groups[firsts], buckets[firsts], rate, *increase)))


def _where(columns: Columns, which: Numbers) -> Columns:
    return {name: values[which] for name, values in columns.items()}


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _sum_runs(values: Numbers, starts: Ints) -> Numbers:
    return values if len(starts) == len(values) else np.add.reduceat(values, starts)


def _overlap(start: Ints, end: Ints, other_start: Ints, other_end: Ints) -> Ints:
    return np.maximum(0, np.minimum(end, other_end) - np.maximum(start, other_start))


def _pair(first: Numbers, second: Numbers) -> Hashes:
    return mix(first.astype(np.uint64)) + second.astype(np.uint64)


def _split(rises: Numbers) -> Columns:
    """Split whole numbers in halves, which can be summed without overflow, and keep the others apart."""
    real = np.zeros(len(rises))
    if rises.dtype.kind == "f":
        is_whole = (rises == np.floor(rises)) & (rises < 2.0**64)
        real, rises = np.where(is_whole, 0, rises).astype(float), np.where(is_whole, rises, 0).astype(np.uint64)
    rises = rises.view(np.uint64)
    return {"high": (rises >> 32).view(np.int64), "low": (rises & 0xFFFFFFFF).view(np.int64), "real": real}


def _by_series(edges: Columns) -> Columns:
    """Make one edge of all that a series has in a bucket: several lives, or one that spans windows."""
    numbers, firsts = numbered(_pair(_pair(edges["group"], edges["bucket"]), edges["name"]))
    merged = _where(edges, firsts)
    if len(firsts) < len(numbers):
        for name in edges.keys() & _SUMMED:
            merged[name][:] = 0
            np.add.at(merged[name], numbers, edges[name])
    return merged


def _stretches(lives: Columns) -> tuple[Ints, Columns]:
    """Find the stretches in which some series of a group is alive, and which of them each life is in.

    Births and deaths are sorted together. A stretch starts where the count of the living rises from 0, and ends where
    it falls to 0. It has `settled` from its first birth, and `heard` from its last death.
    """
    count = len(lives["group"])
    times, marks = np.append(lives["start"], lives["end"]), np.append(lives["settled"], lives["heard"])
    is_death = np.arange(2 * count) >= count
    order = np.lexsort([marks, times * 2 + is_death, np.tile(lives["group"], 2)])
    ends = np.cumsum(1 - 2 * is_death[order]) == 0
    firsts, lasts = order[np.roll(ends, 1)], order[ends]
    stretch = np.empty(2 * count, np.int64)
    stretch[order] = np.cumsum(ends) - ends
    return stretch[:count], {
        "start": times[firsts],
        "end": times[lasts],
        "settled": marks[firsts],
        "heard": marks[lasts],
    }


def _spread(starts: Ints, ends: Ints, values: Numbers, size: int) -> Numbers:
    """Add each value to a range of an array of zeros, in time that does not grow with the ranges' lengths.

    A running sum would leave rounding errors of large rates in the small ones after them. So a range's odd ends are
    added here, and its even middle in an array half as long, whose items each stand for two.
    """
    open_ = starts < ends
    if not open_.any():
        return np.zeros(size)
    starts, ends, values = starts[open_], ends[open_], values[open_]
    odd = np.bincount(starts, values * (starts & 1), size) + np.bincount(ends - 1, values * (ends & 1), size)
    return odd + np.repeat(_spread(starts + 1 >> 1, ends >> 1, values, size + 1 >> 1), 2)[:size]
