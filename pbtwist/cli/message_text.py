"""Reads messages from JSON or text format, as people write them. Any mistake is a ValueError that gives its line."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from functools import cache, partial
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from pbtwist.core.text import spell_out

Tidier = Callable[[object], object]

_GAP = re.compile(r"(?:\s+|(?:#|//).*)*+")
"""This matches the white space and comments that may stand between two messages."""

_TIME = re.compile(r"([^.,]+\d:?\d\d)([.,]\d+)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)", re.IGNORECASE)
_FLOATS = (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
_OWN_FORMS = {
    f"google/protobuf/{name}.proto" for name in ("any", "duration", "field_mask", "struct", "timestamp", "wrappers")
}
"""JSON does not give the types of these files as objects of their fields."""


def parse_messages(text: str, kind: type[Message]) -> Iterator[Message]:
    """JSON may be an object, a list of them, or one of those after another. Text format is one message."""
    start = _skip(text, 0)
    if start == len(text):
        raise ValueError("it holds only comments" if text.strip() else "it is empty")
    pool: Any = kind.DESCRIPTOR.file.pool
    # In text format, a bracket starts the name of an extension.
    if not text.startswith(("{", "["), start) or re.compile(r"\[[\w./ ]+\]\s*[:{<]").match(text, start):
        try:
            yield check_complete(text_format.Parse(text, kind(), descriptor_pool=pool))
        except text_format.ParseError as error:
            raise ValueError(re.sub(r"^(\d+):(\d+) :", r"line \1 column \2:", str(error))) from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return
    descriptor = kind.DESCRIPTOR
    for at, document in _documents(text, start):
        try:
            fields = _tidy_message(document, descriptor, "a message")
            yield check_complete(json_format.ParseDict(fields, kind(), descriptor_pool=pool))
        except Exception as error:  # Protobuf's parser lets errors of many kinds out, even a SystemError.
            raise _placed(error, text, at) from None


def check_complete(message: Message) -> Message:
    kind: Any = type(message)  # A field may shadow any attribute of the instance.
    if not kind.IsInitialized(message):
        raise ValueError(f"required fields are missing: {', '.join(kind.FindInitializationErrors(message))}")
    return message


def _skip(text: str, at: int) -> int:
    return _GAP.match(text, at).end()  # type: ignore[union-attr]


def _placed(error: Exception, text: str, at: int) -> ValueError:
    if isinstance(error, json.JSONDecodeError):
        return ValueError(f"line {error.lineno} column {error.colno}: {error.msg.removesuffix(' at')}")
    place = json.JSONDecodeError("", text, at)
    cause = error.__cause__ if isinstance(error, SystemError) else error
    why = "it is nested too deeply" if isinstance(error, RecursionError) else cause
    return ValueError(f"the message at line {place.lineno} column {place.colno}: {why}")


def _documents(text: str, at: int) -> Iterator[tuple[int, object]]:
    """Yield each value and where it starts. An outer list is opened here, so that its entries have places too."""
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_exact).raw_decode
    is_in_list = False
    while (at := _skip(text, at)) < len(text) or is_in_list:
        if text.startswith("]" if is_in_list else "[", at):
            is_in_list, at = not is_in_list, at + 1
            continue
        try:
            document, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _placed(error, text, at) from None
        yield at, document
        at = _skip(text, end)
        at += text.startswith(",", at)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {json.dumps(key)} is given twice")
        fields[key] = value
    return fields


def _exact(text: str) -> float | int:
    """A float would round a large counter that is written as 9007199254740993.0."""
    number = float(text)
    if abs(number) == float("inf"):
        raise ValueError(f"the number {text[:40]} is too large")
    return int(Decimal(text)) if 2**53 <= abs(number) <= 2**64 else number


@cache
def _message_tidier(kind: Any, name: str) -> Tidier | None:
    """Return what respells what protobuf's parser would refuse for no good reason, and refuses what it would misread.

    Each look at a descriptor is slow, so a tidier is chosen once for each field. Most fields need none.
    """
    if kind.full_name == "google.protobuf.Timestamp":
        return partial(_time, name=name)
    if kind.file.name == "google/protobuf/wrappers.proto":
        return _value_tidier(kind.fields[0], name)
    if kind.full_name == "google.protobuf.Any":
        return partial(_tidy_any, kind, name)
    return None if kind.file.name in _OWN_FORMS else partial(_tidy_fields, kind, name)


def _tidy_message(value: object, kind: Any, name: str) -> Any:
    return tidy(value) if (tidy := _message_tidier(kind, name)) else value


def _tidy_fields(kind: Any, name: str, value: object) -> object:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object, not {_shown(value)}")
    fields = _fields(kind)
    keys: dict[int, str] = {}
    for key, item in value.items():
        if key in fields:
            number, tidy = fields[key]
            if keys.setdefault(number, key) != key:
                raise ValueError(f"{json.dumps(keys[number])} and {json.dumps(key)} are the same field")
            if tidy and item is not None:
                value[key] = tidy(item)
    return value


def _tidy_any(kind: Any, name: str, value: object) -> object:
    if not isinstance(value, dict):
        return value
    try:
        inner = kind.file.pool.FindMessageTypeByName(str(value["@type"]).rpartition("/")[2])
    except KeyError:
        return value  # Protobuf's parser says what is wrong.
    if inner.file.name in _OWN_FORMS:
        return value | {"value": _tidy_message(value.get("value"), inner, name)}
    return _tidy_message(value, inner, name)


@cache
def _fields(kind: Any) -> dict[str, tuple[int, Tidier | None]]:
    """Return the number and the tidier of each field, under each key that JSON may have for it."""
    extensions = {f"[{each.full_name}]": each for each in kind.file.pool.FindAllExtensions(kind)}
    fields = {**kind.fields_by_name, **{each.json_name: each for each in kind.fields}, **extensions}
    return {key: (field.number, _field_tidier(field)) for key, field in fields.items()}


def _field_tidier(field: Any) -> Tidier | None:
    """If a map or a list comes in another form, protobuf's parser says what is wrong."""
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    tidy = _value_tidier(field.message_type.fields_by_name["value"] if is_map else field, field.name)
    if not (tidy and field.is_repeated):
        return tidy
    if is_map:
        return lambda value: {key: tidy(item) for key, item in value.items()} if isinstance(value, dict) else value
    return lambda value: list(map(tidy, value)) if isinstance(value, list) else value


def _value_tidier(field: Any, name: str) -> Tidier | None:
    if field.message_type:
        return _message_tidier(field.message_type, name)
    if field.enum_type:
        return partial(_tidy_enum, field.enum_type, name)
    if field.type in _FLOATS:
        return partial(_tidy_float, name)
    if field.type == field.TYPE_BYTES:
        return partial(_tidy_bytes, name)
    return _tidy_bool if field.type == field.TYPE_BOOL else None


def _tidy_bool(value: object) -> object:
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


def _tidy_bytes(name: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    try:  # Protobuf's parser skips whatever is not of the alphabet.
        packed = value.replace("\n", "").rstrip("=")
        base64.b64decode(packed + "=" * (-len(packed) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError(f"{name} holds bytes, which JSON gives in base64, and {_shown(value)} is not") from None
    return packed


def _tidy_float(name: str, value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"{name} can't be {_shown(value)}")
    return spell_out(value)


def _tidy_enum(kind: Any, name: str, value: object) -> object:
    if isinstance(value, bool) or (isinstance(value, float) and value % 1):
        raise ValueError(f"{name} can't be {_shown(value)}")
    return _enum_name(value, kind, name) if isinstance(value, str) else value


@cache
def _enum_name(text: str, kind: Any, name: str) -> str:
    """For the enum LinkState, "up" and "Link state up" both find LINK_STATE_UP, unless they fit another as well."""

    def plain(word: str) -> str:
        return re.sub(r"[\s_-]", "", word).lower()

    if text in kind.values_by_name or re.fullmatch(r"-?\d+", text):
        return text
    for wanted in (plain(text), plain(kind.name + text)):
        found = {each.number: each.name for each in kind.values if plain(each.name) == wanted}
        if len(found) == 1:
            return found.popitem()[1]
        if found:
            break
    raise ValueError(f"{name} is one of {', '.join(list(kind.values_by_name)[:20])}, not {_shown(text)}")


def _time(value: object, name: str) -> str:
    """Return RFC 3339. The fraction is kept as text, since a datetime would lose its nanoseconds."""
    try:
        if match := isinstance(value, str) and _TIME.fullmatch(value.strip()):
            seconds, fraction, zone = match.groups("")
            spelt = datetime.fromisoformat(seconds.upper() + ("Z" if zone.isalpha() else zone)).isoformat()
            return spelt[:19] + fraction.replace(",", ".") + spelt[19:]
    except ValueError:
        pass
    raise ValueError(f'{name} needs a date, a time and its zone, as in "2026-05-18 14:30:00Z", not {_shown(value)}')


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."
