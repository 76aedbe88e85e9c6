"""Small steps that every dialect takes with the arrays that the reader gives."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa


def is_set(values: pa.Array) -> npt.NDArray[np.bool_]:
    return values.is_valid().to_numpy(zero_copy_only=False)


def or_zero(values: pa.Array) -> pa.Array:
    if not values.null_count:
        return values
    return values.fill_null(b"" if values.type == pa.binary() else False if values.type == pa.bool_() else 0)


def text(values: pa.Array) -> pa.Array:
    """Decode the values as UTF-8. Bytes that are not valid become \\xNN."""
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([None if each is None else _decode(each) for each in values.to_pylist()], pa.string())


def _decode(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
