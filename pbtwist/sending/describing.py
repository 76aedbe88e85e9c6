"""Works out the descriptor set that a collector needs in order to read a sender's messages."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from typing import Any, cast

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError, Message

from pbtwist.wire.protofiles import GOOGLE_FILES

_ANY = "google.protobuf.Any"


class Description:
    """This holds a type's file, its imports, and the files of the extensions and Any contents used so far.

    Sending every known extension would make a Junos message carry 165 files. Google's own files are left out.
    """

    def __init__(self, message: Message) -> None:
        root = cast(Descriptor, type(message).DESCRIPTOR)
        self.name: bytes = root.full_name.encode()
        self._pool = root.file.pool
        self._protos: dict[str, FileDescriptorProto] = {}
        self._open: dict[Descriptor, bool] = {}
        self._add(root.file)
        if not self._protos:  # The message is of one of Google's own types.
            self._protos[root.file.name] = FileDescriptorProto.FromString(root.file.serialized_pb)
        self._seal()

    def cover(self, message: Message) -> bool:
        """Add the files that this message needs, and return True if any were new."""
        before = len(self._protos)
        self._visit(message)
        if len(self._protos) == before:
            return False
        self._seal()
        return True

    def _seal(self) -> None:
        self.files = FileDescriptorSet(file=self._protos.values()).SerializeToString()
        self.id = int.from_bytes(hashlib.sha256(self.files).digest()[:8])

    def _add(self, file: FileDescriptor) -> None:
        if file.name not in self._protos and file.name not in GOOGLE_FILES:
            for dependency in file.dependencies:
                self._add(dependency)
            self._protos[file.name] = FileDescriptorProto.FromString(file.serialized_pb)

    def _visit(self, message: Message) -> None:
        kind: Any = type(message)  # A field may shadow any attribute of the instance. The stubs lack `field.file`.
        if not self._is_open(kind.DESCRIPTOR):
            return
        if kind.DESCRIPTOR.full_name == _ANY:
            self._visit_any(message)
        for field, value in kind.ListFields(message):
            if field.is_extension:
                self._add(field.file)
            if field.message_type is None or not self._is_open(field.message_type):
                continue
            items = (
                value.values() if field.message_type.GetOptions().map_entry else value if field.is_repeated else [value]
            )
            for item in items:
                self._visit(item)

    def _visit_any(self, message: Any) -> None:
        with suppress(KeyError, DecodeError):  # The collector may know the type itself, and it reports bad bytes.
            inner = self._pool.FindMessageTypeByName(message.type_url.rpartition("/")[2])
            self._add(inner.file)
            if self._is_open(inner):
                self._visit(message_factory.GetMessageClass(inner).FromString(message.value))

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
