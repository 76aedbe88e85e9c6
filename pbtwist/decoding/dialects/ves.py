"""VES events as rows. A domain with a `type` is read as that type, and perf3gpp otherwise by its own dialect."""

from collections.abc import Iterator
from dataclasses import dataclass

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal
from pbtwist.core.rows import Column
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas
from pbtwist.decoding.dialects.flatten import Flattener, dialect_for
from pbtwist.decoding.dialects.perf3gpp import SERIES_FIELDS, Perf3gpp, open_headers
from pbtwist.decoding.groups import MessageGroup
from pbtwist.decoding.values import text
from pbtwist.wire.ves import PERF3GPP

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
        header, payloads = open_headers(group, *SERIES_FIELDS, *_DESCRIBING)
        path = f"{self.flattener.root.full_name}.commonEventHeader"
        tags = {
            Column(f"{path}.{name}", "string", tag=True, series=name in SERIES_FIELDS): text(header[name])
            for name in (*SERIES_FIELDS, *_DESCRIBING)
            if header[name].null_count < len(payloads)
        }
        yield from self.flattener.flatten(group, payloads, tags)
