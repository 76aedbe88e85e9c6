"""Wraps a descriptor pool, and tells the flattener how to read each field of each of its types."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message

from pbtwist.core.errors import Refusal
from pbtwist.core.roles import Role, Roles
from pbtwist.decoding.conversions import Conversion, list_of, value_of
from pbtwist.decoding.limits import MAX_COLUMNS
from pbtwist.decoding.marking import is_id_name, is_id_of_thing, tag_roles
from pbtwist.decoding.reader import Reader, Slot, reader_for
from pbtwist.wire.protofiles import message_class

ANY = "google.protobuf.Any"
_MARKS = ("is_key", "is_instance", "is_timestamp", "is_counter")


class Field(NamedTuple):
    name: str
    slot: Slot
    value: Conversion | None  # This is None for a sub-message that makes rows.
    message_type: Any = None
    required: bool = False
    zero_if_unset: bool = False
    marks: frozenset[str] = frozenset()


class Layout:
    """A Layout lists the fields of one message type. Extensions are fields like any other."""

    def __init__(self, schema: "Schema", name: str, fields: list[Field]) -> None:
        self.schema = schema
        self.name = name
        self.fields = fields
        self._roles: dict[bool, Roles] = {}

    @cached_property
    def singles(self) -> dict[str, Conversion]:
        """These fields, in order of number, hold one value each. Only they can be tags."""
        return {field.name: field.value for field in self.fields if field.value and not field.slot.repeated}

    @cached_property
    def keys(self) -> frozenset[str]:
        """The schema declares these fields to be keys."""
        marked = (field.name for field in self.fields if field.marks & {"is_key", "is_instance"})
        return frozenset(name for name in marked if name in self.singles)

    def roles(self, repeated: bool) -> Roles:
        """Return the roles of the fields, which depend on whether the instances are entries of a repeated field."""
        if repeated not in self._roles:
            integers = [name for name, value in self.singles.items() if value.kind in ("int", "uint")]
            ids = list(filter(is_id_name, integers)) if repeated else []
            things = [] if repeated else list(filter(is_id_of_thing, integers))
            tags = [name for name, value in self.singles.items() if value.tag or name in ids]
            narrow = {(Role.NARROW, name) for name, value in self.singles.items() if value.narrow}
            stamps = {(Role.TIMESTAMP, name) for name, value in self.singles.items() if value.timestamp}
            self._roles[repeated] = tag_roles(list(self.keys), tags, ids, things) | narrow | stamps
        return self._roles[repeated]

    @cached_property
    def reader(self) -> Reader:
        try:
            return reader_for(tuple(field.slot for field in self.fields))
        except ValueError as error:  # A pool takes some types that protoc would not.
            raise Refusal("bad_schema", f"{self.name} is not a valid type: {error}") from None


class Schema:
    """Types are laid out on first use, so a large schema costs only what its messages touch."""

    def __init__(self, pool: DescriptorPool, contested: Mapping[tuple[str, int], str] = {}) -> None:
        self.contested = contested
        """For a type's name and a number that several extensions claim, it says which those are."""
        self._pool = pool
        self._layouts: dict[str, Layout] = {}

    def find(self, name: str) -> Descriptor | None:
        """Return a message type's descriptor, or None if the pool has no such type."""
        try:
            found = self._pool.FindMessageTypeByName(name)
        except KeyError:
            return None
        return found if found.full_name == name else None  # upb stops reading a name at a NUL.

    def layout(self, message_type: Descriptor) -> Layout:
        name = message_type.full_name
        if name not in self._layouts:
            fields = [*message_type.fields, *self._pool.FindAllExtensions(message_type)]
            if len(fields) > MAX_COLUMNS:
                raise Refusal("too_many_columns", f"{name} has {len(fields)} fields; the limit is {MAX_COLUMNS}")
            uses = Counter(field.name for field in fields)
            self._layouts[name] = Layout(
                self,
                name,
                [
                    self._field(field, field.is_extension and uses[field.name] > 1, message_type.GetOptions().map_entry)
                    for field in sorted(fields, key=lambda field: field.number)
                ],
            )
        return self._layouts[name]

    def boxed(self, message_type: Descriptor) -> Layout | None:
        """Lay out an Any that holds a type with no row of its own, such as a Timestamp. Other types give None.

        The Any's `value` field is read as that type.
        """
        value = value_of(FieldDescriptor.TYPE_MESSAGE, message_name=message_type.full_name)
        if value is None and message_type.full_name != ANY:
            return None
        field = Field("value", Slot(2, FieldDescriptor.TYPE_BYTES), value, message_type, zero_if_unset=True)
        return Layout(self, ANY, [self.unopened.fields[0], field])

    @cached_property
    def unopened(self) -> Layout:
        """This layout reads an Any as just its URL and its bytes."""
        parts = ((1, "type_url", FieldDescriptor.TYPE_STRING), (2, "value", FieldDescriptor.TYPE_BYTES))
        url, value = (Field(name, Slot(at, type), value_of(type), zero_if_unset=True) for at, name, type in parts)
        return Layout(self, ANY, [url._replace(marks=frozenset(["is_key"])), value])

    def follow(self, message_type: Descriptor, path: str) -> Field | None:
        """Return the field at a dotted path. A path that leads into an Any can't be checked, and gives the Any."""
        for field in self.layout(message_type).fields:
            if path == field.name:
                return field
            if field.value is None and path.startswith(f"{field.name}."):
                if field.message_type.full_name == ANY:
                    return field
                return self.follow(field.message_type, path.removeprefix(f"{field.name}."))
        return None

    def _field(self, field: FieldDescriptor, collides: bool, in_map: bool) -> Field:
        message_type = field.message_type
        value = value_of(field.type, field.enum_type, message_type.full_name if message_type else None)
        name = field.full_name if collides else field.name
        # An extension at the top of a file with no package has no longer name, so it gets brackets instead.
        return Field(
            f"({name})" if collides and name == field.name else name,
            Slot.of(field),
            list_of(value) if value and field.is_repeated else value,
            message_type,
            field.is_required,
            in_map or not (field.has_presence or field.is_repeated),
            frozenset(["is_key"] if in_map and field.number == 1 else self._marks(field)),
        )

    @cached_property
    def _telemetry_options(self) -> list[FieldDescriptor]:
        """These extensions are found by name, since vendors have given the option several numbers."""
        options = self.find("google.protobuf.FieldOptions")
        extensions = self._pool.FindAllExtensions(options) if options else []
        return [each for each in extensions if each.name == "telemetry_options"]

    def _marks(self, field: FieldDescriptor) -> Iterable[str]:
        if not field.has_options or not self._telemetry_options:
            return ()
        try:  # Only the schema's own pool knows its options.
            options = message_class(self._pool, "google.protobuf.FieldOptions").FromString(
                field.GetOptions().SerializeToString()
            )
        except DecodeError:
            return ()
        found = [options.Extensions[extension] for extension in self._telemetry_options]
        return [mark for mark in _MARKS for each in found if isinstance(each, Message) and getattr(each, mark, False)]
