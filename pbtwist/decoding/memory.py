"""The schemas that senders have sent: compiled ones, and which each sender used last for each type."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from cachetools import LRUCache, TTLCache
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError

from pbtwist.core.errors import Refusal
from pbtwist.decoding.limits import MAX_SCHEMA, SENDER_SCHEMAS
from pbtwist.decoding.schema import Schema
from pbtwist.wire.protofiles import build_pool

SETS, USES = "schema", "schema use"
"""These are topics of notes. One holds descriptor sets by digest, and the other digests by sender and type."""

_MAX_USES = 250_000
_MAX_REMEMBERED_BYTES = 64 << 20
_MAX_COMPILED_BYTES = 16 << 20  # This counts descriptors. A pool takes about ten times as much.


def use_key(sender: str, type_name: str) -> str:
    return f"{sender} {type_name}"


class Compiler:
    def __init__(self, now: Callable[[], float]) -> None:
        self._compiled: LRUCache[bytes, tuple[Schema | Refusal, int]] = LRUCache(
            _MAX_COMPILED_BYTES, lambda entry: entry[1]
        )
        self._spent: TTLCache[str, list[int]] = TTLCache(100_000, 600, now)

    def compile(self, files: bytes, charge: str | None) -> Schema | Refusal:
        """`charge` is the sender who pays if the set is new."""
        if entry := self._compiled.get(files):
            return entry[0]
        if len(files) > MAX_SCHEMA:
            return Refusal("bad_schema", f"`proto_files` has {len(files):,} bytes; the limit is {MAX_SCHEMA:,}")
        if charge:
            spent = self._spent.setdefault(charge, [0])
            if spent[0] >= SENDER_SCHEMAS:
                return Refusal("too_many_schemas", f"this sender has sent {SENDER_SCHEMAS} new schemas in ten minutes")
            spent[0] += 1 + (len(files) >> 16)
        result: Schema | Refusal
        try:
            result = Schema(build_pool(FileDescriptorSet.FromString(files).file))
        except DecodeError:
            result = Refusal("bad_schema", "`proto_files` is not a FileDescriptorSet")
        except ValueError as error:
            result = Refusal("bad_schema", f"`proto_files` can't be used: {str(error)[:500]}")
        self._compiled[files] = result, len(files) + 8192
        return result


class Memory:
    """Its changes commit with each confirmation, so that a replay starts from the state that the first pass had.

    A sender is an address, or an address, a slash and a `schema_id`.
    """

    def __init__(self, sets: Mapping[str, bytes], uses: Mapping[str, bytes]) -> None:
        self._last: dict[tuple[str, str], bytes] = {}
        self._versions = defaultdict[str, Counter[bytes]](Counter)
        self._sets: dict[bytes, tuple[bytes, bytes]] = {}  # Each maps to the one copy that is kept, and its digest.
        self._users: Counter[bytes] = Counter()
        self._size = 0
        self._changes: dict[tuple[str, str], bytes | None] = {}
        for key, digest in uses.items():
            sender, type_name = key.split(" ")
            self.remember(sender, type_name, sets[digest.decode()])
        self._changes = {}

    def intern(self, files: bytes) -> bytes:
        """Return the kept copy, if there is one, which compares and hashes at once."""
        return self._sets.get(files, (files,))[0]

    def last(self, sender: str, type_name: str) -> bytes | None:
        return self._last.get((sender, type_name))

    def versions(self, type_name: str) -> list[bytes]:
        return list(self._versions.get(type_name, ()))

    def remember(self, sender: str, type_name: str, files: bytes) -> None:
        if (last := self._last.get((sender, type_name))) == files:
            return
        if last is not None:
            self._forget(sender, type_name)
        if files not in self._sets:
            self._sets[files] = files, (name := hashlib.sha256(files).hexdigest()).encode()
            self._changes[SETS, name] = files
            self._size += len(files)
        files, digest = self._sets[files]
        self._last[sender, type_name] = files
        self._versions[type_name][files] += 1
        self._users[files] += 1
        self._changes.pop(note := (USES, use_key(sender, type_name)), None)  # Notes keep the order of their writing.
        self._changes[note] = digest
        if len(self._last) > _MAX_USES or self._size > _MAX_REMEMBERED_BYTES:
            self._shrink()

    def take_changes(self) -> dict[tuple[str, str], bytes | None]:
        changes, self._changes = self._changes, {}
        return changes

    def _shrink(self) -> None:
        """Forget a tenth. Senders who use the most go first, and among equals the newest, as a flood is new."""
        weights: Counter[str] = Counter()
        for (sender, _), files in self._last.items():
            weights[sender.partition("/")[0]] += 1 if len(self._last) > _MAX_USES else len(files) // self._users[files]
        for key in sorted(self._last, key=lambda key: weights[key[0].partition("/")[0]])[::-1]:
            if len(self._last) <= _MAX_USES * 0.9 and self._size <= _MAX_REMEMBERED_BYTES * 0.9:
                return
            self._forget(*key)

    def _forget(self, sender: str, type_name: str) -> None:
        files = self._last.pop((sender, type_name))
        self._changes[USES, use_key(sender, type_name)] = None
        versions = self._versions[type_name]
        for counter in (versions, self._users):
            counter[files] -= 1
            if not counter[files]:
                del counter[files]
        if not versions:
            del self._versions[type_name]
        if files not in self._users:
            self._changes[SETS, self._sets.pop(files)[1].decode()] = None
            self._size -= len(files)
