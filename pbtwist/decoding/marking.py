"""Works out the roles that a schema gives to columns, which `core.roles` records. docs/series.md gives the rules."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cachetools import LRUCache, cached

from pbtwist.core.roles import Role, Roles, marker
from pbtwist.core.rows import Column
from pbtwist.decoding.limits import MAX_NAME

_ID_WORDS = frozenset(["id", "index", "idx", "identifier", "number", "queue"])
_NUMBERED = frozenset(
    [
        *("slot", "module", "port", "lane", "channel", "unit", "core", "instance", "group", "key", "ifindex"),
        *("vlan", "vni", "label", "area", "asn", "class", "cos", "dscp", "tc", "priority", "precedence"),
    ]
)
"""Networks number these things. Only a whole name counts, since `drops_per_port` is a reading."""
_THINGS = frozenset(
    [
        *("device", "node", "host", "router", "switch", "chassis", "system", "site", "gateway", "sensor", "component"),
        *("card", "slot", "module", "port", "interface", "if", "link", "tunnel", "cell", "instance", "worker"),
    ]
)
"""These last, unlike requests and messages, so their ids recur."""
_CHANGING = frozenset(
    [
        *("state", "status", "st", "health", "description", "desc", "descr", "reason", "mode"),
        *("time", "uptime", "timestamp", "date", "age", "duration", "change"),
    ]
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_CACHE_BYTES = 16 << 20
"""A recursive type has paths without end, so what is remembered about them is bounded by its size."""


class Marking(NamedTuple):
    marker: Column
    passed_down: Roles  # These are the roles of the tags that the levels below inherit.


def last_word(name: str) -> str:
    """Return the last word of a name in lower case, whether the name is in snake case or camel case."""
    words = _WORD.findall(name)
    return words[-1].lower() if words else ""


def is_id_name(name: str) -> bool:
    """Say whether a name is one that ids have, as `tunnel_id`, `ifIndex` and `vlan` are but `valid` is not."""
    return last_word(name) in _ID_WORDS or name.lower() in _NUMBERED


def is_id_of_thing(name: str) -> bool:
    """Say whether it names the id of something that lasts, as `device_id` does but `sequence_number` does not."""
    *_, thing, last = ["", "", *map(str.lower, _WORD.findall(name))]
    return (thing in _THINGS and last in _ID_WORDS) or last == "ifindex"


def may_change(name: str) -> bool:
    """Say whether text under this name is unlikely to be a key, even where it comes first, as `oper_status` is."""
    return last_word(name) in _CHANGING


def tag_roles(keys: Sequence[str], tags: Sequence[str], ids: Sequence[str] = (), things: Sequence[str] = ()) -> Roles:
    """Return the roles of one level's tags, which are in order and include its `ids`.

    Its ids of `things` always tell series apart, or two devices whose counts are close might be taken for one.
    """
    if keys:
        return frozenset((Role.KEY, name) for name in keys)
    first = [name for name in tags[:1] if not may_change(name)] + [*things]
    roles = dict.fromkeys(tags, Role.TAG) | dict.fromkeys(first, Role.FIRST) | dict.fromkeys(ids, Role.ID)
    return frozenset((role, name) for name, role in roles.items())


def roles_from_flags(columns: Iterable[Column]) -> Roles:
    """Take the columns as one level, whose declared keys are those that are flagged `series`."""
    tags = [column for column in columns if column.tag or column.series]
    return tag_roles([column.name for column in tags if column.series], [column.name for column in tags])


def _weight(marking: Marking) -> int:
    """Estimate the bytes of an entry in the cache. Each role has ten characters of the marker, and is a tuple too."""
    return MAX_NAME + 20 * len(marking.marker.name) + sum(len(name) for _, name in marking.passed_down)


@cached(LRUCache(_CACHE_BYTES, _weight))
def mark_level(inherited: Roles, path: str, own: Roles) -> Marking:
    """`own` has the names of fields. Those whose names are too long for a column can't be in any row."""
    roles = inherited | {(role, f"{path}.{name}") for role, name in own if len(path) + len(name) < MAX_NAME}
    tags = {name for role, name in roles if role not in (Role.NARROW, Role.TIMESTAMP)}
    return Marking(marker(roles), frozenset(each for each in roles if each[1] in tags and each[0] is not Role.NARROW))
