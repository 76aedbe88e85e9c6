"""The schemas and type settings that the operator gave."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec
from google.protobuf.descriptor import Descriptor

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.core.errors import Refusal, SetupError
from pbtwist.decoding.schema import ANY, Field, Schema
from pbtwist.decoding.type_index import TypeIndex
from pbtwist.wire.protofiles import FileSet, compile_apart

_PLAIN = TypeSettings()
_VENDORS = ("cisco", "gnmi")
"""Their `keys` are set under these names, which are not those of types."""


class _Contents(msgspec.Struct):
    types: dict[str, TypeSettings]
    domain_types: dict[str, str]
    shared: list[FileSet]
    own: list[tuple[list[str], list[FileSet]]]  # The listeners with these names have these schemas too.


class Library:
    """It holds every setting that bears on how rows are made. `saved` is enough to make the same library again."""

    def __init__(self, saved: bytes) -> None:
        self.saved = saved
        contents = msgspec.msgpack.decode(saved, type=_Contents)
        self._type_indexes = {"": TypeIndex(contents.shared)}
        for listeners, file_sets in contents.own:
            self._type_indexes |= dict.fromkeys(listeners, TypeIndex([*file_sets, *contents.shared]))
        self.domain_types = contents.domain_types
        """It gives the type of the payloads of each VES domain that has one."""
        self._types = contents.types
        self._failures: dict[Path, str] = {}
        self._misnamed: list[str] = []

    @classmethod
    def load(cls, config: Config) -> Self:
        """Compile `schemas`, and check that the types and fields which the settings name are there. It blocks."""
        failures: dict[Path, str] = {}
        shared = _compile(config.schemas, (), failures)
        sources = [*config.sockets, *config.consume]
        own = [
            ([each.name for each in sources if each.schemas == paths], _compile(paths, config.schemas, failures))
            for paths in dict.fromkeys(each.schemas for each in sources if each.schemas)
        ]
        domain_types = {name: domain.type for name, domain in config.ves.domains.items() if domain.type}
        library = cls(msgspec.msgpack.encode(_Contents(config.types, domain_types, shared, own)))
        library._failures = failures
        for listen in filter(lambda listen: listen.rows, config.sockets):
            library._require(f"the listener on port {listen.number}", listen.type, listen.name)
        for consume in filter(lambda consume: consume.rows, config.consume):
            library._require(f"the consumer of {consume.topic}", consume.type, consume.name)
        for domain, name in domain_types.items():
            library._require(f"the VES domain {domain!r}", name)
        library._check_settings()
        return library

    @property
    def notes(self) -> list[str]:
        """Each names a file that is left out, or a setting that applies to nothing, and says why."""
        linking = (note for type_index in self._type_indexes.values() for note in type_index.notes)
        failures = (f"{path} is left out: {why}" for path, why in self._failures.items())
        return list(dict.fromkeys([*failures, *linking, *self._misnamed]))

    def type_index(self, listener: str = "") -> TypeIndex:
        """Return a listener's own types followed by the shared ones. A listener that is gone has only the latter."""
        return self._type_indexes.get(listener) or self._type_indexes[""]

    def settings(self, type_name: str) -> TypeSettings:
        return self._types.get(type_name, _PLAIN)

    def type_at(self, path: str) -> str:
        """Return the type that the settings give a vendor's sensor path, or "" if they give none."""
        return next((name for name, settings in self._types.items() if settings.path == path), "")

    def keys(self, vendor: str) -> frozenset[str]:
        """Return the columns of a vendor's tables that the settings make keys."""
        return frozenset(f"{vendor}.{path}" for path in self.settings(vendor).keys)

    def mistake(self, schema: Schema, root: Descriptor) -> str | None:
        """Say what is wrong with the settings for this type, if anything."""
        settings = self.settings(root.full_name)
        for path in (*settings.keys, *filter(None, [settings.time])):
            where = f'[types."{root.full_name}"] names {path}'
            try:
                field = schema.follow(root, path)
            except Refusal as refusal:
                return refusal.detail
            if field is None:
                return f"{where}, but the type has no such field"
            if field.message_type and field.message_type.full_name == ANY:
                continue
            if path == settings.time and not can_be_time(field):
                return f"{where} as its time, which must be one number or Timestamp"
            if field.value is None or field.slot.repeated:
                return f"{where} as a key, which must be a single value"
        return None

    def misnamed(self, type_name: str) -> Iterator[str]:
        """Name the settings that seem to be meant for this type, and don't apply to it."""
        for name in () if type_name in self._types else self._types:
            known = name in _VENDORS or any(name in type_index.names for type_index in self._type_indexes.values())
            if not known and _is_short_for(name, type_name):
                yield f'[types."{name}"] does not apply to {type_name}; if that is meant, write [types."{type_name}"]'

    def _require(self, user: str, name: str | None, listener: str = "") -> None:
        type_index = self.type_index(listener)
        if not name or type_index.find(name):
            return
        word = name.rpartition(".")[2]
        hints = [
            *type_index.notes[-1:] * (name in type_index.names),  # Its file has just failed to link.
            *(f"{path} is left out: {why}" for path, why in self._failures.items() if _defines(path, word)),
            *(f"is {each} meant?" for each in type_index.names if _is_short_for(name, each)),
            "a type's name starts with its package",
        ]
        raise SetupError(f"{user} takes {name}, which is not in `schemas`; {hints[0]}")

    def _check_settings(self) -> None:
        for type_index in set(self._type_indexes.values()):
            for name in self._types:
                if (found := type_index.find(name)) and (mistake := self.mistake(*found)):
                    raise SetupError(mistake)
        for name, settings in self._types.items():
            if settings.path and not any(type_index.find(name) for type_index in self._type_indexes.values()):
                self._require(f"the sensor path {settings.path!r}", name)
        if self._types:
            names = dict.fromkeys(name for type_index in self._type_indexes.values() for name in type_index.names)
            self._misnamed = [note for name in names for note in self.misnamed(name)]


def can_be_time(field: Field) -> bool:
    if field.value is None or field.slot.repeated:
        return False
    return field.value.timestamp or field.value.kind in ("int", "uint", "double")


def _compile(paths: Sequence[Path], also: Sequence[Path], failures: dict[Path, str]) -> list[FileSet]:
    """Note the files that fail. A path of which nothing can be used is a mistake, and not one file's fault."""
    file_sets, failed = compile_apart(paths, also)
    usable = {Path(file_set.place, name) for file_set in file_sets for name in file_set.own}
    for path in paths:
        place = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        whys = [why for file, why in failed.items() if file.is_relative_to(place)]
        if whys and not any(file.is_relative_to(place) for file in usable):
            raise SetupError(whys[0])
    failures |= failed
    return file_sets


def _is_short_for(name: str, type_name: str) -> bool:
    return f".{type_name}".lower().endswith(f".{name.lstrip('.')}".lower())


def _defines(path: Path, message: str) -> bool:
    """Say whether a file that does not compile seems to define a message of this name."""
    try:
        return bool(re.search(rf"message\s+{re.escape(message)}\b".encode(), path.read_bytes()))
    except OSError:
        return False
