"""Reads the headers of many events at once. An event's `eventFields` are never opened.

Unlike statistics, headers go through upb as their real type: consumers will parse them strictly, so whatever
Java's parser refuses, bad UTF-8 included, must be refused here.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError
from ptars import HandlerPool

from pbtwist.core.rows import byte_offsets
from pbtwist.decoding.reader import as_list
from pbtwist.decoding.values import is_set, or_zero
from pbtwist.wire.protofiles import build_pool, message_class
from pbtwist.wire.unknown_fields import as_java_writes
from pbtwist.wire.ves import LISTENER_VERSION, REQUIRED, WRONG_LISTENER_VERSION, CommonEventHeader


def _events_of(header: list[dict[str, Any]] | None, syntax: str = "proto2") -> Any:
    """Return the class of a list of events that have only a header, which has these fields, or is bytes if none."""
    file = FileDescriptorProto(name="events.proto", syntax=syntax)
    kind: dict[str, Any] = {"type": F.TYPE_MESSAGE, "type_name": ".Header"} if header else {"type": F.TYPE_BYTES}
    file.message_type.add(name="Header", field=header)
    file.message_type.add(name="Event").field.add(name="header", number=1, **kind)
    file.message_type.add(name="Events").field.add(name="all", number=1, label="LABEL_REPEATED", type_name=".Event")
    return message_class(build_pool([file]), "Events")


def _columns(*names: str) -> Callable[[bytes], pa.Array]:
    """Return a function from the events that upb wrote to a struct array of these fields of their headers.

    With no names, it gives each header's bytes. upb writes no empty or zero field of proto3, so when they are read as
    proto2, those are nulls.
    """
    events = _events_of([each for each in _FIELDS if each["name"] in names]).DESCRIPTOR
    to_arrow = HandlerPool([events.file]).get_for_message(events).list_to_record_batch
    return lambda written: to_arrow([written]).column(0).values.field(0)


_FIELDS = [
    {"name": field.name, "number": field.number, "type": F.TYPE_INT32 if field.enum_type else field.type}
    for field in CommonEventHeader.DESCRIPTOR.fields
]
_Events = _events_of(_FIELDS, "proto3")
_for_routing = _columns(*REQUIRED, "stndDefinedNamespace")
_times = _columns("lastEpochMicrosec")
_whole = _columns()
_STANDARD = pa.scalar("stndDefined")

_MOST_UNKNOWN_BYTES = 4096
"""A header's unknown fields are sorted only up to this size, as that is done in Python and holds up the reactor."""


class Headers(NamedTuple):
    faults: dict[int, str]  # This says what is wrong with each invalid event, by its place.
    places: npt.NDArray[np.intp]  # The valid events are at these places, and the fields below describe them.
    routes: pa.DictionaryArray
    stamped: npt.NDArray[np.float64]  # This is each header's lastEpochMicrosec.


def read_headers(events: pa.Array) -> Headers:
    wire, offsets = as_list(_without_payloads(events))
    faults: dict[int, str] = {}
    try:
        parsed = _Events.FromString(wire)
    except DecodeError:
        parsed = _Events()
        for place, (start, end) in enumerate(pairwise(offsets.tolist())):
            try:
                parsed.MergeFrom(_Events.FromString(wire[start:end]))
            except DecodeError:
                parsed.all.add()
                faults[place] = "the payload is not a VesEvent"
    headers = _for_routing(parsed.SerializeToString())
    columns = dict(zip(headers.type.names, headers.flatten(), strict=True))

    def fail(bad: npt.NDArray[np.bool_], why: str) -> None:
        for place in np.flatnonzero(bad).tolist():
            faults.setdefault(place, why)

    for name in REQUIRED:
        if columns[name].null_count:
            fail(~is_set(columns[name]), f"the header lacks {name}")
    versions = columns["vesEventListenerVersion"].fill_null("").dictionary_encode()
    wrong = np.array([not re.fullmatch(LISTENER_VERSION, each) for each in versions.dictionary.to_pylist()])
    fail(wrong[versions.indices.to_numpy()], WRONG_LISTENER_VERSION)

    places = np.delete(np.arange(len(events)), list(faults))
    domains = columns["domain"]
    routes = pc.if_else(pc.equal(domains, _STANDARD), columns["stndDefinedNamespace"].fill_null(""), domains)
    stamped = or_zero(columns["lastEpochMicrosec"]).to_numpy()[places].astype(np.float64)
    return Headers(faults, places, routes.take(places).dictionary_encode(), stamped)


def read_keys(events: Sequence[pa.Array]) -> tuple[list[bytes], npt.NDArray[np.float64]]:
    """Return each valid event's header, written afresh as HV-VES writes a record's key, and its lastEpochMicrosec."""
    heads = pa.concat_arrays(map(_without_payloads, events))
    written = _Events.FromString(as_list(heads)[0]).SerializeToString()
    keys = (headers := _whole(written)).to_pylist()
    if len(suspects := _may_have_unknown_fields(headers)):
        # upb writes unknown fields last, as Java does, but in the order in which they came.
        parsed = _Events.FromString(as_list(heads.take(suspects))[0])
        parsed.DiscardUnknownFields()
        tidy = cache(lambda fields: as_java_writes(fields) if len(fields) <= _MOST_UNKNOWN_BYTES else fields)
        for at, known in zip(suspects.tolist(), _whole(parsed.SerializeToString()).to_pylist(), strict=True):
            keys[at] = known + tidy(keys[at][len(known) :])
    return keys, _times(written).field(0).to_numpy().astype(np.float64)


def _may_have_unknown_fields(headers: pa.Array) -> npt.NDArray[np.intp]:
    """Return the places of the valid headers, as upb wrote them, in which anything may follow the last known field.

    That field is vesEventListenerVersion, whose tag is 92 01, or the stndDefinedNamespace after it, whose tag is 9A 01.
    Every valid header has the first. So where 92 01 occurs just once in a header, it is that tag. One at 80 with the
    length 5 ends at 88, and there the header must end too, or have only a namespace left. A random id holds 92 01 by
    chance in one header of a few thousand, which is why each header is judged by itself.
    """
    ends = byte_offsets(headers)[1:]
    data = np.frombuffer(headers.buffers()[2], np.uint8, ends[-1])
    tags = np.flatnonzero(data[:-2] == 0x92)
    tags = tags[data[tags + 1] == 0x01]
    owners, lengths = np.searchsorted(ends, tags, "right"), data[tags + 2]
    after, end = tags + 3 + lengths, ends[owners]
    low, high, length = (data.take(after + step, mode="clip") for step in range(3))
    has_namespace = (low == 0x9A) & (high == 0x01) & (length < 0x80) & (after + 3 + length == end)
    is_suspect = np.bincount(owners, minlength=len(headers)) != 1
    is_suspect[owners[(lengths > 0x7F) | ~((after == end) | has_namespace)]] = True
    return np.flatnonzero(is_suspect)


def _without_payloads(events: pa.Array) -> pa.Array:
    """Cut `eventFields` off each event that is a header and then those, so that parsing doesn't copy them.

    No payload is touched. New offsets make each event two values, and the first of each pair is taken. If events lie at
    [0, 100, 250] and their headers end at 20 and 130, the new offsets are [0, 20, 100, 130, 250]. An event of any other
    form is cut at its end, and so stays whole.
    """
    offsets = byte_offsets(events)
    data = np.frombuffer(events.buffers()[2], np.uint8)
    starts, ends = offsets[:-1], offsets[1:]

    def skip(at: npt.NDArray[np.integer], tag: int) -> npt.NDArray[np.int64]:
        """Return where each field at `at` ends, or a place beyond all data if it has another tag or is over 2 MiB.

        `two` and `three` are 1 where the length has a second and a third byte, so multiplying by them replaces a
        branch. The bytes AC 02 give two = 1, three = 0 and the length 0x2C | 2 << 7, which is 300.
        """
        found, low, middle, high = (data.take(at + step, mode="clip").astype(np.int64) for step in range(4))
        two = low >> 7
        three = two & middle >> 7
        length = low & 0x7F | two * (middle & 0x7F) << 7 | three * high << 14
        return np.where((found == tag) & (three * high < 0x80), at + 2 + two + three + length, 1 << 40)

    cuts = skip(starts, 0x0A)
    pieces = np.repeat(offsets, 2)[:-1]
    pieces[1::2] = np.where(skip(cuts, 0x12) == ends, cuts, ends)
    halves = pa.Array.from_buffers(pa.binary(), 2 * len(events), [None, pa.py_buffer(pieces), events.buffers()[2]])
    return halves.take(np.arange(0, len(halves), 2))
