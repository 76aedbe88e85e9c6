"""What the dialects of Cisco, Huawei and gNMI have in common."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import FieldDescriptor

from pbtwist.core.errors import Refusal
from pbtwist.decoding import times
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.reader import Reader, Slot, reader_for
from pbtwist.decoding.trees.arrays import Members
from pbtwist.decoding.values import or_zero
from pbtwist.wire.vendors import POOL

_JSON_START = r'^\s*(\[\s*)?\{\s*"[[:print:]]*"\s*:'


def fields_of(type_name: str, *names: str, **inner: Sequence[str]) -> Reader:
    """Return a reader for some fields of a type in `wire.vendors`.

    Sub-messages are read as bytes, which saves a pass: unlike two joined messages, a device never splits one. Each of
    those in `inner` is read with these fields of its own, and gives a last column that `opened` takes apart.
    """
    message = POOL.FindMessageTypeByName(f"pbtwist.{type_name}")
    slots = _slots(message, [*names, *inner])
    nested = [_slots(message.fields_by_name[name].message_type, own) for name, own in inner.items()]
    return reader_for(
        tuple(slot._replace(inner=own) for slot, own in zip(slots, [()] * len(names) + nested, strict=True))
    )


def opened(messages: pa.StructArray) -> list[pa.Array]:
    """Return the fields of sub-messages. Where one is absent they are unset, and its lists are empty."""
    return [messages.field(place) for place in range(messages.type.num_fields)]


def _slots(message: Any, names: Sequence[str]) -> tuple[Slot, ...]:
    slots = (Slot.of(message.fields_by_name[name]) for name in names)
    return tuple(slot._replace(type=FieldDescriptor.TYPE_BYTES) if slot.merges else slot for slot in slots)


def json_refusal(advice: str) -> Refusal:
    return Refusal("wrong_encoding", f"the message is JSON, and pbtwist reads protobuf: {advice}")


def refuse_json(group: MessageGroup, advice: str) -> None:
    """Searching costs more than looking at the last byte, which rules out nearly all protobuf."""
    ends = pc.binary_slice(group.data, -1)
    suspects = where(pc.is_in(ends, pa.array([b"}", b"]", b"\n", b" "])))
    found = pc.match_substring_regex(pc.binary_slice(group.data.take(suspects), 0, 500), _JSON_START)
    group.refuse(suspects[found.to_numpy(zero_copy_only=False)], json_refusal(advice))


def own_times(milliseconds: pa.Array, inherited: Indexes) -> Indexes:
    """Return the times of some nodes. One that has none has its parent's."""
    if milliseconds.null_count == len(milliseconds):
        return inherited
    own = times.from_numbers(milliseconds, "ms")
    return np.where(own > 0, own, inherited)


def by_text(values: pa.Array) -> Iterator[tuple[str, Indexes]]:
    """Yield each different text, in alphabetical order, and the places at which it is."""
    encoded = values.dictionary_encode()
    members = Members(encoded.indices.to_numpy(), len(encoded.dictionary))
    for place, value in sorted(enumerate(encoded.dictionary.to_pylist()), key=lambda each: each[1]):
        yield value, members[place]


def where(flags: pa.Array) -> Indexes:
    """Return the places at which an array of booleans is true."""
    return np.flatnonzero(or_zero(flags).to_numpy(zero_copy_only=False))
