"""VES events as rows. A domain with a `type` is read as that type, and perf3gpp otherwise by its own dialect."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal
from pbtwist.core.rows import Column, TableName
from pbtwist.decoding import times
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas
from pbtwist.decoding.dialects.flatten import Flattener, dialect_for
from pbtwist.decoding.dialects.perf3gpp_results import Instances, open_events, read_results
from pbtwist.decoding.groups import MessageGroup
from pbtwist.decoding.values import or_zero, text
from pbtwist.wire.ves import PERF3GPP

_TABLE = TableName(PERF3GPP, PERF3GPP)
_SERIES_FIELDS = ("eventName", "sourceName")
_DESCRIBING = ("eventType", "nfNamingCode", "nfcNamingCode", "nfVendorName", "reportingEntityName")


class Ves(Dialect):
    def open(self, batch: Batch, schemas: Schemas) -> Opened:
        domain = batch.kind.partition(":")[2]
        if name := schemas.library.domain_types.get(domain):
            dialect = dialect_for(name, schemas)
            return Opened.alike(batch, TypedPayload(dialect) if isinstance(dialect, Flattener) else dialect)
        untyped = Refusal("unknown_type", f"the VES domain {domain!r} no longer has a `type`")
        return Opened.alike(batch, Perf3gpp() if domain == PERF3GPP else untyped)


@dataclass(frozen=True)
class TypedPayload(Dialect):
    """A payload gives the rows that any message of its type would, tagged by the event's header."""

    flattener: Flattener

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        header, payloads = _open_headers(group, *_SERIES_FIELDS, *_DESCRIBING)
        path = f"{self.flattener.root.full_name}.commonEventHeader"
        tags = {
            Column(f"{path}.{name}", "string", tag=True, series=name in _SERIES_FIELDS): text(header[name])
            for name in (*_SERIES_FIELDS, *_DESCRIBING)
            if name in _SERIES_FIELDS or header[name].null_count < len(payloads)
        }
        yield from self.flattener.flatten(group, payloads, tags)


@dataclass(frozen=True)
class Perf3gpp(Dialect):
    """Each result makes a row. Integers and reals are two kinds of one column, so both stay exact."""

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        header, payloads = _open_headers(group, *_SERIES_FIELDS, "eventId", "startEpochMicrosec")
        results = read_results(header, payloads, group.refuse)
        yield
        columns = {Column(f"{PERF3GPP}.{name}", "string", True, True): names for name, names in results.tags.items()}
        columns[Column(f"{PERF3GPP}.value", "int")] = results.integers
        columns[Column(f"{PERF3GPP}.value", "double")] = results.reals
        columns[Column(f"{PERF3GPP}.suspectFlag", "bool")] = results.suspect
        starts = or_zero(header["startEpochMicrosec"]).take(results.owners)
        event_ids = text(or_zero(header["eventId"])).dictionary_encode().take(results.owners)
        columns[Column(f"{PERF3GPP}.startEpochMicrosec", "uint")] = starts
        columns[Column(f"{PERF3GPP}.granularityPeriod", "uint")] = results.periods
        columns[Column(f"{PERF3GPP}.eventId", "string")] = event_ids
        text_bytes = sum(
            pc.binary_length(names.dictionary).to_numpy().astype(np.int64)[names.indices.to_numpy()]
            for names in (*results.tags.values(), event_ids)
        )
        keep = group.afford(results.owners, len(columns), np.asarray(text_bytes))
        if not keep.all():
            columns = {column: values.filter(keep) for column, values in columns.items()}
        if used := {column: values for column, values in columns.items() if values.null_count < len(values)}:
            group.emit(_TABLE, results.owners[keep], used)


def _open_headers(group: MessageGroup, *names: str) -> tuple[Instances, pa.Array]:
    """Give each event the time in its header. Return those fields of the headers, and the payloads."""
    header, payloads = open_events(group.data, ("lastEpochMicrosec", *names), group.refuse)
    group.time[:] = times.from_numbers(header["lastEpochMicrosec"], "us")
    return header, payloads
