"""Adds intervals up into each group's increase and rate, as "INCREASE and RATE" in docs/series.md says.

In a bucket that lies wholly inside a life, the series has the full weight, whatever the others do, and its rate is
simply added. Only a life's first and last bucket need weighing. A long range is worked through in *windows*, and what
is known of a bucket that spans two is carried over.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import Hashes, Ints, Numbers, mix, numbered, places_among
from pbtwist.series.intervals import rises
from pbtwist.series.lives import Lives
from pbtwist.series.thinning import Grid

Columns = dict[str, Numbers]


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
_NO_LIVES = Lives(_NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE, (_NO_NAMES, _NO_NAMES))
_FEW_ROWS = 1 << 19
_INCREASE = ("high", "low", "real")
_SUMMED = ("rise", "length", "alive", "alive_all", "covered", "covered_all", *_INCREASE)


class Adder:
    """Give it the lives of a window, in any number of calls of `add`, and then call `finish`."""

    def __init__(self, width: int, increases: bool) -> None:
        self._width = width
        self._increases = increases
        self._parts: dict[str, list[Columns]] = defaultdict(list)
        self._carried: tuple[Columns, Columns] | None = None

    @property
    def carries(self) -> bool:
        return self._carried is not None

    def rename(self, names: tuple[Hashes, Hashes]) -> None:
        """Take in both names of some series. One that was carried into the window may have no life in it."""
        if self._carried:
            self._parts["names"].append({"name": names[0], "next_name": names[1]})

    def add(self, lives: Lives, window: Grid) -> None:
        width, times, values = self._width, lives.times, lives.values
        known = sum(len(each["group"]) for each in self._parts["lives"])
        marks = {"settled": times[lives.first + 1], "heard": times[lives.last]}
        self._parts["lives"].append({"group": lives.group, "start": lives.start, "end": lives.end, **marks})
        low, high = np.maximum(lives.start, window.start), np.minimum(lives.end, window.end + 1)
        alive = np.flatnonzero(low < high)
        first, last, group, low, high = (each[alive] for each in (lives.first, lives.last, lives.group, low, high))
        opening, closing = low // width, (high - 1) // width

        # A *cell* is the intervals of one life that end in one bucket. Cell `i` is from point `i` to point `i + 1`.
        buckets = window.buckets(times)
        is_point = np.append(buckets[1:] != buckets[:-1], True)[: len(times)]
        is_point[first] = is_point[last] = True
        points = np.flatnonzero(is_point)
        at, read, buckets = times.take(points), values.take(points), buckets.take(points)
        length, rise, bucket = np.diff(at), rises(read[:-1], read[1:]), buckets[1:]
        head, tail = points.searchsorted(first), points.searchsorted(last)  # A life has the cells between these.
        begin = head + (at[head + 1] < window.start)
        end = np.maximum(begin, tail - (at[tail] > window.end))
        opens = (begin < end) & (bucket.take(begin, mode="clip") == opening)
        closes = (begin + opens < end) & (bucket[end - 1] == closing)

        # It is quicker to add up the cells that are not inner ones in a group of their own than to leave them out.
        counts = np.diff(np.column_stack([begin + opens, end - closes]).ravel(), prepend=0, append=len(bucket))
        groups = np.full(len(counts), spare := group.min(initial=1 << 31) - 1)
        groups[1::2] = group
        with np.errstate(all="ignore"):
            cells = {"bucket": bucket, "rate": rise.astype(float) / length, **self._increase(rise)}
            inner = _by_row(cells | {"group": np.repeat(groups, counts)})
        self._add_inner(_where(inner, slice(inner["group"].searchsorted(spare, "right"), None)))

        def rate_of(steps: Ints) -> Numbers:
            return rises(values[steps], values[steps + 1]).astype(float) / (times[steps + 1] - times[steps])

        # An interval covers the buckets between those of its readings, and after the last, that rate goes on.
        long = np.flatnonzero(np.diff(buckets) > 1)
        life = tail.searchsorted(long, "right")
        long, life = (each[np.append(head, len(points))[life] <= long] for each in (long, life))
        steps, life = np.append(points[long], last - 1), np.append(life, np.arange(len(last)))
        lowest = np.maximum(np.append(buckets[long], buckets[tail]), opening[life]) + 1
        beyond = np.minimum(np.append(bucket[long], closing), closing[life])
        covers = _where({"group": group[life], "from": lowest, "to": beyond, "rate": steps}, lowest < beyond)
        self._parts["covers"].append(covers | {"rate": rate_of(covers["rate"])})

        # An *edge* is a life's first or last bucket, with its cell there if it has one.
        twice = np.flatnonzero(closing > opening)
        life, edge = np.append(np.arange(len(alive)), twice), np.append(opening, closing[twice])
        has_cell = np.append(opens, closes[twice])
        cell = np.append(begin, end[twice] - 1) * has_cell
        edges = {
            "group": group[life],
            "bucket": edge,
            "life": known + alive[life],
            "name": lives.names[0][alive[life]],
            "next_name": lives.names[1][alive[life]],
            "start": np.maximum(low[life], edge * width),
            "end": np.minimum(high[life], (edge + 1) * width),
            "rate": rate_of(np.minimum(points[np.append(begin, end[twice])], last[life] - 1)),
            "rise": (own := np.where(has_cell, rise[cell], rise.dtype.type(0))).astype(float),
            "length": length[cell] * has_cell,
        }
        self._parts["edges"].append(edges | self._increase(own))

    def start_again(self) -> None:
        """Forget all that has been given since the last `finish`."""
        self._parts.clear()

    def _increase(self, rises: Numbers) -> Columns:
        return _split(rises) if self._increases else {}

    def _add_inner(self, sums: Columns) -> None:
        """The sums of several calls are added together whenever they have doubled in number."""
        parts = self._parts["inner"]
        parts.append(sums)
        if sum(len(each["group"]) for each in parts) > 2 * len(parts[0]["group"]) + _FEW_ROWS:
            parts[:] = [_by_row(_joined(parts))]

    def finish(self, window: Grid, is_last: bool) -> Iterator[Totals]:
        """Give the rows of all the buckets that end by the window's end."""
        self.add(_NO_LIVES, window)  # Even a window with no readings must finish what was carried into it.
        inner, covers, lives, edges = (_joined(self._parts.pop(name)) for name in ("inner", "covers", "lives", "edges"))
        edges, shares = self._weighed(edges, lives, window)
        if self._carried:
            if names := self._parts.pop("names", None):
                _rename(self._carried[0], _joined(names))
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
        named = (np.concatenate([each[name] for each in (inner, edges, shares)]) for name in ("group", "bucket"))
        rows, groups, buckets = _number_rows(*named)
        count = len(groups)
        of_inner, of_edge, of_share = np.split(rows, np.cumsum([len(inner["group"]), len(edges["group"])]))

        rate = np.bincount(of_inner, inner["rate"], count).astype(float)
        if len(covers["rate"]):
            used = np.sort(buckets[numbered(buckets)[1]])
            codes = groups * len(used) + used.searchsorted(buckets)
            ends = [
                codes.searchsorted(covers["group"] * len(used) + used.searchsorted(covers[n])) for n in ("from", "to")
            ]
            rate += _spread(ends[0], ends[1], covers["rate"], count)
        any_alive, any_at_all = (np.bincount(of_share, shares[name], count)[of_edge] for name in ("any", "any_all"))
        trimmed, ended = any_alive > 0, edges["length"] > 0
        own = edges["rise"] / np.maximum(edges["length"], 1)
        whole = np.where(trimmed, any_alive, any_at_all)
        share, covered = (np.where(trimmed, edges[n], edges[f"{n}_all"]) / whole for n in ("alive", "covered"))
        rate += np.bincount(of_edge, np.where(ended, own * share, covered), count)

        exists = np.zeros(count, bool)
        exists[of_inner] = exists[of_edge[ended]] = True
        increase = [np.zeros(count, kind) for kind in (np.int64, np.int64, float)]
        for total, name in zip(increase, _INCREASE, strict=True) if self._increases else ():
            np.add.at(total, np.append(of_inner, of_edge), np.append(inner[name], edges[name]))
        kept = slice(None) if exists.all() else exists
        return Totals(*(values[kept] for values in (groups, buckets, rate, *increase)))


def _where(columns: Columns, which: Numbers | slice) -> Columns:
    return {name: values[which] for name, values in columns.items()}


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _rename(edges: Columns, names: Columns) -> None:
    places = places_among(edges["name"], names["name"])
    known = places < len(names["name"])
    edges["next_name"][known] = names["next_name"][places[known]]


def _number_rows(groups: Ints, buckets: Ints) -> tuple[Ints, Ints, Ints]:
    """Number the pairs of group and bucket in their order. Return each item's number, and each number's pair."""
    if not len(groups):
        return groups, groups, buckets
    least_group, least = groups.min(), buckets.min()
    width = int(buckets.max() - least) + 1
    if (possible := int(groups.max() - least_group + 1) * width) > 4 * len(groups) + 1024:
        used, places = np.unique(buckets, return_inverse=True)
        codes, numbers = np.unique(groups * len(used) + places, return_inverse=True)
        return numbers, codes // len(used), used[codes % len(used)]
    # Most of the possible pairs occur, so marking them is quicker than sorting.
    codes, occurs = groups * width, np.zeros(possible, bool)
    codes += buckets
    codes -= least_group * width + least
    occurs[codes] = True
    found = np.flatnonzero(occurs)
    return (
        codes if len(found) == possible else (np.cumsum(occurs) - 1)[codes],
        found // width + least_group,
        found % width + least,
    )


def _by_row(cells: Columns) -> Columns:
    rows, groups, buckets = _number_rows(cells.pop("group"), cells.pop("bucket"))
    sums = {name: np.zeros(len(groups), values.dtype) for name, values in cells.items()}
    for name, values in cells.items():
        np.add.at(sums[name], rows, values)
    return sums | {"group": groups, "bucket": buckets}


def _overlap(start: Ints, end: Ints, other_start: Ints, other_end: Ints) -> Ints:
    return np.maximum(0, np.minimum(end, other_end) - np.maximum(start, other_start))


def _pair(first: Numbers, second: Numbers) -> Hashes:
    return mix(first.astype(np.uint64)) + second.astype(np.uint64)


def _split(rises: Numbers) -> Columns:
    """Split the whole parts in halves, which can be summed without overflow, and keep the fractions apart."""
    real = np.zeros(len(rises))
    if rises.dtype.kind == "f":
        whole = np.where(rises < 2.0**64, np.floor(rises), 0)
        real, rises = (rises - whole).astype(float), whole.astype(np.uint64)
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
