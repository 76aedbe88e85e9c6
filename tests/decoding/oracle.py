"""The rules of docs/rows.md, the slow and obvious way: protobuf's own parser, and a walk by reflection."""

import json
import re
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal

from google.protobuf import json_format

from pbtwist.wire.protofiles import message_class


def flatten(message, keys=()):
    """Each row as its StatAttr, its values and the names of its tags."""
    root = message.DESCRIPTOR.full_name
    return list(_walk(message, root, {}, {f"{root}.{key}" for key in keys}))


def _walk(message, path, tags, keys, in_map=False, repeated=False):
    descriptor = message.DESCRIPTOR
    pool = descriptor.file.pool
    if descriptor.full_name == "google.protobuf.Any":
        try:
            inner = message_class(pool, message.type_url.rpartition("/")[2]).FromString(message.value)
        except KeyError:
            pass
        else:
            yield from _walk(inner, path, tags | {f"{path}.type_url": message.type_url}, keys, repeated=repeated)
            return
    fields = [*descriptor.fields, *pool.FindAllExtensions(descriptor)]
    uses = Counter(field.name for field in fields)
    has_ids = repeated and not in_map and not any(map(_is_key, fields))
    tags, values, children = dict(tags), {}, []
    for field in fields:
        name = f"{path}.{field.full_name if field.is_extension and uses[field.name] > 1 else field.name}"
        if field.has_presence and not in_map:
            present = message.HasExtension(field) if field.is_extension else message.HasField(field.name)
            if not present:
                continue
        value = message.Extensions[field] if field.is_extension else getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = message_class(pool, field.message_type.full_name)
            children += [(name, entry(key=key, value=value[key]), True, True) for key in value]
        elif field.message_type and not _is_single_value(field.message_type):
            children += [(name, each, False, field.is_repeated) for each in (value if field.is_repeated else [value])]
        elif field.is_repeated:
            values[name] = [_value(field, each) for each in value]
        else:
            is_text = field.type == field.TYPE_STRING or (
                field.message_type and field.message_type.name == "StringValue"
            )
            is_tag = is_text or field.enum_type or name in keys or (in_map and field.name == "key") or _is_key(field)
            (tags if is_tag or (has_ids and _is_id(field, value)) else values)[name] = _value(field, value)
    yield path, tags | values, frozenset(tags)
    for name, child, is_entry, is_repeated in children:
        yield from _walk(child, name, tags, keys, is_entry, is_repeated)


def _is_key(field):
    pool = field.file.pool
    marks = pool.FindExtensionByName("pbtwist.telemetry_options")
    options = message_class(pool, "google.protobuf.FieldOptions").FromString(field.GetOptions().SerializeToString())
    return options.Extensions[marks].is_key or options.Extensions[marks].is_instance


def _is_id(field, value):
    last_word = re.sub("([a-z])([A-Z])", r"\1_\2", field.name).lower().rpartition("_")[2]
    return type(_value(field, value)) is int and last_word in ("id", "index", "idx", "identifier", "number", "queue")


def _is_single_value(descriptor):
    return descriptor.file.package == "google.protobuf" and descriptor.name != "Any"


def _value(field, value):
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else str(value)
    match field.message_type and field.message_type.name:
        case None:
            is_bad_text = field.type == field.TYPE_STRING and isinstance(value, bytes)
            return value.decode(errors="backslashreplace") if is_bad_text else value
        case "Timestamp":
            return f"{(datetime(1970, 1, 1) + timedelta(seconds=value.seconds)).isoformat()}.{value.nanos:09}Z"
        case "Duration":
            return Decimal(f"{value.seconds * 10**9 + value.nanos}e-9")
        case "Struct":
            return json.dumps(
                json_format.MessageToDict(value), sort_keys=True, separators=(",", ":"), ensure_ascii=False
            )
    return value.value
