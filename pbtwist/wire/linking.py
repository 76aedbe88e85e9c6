"""Chooses, from files that may clash, those that one type needs, and makes a pool of them.

A type needs its file's imports, and the files that extend any message in those. Vendors' folders are not written to be
loaded whole: two files may define one name, or give two extensions one number.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

from pbtwist.wire.protofiles import GOOGLE_FILES, FileSet, add_to_pool, google_file

Scope = FileDescriptorProto | DescriptorProto
Claim = tuple["ProtoFile", str, int]
"""An extension claims a number in a message, which is given by its file and its name."""


@dataclass(eq=False)
class ProtoFile:
    """Files that are equal, and whose imports are, make one ProtoFile wherever they were found."""

    proto: FileDescriptorProto
    imports: list["ProtoFile"]
    file_set: int
    label: str
    extenders: list["ProtoFile"] = field(default_factory=list)

    @cached_property
    def needs(self) -> list["ProtoFile"]:
        """These are all that it imports, however indirectly, and then the file itself. Each follows its own imports."""
        return [*dict.fromkeys(each for imported in self.imports for each in imported.needs), self]

    @cached_property
    def types(self) -> list[str]:
        return [name for name, scope in _scopes(self.proto.package, self.proto) if scope is not self.proto]

    @cached_property
    def symbols(self) -> frozenset[str]:
        """These are the names at its top level. An enum's values are in the scope around the enum."""
        proto = self.proto
        values = [value for enum in proto.enum_type for value in enum.value]
        named = (proto.message_type, proto.enum_type, proto.extension, proto.service, values)
        return frozenset(_joined(proto.package, each.name) for kind in named for each in kind)

    @cached_property
    def claims(self) -> dict[Claim, str]:
        """It gives the name of each of its extensions."""
        return {
            claim: _joined(name, each.name)
            for name, scope in _scopes(self.proto.package, self.proto)
            for each in scope.extension
            if (claim := self.claim_of(each))
        }

    def claim_of(self, extension: FieldDescriptorProto) -> Claim | None:
        home = self.home_of(extension.extendee)
        return (home, extension.extendee.removeprefix("."), extension.number) if home else None

    def home_of(self, reference: str) -> "ProtoFile | None":
        """Return the file that defines a type to which this one refers."""
        words = reference.removeprefix(".").split(".")
        outer = {".".join(words[:count]) for count in range(1, len(words) + 1)}
        return next((each for each in reversed(self.needs) if not outer.isdisjoint(each.symbols)), None)


class Linked(NamedTuple):
    pool: DescriptorPool
    contested: dict[tuple[str, int], str]  # For a message's name and a number, it says which extensions claim that.
    notes: list[str]


class ProtoFiles:
    """All the files of some sets. Of two that define one type, the earlier counts."""

    def __init__(self, file_sets: Sequence[FileSet]) -> None:
        self.notes: list[str] = []
        """Each names a file that is left out, wholly or in part, and says why."""
        self.by_type: dict[str, ProtoFile] = {}
        self._bundles = file_sets
        self._protos = [{file.name: file for file in FileDescriptorSet.FromString(b.files).file} for b in file_sets]
        self._by_name: dict[tuple[int, str], ProtoFile | None] = {}
        self._by_content: dict[tuple[object, ...], ProtoFile] = {}
        self.extended: list[ProtoFile] = []
        for file in dict.fromkeys(self._all()):
            earlier = [(name, other) for name in file.types if (other := self.by_type.setdefault(name, file)) != file]
            if clash := next((each for each in earlier if each[1].file_set == file.file_set), None):
                self.notes.append(f"{file.label} defines {clash[0]} again; that name means the one in {clash[1].label}")
            for home in dict.fromkeys(home for home, _, _ in file.claims if home.proto.name not in GOOGLE_FILES):
                self.extended += [home] * (not home.extenders)
                home.extenders.append(file)

    def _all(self) -> Iterator[ProtoFile]:
        own = []
        for place, file_set in enumerate(self._bundles):
            for name in file_set.own:
                try:
                    own.append(self._file(place, name))
                except ValueError as error:
                    self.notes.append(f"{name} in {file_set.place} is left out: {error}")
        yield from own
        yield from (each for file in own for each in file.needs)

    def _file(self, file_set: int, name: str) -> ProtoFile:
        """Return the file that a name means in a set, or raise ValueError."""
        if name in GOOGLE_FILES:  # A pool must have one version of these, as options and well-known types go by name.
            file_set = -1
        elif name not in self._protos[file_set]:
            file_set = next((place for place, protos in enumerate(self._protos) if name in protos), -1)
            if file_set < 0:
                raise ValueError(f"it imports {name}, which is missing")
        if (file_set, name) in self._by_name:
            if file := self._by_name[file_set, name]:
                return file
            raise ValueError(f"{name} imports itself, or a file that is left out")
        self._by_name[file_set, name] = None
        proto = self._protos[file_set][name] if file_set >= 0 else google_file(name)
        proto.ClearField("source_code_info")
        imports = [self._file(file_set, each) for each in proto.dependency]
        for each in proto.option_dependency:  # A set may leave these out. One of them may define the marks of keys.
            with suppress(ValueError):
                imports.append(self._file(file_set, each))
        content = (hashlib.sha256(proto.SerializeToString(deterministic=True)).digest(), *imports)
        label = f"{self._bundles[file_set].place}/{name}" if file_set >= 0 else name
        self._by_name[file_set, name] = file = self._by_content.setdefault(
            content, ProtoFile(proto, imports, file_set, label)
        )
        return file


def link(root: ProtoFile) -> Linked:
    """Make a pool for the types of one file. Raise ValueError if that file, or one that it imports, won't load."""
    files = _with_extenders(root)
    claimants: dict[Claim, list[ProtoFile]] = defaultdict(list)
    for file in files:
        for claim in file.claims:
            claimants[claim].append(file)
    linked, lost = Linked(DescriptorPool(), {}, []), set()
    for claim, rivals in claimants.items():
        home, message, number = claim
        if home.proto.name in GOOGLE_FILES:  # It is an option, which no message carries.
            lost |= {(file, claim) for file in rivals[1:]}
        elif len(rivals) > 1:
            lost |= {(file, claim) for file in rivals}
            names = " and ".join(f"{file.claims[claim]} in {file.label}" for file in rivals)
            linked.contested[message, number] = f"claimed by both {names}"
            linked.notes.append(
                f"field {number} of {message} is claimed by both {names}, so it is not stored; "
                "remove the file that your devices don't use"
            )
    loader = _Loader(linked.pool, lost)
    for file in files:
        try:
            loader.add(file)
        except ValueError as error:
            if file in root.needs:
                raise ValueError(f"{file.label} can't be used: {error}") from None
            linked.notes.append(f"{file.label} is left out: {error}")
    return linked


def _with_extenders(root: ProtoFile) -> list[ProtoFile]:
    files = list(root.needs)
    for file in files:
        for extender in sorted(file.extenders, key=lambda each: each.file_set != root.file_set):
            if extender not in files and not any(_is_version_of(extender, other) for other in files):
                files += [each for each in extender.needs if each not in files]
    return files


def _is_version_of(file: ProtoFile, other: ProtoFile) -> bool:
    """Say whether a file is another's counterpart in a later set, or a mere copy of it."""
    if file.file_set != other.file_set and file.proto.name == other.proto.name:
        return True
    if file.claims.items().isdisjoint(other.claims.items()):
        return False
    return file.file_set != other.file_set or (file.claims, file.proto.message_type) == (
        other.claims,
        other.proto.message_type,
    )


class _Loader:
    """It adds files to a pool, and moves one whose names are taken to a package of its own.

    That changes no row, since tables and columns are named after fields and not after the types of those fields.
    """

    def __init__(self, pool: DescriptorPool, lost: set[tuple[ProtoFile, Claim]]) -> None:
        self._pool, self._lost = pool, lost
        self._names: dict[ProtoFile, str] = {}
        self._packages: dict[ProtoFile | None, str] = {}
        self._symbols: set[str] = set()

    def add(self, file: ProtoFile) -> None:
        proto, spare = FileDescriptorProto(), f"copy{len(self._names)}"
        proto.CopyFrom(file.proto)
        if missing := [each for each in file.imports if each not in self._names]:
            raise ValueError(f"it imports {missing[0].label}, which is left out")
        proto.dependency[:] = [self._names[each] for each in file.imports]
        proto.ClearField("option_dependency")
        if proto.name in self._names.values():
            proto.name = f"{spare}/{proto.name}"
        if not self._symbols.isdisjoint(file.symbols):
            proto.package, self._packages[file] = f"{spare}.{proto.package}".rstrip("."), spare
        proto.ClearField("service")
        for _, scope in _scopes("", proto):
            for place in reversed(range(len(scope.extension))):
                if (file, file.claim_of(scope.extension[place])) in self._lost:
                    del scope.extension[place]
            if not self._packages.keys().isdisjoint(file.needs):
                self._follow_moves(file, scope)
        add_to_pool(self._pool, proto)
        self._names[file] = proto.name
        self._symbols |= file.symbols

    def _follow_moves(self, file: ProtoFile, scope: Scope) -> None:
        for each in (*scope.extension, *getattr(scope, "field", ())):
            for part in ("type_name", "extendee"):
                if (name := getattr(each, part)) and (package := self._packages.get(file.home_of(name))):
                    setattr(each, part, f".{package}.{name.removeprefix('.')}")


def _scopes(name: str, scope: Scope) -> Iterator[tuple[str, Scope]]:
    """Yield a file or message, and all the messages within it, after their full names."""
    yield name, scope
    for inner in scope.message_type if isinstance(scope, FileDescriptorProto) else scope.nested_type:
        yield from _scopes(_joined(name, inner.name), inner)


def _joined(scope: str, name: str) -> str:
    return f"{scope}.{name}" if scope else name
