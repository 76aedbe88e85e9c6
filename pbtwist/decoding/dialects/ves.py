"""VES events as rows: perf3gpp by its own rules, and any other domain by the `type` of its route."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.config.ves import VesSettings
from pbtwist.core.errors import Refusal, SetupError
from pbtwist.core.rows import Column, TableName
from pbtwist.decoding import times
from pbtwist.decoding.dialects.perf3gpp_results import Instances, open_events, read_results
from pbtwist.decoding.flatten import Flattener
from pbtwist.decoding.groups import MessageGroup, Opened, Shape
from pbtwist.decoding.library import Library
from pbtwist.decoding.values import text
from pbtwist.journal.packing import Batch
from pbtwist.wire.ves import PERF3GPP

TABLE = TableName(PERF3GPP, PERF3GPP)
_SERIES = ("eventName", "sourceName")
_DESCRIBING = ("eventType", "nfNamingCode", "nfcNamingCode", "nfVendorName", "reportingEntityName")


class VesFormat:
    """Raises SetupError if a route's `type` is not in the library."""

    def __init__(self, library: Library, settings: VesSettings) -> None:
        self._shapes: dict[str, Shape] = {PERF3GPP: Perf3gpp()}
        for name, domain in settings.domains.items():
            if domain.type:
                flattener = library.flattener(domain.type)
                if isinstance(flattener, Refusal):
                    raise SetupError(
                        f"for the VES domain {name!r}, {flattener.detail}; a type's name starts with its package"
                    )
                self._shapes[name] = Typed(flattener)

    def open(self, batch: Batch) -> Opened:
        route = batch.kind.partition(":")[2]
        shape = self._shapes.get(route) or Refusal("unknown_type", f"the VES domain {route!r} no longer has a `type`")
        return Opened.alike(batch, shape)


@dataclass(frozen=True)
class Typed:
    """A payload gives the rows that any message of its type would, tagged by the event's header."""

    flattener: Flattener

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        header, payloads = _open(group, *_SERIES, *_DESCRIBING)
        path = f"{self.flattener.root.full_name}.commonEventHeader"
        tags = {
            Column(f"{path}.{name}", "string", tag=True, series=name in _SERIES): text(header[name])
            for name in (*_SERIES, *_DESCRIBING)
            if header[name].null_count < len(payloads)
        }
        yield from self.flattener.flatten(group, payloads, tags)


@dataclass(frozen=True)
class Perf3gpp:
    """A row for each result. Integers and reals are two kinds of one column, so both stay exact."""

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        results = read_results(*_open(group, *_SERIES), group.refuse)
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


def _open(group: MessageGroup, *names: str) -> tuple[Instances, pa.Array]:
    header, payloads = open_events(group.data, ("lastEpochMicrosec", *names), group.refuse)
    group.time[:] = times.from_numbers(header["lastEpochMicrosec"], "us")
    return header, payloads
