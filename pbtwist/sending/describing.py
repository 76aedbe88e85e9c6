"""Puts messages in envelopes, with the descriptor set that a collector needs in order to read them."""

import hashlib
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any, Self, cast

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError, Message

from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import GOOGLE_FILES

_ANY = "google.protobuf.Any"

_SMALL_SCHEMA = 2048
_FIRST_MESSAGES = 3
_EVERY = 16
_SECONDS = 1.0

Outgoing = tuple[bytes, "Description | None"]
"""This is a frame, and the schema that it was made without, if it was. The writer adds that when it is due."""


class Description:
    """This holds a type's file, its imports, and the files of the extensions and Any contents used so far.

    Sending every known extension would make a Junos message carry 165 files. Google's own files are left out. Its files
    never change, so threads share it without a lock, and a queued message keeps the schema that it was made with.
    """

    def __init__(self, root: Descriptor, files: dict[str, FileDescriptor], is_open: dict[Descriptor, bool]) -> None:
        self._root, self._files, self._open = root, files, is_open
        self._name = root.full_name.encode()
        protos = [FileDescriptorProto.FromString(file.serialized_pb) for file in files.values()]
        self._set = FileDescriptorSet(file=protos).SerializeToString()
        self._id = int.from_bytes(hashlib.sha256(self._set).digest()[:8])
        self._is_fixed = not self._is_open(root)
        self.field: bytes = Envelope(proto_files=self._set).SerializeToString()
        """Protobuf merges messages that are joined, so adding these bytes to an envelope gives it the schema."""
        self.size = len(self.field)
        self.is_small = len(self._set) <= _SMALL_SCHEMA

    @classmethod
    def of(cls, message: Message) -> Self:
        root = cast(Descriptor, type(message).DESCRIPTOR)
        files: dict[str, FileDescriptor] = {}
        _add(root.file, files)
        return cls(root, files or {root.file.name: root.file}, {})  # It may be one of Google's own types.

    def covering(self, message: Message) -> "Description":
        """Return a description with the files that this message needs, which is this one if none is new."""
        if self._is_fixed:
            return self
        files = dict(self._files)
        self._visit(message, files)
        return self if len(files) == len(self._files) else Description(self._root, files, self._open)

    def wrap(self, data: bytes, when: int) -> Outgoing:
        envelope = Envelope(timestamp=when, type_name=self._name, message_data=data)
        if self.is_small:  # It goes with every message, but the queue need not hold it again for each.
            return envelope.SerializeToString(), self
        if len(self._set) <= len(data):
            return envelope.SerializeToString() + self.field, None
        envelope.schema_id = self._id
        return envelope.SerializeToString(), self

    def _visit(self, message: Message, files: dict[str, FileDescriptor]) -> None:
        kind: Any = type(message)  # A field may shadow any attribute of the instance. The stubs lack `field.file`.
        if not self._is_open(kind.DESCRIPTOR):
            return
        if kind.DESCRIPTOR.full_name == _ANY:
            self._visit_any(message, files)
        for field, value in kind.ListFields(message):
            if field.is_extension:
                _add(field.file, files)
            if field.message_type is None or not self._is_open(field.message_type):
                continue
            if isinstance(value, Message):  # Versions of protobuf differ in how a field says that it is repeated.
                value = [value]
            for item in value.values() if field.message_type.GetOptions().map_entry else value:
                self._visit(item, files)

    def _visit_any(self, message: Any, files: dict[str, FileDescriptor]) -> None:
        with suppress(KeyError, DecodeError):  # The collector may know the type itself, and it reports bad bytes.
            inner = self._root.file.pool.FindMessageTypeByName(message.type_url.rpartition("/")[2])
            _add(inner.file, files)
            if self._is_open(inner):
                self._visit(message_factory.GetMessageClass(inner).FromString(message.value), files)

    def _is_open(self, root: Descriptor) -> bool:
        """Tell whether a message of this type can hold an extension or an Any, at any depth. If not, it needs no visit.

        Types may contain each other, so this first lists all that `root` reaches, with their parents. It then marks
        those that are open themselves, and works upwards from them.
        """
        if root not in self._open:
            parents: dict[Descriptor, list[Descriptor]] = defaultdict(list, {root: []})
            types = [root]
            for each in types:
                for child in {field.message_type for field in each.fields if field.message_type}:
                    if child not in parents:
                        types.append(child)
                    parents[child].append(each)
            opened = [each for each in types if each.extension_ranges or each.full_name == _ANY]
            found = set(opened)
            for each in opened:
                opened += (new := set(parents[each]) - found)
                found |= new
            self._open |= {each: each in found for each in types}
        return self._open[root]


def _add(file: FileDescriptor, files: dict[str, FileDescriptor]) -> None:
    if file.name not in files and file.name not in GOOGLE_FILES:
        for dependency in file.dependencies:
            _add(dependency, files)
        # A sender may have protobuf 5, which lacks this field.
        for name in getattr(FileDescriptorProto.FromString(file.serialized_pb), "option_dependency", ()):
            with suppress(KeyError):  # Generated code need not load a file that is imported only for its options.
                _add(file.pool.FindFileByName(name), files)
        files[file.name] = file


class SchemaSchedule:
    """A large schema goes with the first few messages of a connection, and then often enough to make up for a loss."""

    def __init__(self) -> None:
        self._uses: dict[Description, tuple[int, float]] = {}

    def due(self, schema: Description) -> bytes:
        """Return what to add to the next envelope that was made without this schema."""
        if schema.is_small:
            return schema.field
        (count, last), now = self._uses.get(schema, (0, 0.0)), time.monotonic()
        is_due = count < _FIRST_MESSAGES or count % _EVERY == 0 or now - last >= _SECONDS
        self._uses[schema] = count + 1, now if is_due else last
        return schema.field if is_due else b""
