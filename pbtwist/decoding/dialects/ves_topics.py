"""VES events from a Kafka topic, which no router has checked or sorted by domain."""

from dataclasses import replace

import numpy as np

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas
from pbtwist.decoding.dialects.ves import Ves
from pbtwist.decoding.ves_headers import read_headers
from pbtwist.wire.ves import PERF3GPP

OTHER_NAMES = {"hvMeas": PERF3GPP}
"""HV-VES's design has this name for perf3gpp. Unless it has a route of its own, its events go by that domain's."""


class VesOfAnyDomain(Ves):
    """If a batch's kind names no domain, each event goes by the one in its header."""

    def open(self, batch: Batch, schemas: Schemas) -> Opened:
        if ":" in batch.kind:
            return super().open(batch, schemas)
        headers, typed = read_headers(batch.frames["data"]), schemas.library.domain_types
        dialects: list[Dialect | Refusal] = []
        for name in headers.routes.dictionary.to_pylist():
            domain = name if name in typed else OTHER_NAMES.get(name, name)
            if domain in typed or domain == PERF3GPP:
                dialects += super().open(replace(batch, kind=f"ves:{domain}"), schemas).dialects
            else:
                dialects.append(
                    Refusal("unknown_type", f"the VES domain {name[:100]!r} has no `type` in [ves.domains]")
                )
        dialect_of = np.zeros(len(batch), np.int64)
        dialect_of[headers.places] = headers.routes.indices.to_numpy()
        dialect_of[list(headers.faults)] = len(dialects) + np.arange(len(headers.faults))
        dialects += [Refusal("invalid", why) for why in headers.faults.values()]
        return Opened(batch.frames["data"], np.zeros(len(batch), np.int64), dialects, dialect_of)
