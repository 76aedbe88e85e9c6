"""Estimates how many series some raw rows have, to find the tables that compaction would do no good."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.series.blocks import Header
from pbtwist.series.frames import Frame, column_of, distinct, joined, plain, whole
from pbtwist.series.views import View
from pbtwist.stores.contract import Bundle

MOST_ROWS = 8_000_000
"""This many rows are enough to judge by."""

_READINGS = 4
"""Rows are left raw unless their series have this many on average."""
_FEW_SERIES = 1000
_VALUES, _SHARE = 500, 20
"""The sample has at most so many values of its tag, and about one in so many, so that it stays small."""
_MOST_SAMPLED = 500_000


def is_scattered(view: View, raw: Sequence[Bundle]) -> tuple[bool, int]:
    """Say whether nearly every row is a series of its own, and for how many rows that holds.

    A few rows of many series look the same, so they pass if the table's blocks have about as many.
    """
    usual = max([_FEW_SERIES, *(Header.parse(each.header).entries for each in view.snapshot.bundles if each.header)])
    listed, series, rows = list(accumulate(each.rows for each in raw)), 0.0, 0
    for (series, rows), so_far in zip(_estimates(view, raw), listed, strict=False):
        if rows >= min(series * _READINGS, MOST_ROWS):
            break
        expected = min(rows * listed[-1] // max(so_far, 1), MOST_ROWS)  # A bundle's own count may be a guess.
        if series > max(expected / _READINGS, usual):
            return True, expected  # The rows that are not yet read could only add series.
    return series > max(rows / _READINGS, usual), rows


def _estimates(view: View, bundles: Sequence[Bundle]) -> Iterator[tuple[float, int]]:
    """After each bundle, give the number of series and of rows so far, until the sample is full.

    It has the rows with one of a few values of one tag, so a series is either counted whole or not at all.
    """
    sample, sampled, rows = None, list[Frame](), 0
    for bundle in bundles:
        for frame in view.frames(bundle, view.identity.columns):
            name, values = sample = sample or _sample(frame)
            rows += len(frame)
            if name in frame.column_names:
                kept = frame.filter(pc.is_in(frame[name], values)) if values else frame
                sampled.append(pa.table(plain(kept, list(map(column_of, kept.column_names))), kept.column_names))
        count = sum(map(len, sampled))
        yield rows * len(distinct(joined(sampled))[1]) / count if count else 0, rows
        if count > _MOST_SAMPLED:
            return


def _sample(frame: Frame) -> tuple[str, pa.Array | None]:
    """Choose the most varied tag, and some of its values. With None for those, all rows count.

    A tag won't do if one value has many of the rows, as the estimate would depend on whether that one is chosen.
    """
    counts = {name: whole(frame[name]).value_counts() for name in frame.column_names}
    even = [name for name, own in counts.items() if pc.max(own.field("counts")).as_py() * _SHARE < len(frame)]
    if not even:
        return frame.column_names[0], None
    name = max(even, key=lambda each: len(counts[each]))
    step = max(_SHARE, len(counts[name]) // _VALUES + 1)
    return name, counts[name].field("values")[::step].cast(column_of(name).type)
