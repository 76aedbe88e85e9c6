"""Turns a column of numbers into integers that differ little from row to row, which Parquet then packs, and back.

A double with a few decimal places becomes a count of its last place, and one that came from a `float` that float's
bits. And as a step from one series to the next would widen the hundreds of differences that are packed with it, each
entry is shifted to start where the last ended. All of this is exact. An entry's *recipe* is its shift and its form.
"""

import numpy as np
import pyarrow as pa

from pbtwist.series.arrays import Ints, Numbers, count_in

PACKED_KINDS = ("int", "uint", "double")

_BITS, _FLOAT_BITS = 0, 1
_MOST_PLACES = 9
"""Any other form is 2 more than a number of decimal places."""
_SAMPLE = 256


def pack(values: pa.Array, bounds: Ints) -> tuple[pa.Array, Ints]:
    """Return the integers, and a recipe for each of the entries with these offsets."""
    counts, valid = np.diff(bounds), _valid(values)
    numbers, forms = _filled(values), np.full(len(counts), _BITS)
    integers = numbers.view(np.int64)
    if values.type == pa.float64():
        sample = numbers[:: len(numbers) // _SAMPLE + 1].copy()
        form = max((*range(2, _MOST_PLACES + 3), _FLOAT_BITS), key=lambda form: _survives(sample, form).sum())
        forms = form * (count_in(~_survives(numbers, form), bounds) == 0)
        integers = np.where(np.repeat(forms, counts), _integers(numbers, form), integers)

    known, ends = (
        (integers, bounds) if valid is None else (integers[valid], np.append(0, count_in(valid, bounds).cumsum()))
    )
    shifts, some = np.zeros(len(counts), np.int64), np.diff(ends) > 0
    firsts, lasts = known[ends[:-1][some]], known[ends[1:][some] - 1]
    shifts[some] = np.cumsum(firsts - np.append(0, lasts[:-1])[: len(firsts)])
    packed = pa.array(integers - np.repeat(shifts, counts), mask=None if valid is None else ~valid)
    return packed, np.column_stack([shifts, forms])


def unpack(packed: pa.Array, type: pa.DataType, recipes: Ints, counts: Ints) -> pa.Array:
    """Undo `pack` for some runs of rows, each of which has a recipe and a count."""
    (shifts, forms), valid = recipes.T, _valid(packed)
    integers = np.repeat(shifts, counts)
    integers += _filled(packed)
    numbers = integers.view(type.to_pandas_dtype())
    for form in set(forms.tolist()) - {_BITS} if type == pa.float64() else ():
        rows = slice(None) if (forms == form).all() else np.repeat(forms == form, counts)
        numbers[rows] = _doubles(integers[rows], form)
    return pa.array(numbers, mask=None if valid is None else ~valid)


def _valid(values: pa.Array) -> Numbers | None:
    return values.is_valid().to_numpy(zero_copy_only=False) if values.null_count else None


def _filled(values: pa.Array) -> Numbers:
    return (values.fill_null(0) if values.null_count else values).to_numpy()


def _integers(doubles: Numbers, form: int) -> Ints:
    with np.errstate(all="ignore"):  # What overflows does not survive.
        if form == _FLOAT_BITS:
            return doubles.astype(np.float32).view(np.int32).astype(np.int64)
        return np.rint(doubles * 10 ** (form - 2)).astype(np.int64) - np.signbit(doubles)  # So -0.0 is -1.


def _doubles(integers: Ints, form: int) -> Numbers:
    with np.errstate(all="ignore"):
        if form == _FLOAT_BITS:
            return integers.astype(np.int32).view(np.float32).astype(float)
        if not len(integers) or integers.min() >= 0:
            return integers / 10 ** (form - 2)
        return np.copysign((integers + (integers < 0)) / 10 ** (form - 2), integers)


def _survives(doubles: Numbers, form: int) -> Numbers:
    """Say which doubles come back from a form with every bit."""
    return _doubles(_integers(doubles, form), form).view(np.int64) == doubles.view(np.int64)
