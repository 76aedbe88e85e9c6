"""Says whether two series report side by side. One counter has one key at a time, so they are then two counters."""

from collections import defaultdict

import numpy as np

from pbtwist.series.arrays import Hashes, Ints, Mask, offsets, runs
from pbtwist.series.thinning import Grid

BRIEF = 10
"""Two are together only briefly if it is for at most one part in so many of the time in which each is present."""
MOST = 0.75
"""A namesake fills an absence if it is present for more than this share of it."""

Span = tuple[int, int]


class Presence:
    """A label, such as a key, is *present* through each step that stays with it and is not long."""

    def __init__(self) -> None:
        self._spans: dict[int, list[Span]] = defaultdict(list)
        self._shared: dict[tuple[int, int], tuple[Ints, Ints]] = {}

    def note(self, labels: Hashes, times: Ints, pieces: Ints, part: Grid) -> None:
        """Take in what some readings say of a part of the time. `pieces` changes at each series and long step."""
        bounds = runs(pieces, labels)
        starts, ends = np.maximum(times[bounds[:-1]], part.start), np.minimum(times[bounds[1:] - 1], part.end + 1)
        for label, start, end in zip(
            *(v[starts < ends].tolist() for v in (labels[bounds[:-1]], starts, ends)), strict=True
        ):
            self._spans[label].append((start, end))

    def side_by_side(self, absent: int, other: int, near: Span, absence: Span, bounce: int) -> bool:
        """Say whether both are present at once, near an absence of the first. Ask only when all has been noted.

        A sender that bounces between two addresses is present at both for a few steps. So a brief time together, of up
        to `bounce`, does not count if the other fills the absence, as it does after a move.
        """
        if not (together := self._together(absent, other, *near)):
            return False
        if together > bounce or not self.fills(other, *absence):
            return True
        return any(BRIEF * together > self._together(each, each, *near) for each in (absent, other))

    def fills(self, label: int, start: int, end: int) -> bool:
        return bool(self._together(label, label, start, end) > MOST * (end - start))

    def may_fill(self, labels: Hashes, starts: Ints, ends: Ints, part: Grid) -> Mask:
        """Say which labels could each fill an absence. Only `part` has been noted, so the rest counts as present."""
        first, last = (times.clip(part.start, part.end + 1) for times in (starts, ends))
        missed, order = last - first, np.argsort(labels)
        for own in np.split(order, runs(labels[order])[1:-1]):
            spans = self._spans[int(labels[own[0]])]
            since, until = _both(spans, spans)
            totals, until = offsets(until - since), np.append(0, until)
            for sign, times in (1, first[own]), (-1, last[own]):
                # The time present before a moment is that of the spans that have begun, less what the last has to go.
                begun = since.searchsorted(times)
                missed[own] += sign * (totals[begun] - np.maximum(0, until[begun] - times))
        return ends - starts - missed > MOST * (ends - starts)

    def _together(self, one: int, other: int, start: int, end: int) -> int:
        """Return for how long both are present between these two times."""
        if (one, other) not in self._shared:
            self._shared[one, other] = _both(self._spans[one], self._spans[other])
        starts, ends = self._shared[one, other]
        near = slice(ends.searchsorted(start, "right"), starts.searchsorted(end))
        return int((np.minimum(ends[near], end) - np.maximum(starts[near], start)).sum())


def _both(one: list[Span], other: list[Span]) -> tuple[Ints, Ints]:
    """Return the starts and the ends of the pieces of time that are in a span of each list, in order."""
    own = [np.sort(np.array(spans, np.int64).reshape(-1, 2), axis=0).T for spans in (one, other)]
    edges = np.unique(np.concatenate(own, axis=None))
    # A time is in some span if more of them have started than ended.
    first, second = (
        starts.searchsorted(edges[:-1], "right") > ends.searchsorted(edges[:-1], "right") for starts, ends in own
    )
    return edges[:-1][first & second], edges[1:][first & second]
