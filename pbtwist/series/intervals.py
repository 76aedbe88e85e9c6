"""Finds the intervals of some series, by the rules under "Intervals" in docs/series.md.

Step `i` is from reading `i` to reading `i + 1`. Each rule is about a step that falls, or a zero, and those are few, so
a rule costs nothing where a counter just rises.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import Ints, Mask, Numbers, around, gap, ranges

WRAP = 1 << 32
WRAP_RATIO = 4.5
SPIKE_RATIO = 10
START_RATIO = 1000
REACH = 8
"""A rule looks this many steps away, so that it sees nine."""


class Intervals(NamedTuple):
    """Intervals come in *runs*, in which each starts where the last ended. A run is a range of the readings here."""

    times: Ints
    values: Numbers  # Wraps are added in.
    ignored: Ints  # These of the readings that were given are not here. They ascend.
    first: Ints  # This and the next two have an item for each run.
    last: Ints
    series: Ints
    confused: Ints  # Rule 3 leaves out the steps that end at these of the readings that were given.

    def place_of(self, given: Ints) -> Ints:
        """Return where some of the given readings are here. For one that is ignored, it is the one that follows."""
        return given - self.ignored.searchsorted(given)

    def given(self, places: Ints) -> Ints:
        """Undo `place_of`."""
        return places + (self.ignored - np.arange(len(self.ignored))).searchsorted(places, "right")


def find_intervals(times: Ints, values: Numbers, series: Ints, narrow: Callable[[Ints], Mask], unit: int) -> Intervals:
    """Readings are in order of series, time and value, with no exact repeats.

    `narrow` says which of some readings may wrap. `unit` is the value that stands for 1.
    """
    usable = series[1:] == series[:-1]
    falls = np.flatnonzero(usable & (values[1:] < values[:-1]))
    ignored = confused = falls[:0]
    if len(starts := _false_starts(values, series, usable)) or len(falls):
        zero = values == 0
        wraps = _wraps(times, values, zero, series, falls[narrow(falls) & narrow(falls + 1)], WRAP * unit)
        if len(wraps):
            turns = np.cumsum(np.bincount(wraps + 1, minlength=len(values)))
            values = values + (turns - turns[series.searchsorted(series)]).astype(values.dtype) * (WRAP * unit)
            falls = np.setdiff1d(falls, wraps, assume_unique=True)
        confused = _confused(series, falls[~zero[falls + 1]])
        usable[confused] = False
        if len(ignored := np.union1d(starts, _ignored(values, zero, series, falls))):
            kept = np.delete(np.arange(len(values)), ignored)
            usable = np.logical_and.reduceat(usable[: kept[-1]], kept[:-1])
            times, values, series = times[kept], values[kept], series[kept]
        usable &= values[1:] >= values[:-1]
    breaks = np.flatnonzero(~(usable & (times[1:] > times[:-1])))
    first, last = np.append(0, breaks + 1), np.append(breaks, len(times) - 1)
    first, last = first[first < last], last[first < last]
    return Intervals(times, values, ignored, first, last, series[first], confused + 1)


def rises(start: Numbers, end: Numbers) -> Numbers:
    """Subtract readings of one run. Integers give unsigned ones, since they may differ by more than 2**63."""
    return end - start if end.dtype.kind == "f" else (end - start).view(np.uint64)


def _within(series: Ints, readings: Ints, step: int | Ints) -> tuple[Ints, Mask]:
    """Return the readings so many further on, and whether each is of the same series."""
    places = np.clip(readings + step, 0, len(series) - 1)
    return places, (places == readings + step) & (series[places] == series[readings])


def _resumes(zero: Mask, falls: Ints) -> Ints:
    """Return the reading after the one to which each step falls, or after all of a run of zeros."""
    after_zeros = np.append(np.flatnonzero(zero[:-1] > zero[1:]) + 1, len(zero))
    return np.where(zero[falls + 1], after_zeros[after_zeros.searchsorted(falls + 2)], falls + 2)


def _wraps(times: Ints, values: Numbers, zero: Mask, series: Ints, falls: Ints, turn: int) -> Ints:
    if not len(falls):
        return falls
    following, exists = _within(series, falls, _resumes(zero, falls) - falls)
    falls = falls[~(zero[falls + 1] & exists & (values[following] > values[falls]))]
    rate = np.full(len(falls), np.nan)
    for step in (*range(-1, -REACH - 1, -1), *range(1, REACH + 1)):
        (start, has_start), (end, has_end) = _within(series, falls, step), _within(series, falls, step + 1)
        found = np.isnan(rate) & has_start & has_end & (values[end] >= values[start]) & (times[end] > times[start])
        found &= (step < 0) | ~zero[falls + 1]
        start, end = start[found], end[found]
        rate[found] = gap(values[start], values[end]) / (times[end] - times[start])
    implied = gap(values[falls], values[falls + 1]) + turn
    return falls[(implied > 0) & (implied <= WRAP_RATIO * rate * (times[falls + 1] - times[falls]))]


def _ignored(values: Numbers, zero: Mask, series: Ints, falls: Ints) -> Ints:
    """Return the zeros, the single lower readings and the single higher ones that rule 2 ignores."""
    resumes = _resumes(zero, falls)
    following, exists = _within(series, falls, resumes - falls)
    dips = exists & (values[following] >= values[falls])

    peaks = falls[~dips]
    before, exists = _within(series, peaks, -1)
    across = gap(values[before], values[peaks + 1])
    spikes = exists & ~zero[before] & ~zero[peaks + 1] & (across >= 0)
    spikes &= gap(values[before], values[peaks]) > SPIKE_RATIO * across
    return np.append(ranges(falls[dips] + 1, (resumes - falls - 1)[dips]), peaks[spikes])


def _false_starts(values: Numbers, series: Ints, within: Mask) -> Ints:
    """Return the zeros at the start of a series that rule 2 ignores. `within` says which steps stay in one series."""
    firsts = np.append(0, np.flatnonzero(~within) + 1)[: len(values)]
    firsts = firsts[values[firsts] == 0]
    zeros = 1 + (values[_within(series, firsts, 1)[0]] == 0)
    (count, _), (following, exists) = _within(series, firsts, zeros), _within(series, firsts, zeros + 1)
    rise = gap(values[count], values[following])
    false = exists & (rise > 0) & (values[count].astype(float) > START_RATIO * rise)
    return ranges(firsts[false], zeros[false])


def _confused(series: Ints, falls: Ints) -> Ints:
    """Return the steps that lie among some nine of which three fall."""
    first, third = falls[:-2], falls[2:]
    close = (third - first <= REACH) & (series[first] == series[third])
    first, third = first[close], third[close]
    starts = np.maximum(third - REACH, series.searchsorted(series[first]))
    ends = np.minimum(first + REACH + 1, series.searchsorted(series[first], "right") - 1)
    return around(starts, ends, len(series))
