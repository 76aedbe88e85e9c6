"""The schemas and type settings that the operator gave."""

from collections.abc import Mapping
from typing import Any

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.core.errors import Refusal, SetupError
from pbtwist.decoding.flatten import Flattener, can_be_time
from pbtwist.decoding.schema import ANY, Schema
from pbtwist.wire.protofiles import load_pool

_PLAIN = TypeSettings()


class Library:
    def __init__(self, schema: Schema, types: Mapping[str, TypeSettings]) -> None:
        self.schema = schema
        self._types = types

    @classmethod
    def load(cls, config: Config) -> "Library":
        """Compile `schemas`, and check that the types and fields which the settings name are there. Blocks."""
        library = cls(Schema(load_pool(config.schemas)), config.types)
        for listen in config.listen:
            if listen.type and not library.schema.find(listen.type):
                raise SetupError(
                    f"the listener on port {listen.udp or listen.tcp} takes {listen.type}, which is not in `schemas`; "
                    "a type's name starts with its package"
                )
        for name in config.types:
            if (root := library.schema.find(name)) and (mistake := library.mistake(library.schema, root)):
                raise SetupError(mistake)
        return library

    def flattener(self, name: str, schema: Schema | None = None, timed: bool = False) -> Flattener | Refusal:
        """For a type of `schema`, or else of the library."""
        root = (schema or self.schema).find(name)
        if root is None:
            where = "the message's `proto_files`" if schema else "`schemas`"
            return Refusal("unknown_type", f"there is no type {name[:200]!r} in {where}")
        return Flattener(schema or self.schema, root, self._types.get(name, _PLAIN), self.schema, timed)

    def mistake(self, schema: Schema, root: Any) -> str | None:
        """What is wrong with the settings for this type, if anything."""
        settings = self._types.get(root.full_name, _PLAIN)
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
