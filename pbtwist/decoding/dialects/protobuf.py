"""The two ways in which plain protobuf arrives: in self-describing envelopes, and bare, as messages of one type."""

from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import Descriptor

from pbtwist.core.batches import Batch
from pbtwist.core.errors import Refusal
from pbtwist.decoding import times
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas, argument_of
from pbtwist.decoding.dialects.flatten import Flattener, dialect_for
from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.limits import MAX_NAME
from pbtwist.decoding.memory import USES, use_key
from pbtwist.decoding.reader import reader_of_fields
from pbtwist.decoding.values import is_set, or_zero, text
from pbtwist.runtime.throttling import ThrottledLog
from pbtwist.wire.confluent import ConfluentHeader, type_path
from pbtwist.wire.envelope import Envelope

_FAR = 365 * 86400 * 10**6
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "ns": "nanoseconds"}
_NOT_AN_ENVELOPE = Refusal("malformed", "not a SelfDescribingMessage; bare messages need a listener with a `type`")
_INCOMPLETE = Refusal(
    "malformed", "the envelope lacks `type_name` or `message_data`; bare messages need a listener with a `type`"
)


class Bare(Dialect):
    def open(self, batch: Batch, schemas: Schemas) -> Opened:
        type_name, listener = argument_of(batch)
        opened = Opened.alike(batch, dialect := dialect_for(type_name, schemas, listener, timed=True))
        if not (found := schemas.library.type_index(listener).find(type_name)):
            return opened
        metadata = batch.metadata.dictionary_encode()
        headers = map(ConfluentHeader.from_metadata, metadata.dictionary.to_pylist())
        dialects = [(header and _other_type(header, found.descriptor)) or dialect for header in headers]
        return opened._replace(dialects=dialects, dialect_of=metadata.indices.to_numpy())


def _other_type(header: ConfluentHeader, wanted: Descriptor) -> Refusal | None:
    """Most messages parse as any type, so only the header shows that one is of another."""
    if header.type_path == (path := type_path(wanted)):
        return None
    return Refusal(
        "unknown_type",
        f"Confluent's header names the type at {list(header.type_path)} in its file, but {wanted.full_name} is at "
        f"{list(path)} in {wanted.file.name}; if they are the same type, use the producer's own file",
    )


class Enveloped(Dialect):
    def open(self, batch: Batch, schemas: Schemas) -> Opened:
        reading = reader_of_fields(*Envelope.DESCRIPTOR.fields).read(batch.frames["data"])
        stamps, sets, names, payloads, ids = reading.columns
        dialect_of = np.ones(len(batch), np.int64)
        dialect_of[reading.malformed] = 0
        dialects: dict[Dialect | Refusal, int] = {_NOT_AN_ENVELOPE: 0, _INCOMPLETE: 1}
        whole = np.flatnonzero(is_set(names) & is_set(payloads))
        if len(whole):
            found, found_for = _resolve(batch, whole, or_zero(sets), or_zero(names), or_zero(ids), schemas)
            dialect_of[whole] = np.array([dialects.setdefault(each, len(dialects)) for each in found])[found_for]
            _check_times(batch, stamps, whole, schemas.log)
        return Opened(or_zero(payloads), times.from_numbers(stamps, "us"), list(dialects), dialect_of)


def _resolve(
    batch: Batch, whole: Indexes, sets: pa.Array, names: pa.Array, ids: pa.Array, schemas: Schemas
) -> tuple[list[Dialect | Refusal], Indexes]:
    """Return some dialects, and each message's place among them.

    Python runs only for the *leaders*: the messages at which a sender's schema for a type changes. If sender A sends
    the schemas [x, x, y] while B sends [x] in between, as A B A A, the leaders are the messages 0, 1 and 3, and message
    2 follows message 0.
    """
    senders = batch.frames["sender"]
    heads, head_of = _heads(whole, senders.indices, sets, names, ids)
    sets, names = sets.take(heads).dictionary_encode(), names.take(heads).dictionary_encode()
    sender_of, set_of, name_of = senders.indices.to_numpy()[heads], sets.indices.to_numpy(), names.indices.to_numpy()
    id_of = ids.to_numpy()[heads]
    pairs = sender_of.astype(np.int64) << 32 | name_of
    order = np.argsort(pairs, kind="stable")
    changes = np.r_[True, np.any([np.diff(each[order]) != 0 for each in (pairs, set_of, id_of)], axis=0)]
    leader = np.empty(len(heads), np.int64)
    leader[order] = order[changes][np.cumsum(changes) - 1]
    leaders = np.sort(order[changes])

    memory, known, listener = schemas.memory, schemas.found, argument_of(batch)[1]
    addresses = senders.dictionary.to_pylist()
    types = [name.removeprefix(".") for name in text(names.dictionary).to_pylist()]
    files = [memory.intern(each) for each in sets.dictionary.to_pylist()]
    found: list[Dialect | Refusal] = []
    for sender, name, sent, id in zip(
        *(each[leaders].tolist() for each in (sender_of, name_of, set_of, id_of)), strict=True
    ):
        address, type_name, own = addresses[sender], types[name], files[sent]
        program = f"{address}/{id}" if id else address
        key = type_name, own or memory.last(program, type_name), listener
        if id and not key[1] and len(type_name) <= MAX_NAME:
            why = f"the schema with the id {id} for {type_name[:200]!r} has yet to come; this is retried when it does"
            found.append(Refusal("unknown_type", why, awaits=f"{USES}:{use_key(program, type_name)}"))
            continue
        dialect: Dialect | Refusal | None = known.get(key)
        if dialect is None:
            dialect = _dialect(*key, schemas, address if own else None)
            if isinstance(dialect, Dialect) and key[1]:  # Without a schema, the next sender may fare otherwise.
                known[key] = dialect
        found.append(dialect)
        if own and isinstance(dialect, Dialect):
            for user in (address, program) if id else (address,):
                if not (batch.retried and memory.last(user, type_name)):  # A retried message is not the newest.
                    memory.remember(user, type_name, own)
    return found, np.searchsorted(leaders, leader).take(head_of)


def _heads(places: Indexes, *columns: pa.Array) -> tuple[Indexes, Indexes]:
    """Return those of the places at which a run of equal messages starts, and the run that each place is in.

    Comparing a schema with the one before it is four times as quick as hashing it.
    """
    differs = reduce(pc.or_, (pc.not_equal(each[1:], each[:-1]) for each in columns))
    starts = np.append(True, differs.to_numpy(zero_copy_only=False)).take(places)
    starts[1:] |= np.diff(places) > 1
    starts[0] = True
    return places[starts], np.cumsum(starts) - 1


def _dialect(name: str, files: bytes | None, listener: str, schemas: Schemas, payer: str | None) -> Dialect | Refusal:
    if len(name) > MAX_NAME:
        return Refusal("name_too_long", f"`type_name` is over {MAX_NAME} characters")
    if files is None:
        if schemas.library.type_index(listener).find(name):
            return dialect_for(name, schemas, listener)
        versions = schemas.memory.versions(name)
        if len(versions) != 1:
            why = f"other senders use {len(versions)} versions of it" if versions else "it is not in `schemas`"
            return Refusal("unknown_type", f"this sender has sent no schema for {name[:200]!r}, and {why}")
        files = versions[0]
    schema = schemas.compiler.compile(files, payer if schemas.budgeted else None)
    if isinstance(schema, Refusal):
        return schema
    dialect, library = dialect_for(name, schemas, listener, schema), schemas.library
    if isinstance(dialect, Flattener):
        for mistake in filter(None, [library.mistake(schema, dialect.root), *library.misnamed(name)]):
            schemas.log.warn("{mistake}", about=mistake, mistake=mistake)
    return dialect


def _check_times(batch: Batch, stamps: pa.Array, whole: Indexes, log: ThrottledLog) -> None:
    sent = or_zero(stamps).to_numpy()[whole]
    far = np.flatnonzero((sent > 0) & (np.abs(sent - batch.frames["arrived"].to_numpy()[whole]) > _FAR))
    senders = batch.frames["sender"]
    for place in far[np.unique(senders.indices.to_numpy()[whole[far]], return_index=True)[1][:10]]:
        time, sender = int(sent[place]), senders[whole[place]].as_py()
        unit = _UNIT_NAMES.get(times.likely_unit(time) or "")
        log.warn(
            "{sender} sent the time {time}, far from now; the envelope takes microseconds since 1970{hint}",
            about=sender,
            sender=sender,
            time=time,
            hint=f", and this looks like {unit}" if unit else "",
        )
