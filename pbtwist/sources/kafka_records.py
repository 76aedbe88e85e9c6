"""Makes batches of Kafka records. Nothing here does I/O.

A header that pbtwist can't have written counts as absent. What a record then gets in its place follows from the record
alone, so that every consumer makes the same rows of it.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from operator import is_not
from typing import Any, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from confluent_kafka import Message
from msgspec.structs import replace

from pbtwist.config.consume import Consume
from pbtwist.core.batches import FRAMES, Batch, Reject
from pbtwist.core.errors import Refusal
from pbtwist.core.ids import ROW_BITS, RUN_BITS
from pbtwist.core.rows import byte_offsets
from pbtwist.decoding.restating import is_enveloped, with_schemas
from pbtwist.decoding.values import is_set, or_zero
from pbtwist.wire import confluent
from pbtwist.wire import kafka_headers as header
from pbtwist.wire.framing import KEPT_BYTES, MAX_FRAME
from pbtwist.wire.vendors import GnmiStream

BATCH_BYTES = 2 << 20

Ints = npt.NDArray[np.int64]

_HEADERS = pa.map_(pa.string(), pa.binary())
_AT_ONCE = 128
"""The headers of so few records are freed again before Python's collector of garbage would have looked at them."""
_AHEAD = 86_400 * 10**6
"""A time of arrival that is further in the future is not believed, as its rows would never expire."""

_SCHEMA_IDS = 16

_DIGIT = np.full(256, 16, np.uint8)
_DIGIT[list(b"0123456789abcdef")] = _DIGIT[list(b"0123456789ABCDEF")] = range(16)


class Unpacked(NamedTuple):
    batches: list[tuple[int, Batch]]  # Each has records of one partition, in order, and comes with that one's number.
    rejects: list[Reject]
    tombstones: int


class Unpacker:
    def __init__(self, settings: Consume, formats: Collection[str], topic_id: str, now: Callable[[], float]) -> None:
        self._settings, self._formats, self._topic_id, self._now = settings, formats, topic_id, now
        self.schema_ids: frozenset[int] = frozenset()
        """These are the first few that Confluent's headers have named. Another thread may look at it."""

    def unpack(self, records: Sequence[Message], partitions: Ints) -> Unpacked:
        """There must be some records. `partitions` has the partition of each."""
        settings, headers = self._settings, _read_headers(records)
        data = _values(records)
        live, data = is_set(data), or_zero(data)
        metadata, refusals = _mapped(headers(header.METADATA), _metadata), dict[int, Refusal]()
        if settings.framing:
            data, metadata, refusals = self._unframed(data, live)
        sizes = _sizes(data)
        for place in np.flatnonzero(sizes > MAX_FRAME).tolist():
            refusals[place] = Refusal("oversize", f"a record has {sizes[place]:,} bytes; the limit is {MAX_FRAME:,}")

        columns = [
            data,
            _mapped(headers(header.SENDER), self._sender),
            self._arrivals(headers(header.ARRIVED), records),
        ]
        frames = pa.record_batch(columns, FRAMES).append_column(
            "id", self._ids(headers(header.ID), records, partitions)
        )
        if any(metadata.dictionary.to_pylist()):
            frames = frames.append_column("metadata", metadata.dictionary_decode())
        rejects = Batch(settings.kind, frames).rejects(refusals)
        tombstones = int((~live).sum())
        live[list(refusals)] = False

        kinds, schemas, batches = _mapped(headers(header.FORMAT), self._kind), headers(header.SCHEMA), []
        for places in _groups(np.flatnonzero(live), partitions << 32 | kinds.indices.to_numpy(), sizes):
            batch = Batch(kinds[places[0]].as_py(), _taken(frames, places))
            if is_enveloped(batch) and len(stated := np.flatnonzero(is_set(own := schemas.take(places)))):
                batch = restated(batch, dict(zip(stated.tolist(), own.take(stated).to_pylist(), strict=True)))
            batches.append((int(partitions[places[0]]), batch))
        return Unpacked(batches, [each._replace(data=each.data[:KEPT_BYTES]) for each in rejects], tombstones)

    def _unframed(
        self, framed: pa.Array, live: npt.NDArray[np.bool_]
    ) -> tuple[pa.Array, pa.DictionaryArray, dict[int, Refusal]]:
        """Return the messages without Confluent's headers, those as metadata, and the refusals by place."""
        data = pc.replace_substring_regex(framed, confluent.PATTERN, "", max_replacements=1)
        starts = pc.binary_slice(framed, 0, confluent.LONGEST)
        found = pc.extract_regex(starts, f"(?P<header>{confluent.PATTERN})").flatten()[0]
        metadata = _mapped(found, lambda each: each and confluent.ConfluentHeader.parse(each).to_metadata())
        verdicts = list(
            map(self._refusal, map(confluent.ConfluentHeader.from_metadata, metadata.dictionary.to_pylist()))
        )
        codes = metadata.indices.to_numpy()
        refused = np.flatnonzero(live & np.array(list(map(bool, verdicts)))[codes]).tolist()
        return data, metadata, {place: refusal for place in refused if (refusal := verdicts[codes[place]])}

    def _refusal(self, found: confluent.ConfluentHeader | None) -> Refusal | None:
        if not found:
            return Refusal("malformed", "the record lacks Confluent's header; is `framing` right for this topic?")
        if self._settings.schema_ids and found.schema_id not in self._settings.schema_ids:
            return Refusal("unknown_type", f"the record has the schema {found.schema_id}, which is not in `schema_ids`")
        if len(self.schema_ids) < _SCHEMA_IDS:
            self.schema_ids |= {found.schema_id}
        return None

    def _sender(self, text: bytes) -> str:
        return text.decode() if re.fullmatch(rb"[\w.:%-]{1,256}", text) else f"kafka:{self._settings.topic}"

    def _kind(self, text: bytes) -> str:
        """The settings come first, since a relay may have been given no format, or a wrong one."""
        settings, found = self._settings, re.fullmatch(rb"(\w+)(?::([\w.]{1,1000}))?", text)
        if settings.type or settings.format or not found or (format := found[1].decode()) not in self._formats:
            return settings.kind
        return (replace(settings, type=found[2].decode()) if found[2] and format == "bare" else settings).kind_of(
            format
        )

    def _arrivals(self, texts: pa.Array, records: Sequence[Message]) -> pa.Array:
        """Without the header it is the record's own time, and failing that, the present."""
        now, times = int(self._now() * 1e6), np.zeros(len(records), np.int64)
        places, digits = _of_width(texts, 16)  # This many microseconds are from 2001 to 2286.
        digits = digits - np.uint8(ord("0"))
        times[places] = (digits @ 10 ** np.arange(15, -1, -1)) * (digits <= 9).all(axis=1)
        if len(lacking := np.flatnonzero((times <= 0) | (times > now + _AHEAD))):
            own = np.array([records[at].timestamp()[1] for at in lacking.tolist()])
            times[lacking] = np.where((own > 0) & (own <= (now + _AHEAD) // 1000), own * 1000, now)
        return pa.array(times)

    def _ids(self, texts: pa.Array, records: Sequence[Message], partitions: Ints) -> pa.Array:
        """Without the header, a hash of the topic and partition stands for the run, and the offset for the position."""
        ids = np.zeros((len(records), 2), ">u8")
        places, characters = _of_width(texts, 36)
        digits = _DIGIT.take(characters.take(header.UUID_DIGITS, axis=1))
        ids[places] = (digits[:, 0::2] << 4 | digits[:, 1::2]).view(">u8")
        ids[places[np.flatnonzero(digits.ravel() == 16) // 32]] = 0
        # A message's rows count up in the lowest bits, so an id that uses those would collide with its neighbours'.
        if len(lacking := np.flatnonzero((ids[:, 0] == 0) | (ids[:, 1] % (1 << ROW_BITS) != 0))):
            offsets = np.array([records[at].offset() for at in lacking.tolist()], np.uint64)
            numbers, number_of = np.unique(partitions[lacking], return_inverse=True)
            names = (f"{self._settings.topic} {self._topic_id} {number}".encode() for number in numbers)
            runs = np.array([xxhash.xxh3_64_intdigest(name) >> 64 - RUN_BITS | 1 for name in names], np.uint64)
            ids[lacking, 0] = runs[number_of] << 64 - RUN_BITS | offsets >> 64 - ROW_BITS
            ids[lacking, 1] = offsets << ROW_BITS
        return pa.Array.from_buffers(pa.binary(16), len(ids), [None, pa.py_buffer(ids.tobytes())]).cast(pa.binary())


def restated(batch: Batch, schemas: dict[int, bytes]) -> Batch:
    return Batch(batch.kind, batch.frames.set_column(0, "data", with_schemas(batch.frames["data"], schemas)))


def _values(records: Sequence[Message]) -> pa.Array:
    """A tombstone's is null. Arrow is told the size, or it would copy the bytes again each time that it grew."""
    values, offsets = list(map(Message.value, records)), np.zeros(len(records) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, records), np.int32, len(records)), out=offsets[1:])
    present = np.packbits(np.fromiter(map(is_not, values, repeat(None)), bool, len(values)), bitorder="little")
    buffers = map(pa.py_buffer, (present, offsets, b"".join(filter(None, values))))
    return pa.Array.from_buffers(pa.binary(), len(values), list(buffers))


def _read_headers(records: Sequence[Message]) -> Callable[[str], pa.Array]:
    """Return a function from a header's name to its value in each record. Of several, the last counts, as in Java."""
    parts = []
    for start in range(0, len(records), _AT_ONCE):
        some = records[start : start + _AT_ONCE]
        try:
            parts.append(pa.array(list(map(Message.headers, some)), _HEADERS))
        except (ValueError, SystemError):
            parts.append(pa.array(list(map(_legible_headers, some)), _HEADERS))
    maps = pa.concat_arrays(parts)
    names, owners = maps.keys.dictionary_encode(), np.repeat(np.arange(len(maps)), np.diff(maps.offsets.to_numpy()))

    def values(name: str) -> pa.Array:
        found, places = (
            np.flatnonzero(names.indices.to_numpy() == names.dictionary.index(name).as_py()),
            np.full(len(maps), -1),
        )
        places[owners[found]] = found
        return maps.items.take(pa.array(places, mask=places < 0))

    return values


def _legible_headers(record: Message) -> Any:
    """The client gives none of a record's headers if the name of one is not UTF-8."""
    with suppress(ValueError, SystemError):
        return pa.scalar(record.headers(), _HEADERS).as_py()
    return None


def _metadata(text: bytes) -> bytes:
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        if 0 < len(text) <= 4096:
            return (confluent.ConfluentHeader.from_metadata(text) or GnmiStream.from_metadata(text)).to_metadata()
    return b""


def _mapped(texts: pa.Array, read: Callable[[bytes], str | bytes]) -> pa.DictionaryArray:
    """Call `read` once for each distinct value. It gets an absent one as empty."""
    distinct = or_zero(texts).dictionary_encode()
    results = pa.array(list(map(read, distinct.dictionary.to_pylist()))).dictionary_encode()
    return results.take(distinct.indices)


def _sizes(values: pa.Array) -> Ints:
    return np.diff(byte_offsets(values)).astype(np.int64)


def _of_width(texts: pa.Array, width: int) -> tuple[Ints, npt.NDArray[np.uint8]]:
    """Return the places of the values that have so many bytes, and those values, one on each line."""
    places = np.flatnonzero(_sizes(texts := or_zero(texts)) == width)
    return places, np.frombuffer(texts.take(places).buffers()[2], np.uint8, len(places) * width).reshape(-1, width)


def _groups(places: Ints, keys: Ints, sizes: Ints) -> Iterator[Ints]:
    """Give the places that have each key, in order and about BATCH_BYTES at a time."""
    places = places[np.argsort(keys[places], kind="stable")]
    for alike in np.split(places, np.flatnonzero(np.diff(keys[places])) + 1) if len(places) else ():
        yield from np.split(alike, np.flatnonzero(np.diff(np.cumsum(sizes[alike]) // BATCH_BYTES)) + 1)


def _taken(frames: pa.RecordBatch, places: Ints) -> pa.RecordBatch:
    """A batch's dictionary of senders must have only its own."""
    is_unbroken = places[-1] - places[0] < len(places)
    frames = frames.slice(places[0], len(places)) if is_unbroken else frames.take(places)
    return frames.set_column(1, "sender", frames["sender"].dictionary_decode().dictionary_encode())
