"""Builds VES events that a collector will accept, and frames them. Nothing here does I/O."""

import time
import uuid
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from google.protobuf.message import Message

from pbtwist.wire import wtp
from pbtwist.wire.ves import PERF3GPP, Perf3gppFields, VesEvent


def event(domain: str, source: str, fields: Message | bytes = b"", **header: Any) -> Any:
    """Return a VesEvent about `source`, dated now, with all that a collector requires. `header` sets header fields."""
    end = header.get("lastEpochMicrosec") or time.time_ns() // 1000
    required = {
        "version": "1.0",
        "domain": domain,
        "priority": "NORMAL",
        "eventId": str(uuid.uuid4()),
        "eventName": header.get("stndDefinedNamespace") or domain,
        "lastEpochMicrosec": end,
        "startEpochMicrosec": end,
        "reportingEntityName": source,
        "sourceName": source,
        "vesEventListenerVersion": "7.2",
    }
    return VesEvent(commonEventHeader=required | header, eventFields=_bytes(fields))


def perf3gpp(
    source: str,
    results: Mapping[str, Mapping[str, float | None]],
    *,
    group: str | None = None,
    entity: str = "",
    period: int = 60,
    **header: Any,
) -> Any:
    """Return a perf3gpp event for the `period` seconds just ended. `results` are by object, then by measurement type.

    `group` becomes measInfoId, and `entity` becomes measuredEntityDn. A result is an int, a float or None.
    """
    names = dict.fromkeys(name for values in results.values() for name in values)
    index = {name: number for number, name in enumerate(names, 1)}
    fields = Perf3gppFields(
        perf3gppFieldsVersion="1.0",
        measDataCollection={"formatVersion": "28.550 2.0", "granularityPeriod": period, "measuredEntityDn": entity},
    )
    info = fields.measDataCollection.measInfo.add(sMeasInfoId=group, sMeasTypes={"sMeasType": list(index)})
    for instance, values in results.items():
        add = info.measValues.add(sMeasObjInstId=instance).measResults.add
        for name, value in values.items():
            if value is None:
                add(p=index[name], isNull=True)
            elif isinstance(value, int | Integral):
                add(p=index[name], iValue=int(value))
            else:
                add(p=index[name], rValue=value)
    end = header.get("lastEpochMicrosec") or time.time_ns() // 1000
    times = {"lastEpochMicrosec": end, "startEpochMicrosec": max(1, end - period * 10**6)}
    return event(PERF3GPP, source, fields, **times | header)


def frame(event: Message | bytes) -> bytes:
    """Return an event's bytes as they go over the Wire Transfer Protocol."""
    return wtp.frame(_bytes(event))


def _bytes(message: Message | bytes) -> bytes:
    return message.SerializeToString() if isinstance(message, Message) else message
