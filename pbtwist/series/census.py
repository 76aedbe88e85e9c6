"""Estimates how many series some raw rows have, to find the tables that compaction would do no good."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.series.frames import Frame, column_of, distinct, joined, plain, whole
from pbtwist.series.views import View
from pbtwist.stores.contract import Bundle

MOST_ROWS = 8_000_000
"""This many rows are enough to judge by."""
_VALUES, _SHARE = 500, 20
"""The sample has at most so many values of its tag, and about one in so many, so that it stays small."""
_MOST_SAMPLED = 500_000


def count_series(view: View, bundles: Sequence[Bundle], enough: float) -> tuple[float, int]:
    """Return the estimate, and the number of rows that it is for. Reading stops once a series has `enough` on average.

    It is made from the rows that have one of a few values of one tag, so a series is either counted whole or not at
    all.
    """
    sample, sampled, series, rows = None, list[Frame](), 0.0, 0
    for bundle in bundles:
        for frame in view.frames(bundle, view.identity.columns):
            name, values = sample = sample or _sample(frame)
            rows += len(frame)
            if name in frame.column_names:
                kept = frame.filter(pc.is_in(frame[name], values)) if values else frame
                sampled.append(pa.table(plain(kept, list(map(column_of, kept.column_names))), kept.column_names))
        count = sum(map(len, sampled))
        series = rows * len(distinct(joined(sampled))[1]) / count if count else 0
        if rows >= min(series * enough, MOST_ROWS) or count > _MOST_SAMPLED:
            break
    return series, rows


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
