"""The types that one listener can use. Each gets a pool with only the files that it needs, when it is first wanted."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from google.protobuf.descriptor import Descriptor

from pbtwist.decoding.schema import Schema
from pbtwist.wire.linking import ProtoFile, ProtoFiles, link
from pbtwist.wire.protofiles import FileSet


class Found(NamedTuple):
    schema: Schema
    descriptor: Descriptor


class TypeIndex:
    def __init__(self, file_sets: Sequence[FileSet]) -> None:
        self._files = ProtoFiles(file_sets)
        self.notes = self._files.notes
        """Each names a file that is left out, wholly or in part, and says why."""
        self._schemas: dict[ProtoFile, Schema | None] = {}
        self._packages: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._packages[name.rpartition(".")[0]].append(name)
        for file in self._files.extended:  # Extensions that clash are to be named at once, and not at first use.
            self._schema(file)

    @property
    def names(self) -> Collection[str]:
        return self._files.by_type.keys()

    def find(self, name: str) -> Found | None:
        schema = self._schema(file) if (file := self._files.by_type.get(name)) else None
        descriptor = schema.find(name) if schema else None
        return Found(schema, descriptor) if schema and descriptor else None

    def types_in(self, package: str) -> Sequence[str]:
        return self._packages.get(package, ())

    def _schema(self, file: ProtoFile) -> Schema | None:
        if file not in self._schemas:
            try:
                pool, contested, notes = link(file)
                self._schemas[file] = Schema(pool, contested)
            except ValueError as error:
                self._schemas[file], notes = None, [str(error)]
            self.notes += [note for note in notes if note not in self.notes]
        return self._schemas[file]
