"""Works out percentiles of rates for each group, as billing needs, before DuckDB sees them.

DuckDB would hash the tags of every rate, and hold all the rates in memory, where a month's would not fit. Here each
series' rates come in *runs*, which go to a file as they are. Then the runs are read back, one group at a time.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from tempfile import SpooledTemporaryFile

import numpy as np
import pyarrow as pa

from pbtwist.query.database import Batches
from pbtwist.query.errors import QueryTooLarge
from pbtwist.query.session import Session
from pbtwist.series.arrays import offsets, runs
from pbtwist.series.frames import distinct

_ADVICE = "narrow the time range, add a condition or use longer buckets"


def percentiles(
    session: Session, batches: Batches, series: str, schema: pa.Schema, ranks: Sequence[Fraction]
) -> Iterator[pa.RecordBatch]:
    """Give rows of the schema, which has the keys of a group and then a field for each rank.

    The batches are a RateInput's. Their field `series` has a dictionary, with one item for each series.
    """
    keys, room = schema.names[: -len(ranks)], session.room
    with SpooledTemporaryFile(room.memory // 4, dir=str(room.folder)) as file:
        tags, lengths, held = [], [], 0
        for batch in batches:
            bounds = runs(batch[series].indices.to_numpy())
            values = (batch[name].take(bounds[:-1]).cast(schema.field(name).type) for name in keys)
            tags.append(pa.table([np.zeros(len(bounds) - 1, np.int8), *values], ["", *keys]))
            lengths.append(np.diff(bounds))
            file.write(batch["rate"].to_numpy().data)
            if file.tell() > room.disk or (held := held + tags[-1].nbytes + 40 * len(bounds)) > room.memory // 2:
                raise QueryTooLarge(f"the rates need more than `query_memory` and `query_disk` allow; {_ADVICE}")
        if not tags:
            return
        groups, firsts = distinct(listed := pa.concat_tables(tags))
        order, places = np.argsort(groups, kind="stable"), 8 * offsets(np.concatenate(lengths))
        sizes = np.bincount(groups, np.diff(places)).astype(np.int64)
        if sizes.max() > room.memory // 2:
            raise QueryTooLarge(f"one group's rates need more than `query_memory` allows; {_ADVICE}")

        nearest = np.array([np.maximum(0, -(-sizes // 8 * rank.numerator // rank.denominator) - 1) for rank in ranks])
        found, starts, ends = np.empty((len(ranks), len(firsts))), places[order], places[order + 1]
        for group, (first, end) in enumerate(pairwise(runs(groups[order]).tolist())):
            session.job.check()
            data = bytearray()
            for start, stop in zip(starts[first:end].tolist(), ends[first:end].tolist(), strict=True):
                file.seek(start)
                data += file.read(stop - start)
            rates = np.frombuffer(data)
            rates.partition(own := nearest[:, group])
            found[:, group] = rates[own]
    yield from pa.table([*listed.take(firsts).columns[1:], *found], schema=schema).to_batches()
