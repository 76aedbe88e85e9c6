"""Reads the results in many perf3gpp payloads into columns, and replaces their indexes with the names they refer to."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import Descriptor

from pbtwist.core.errors import Refusal
from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.limits import MAX_ROWS
from pbtwist.decoding.reader import reader_of_fields
from pbtwist.decoding.values import is_set, or_zero, text
from pbtwist.wire.ves import Perf3gppFields, VesEvent

Refuse = Callable[[Indexes, Refusal], None]
"""Such a function is told which events can't be used. Their other results are still given."""


class Instances:
    """This holds many instances of one message type as columns. `owners` has the place of each one's event."""

    def __init__(
        self, message_type: Descriptor, data: pa.Array, owners: Indexes, refuse: Refuse, names: Sequence[str] = ()
    ) -> None:
        self.owners = owners
        self._refuse = refuse
        fields = {field.name: field for field in message_type.fields if not names or field.name in names}
        self._types = {name: field.message_type for name, field in fields.items() if field.message_type}
        reading = reader_of_fields(*fields.values()).read(or_zero(data))
        self._columns = dict(zip(fields, reading.columns, strict=True))
        if reading.malformed:
            refuse(owners[reading.malformed], Refusal("malformed", f"the event holds a bad {message_type.name}"))

    def __getitem__(self, name: str) -> pa.Array:
        return self._columns[name]

    def child(self, name: str, *names: str) -> "Instances":
        return Instances(self._types[name], self[name], self.owners, self._refuse, names)

    def items(self, name: str) -> tuple["Instances", Indexes]:
        """Return the messages in a repeated field, and the place of each one's parent.

        Lists of 2, 0 and 1 items give the parents [0, 0, 2].
        """
        lists = self[name]
        counts = np.diff(lists.offsets.to_numpy())
        if (excess := np.bincount(self.owners, counts)[self.owners] > MAX_ROWS).any():
            self._refuse(self.owners[excess], Refusal("too_many_rows", f"the event has more than {MAX_ROWS:,} {name}"))
            lists, counts = lists.filter(~excess), counts * ~excess
        parents = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return Instances(self._types[name], lists.flatten(), self.owners[parents], self._refuse), parents


def open_events(events: pa.Array, names: Sequence[str], refuse: Refuse) -> tuple[Instances, pa.Array]:
    """Return the named fields of each event's header, and each event's payload."""
    level = Instances(VesEvent.DESCRIPTOR, events, np.arange(len(events)), refuse)
    return level.child("commonEventHeader", *names), or_zero(level["eventFields"])


class Results(NamedTuple):
    """Each array has an item for each result. A result with neither an integer nor a real value is null."""

    owners: Indexes
    tags: dict[str, pa.DictionaryArray]
    integers: pa.Array
    reals: pa.Array
    suspect: pa.Array
    periods: pa.Array  # Each is the length of the period that was measured, in seconds.


def read_results(header: Instances, payloads: pa.Array, refuse: Refuse) -> Results:
    """Read every result, with the tags of the levels above it.

    A result's type is item `p` of its measInfo's list, or if `p` is 0, the item at the result's own position. If three
    results belong to the measValues [0, 0, 1], those start at [0, 2], so the positions are [1, 2, 1].
    """
    collection = Instances(Perf3gppFields.DESCRIPTOR, payloads, header.owners, refuse).child("measDataCollection")
    infos, _ = collection.items("measInfo")
    values, info_of = infos.items("measValues")
    results, value_of = values.items("measResults")

    # Names stay in dictionaries throughout, as a long one may be referred to a great many times.
    index, named = values["measObjInstIdListIdx"], text(or_zero(values["sMeasObjInstId"])).dictionary_encode()
    listed = _look_up([collection["measObjInstIdList"]], values.owners, or_zero(index).to_numpy())
    either = np.arange(len(index)) + len(index) * is_set(index)
    objects = pa.concat_arrays([named, listed]).take(either)

    p = or_zero(results["p"]).to_numpy()
    firsts = np.searchsorted(value_of, np.arange(len(info_of)))
    positions = np.arange(1, len(p) + 1) - firsts[value_of]
    info = info_of[value_of]
    types = [infos.child("sMeasTypes")["sMeasType"], infos.child("iMeasTypes")["iMeasType"]]

    def spread(names: pa.Array, which: Indexes) -> pa.DictionaryArray:
        return names.dictionary_encode().take(which)

    tags = {
        "sourceName": spread(text(or_zero(header["sourceName"])), results.owners),
        "eventName": spread(text(or_zero(header["eventName"])), results.owners),
        "measuredEntityDn": spread(text(or_zero(collection["measuredEntityDn"])), results.owners),
        "measInfoId": spread(pc.coalesce(text(infos["sMeasInfoId"]), text(infos["iMeasInfoId"]), ""), info),
        "measObjInstId": objects.take(value_of),
        "measType": _look_up(types, info, np.where(p > 0, p.astype(np.int64), positions)),
    }
    suspect = or_zero(values["suspectFlag"]).take(value_of)
    periods = or_zero(collection["granularityPeriod"]).take(results.owners)
    return Results(results.owners, tags, results["iValue"], results["rValue"], suspect, periods)


def _look_up(columns: list[pa.Array], which: Indexes, numbers: Indexes) -> pa.DictionaryArray:
    """Return item `numbers`, counting from 1, of list `which`, from whichever column has it.

    A number that points at nothing is named "#" and the number, so that two such never pass for one.

    The lists [[a, b], [c]] are stored as [a, b, c] with the offsets [0, 2, 3]. Item 1 of list 1 is thus at 2 + 1 - 1,
    which is c. Item 2 would be at 3, where that list has ended, so it becomes "#2".
    """
    numbers = numbers.astype(np.int64)
    found = np.full(len(numbers), -1)
    names, taken = [], 0
    for lists in columns:
        offsets = lists.offsets.to_numpy()
        at = offsets[which] + numbers - 1
        found = np.where((numbers > 0) & (at < offsets[which + 1]), at + taken, found)
        names.append(text(lists.values))
        taken += len(lists.values)
    strays, stray_of = np.unique(numbers[found < 0], return_inverse=True)
    found[found < 0] = taken + stray_of
    names.append(pc.binary_join_element_wise("#", text(pa.array(strays)), ""))
    return pa.concat_arrays(names).dictionary_encode().take(found)
