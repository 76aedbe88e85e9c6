"""The plain protobuf dialect, which turns messages into rows a level at a time. docs/rows.md gives the rules."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import Descriptor

from pbtwist.config.settings import TypeSettings
from pbtwist.core.errors import Refusal
from pbtwist.core.roles import Role, Roles
from pbtwist.core.rows import Column, TableName
from pbtwist.decoding import times
from pbtwist.decoding.dialects.dialect import Dialect, Schemas
from pbtwist.decoding.groups import Indexes, MessageGroup
from pbtwist.decoding.library import can_be_time
from pbtwist.decoding.limits import FREE_JSON_COLUMNS, JSON_DEPTH_EXPANSION, JSON_EXPANSION, MAX_DEPTH, MAX_NAME
from pbtwist.decoding.marking import mark_level
from pbtwist.decoding.schema import ANY, Field, Layout, Schema
from pbtwist.decoding.structs import JSON_TYPES, depths
from pbtwist.decoding.times import Times
from pbtwist.decoding.type_index import Found, TypeIndex
from pbtwist.decoding.values import is_set, or_zero, text

Tags = dict[Column, pa.Array]


@dataclass(frozen=True)
class Level:
    """Instances of one type at one path."""

    path: str
    depth: int
    data: pa.Array
    owners: Indexes
    inherited: list[tuple[Indexes, Tags]]  # Each level above has tags, and this level has indexes into them.
    tag_bytes: Indexes  # Each instance inherits this much text.
    roles: Roles = frozenset()  # The schema gives these to the tags above, whether or not they are set.
    repeated: bool = False  # The instances are entries of a repeated field.
    times: Times | None = None  # Where an instance has none of its own, its rows have their message's.

    def take(self, which: Indexes, data: pa.Array | None = None) -> "Level":
        return Level(
            self.path,
            self.depth,
            self.data.take(which) if data is None else data,
            self.owners[which],
            [(indexes[which], tags) for indexes, tags in self.inherited],
            self.tag_bytes[which],
            self.roles,
            self.repeated,
            None if self.times is None else self.times[which],
        )

    def keyed(self, tags: Tags) -> "Level":
        """Return the level with tags from outside its type. Those that are flagged `series` are declared keys."""
        keys = {(Role.KEY, column.name) for column in tags if column.series}
        return replace(self.tagged(tags), roles=self.roles | keys)

    def tagged(self, tags: Tags) -> "Level":
        """Return the level with more tags to pass down, which have a value for each instance."""
        if not tags:
            return self
        lengths = sum(_lengths(values) for column, values in tags.items() if column.kind in ("string", "bytes"))
        own = np.arange(len(self.owners), dtype=np.int32)
        return replace(self, inherited=[*self.inherited, (own, tags)], tag_bytes=self.tag_bytes + lengths)


@dataclass(frozen=True, eq=False)
class Flattener(Dialect):
    """It reads the messages of one root type."""

    schema: Schema
    root: Descriptor
    settings: TypeSettings
    type_index: TypeIndex  # The type in an Any is also looked for here.
    timed: bool = False  # The time comes from a field.

    def unpack(self, group: MessageGroup) -> Iterator[None]:
        return self.flatten(group, group.data, {})

    def flatten(
        self,
        group: MessageGroup,
        data: pa.Array,
        tags: Tags,
        owners: Indexes | None = None,
        own_times: Times | None = None,
    ) -> Iterator[None]:
        """Make the rows of some instances of the root type, all of which inherit the instance's `tags` and time.

        Without `owners`, there is one instance for each message of the group.
        """
        owners = np.arange(len(data)) if owners is None else owners
        level = Level(self.root.full_name, 1, data, owners, [], np.zeros(len(data), np.int64), times=own_times)
        return self._descend(group, self.schema, self.root, level.keyed(tags))

    def _descend(self, group: MessageGroup, schema: Schema, message_type: Descriptor, level: Level) -> Iterator[None]:
        try:
            if level.depth > MAX_DEPTH:
                raise Refusal("too_deep", f"the message is nested more than {MAX_DEPTH} deep")
            if message_type.full_name == ANY:
                yield from self._open_any(group, schema, level)
            else:
                yield from self._level(group, schema.layout(message_type), level)
        except Refusal as refusal:
            group.refuse(level.owners, refusal)

    def _level(self, group: MessageGroup, layout: Layout, level: Level) -> Iterator[None]:
        width = len(layout.fields) + sum(len(tags) for _, tags in level.inherited)
        affordable = group.afford(level.owners, width, level.tag_bytes if level.inherited else None)
        if not affordable.all():
            level = level.take(np.flatnonzero(affordable))
            if not len(level.owners):
                return
        read = self._read(group, layout, level)
        own = yield from self._columns(group, layout, level, read)
        time_path = f"{self.root.full_name}.{self.settings.time or ''}"
        if level.depth == 1:
            group.note_numbers(level.owners, {field.name: values for field, values in read})
        elif self.timed and level.repeated and time_path.startswith(f"{level.path}."):
            level = replace(level, times=self._entry_times(layout, read, time_path.removeprefix(f"{level.path}.")))
        inherited = {
            column: pa.DictionaryArray.from_arrays(indexes, values, safe=False)
            for indexes, tags in level.inherited
            for column, values in tags.items()
        }
        marking = mark_level(level.roles, level.path, layout.roles(level.repeated))
        table = TableName(self.root.full_name, level.path)
        group.emit(table, level.owners, inherited | own, level.times, marking.marker)
        yield

        children = [(field, values) for field, values in read if field.value is None]
        if children:
            level = level.tagged({column: values for column, values in own.items() if column.tag})
        for field, values in children:
            if child := _child(group, level, field, values, marking.passed_down):
                yield from self._descend(group, layout.schema, field.message_type, child)

    def _read(self, group: MessageGroup, layout: Layout, level: Level) -> list[tuple[Field, pa.Array]]:
        """Read the fields that some instance has."""
        reading = layout.reader.read(level.data)
        if reading.malformed:
            group.refuse(level.owners[reading.malformed], _malformed(level.path, layout.name))
        group.sample_unknown(layout, level.data, level.owners)
        read = []
        for field, values in zip(layout.fields, reading.columns, strict=True):
            if field.zero_if_unset:
                values = or_zero(values)
            if field.required and values.null_count:
                lacking = level.owners[~is_set(values)]
                group.refuse(lacking, Refusal("missing_required", f"{level.path}.{field.name} is required"))
            if values.null_count < len(values):
                if len(level.path) + len(field.name) >= MAX_NAME:
                    raise Refusal("name_too_long", f"a column's name is over {MAX_NAME} characters: {level.path[:200]}")
                read.append((field, values))
        return read

    def _columns(
        self, group: MessageGroup, layout: Layout, level: Level, read: list[tuple[Field, pa.Array]]
    ) -> Generator[None, None, Tags]:
        below_root = f"{level.path}."[len(self.root.full_name) + 1 :]
        keys, roles = layout.keys, layout.roles(level.repeated)
        if self.settings.keys:
            keys |= {name for name in layout.singles if below_root + name in self.settings.keys}
        columns = {}
        for field, values in read:
            if field.value is None:
                continue
            type_name = field.message_type and field.message_type.full_name
            if type_name in JSON_TYPES:
                values = _weigh_json(group, level, values)
                yield  # Each depth of their nesting has a fixed cost.
            malformed: list[int] = []
            converted = field.value.convert(values, malformed)
            if type_name in JSON_TYPES:
                _weigh_nesting(group, level, converted)
            name = f"{level.path}.{field.name}"
            if malformed:
                group.refuse(level.owners[malformed], _malformed(name, type_name))
            is_id = (Role.ID, field.name) in roles or (Role.FIRST, field.name) in roles
            tag = field.value.tag or field.name in keys or is_id
            series = field.name in keys if keys else tag
            columns[Column(name, field.value.kind, tag, series, "is_counter" in field.marks)] = converted
            if self.timed and can_be_time(field) and self._is_time(field, below_root):
                self._set_times(group, level, converted)
        return columns

    def _is_time(self, field: Field, below_root: str) -> bool:
        if self.settings.time:
            return below_root + field.name == self.settings.time
        return not below_root and "is_timestamp" in field.marks

    def _to_times(self, values: pa.Array) -> Times:
        if values.type == pa.string():
            return times.from_timestamps(values)
        return times.from_numbers(values, self.settings.time_unit)

    def _set_times(self, group: MessageGroup, level: Level, values: pa.Array) -> None:
        """Give each message the first time that it holds."""
        found = self._to_times(values)
        usable = np.flatnonzero((found > 0) & (group.time[level.owners] == 0))
        owners, first = np.unique(level.owners[usable], return_index=True)
        group.time[owners] = found[usable[first]]

    def _entry_times(self, layout: Layout, read: Iterable[tuple[Field, pa.Array]], path: str) -> Times | None:
        """Return the time at a path below each of some instances, unless a repeated field lies on the way."""
        for field, values in read:
            if path == field.name and field.value and can_be_time(field):
                return self._to_times(field.value.convert(values, []))
            if path.startswith(f"{field.name}.") and field.value is None and not field.slot.repeated:
                inner, data = layout.schema.layout(field.message_type), or_zero(values)
                below = zip(inner.fields, inner.reader.read(data).columns, strict=True)
                return self._entry_times(inner, below, path.removeprefix(f"{field.name}."))
        return None

    def _open_any(self, group: MessageGroup, schema: Schema, level: Level) -> Iterator[None]:
        """An Any's row holds the fields of what is inside, and its URL as a tag."""
        reading = schema.unopened.reader.read(level.data)
        group.refuse(level.owners[reading.malformed], _malformed(level.path, ANY))
        urls, payloads = text(or_zero(reading.columns[0])), or_zero(reading.columns[1])
        distinct = urls.dictionary_encode()
        homes = [self._home(schema, url.rpartition("/")[2]) for url in distinct.dictionary.to_pylist()]
        by_name = dict(sorted((home[1].full_name, home) for home in set(homes) if home))  # A replay has this order too.
        places = {name: place for place, name in enumerate(by_name)}
        place_of = np.array([places[home[1].full_name] if home else -1 for home in homes])[distinct.indices.to_numpy()]
        if (place_of < 0).any():
            yield from self._level(group, schema.unopened, level.take(np.flatnonzero(place_of < 0)))
        for place, (home, message_type) in enumerate(by_name.values()):
            which = np.flatnonzero((place_of == place) & group.alive[level.owners])
            if not len(which):
                continue
            if boxed := home.boxed(message_type):
                yield from self._level(group, boxed, level.take(which))
                continue
            name = "@type" if "type_url" in message_type.fields_by_name else "type_url"
            url = {Column(f"{level.path}.{name}", "string", tag=True, series=True): urls.take(which)}
            yield from self._descend(group, home, message_type, level.take(which, payloads.take(which)).keyed(url))

    def _home(self, schema: Schema, name: str) -> Found | None:
        return _find(schema, name) or self.type_index.find(name)


def dialect_for(
    name: str, schemas: Schemas, listener: str = "", schema: Schema | None = None, timed: bool = False
) -> Dialect | Refusal:
    """Return the dialect for a type of a sender's `schema`, or else of those that the listener has."""
    type_index = schemas.library.type_index(listener)
    found = _find(schema, name) if schema else type_index.find(name)
    if found is None:
        where = "the message's `proto_files`" if schema else "`schemas`"
        return Refusal("unknown_type", f"there is no type {name[:200]!r} in {where}")
    plain = Flattener(*found, schemas.library.settings(name), type_index, timed)
    return schemas.dialects.get(f"type:{name}") or schemas.found.setdefault((found, type_index, timed), plain)


def _find(schema: Schema, name: str) -> Found | None:
    return Found(schema, descriptor) if (descriptor := schema.find(name)) else None


def _child(group: MessageGroup, parent: Level, field: Field, values: pa.Array, roles: Roles) -> Level | None:
    """Return the instances in one field of a level, without those of refused messages."""
    if field.slot.repeated:
        counts = np.diff(values.offsets.to_numpy())
        if not counts.any():
            return None
        group.expect(np.bincount(parent.owners, counts, len(group.data)))
    else:
        counts = is_set(values)
    if group.refusals:
        alive = group.alive[parent.owners]
        counts, values = counts * alive, values.filter(alive)
    data = values.flatten() if field.slot.repeated else values.drop_null()
    if not len(data):
        return None
    child = parent.take(np.repeat(np.arange(len(counts)), counts), data)
    path = f"{parent.path}.{field.name}"
    return replace(child, path=path, depth=parent.depth + 1, roles=roles, repeated=field.slot.repeated)


def _lengths(values: pa.Array) -> Indexes:
    return or_zero(pc.binary_length(values)).to_numpy().astype(np.int64)


def _weigh_json(group: MessageGroup, level: Level, values: pa.Array) -> pa.Array:
    """Count Struct values toward their messages' size, and leave out those of refused messages."""
    items, owners = _items(level, values)
    group.weigh(np.bincount(owners, (_lengths(items) + 2) * JSON_EXPANSION, len(group.data)))
    return values.take(pa.array(np.arange(len(values)), mask=~group.alive[level.owners]))


def _weigh_nesting(group: MessageGroup, level: Level, converted: pa.Array) -> None:
    """Count the depth of a column of Structs toward the size of the messages that have very many such columns."""
    texts, owners = _items(level, converted)
    present = is_set(texts)
    group.json_columns += np.bincount(owners, present, len(group.data)) > 0
    if (charged := present & (group.json_columns[owners] > FREE_JSON_COLUMNS)).any():
        np.maximum.at(deepest := np.zeros(len(group.data)), owners[charged], depths(texts.filter(charged)))
        group.weigh(deepest * JSON_DEPTH_EXPANSION)


def _items(level: Level, values: pa.Array) -> tuple[pa.Array, Indexes]:
    """Return the single values of a field, which may be repeated, and their owners."""
    if not pa.types.is_list(values.type):
        return values, level.owners
    return values.flatten(), level.owners[pc.list_parent_indices(values).to_numpy()]


def _malformed(path: str, type_name: str) -> Refusal:
    where = "the message" if path == type_name else path
    return Refusal("malformed", f"{where} is not a valid {type_name}")
