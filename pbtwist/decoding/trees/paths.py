"""Spells the names that devices send as names of tables and columns, and numbers them."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from pbtwist.core.errors import Refusal
from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.limits import MAX_NAME, MAX_NAMES
from pbtwist.decoding.trees.arrays import distinct_pairs
from pbtwist.decoding.values import or_zero, text

ROOT = 0
"""This is the number of the path that all others start with."""

_SEPARATORS = re.compile(r"[./:]+")
_UNSAFE = re.compile(r"[^\w.]")
_MODULE = re.compile(r"[A-Za-z_][\w.-]*:(?=[A-Za-z_][^:]*\Z)")


class TreeTooLarge(Refusal):
    """These messages pass a limit together. It is a reason to refuse one of them only if it does so alone."""


def spell(name: str) -> str:
    """Make dots of `/` and `:`, and an underscore of all else that a query could not hold without quotes."""
    return _UNSAFE.sub("_", _SEPARATORS.sub(".", name)).strip(".")


def spell_without_module(name: str) -> str:
    """Leave out a YANG module, as in `openconfig-platform:state`. A name such as `aa:bb:cc:00:11:22` has none."""
    module = _MODULE.match(name)
    return spell(name[module.end() :] if module else name)


class Paths:
    """Each path has a number. A row's path is its table, and a leaf's path is its column."""

    def __init__(self, root: str, spell: Callable[[str], str]) -> None:
        self.names = [root]
        self._numbers = {root: ROOT}
        self._spell = spell

    def child(self, path: int, name: str) -> int:
        """Return the path of a name below another path. An empty name leads nowhere, and gives that same path."""
        spelled = self._spell(name)
        return self.number(f"{self.names[path]}.{spelled}") if spelled else path

    def number(self, name: str) -> int:
        name = name[: MAX_NAME + 1]  # It is too long in any case, and is refused if a leaf uses it.
        if name not in self._numbers:
            self._allow(len(self.names))
            self._numbers[name] = len(self.names)
            self.names.append(name)
        return self._numbers[name]

    def below(self, paths: Indexes, names: pa.Array | str) -> Indexes:
        """Do as `child` does for many paths, with a name for each or one for all. Python sees each pair only once."""
        if isinstance(names, str):
            names = pa.DictionaryArray.from_arrays(np.zeros(len(paths), np.int32), [names])
        encoded = names if pa.types.is_dictionary(names.type) else or_zero(names).dictionary_encode()
        parents, used, place = distinct_pairs(paths, encoded.indices.to_numpy())
        self._allow(len(parents))
        words = text(encoded.dictionary.take(used)).to_pylist()
        return np.array(list(map(self.child, parents.tolist(), words)), np.int64)[place]

    def having(self, test: Callable[[str], object]) -> Indexes:
        """Say for each path whether its name passes a test."""
        return np.array([bool(test(name)) for name in self.names])

    def _allow(self, count: int) -> None:
        if count > MAX_NAMES:
            raise TreeTooLarge("too_many_columns", f"the message has more than {MAX_NAMES:,} different names")
