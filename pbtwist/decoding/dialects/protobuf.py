"""The two formats of statistics: self-describing envelopes, and bare messages of one type."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from pbtwist.core.errors import Refusal
from pbtwist.decoding import times
from pbtwist.decoding.flatten import Flattener
from pbtwist.decoding.groups import Format, Indexes, Opened, Shape
from pbtwist.decoding.library import Library
from pbtwist.decoding.limits import MAX_NAME
from pbtwist.decoding.memory import Compiler, Memory
from pbtwist.decoding.reader import Slot, reader_for
from pbtwist.decoding.values import is_set, or_zero, text
from pbtwist.journal.packing import Batch
from pbtwist.logs import ThrottledLog
from pbtwist.wire.envelope import Envelope

_FAR = 365 * 86400 * 10**6
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "ns": "nanoseconds"}
_NOT_AN_ENVELOPE = Refusal("malformed", "not a SelfDescribingMessage; bare messages need a listener with a `type`")
_INCOMPLETE = Refusal(
    "malformed", "the envelope lacks `type_name` or `message_data`; bare messages need a listener with a `type`"
)


class Schemas:
    """Every source of schemas: the operator's files, and what senders have sent."""

    library: Library
    memory: Memory

    def __init__(self, now: Callable[[], float], log: ThrottledLog) -> None:
        self._compiler = Compiler(now)
        self._log = log
        self._more_formats: Mapping[str, Format] = {}

    def use(self, library: Library, more_formats: Mapping[str, Format]) -> None:
        self.library, self._more_formats = library, more_formats

    def formats(self) -> dict[str, Format]:
        """By the first word of a batch's kind."""
        envelope = EnvelopeFormat(self.library, self._compiler, self.memory, self._log)
        return {"envelope": envelope, "bare": BareFormat(self.library), **self._more_formats}


class BareFormat:
    def __init__(self, library: Library) -> None:
        self._library = library

    def open(self, batch: Batch) -> Opened:
        return Opened.alike(batch, self._library.flattener(batch.kind.partition(":")[2], timed=True))


class EnvelopeFormat:
    """One serves one round."""

    def __init__(self, library: Library, compiler: Compiler, memory: Memory, log: ThrottledLog) -> None:
        self._library = library
        self._compiler = compiler
        self._memory = memory
        self._log = log
        self._usable: dict[tuple[str, bytes | None], Flattener] = {}
        self._reader = reader_for(tuple(map(Slot.of, Envelope.DESCRIPTOR.fields)))

    def open(self, batch: Batch) -> Opened:
        reading = self._reader.read(batch.frames["data"])
        stamps, sets, names, payloads, ids = reading.columns
        shape_of = np.ones(len(batch), np.int64)
        shape_of[reading.malformed] = 0
        shapes: dict[Shape | Refusal, int] = {_NOT_AN_ENVELOPE: 0, _INCOMPLETE: 1}
        whole = np.flatnonzero(is_set(names) & is_set(payloads))
        if len(whole):
            shape_of[whole] = self._resolve(batch, whole, or_zero(sets), or_zero(names), or_zero(ids), shapes)
            self._check_times(batch, stamps, whole)
        return Opened(or_zero(payloads), times.from_numbers(stamps, "us"), list(shapes), shape_of)

    def _resolve(
        self,
        batch: Batch,
        whole: Indexes,
        sets: pa.Array,
        names: pa.Array,
        ids: pa.Array,
        shapes: dict[Shape | Refusal, int],
    ) -> Indexes:
        """Each message's place in `shapes`. Python runs only where a sender's schema for a type changes."""
        senders, sets, names = batch.frames["sender"], sets.dictionary_encode(), text(names).dictionary_encode()
        sender_of, set_of, name_of = (each.indices.to_numpy()[whole] for each in (senders, sets, names))
        id_of = ids.to_numpy()[whole]
        pairs = sender_of.astype(np.int64) << 32 | name_of
        order = np.argsort(pairs, kind="stable")
        changes = np.r_[True, np.any([np.diff(each[order]) != 0 for each in (pairs, set_of, id_of)], axis=0)]
        leader = np.empty(len(whole), np.int64)
        leader[order] = order[changes][np.cumsum(changes) - 1]
        leaders = np.sort(order[changes])

        memory = self._memory
        addresses = senders.dictionary.to_pylist()
        types = [name.removeprefix(".") for name in names.dictionary.to_pylist()]
        files = [memory.intern(each) for each in sets.dictionary.to_pylist()]
        usable: dict[tuple[str, bytes | None], int] = {}
        found = []
        columns = (each[leaders].tolist() for each in (sender_of, name_of, set_of, id_of))
        for sender, name, sent, id in zip(*columns, strict=True):
            address, type_name, own = addresses[sender], types[name], files[sent]
            program = f"{address}/{id}" if id else address
            key = type_name, own or memory.last(program, type_name) or memory.last(address, type_name)
            if (place := usable.get(key)) is None:
                shape = self._usable.get(key) or self._shape(*key, charge=address if own else None)
                place = shapes.setdefault(shape, len(shapes))
                if isinstance(shape, Refusal) or key[1] is None:  # the next sender may fare otherwise
                    found.append(place)
                    continue
                usable[key], self._usable[key] = place, shape
            if own:
                memory.remember(address, type_name, own)
                if id:
                    memory.remember(program, type_name, own)
            found.append(place)
        return np.array(found)[np.searchsorted(leaders, leader)]

    def _shape(self, name: str, files: bytes | None, charge: str | None) -> Flattener | Refusal:
        if len(name) > MAX_NAME:
            return Refusal("name_too_long", f"`type_name` is over {MAX_NAME} characters")
        if files is None:
            if self._library.schema.find(name):
                return self._library.flattener(name)
            versions = self._memory.versions(name)
            if len(versions) != 1:
                why = f"other senders use {len(versions)} versions of it" if versions else "it is not in `schemas`"
                return Refusal("unknown_type", f"this sender has sent no schema for {name[:200]!r}, and {why}")
            files = versions[0]
        schema = self._compiler.compile(files, charge)
        if isinstance(schema, Refusal):
            return schema
        shape = self._library.flattener(name, schema)
        if isinstance(shape, Flattener) and (mistake := self._library.mistake(schema, shape.root)):
            self._log.warn("{mistake}", about=mistake, mistake=mistake)
        return shape

    def _check_times(self, batch: Batch, stamps: pa.Array, whole: Indexes) -> None:
        sent = or_zero(stamps).to_numpy()[whole]
        far = np.flatnonzero((sent > 0) & (np.abs(sent - batch.frames["arrived"].to_numpy()[whole]) > _FAR))
        senders = batch.frames["sender"]
        for place in far[np.unique(senders.indices.to_numpy()[whole[far]], return_index=True)[1][:10]]:
            time, sender = int(sent[place]), senders[whole[place]].as_py()
            unit = _UNIT_NAMES.get(times.likely_unit(time) or "")
            self._log.warn(
                "{sender} sent the time {time}, far from now; the envelope takes microseconds since 1970{hint}",
                about=sender,
                sender=sender,
                time=time,
                hint=f", and this looks like {unit}" if unit else "",
            )
