"""Finds the intervals of some series, by the rules under "Intervals" in docs/series.md.

Step `i` is from reading `i` to reading `i + 1`. Each rule is about a step that falls, and those are few, so a rule
costs nothing where a counter just rises.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import Ints, Mask, Numbers, around, ranges

WRAP = 1 << 32
WRAP_RATIO = 4.5
SPIKE_RATIO = 10
REACH = 8
"""A rule looks this many steps away, so that it sees nine."""


class Intervals(NamedTuple):
    """They are in order of series and time."""

    reading: Ints  # An interval ends at this one.
    series: Ints
    start: Ints
    end: Ints
    rise: Numbers  # It is unsigned if the readings are integers.


def find_intervals(
    times: Ints, values: Numbers, series: Ints, narrow: Callable[[Ints], Mask], unit: int
) -> tuple[Intervals, Ints]:
    """Return the intervals, and the readings at which a step ends that rule 3 leaves out.

    Readings are in order of series, time and value, with no exact repeats. `narrow` says which of some readings may
    wrap. `unit` is the value that stands for 1.
    """
    usable = series[1:] == series[:-1]
    falls = np.flatnonzero(usable & (values[1:] < values[:-1]))
    kept, confused = None, falls[:0]
    if len(falls):
        zero = values == 0
        wraps = _wraps(times, values, zero, series, falls[narrow(falls) & narrow(falls + 1)], WRAP * unit)
        if len(wraps):
            turns = np.cumsum(np.bincount(wraps + 1, minlength=len(values)))
            values = values + (turns - turns[series.searchsorted(series)]).astype(values.dtype) * (WRAP * unit)
            falls = np.setdiff1d(falls, wraps, assume_unique=True)
        confused = _confused(series, falls[~zero[falls + 1]])
        usable[confused] = False
        if len(ignored := _ignored(values, zero, series, falls)):
            kept = np.delete(np.arange(len(values)), ignored)
            usable = np.logical_and.reduceat(usable[: kept[-1]], kept[:-1])
            times, values, series = times[kept], values[kept], series[kept]
        usable &= values[1:] >= values[:-1]
    steps = np.flatnonzero(usable & (times[1:] > times[:-1]))
    ends = steps + 1
    rises = np.diff(values)[steps]
    rises = rises if rises.dtype.kind == "f" else rises.view(np.uint64)
    return Intervals(
        ends if kept is None else kept[ends], series[steps], times[steps], times[ends], rises
    ), confused + 1


def _gap(low: Numbers, high: Numbers) -> Numbers:
    """Subtract without overflow, and round only the result."""
    return (high.astype(np.longdouble) - low).astype(float)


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
        rate[found] = _gap(values[start], values[end]) / (times[end] - times[start])
    implied = _gap(values[falls], values[falls + 1]) + turn
    return falls[(implied > 0) & (implied <= WRAP_RATIO * rate * (times[falls + 1] - times[falls]))]


def _ignored(values: Numbers, zero: Mask, series: Ints, falls: Ints) -> Ints:
    """Return the zeros, the single lower readings and the single higher ones that rule 2 ignores."""
    resumes = _resumes(zero, falls)
    following, exists = _within(series, falls, resumes - falls)
    dips = exists & (values[following] >= values[falls])

    peaks = falls[~dips]
    before, exists = _within(series, peaks, -1)
    across = _gap(values[before], values[peaks + 1])
    spikes = exists & ~zero[before] & ~zero[peaks + 1] & (across >= 0)
    spikes &= _gap(values[before], values[peaks]) > SPIKE_RATIO * across
    return np.append(ranges(falls[dips] + 1, (resumes - falls - 1)[dips]), peaks[spikes])


def _confused(series: Ints, falls: Ints) -> Ints:
    """Return the steps that lie among some nine of which three fall."""
    first, third = falls[:-2], falls[2:]
    close = (third - first <= REACH) & (series[first] == series[third])
    first, third = first[close], third[close]
    starts = np.maximum(third - REACH, series.searchsorted(series[first]))
    ends = np.minimum(first + REACH + 1, series.searchsorted(series[first], "right") - 1)
    return around(starts, ends, len(series))
