"""Tells whether a name under `[types]` looks like a slip for one of a table's names.

A name that covers no stored table may be right, and wait for its type's first message. Keeping all rows for its sake
would fill the disk, so only the tables that it resembles are kept.
"""

import re
from difflib import SequenceMatcher
from functools import lru_cache

from pbtwist.core.rows import TableName

_LETTERS_FOR_ONE_SLIP, _LETTERS_FOR_TWO_SLIPS = 4, 16


@lru_cache(100_000)
def resembles(given: str, name: str, type_name: str) -> bool:
    """`name` is the type, or a path into it. Case and signs never count."""
    typed, meant, package = _words(given), _words(name), _words(type_name.rpartition(".")[0])
    if not typed:
        return False
    listed = _words(str(TableName(type_name, name)))
    without_package = meant[len(package) :]
    return (
        typed == package[: len(typed)]
        or typed[-len(without_package) :] == without_package
        or _only_omits(typed, listed)
        or any(_is_mistyped("".join(typed), "".join(listed[start:])) for start in range(len(listed)))
    )


def _words(name: str) -> list[str]:
    """Return cisco, ios, xr and uptime for "Cisco-IOS-XR/uptime", and for "cisco_ios_xr.Uptime"."""
    return re.findall("[a-z0-9]+", name.lower())


def _only_omits(typed: list[str], meant: list[str]) -> bool:
    """This is true of `Router.queues` for `demo.Router.ports.queues`."""
    remaining = iter(meant)
    return typed[-1] == meant[-1] and all(word in remaining for word in typed)


def _is_mistyped(typed: str, meant: str) -> bool:
    """A slip is a letter that is missing, added or wrong, or two that are swapped."""
    slips = (len(typed) >= _LETTERS_FOR_ONE_SLIP) + (len(typed) >= _LETTERS_FOR_TWO_SLIPS)
    if abs(len(typed) - len(meant)) > slips:
        return False
    return any(
        max(len(typed), len(meant)) - sum(block.size for block in matcher.get_matching_blocks()) <= slips
        for matcher in (SequenceMatcher(None, typed, meant, False), SequenceMatcher(None, meant, typed, False))
    )
