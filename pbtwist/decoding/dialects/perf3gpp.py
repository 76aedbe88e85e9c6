"""The dialect of perf3gpp events, which makes a row of each result."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import Column, TableName
from pbtwist.decoding import times
from pbtwist.decoding.dialects.dialect import Dialect
from pbtwist.decoding.dialects.perf3gpp_results import Instances, open_events, read_results
from pbtwist.decoding.groups import MessageGroup
from pbtwist.wire.ves import PERF3GPP

TABLE = TableName(PERF3GPP, PERF3GPP)
SERIES_FIELDS = ("eventName", "sourceName")


@dataclass(frozen=True)
class Perf3gpp(Dialect):
    """Integers and reals are two kinds of one column, so both stay exact."""

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        results = read_results(*open_headers(group, *SERIES_FIELDS), group.refuse)
        yield
        columns = {Column(f"{PERF3GPP}.{name}", "string", True, True): names for name, names in results.tags.items()}
        columns[Column(f"{PERF3GPP}.value", "int")] = results.integers
        columns[Column(f"{PERF3GPP}.value", "double")] = results.reals
        columns[Column(f"{PERF3GPP}.suspectFlag", "bool")] = results.suspect
        tag_bytes = sum(
            pc.binary_length(names.dictionary).to_numpy().astype(np.int64)[names.indices.to_numpy()]
            for names in results.tags.values()
        )
        keep = group.afford(results.owners, len(columns), np.asarray(tag_bytes))
        if not keep.all():
            columns = {column: values.filter(keep) for column, values in columns.items()}
        if used := {column: values for column, values in columns.items() if values.null_count < len(values)}:
            group.emit(TABLE, results.owners[keep], used)


def open_headers(group: MessageGroup, *names: str) -> tuple[Instances, pa.Array]:
    """Give each event the time in its header. Return those fields of the headers, and the payloads."""
    header, payloads = open_events(group.data, ("lastEpochMicrosec", *names), group.refuse)
    group.time[:] = times.from_numbers(header["lastEpochMicrosec"], "us")
    return header, payloads
