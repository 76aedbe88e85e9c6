"""What a row's own schema says about its columns, which is kept with the row so that no other sender can change it.

Each row has the value true in one *marker* column, whose name spells out the roles. A table has a marker for each
different schema that its rows have had, and a store needs to know nothing about them. Rows from 0.1.0 have none.

A marker's name is "_roles" and then, for each column that has a role, the role's letter and a hash of its name.
So it has no dot, which keeps it from queries, and is short enough for any store however long the names are.
"""

import base64
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache

import xxhash
from cachetools import LRUCache, cached

from pbtwist.core.rows import Column

_PREFIX = "_roles "
_CACHED_WORDS = 250_000


class Role(StrEnum):
    """A tag with none of the first four roles only describes a series. The `keys` in the settings are not recorded."""

    KEY = "K"  # It is a declared key.
    FIRST = "F"  # Its level declares no keys, and it is the first tag but no ID or status, or is like `device_id`.
    TAG = "T"  # It is another tag of such a level, and may turn out only to describe.
    ID = "I"  # It is an integer of such a level that is a tag by its name.
    NARROW = "N"  # It is a 32-bit integer, and so may wrap.
    TIMESTAMP = "S"  # It is a google.protobuf.Timestamp, which is stored as text.
    DELETED = "D"  # It is the bool `<path>.deleted`. Where it is true, the series ends for all at or under that path.
    REPLACED = "R"  # It is the bool `<path>.replaced`. Older values at or under that path are no longer the latest.
    CHANGES = "C"  # Only `T` has it. The row's values are reported when they change, so the latest may be of any age.


_OPTIONAL = frozenset([Role.TAG, Role.ID, Role.NARROW])

Roles = frozenset[tuple[Role, str]]
"""Each is a role, and the name of a column that has it."""


def marker(roles: Roles) -> Column:
    return _of_words(_word(role, name) for role, name in roles)


def is_marker(column: Column) -> bool:
    return column.name.startswith(_PREFIX)


def roles_in(column: Column, names: Iterable[str]) -> Roles:
    """Return the roles that a marker gives to the columns with these names."""
    words = set(column.name.split())
    return frozenset((role, name) for name in names for role in Role if _word(role, name) in words)


def covering(exact: Column, names: Iterable[str], known: Iterable[Column]) -> Column:
    """Return a marker that says the same as `exact` about a row which has only the named columns.

    A later tag, an id or a width means nothing for a column that the row lacks. So rows with different sets of such
    columns can share a marker. This gives a `known` one if any fits. Otherwise it adds to the nearest, and so the new
    one also fits the rows that came before: with N(a) and N(b) known, a row with c gets N(a) N(b) N(c).
    """
    needed, optional = _words(exact)
    untrue = {_word(role, name) for name in names for role in _OPTIONAL} - optional
    nearest: frozenset[str] = frozenset()
    for each in known:
        its_needed, its_optional = _words(each)
        if its_needed == needed and optional <= its_optional and its_optional.isdisjoint(untrue):
            return each
        nearest = max(nearest, its_optional - untrue | optional, key=len)
    return _of_words(needed | optional | nearest)


def _of_words(words: Iterable[str]) -> Column:
    return Column(_PREFIX + " ".join(sorted(words)), "bool")


@cached(LRUCache(_CACHED_WORDS, lambda words: 1 + sum(map(len, words))))
def _words(column: Column) -> tuple[frozenset[str], frozenset[str]]:
    """Return a marker's words that a row must share with it exactly, and then the others."""
    words = frozenset(column.name.removeprefix(_PREFIX).split())
    optional = frozenset(word for word in words if word[0] in _OPTIONAL)
    return words - optional, optional


@lru_cache(maxsize=1 << 16)
def _word(role: Role, name: str) -> str:
    return role + base64.b64encode(xxhash.xxh3_64_digest(name.encode())[:6]).decode()
