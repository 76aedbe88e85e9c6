"""Decodes the VES events in Kafka records, for programs that consume them. `pbtwist.ves` exports these names."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from pbtwist.wire.ves import PERF3GPP, VesEvent

_AT_ONCE = 1000


class Measurement(NamedTuple):
    """A Measurement is one perf3gpp result. Its tags are those of the collector's table."""

    time: int  # This is the event's lastEpochMicrosec.
    sourceName: str
    eventName: str
    measuredEntityDn: str
    measInfoId: str
    measObjInstId: str
    measType: str
    value: int | float | None
    suspectFlag: bool


def decode(value: bytes) -> Any:
    """Return a VesEvent, whose `eventFields` its domain's class can parse. Bad bytes raise protobuf's DecodeError."""
    return VesEvent.FromString(value)


def measurements(
    values: Iterable[bytes], on_error: Callable[[bytes, str], object] | None = None
) -> Iterator[Measurement]:
    """Yield every result in some events, with its indexes resolved. Events of other domains are passed over.

    They are read up to a thousand at a time, which is far cheaper than one by one. An event that can't be read goes
    to `on_error` with the reason, or else raises ValueError.
    """
    if isinstance(values, bytes):
        raise TypeError("`values` holds many events; put a single one in a list")
    remaining = iter(values)
    while some := list(islice(remaining, _AT_ONCE)):
        yield from _read(some, on_error)


def _read(values: list[bytes], on_error: Callable[[bytes, str], object] | None) -> Iterator[Measurement]:
    # Arrow takes a while to load, and a program that only sends has no use for it.
    import pyarrow as pa
    import pyarrow.compute as pc

    from pbtwist.core.errors import Refusal
    from pbtwist.decoding.dialects.perf3gpp_results import open_events, read_results
    from pbtwist.decoding.values import or_zero

    faults: dict[int, str] = {}

    def refuse(owners: Any, refusal: Refusal) -> None:
        faults.update(dict.fromkeys(owners.tolist(), refusal.detail))

    names = ("domain", "eventName", "lastEpochMicrosec", "sourceName")
    header, payloads = open_events(pa.array(values, pa.binary()), names, refuse)
    results = read_results(header, pc.if_else(pc.equal(header["domain"], PERF3GPP.encode()), payloads, b""), refuse)
    for place, why in sorted(faults.items()):
        if on_error is None:
            raise ValueError(why)
        on_error(values[place], why)

    def spelled(tag: pa.DictionaryArray) -> Iterable[str]:
        return map(tag.dictionary.to_pylist().__getitem__, tag.indices.to_pylist())

    pairs = zip(results.integers.to_pylist(), results.reals.to_pylist(), strict=True)
    rows = zip(
        or_zero(header["lastEpochMicrosec"]).take(results.owners).to_pylist(),
        *map(spelled, results.tags.values()),
        [real if integer is None else integer for integer, real in pairs],
        results.suspect.to_pylist(),
        strict=True,
    )
    return (
        Measurement._make(row) for owner, row in zip(results.owners.tolist(), rows, strict=True) if owner not in faults
    )
