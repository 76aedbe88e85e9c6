"""The schemas and type settings that the operator gave."""

from typing import Self

import msgspec
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.core.errors import Refusal, SetupError
from pbtwist.decoding.schema import ANY, Field, Schema
from pbtwist.decoding.values import TIMESTAMP
from pbtwist.wire.protofiles import build_pool, compile_protos

_PLAIN = TypeSettings()


class _Contents(msgspec.Struct):
    files: bytes
    types: dict[str, TypeSettings]
    domain_types: dict[str, str]


class Library:
    """It holds every setting that bears on how rows are made. `saved` is enough to make the same library again."""

    def __init__(self, saved: bytes) -> None:
        self.saved = saved
        contents = msgspec.msgpack.decode(saved, type=_Contents)
        self.schema = Schema(build_pool(FileDescriptorSet.FromString(contents.files).file))
        self.domain_types = contents.domain_types
        """It gives the type of the payloads of each VES domain that has one."""
        self._types = contents.types

    @classmethod
    def load(cls, config: Config) -> Self:
        """Compile `schemas`, and check that the types and fields which the settings name are there. It blocks."""
        files = compile_protos(config.schemas).SerializeToString()
        domain_types = {name: domain.type for name, domain in config.ves.domains.items() if domain.type}
        try:
            library = cls(msgspec.msgpack.encode(_Contents(files, config.types, domain_types)))
        except ValueError as error:
            raise SetupError(f"the schema in {', '.join(map(str, config.schemas))} can't be used: {error}") from None
        users = [(f"the listener on port {listen.udp or listen.tcp}", listen.type) for listen in config.sockets]
        for user, name in [*users, *((f"the VES domain {domain!r}", name) for domain, name in domain_types.items())]:
            if name and not library.schema.find(name):
                raise SetupError(
                    f"{user} takes {name}, which is not in `schemas`; a type's name starts with its package"
                )
        for name in config.types:
            if (root := library.schema.find(name)) and (mistake := library.mistake(library.schema, root)):
                raise SetupError(mistake)
        return library

    def settings(self, type_name: str) -> TypeSettings:
        return self._types.get(type_name, _PLAIN)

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


def can_be_time(field: Field) -> bool:
    if field.value is None or field.slot.repeated:
        return False
    is_timestamp = field.message_type is not None and field.message_type.full_name == TIMESTAMP
    return is_timestamp or field.value.kind in ("int", "uint", "double")
