"""Reads the Arrow answer of a statement, for `pbtwist.client.sql`."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc


def read_answer(data: bytes) -> pa.Table:
    table = pa.ipc.open_stream(data).read_all().combine_chunks()
    return pa.table([_plainest(values) for values in table.columns], table.column_names)


def _plainest(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Make decimals integers or doubles, if that changes none of their digits. pandas would keep them as objects.

    DuckDB gives every sum of integers as a decimal, since it may pass 64 bits.
    """
    if pa.types.is_decimal(values.type):
        with suppress(pa.ArrowInvalid):
            if not values.type.scale:
                return values.cast(pa.int64())
            doubles = values.cast(pa.string()).cast(pa.float64())
            if pc.all(pc.equal(doubles.cast(pa.string()).cast(values.type), values), min_count=0).as_py():
                return doubles
    return values
