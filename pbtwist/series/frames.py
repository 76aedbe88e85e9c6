"""A *frame* is an Arrow table of some rows, with fields named after their columns. One that it lacks is null."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pbtwist.core.numbers import NUMBER_TEXT
from pbtwist.core.rows import TIME, Column
from pbtwist.series.arrays import Hashes, Ints, Mask, Numbers, mix, numbered

Frame: TypeAlias = pa.Table

NUMBER_KINDS = ("int", "uint", "decimal", "double")
NANO = 10**9


def field(column: Column) -> str:
    return f"{column.name}:{column.kind}"


@lru_cache(4096)
def column_of(name: str) -> Column:
    own, _, kind = name.rpartition(":")
    return Column(own, kind)


T = field(TIME)


def joined(frames: Sequence[Frame]) -> Frame:
    return frames[0] if len(frames) == 1 else pa.concat_tables(frames, promote_options="default")


def only(frame: Frame, fields: Iterable[str]) -> Frame:
    present = set(frame.column_names)
    return frame.select([name for name in dict.fromkeys(fields) if name in present])


def whole(values: pa.ChunkedArray) -> pa.Array:
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def unpacked(flags: pa.BooleanArray) -> Mask:
    """Turn booleans that have no nulls into a mask, ten times as fast as Arrow does."""
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1], np.uint8), bitorder="little")
    return bits[flags.offset : flags.offset + len(flags)].view(bool)


def plain(frame: Frame, columns: Sequence[Column]) -> list[pa.Array]:
    """Return these columns without dictionaries."""
    present = set(frame.column_names)
    return [
        whole(frame[field(column)]).cast(column.type) if field(column) in present else pa.nulls(len(frame), column.type)
        for column in columns
    ]


def expanded_size(frame: Frame) -> int:
    """Return at least about as many bytes as the rows would take without dictionaries."""
    size = frame.nbytes
    for values in frame.columns:
        for chunk in values.chunks if pa.types.is_dictionary(values.type) else ():
            size += len(chunk) * longest(chunk.dictionary)
    return size


def longest(values: pa.Array) -> int:
    is_text = values.type in (pa.string(), pa.binary())
    return pc.max(pc.binary_length(values)).as_py() or 0 if is_text else 0


def _encoded(values: pa.ChunkedArray) -> tuple[Ints, pa.Array]:
    """Return each row's place among the distinct values, and those. A null has the place after the last."""
    array = whole(values)
    if pa.types.is_list(array.type):  # Arrow can't compare lists, and only a query that groups by one needs it to.
        array = pa.array([each if each is None else repr(each) for each in array.to_pylist()], pa.string())
    array = array.dictionary_encode()
    places = array.indices.fill_null(len(array.dictionary)) if array.null_count else array.indices
    return places.to_numpy(), array.dictionary


def distinct(frame: Frame) -> tuple[Ints, Ints]:
    """Number the rows exactly as `numbered` does values."""
    return numbered(coded(frame))


def coded(frame: Frame) -> Ints:
    """Give each row a code, which it shares with just the rows that are equal to it.

    Each column's place among its distinct values is one digit of a code. The columns [a, b, a] and [x, x, y] have the
    places [0, 1, 0] and [0, 0, 1]. With null, each has three possible values, so the codes are [0, 3, 1].
    """
    codes, possible = np.zeros(len(frame), np.int64), 1
    for values in frame.columns:
        places, dictionary = _encoded(values)
        if len(dictionary) > 1 or values.null_count:
            if possible * (len(dictionary) + 1) >= 1 << 63:
                codes, possible = numbered(codes)[0], len(frame)
            codes *= len(dictionary) + 1
            codes += places
            possible *= len(dictionary) + 1
    return codes


def hashed(frame: Frame, name: str) -> tuple[Hashes, Mask]:
    """Hash a field's values with its column's name, and say which are empty or absent. An absent value hashes to 0.

    A value goes by its text, so that a series outlives a change in the type of its key.
    """
    places, values = _encoded(frame[name])
    if values.type == pa.float64():
        values = pc.add(values, 0.0)  # This turns -0.0 into 0.0.
    texts = (values if values.type == pa.binary() else values.cast(pa.string()).cast(pa.binary())).to_pylist()
    own = np.uint64(xxhash.xxh3_64_intdigest(column_of(name).name.encode()))
    hashes = mix(np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts)) ^ own)
    filled = np.fromiter(map(bool, texts), bool, len(texts))
    return np.append(hashes, np.uint64(0))[places], ~np.append(filled, False)[places]


def compacted(values: pa.ChunkedArray) -> pa.DictionaryArray:
    """Return the values with a dictionary of just those that are used."""
    array = whole(values).dictionary_encode()
    used = array.indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(used.indices, array.dictionary.take(used.dictionary), safe=False)


class Counted(NamedTuple):
    """A counter has a field for each of its kinds."""

    fields: Sequence[str]

    @property
    def name(self) -> str:
        return column_of(self.fields[0]).name

    @property
    def unit(self) -> int:
        """This value stands for 1. Decimals count in billionths, unless other kinds must stay exact beside them."""
        return NANO if all(column_of(name).kind == "decimal" for name in self.fields) else 1


def numbers(frame: Frame, counter: Counted) -> tuple[Numbers, Mask | None]:
    """Return a counter's finite values, and the rows that have them, unless all do."""
    parts, masks = [], []
    for array in (each for values in only(frame, counter.fields).columns for each in _numeric(whole(values))):
        if array.type == pa.float64() and (finite := pc.is_finite(array)).false_count:
            array = pc.if_else(finite, array, None)
        if array.null_count == len(array):
            continue
        masks.append(unpacked(array.is_valid()) if array.null_count else None)
        array = array.drop_null() if array.null_count else array
        if pa.types.is_decimal(array.type):
            parts.append(_billionths(array) if counter.unit == NANO else _billionths(array) / np.longdouble(NANO))
        else:
            parts.append(array.to_numpy())
    if len(parts) == 1:
        return parts[0], masks[0]
    rows = np.concatenate([np.empty(0, np.int64), *map(np.flatnonzero, masks)])  # type: ignore[arg-type]
    return end_to_end(parts)[np.argsort(rows)], np.bincount(rows, minlength=len(frame)) > 0


def _numeric(array: pa.Array) -> list[pa.Array]:
    """Return the values without a dictionary. Text gives two arrays: of the counts in it, and of its other numbers."""
    if pa.types.is_dictionary(array.type):
        return [each.take(array.indices) for each in _numeric(array.dictionary)]
    if array.type != pa.string():
        return [array]
    text = pc.if_else(pc.match_substring_regex(array, f"^{NUMBER_TEXT}$"), pc.ascii_trim(array, " +"), None)
    fits = pc.and_(pc.less_equal(pc.binary_length(text), 20), pc.less_equal(pc.ascii_lpad(text, 20), str(2**64 - 1)))
    is_count = pc.and_(pc.ascii_is_decimal(text), fits)
    return [pc.if_else(is_count, text, None).cast(pa.uint64()), pc.if_else(is_count, None, text).cast(pa.float64())]


def end_to_end(parts: Sequence[Numbers]) -> Numbers:
    """Join arrays of numbers without rounding any. numpy would make doubles of signed and unsigned integers."""
    parts = [part for part in parts if len(part)] or [np.empty(0, np.uint64)]
    if len({part.dtype for part in parts}) == 1:
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    natural = all(part.dtype.kind != "f" and part.min() >= 0 for part in parts)
    return np.concatenate(parts, dtype=np.uint64 if natural else np.longdouble, casting="unsafe")


def _billionths(decimals: pa.Array) -> Numbers:
    """A decimal is a 128-bit count of billionths, whose upper half nearly always just repeats the sign."""
    low, high = np.frombuffer(decimals.buffers()[1], np.int64, 2 * len(decimals), 16 * decimals.offset).reshape(-1, 2).T
    return low.copy() if (high == low >> 63).all() else high * np.longdouble(2**64) + low.astype(np.uint64)
