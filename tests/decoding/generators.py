"""Random schemas, and random messages of them."""

import math
import struct

from pbtwist.wire.protofiles import message_class

INTEGERS = {
    **dict.fromkeys(("int32", "sint32", "sfixed32"), (-(2**31), 2**31 - 1)),
    **dict.fromkeys(("int64", "sint64", "sfixed64"), (-(2**63), 2**63 - 1)),
    **dict.fromkeys(("uint32", "fixed32"), (0, 2**32 - 1)),
    **dict.fromkeys(("uint64", "fixed64"), (0, 2**64 - 1)),
}
KEYS = [*INTEGERS, "bool", "string"]
SCALARS = [*KEYS, "float", "double", "bytes", "string", "E"]
WELL_KNOWN = ["Timestamp", "Duration", "Struct", "Any", "StringValue", "UInt64Value", "FloatValue", "BoolValue"]
TYPES = 4


def schema(rng, syntax, plain=False):
    """The text of a file with the types p.M0 to p.M3, which may hold each other and themselves.

    `plain` leaves out the types for which protobuf's parser, given damaged bytes, is no guide to ours.
    """
    messages = [f"M{i}" for i in range(TYPES)]
    scalars = [each for each in SCALARS if each != "E"] if plain else SCALARS
    others = messages * 3 + ([] if plain else [f"google.protobuf.{name}" for name in WELL_KNOWN])
    optional = "" if syntax == "2023" else "optional "

    def any_type():
        return rng.choice(scalars if rng.random() < 0.6 else others)

    def field(name, number, in_oneof=False):
        kind, options = any_type(), []
        label = (
            "" if in_oneof else rng.choice([optional, optional, "repeated ", "" if syntax == "proto3" else optional])
        )
        if syntax == "proto2" and rng.random() < 0.1:
            return f"{label}group G{name} = {number} {{ optional {any_type()} g = 1; repeated string h = 2; }}"
        if kind in scalars and rng.random() < 0.15:
            options.append("(pbtwist.telemetry_options).is_key = true")
        if label == "repeated " and kind in INTEGERS and rng.random() < 0.5:
            packed = "false" if syntax == "proto3" else "true"
            options.append("features.repeated_field_encoding = EXPANDED" if syntax == "2023" else f"packed = {packed}")
        if syntax == "2023" and kind in messages and rng.random() < 0.4:
            options.append("features.message_encoding = DELIMITED")
        if (
            syntax == "2023"
            and kind in scalars
            and not (label or in_oneof or number in (100, 101))
            and rng.random() < 0.4
        ):
            options.append("features.field_presence = IMPLICIT")
        return f"{label}{kind} {name} = {number} [{', '.join(options)}];".replace(" []", "")

    lines = ['edition = "2023";' if syntax == "2023" else f'syntax = "{syntax}";', "package p;"]
    lines += [
        f'import "google/protobuf/{name}.proto";' for name in ("timestamp", "duration", "struct", "any", "wrappers")
    ]
    lines += ['import "telemetry_options.proto";', "enum E { ZERO = 0; ONE = 1; MINUS = -5; }"]
    for name in messages:
        numbers = iter(rng.sample([*range(1, 40), 5000, 536_870_911], 20))
        body = [field(f"f{i}", next(numbers)) for i in range(rng.randrange(7))]
        if rng.random() < 0.6:
            body.append(f"oneof choice {{ {' '.join(field(f'o{i}', next(numbers), True) for i in range(3))} }}")
        if rng.random() < 0.5:
            body.append(f"map<{rng.choice(KEYS)}, {any_type()}> m = {next(numbers)};")
        if syntax != "proto3":
            body.append("extensions 100 to 200;")
            lines.append(f"message X{name} {{ extend {name} {{ {field(rng.choice(['f0', 'x', 'y']), 100)} }} }}")
            lines.append(f"message Y{name} {{ extend {name} {{ {field(rng.choice(['x', 'z']), 101)} }} }}")
        lines.append(f"message {name} {{ {' '.join(body)} }}")
    return "\n".join(lines)


def fill(rng, message, depth=0):
    descriptor = message.DESCRIPTOR
    pool = descriptor.file.pool
    match descriptor.name:
        case "Timestamp":
            message.seconds, message.nanos = rng.randint(-62135596800, 253402300799), rng.choice([0, 5, 999999999])
            return message
        case "Duration":
            message.seconds, message.nanos = rng.randint(-(2**63), 2**63 - 1), rng.randint(-999999999, 999999999)
            return message
        case "Struct":
            message.update({_text(rng): rng.choice([0.5, "é", None, True, [0.25, {"k": "v"}], {}]) for _ in range(2)})
            return message
        case "Any":
            name = f"p.M{rng.randrange(TYPES)}"
            message.value = fill(rng, message_class(pool, name)(), depth + 1).SerializeToString()
            message.type_url = f"example.com/{rng.choice([name, name, 'p.Unknown'])}"
            return message
    for field in [*descriptor.fields, *pool.FindAllExtensions(descriptor)]:
        if rng.random() < 0.3 or (field.message_type and depth > 2):
            continue
        value = message.Extensions[field] if field.is_extension else getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            key, item = field.message_type.fields
            for _ in range(rng.randrange(4)):
                if item.message_type:
                    fill(rng, value[_scalar(rng, key)], depth + 1)
                else:
                    value[_scalar(rng, key)] = _scalar(rng, item)
        elif field.is_repeated:
            for _ in range(rng.randrange(4)):
                fill(rng, value.add(), depth + 1) if field.message_type else value.append(_scalar(rng, field))
        elif field.message_type:
            fill(rng, value, depth + 1).SetInParent()
        elif field.is_extension:
            message.Extensions[field] = _scalar(rng, field)
        else:
            setattr(message, field.name, _scalar(rng, field))
    return message


def _text(rng):
    return rng.choice(["", "a", "b", "naïve ☃", "'; DROP TABLE t1; --", "x" * 200])


def _scalar(rng, field):
    if field.enum_type:
        return rng.choice([0, 1, -5] + [77] * (not field.enum_type.is_closed))
    kind = next(name for name in SCALARS if getattr(field, f"TYPE_{name.upper()}", None) == field.type)
    if kind in INTEGERS:
        return rng.choice([*INTEGERS[kind], 0, 1, rng.randint(*INTEGERS[kind])])
    if kind in ("float", "double"):
        number = struct.unpack("f" if kind == "float" else "d", rng.randbytes(4 if kind == "float" else 8))[0]
        return rng.choice([0.0, -0.0, math.nan, math.inf, -math.inf, number])
    return {"bool": rng.random() < 0.5, "bytes": rng.randbytes(rng.randrange(5)), "string": _text(rng)}[kind]
