"""Tells whether a name under `[types]` looks like a slip for one of a table's names.

A name that covers no stored table may be right, and wait for its type's first message. Keeping all rows for its sake
would fill the disk, so only the tables that it resembles are kept.
"""

import re
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate

from pbtwist.core.rows import TableName

_LETTERS_FOR_ONE_SLIP, _LETTERS_FOR_TWO_SLIPS = 4, 16

Words = tuple[str, ...]


def resembles(given: str, type_name: str, names: list[str]) -> bool:
    """`names` are those of one table: its type, and paths into that. Case and signs never count."""
    typed, package = _words(given), _words(type_name.rpartition(".")[0])
    if not typed:
        return False
    return typed == package[: len(typed)] or any(_is_slip_for(typed, name, type_name, len(package)) for name in names)


@lru_cache(10_000)  # Tables share the names above them.
def _is_slip_for(typed: Words, name: str, type_name: str, package_words: int) -> bool:
    without_package, listed = _words(name)[package_words:], _words(str(TableName(type_name, name)))
    letters, endings = "".join(typed), accumulate(reversed(listed), lambda ending, word: word + ending)
    return (
        typed[-len(without_package) :] == without_package
        or _only_omits(typed, listed)
        or any(_is_mistyped(letters, ending) for ending in endings)
    )


def _words(name: str) -> Words:
    """Return cisco, ios, xr and uptime for "Cisco-IOS-XR/uptime", and for "cisco_ios_xr.Uptime"."""
    return tuple(re.findall("[a-z0-9]+", name.lower()))


def _only_omits(typed: Words, meant: Words) -> bool:
    """This is true of `Router.queues` for `demo.Router.ports.queues`."""
    remaining = iter(meant)
    return typed[-1] == meant[-1] and all(word in remaining for word in typed)


def _is_mistyped(typed: str, meant: str) -> bool:
    """A slip is a letter that is missing, added or wrong, or two that are swapped.

    Another digit is none, since that is how related tables differ, such as those for IPv4 and IPv6.
    """
    slips = (len(typed) >= _LETTERS_FOR_ONE_SLIP) + (len(typed) >= _LETTERS_FOR_TWO_SLIPS)
    if abs(len(typed) - len(meant)) > slips or len(set(typed) ^ set(meant)) > 2 * slips:
        return False
    typed_digits, meant_digits = (sorted(filter(str.isdigit, name)) for name in (typed, meant))
    if len(typed_digits) == len(meant_digits) and typed_digits != meant_digits:
        return False
    return any(
        max(len(typed), len(meant)) - sum(block.size for block in matcher.get_matching_blocks()) <= slips
        for matcher in (SequenceMatcher(None, typed, meant, False), SequenceMatcher(None, meant, typed, False))
    )
