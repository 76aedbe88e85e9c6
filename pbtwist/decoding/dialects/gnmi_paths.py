"""Reads many gNMI paths at once. Python sees each name once, however many keys and messages it comes with."""

import re
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.errors import Refusal
from pbtwist.decoding.dialects.vendor import fields_of, where
from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.limits import MAX_DEPTH
from pbtwist.decoding.trees.arrays import Members, distinct_pairs, items_of
from pbtwist.decoding.trees.cells import NO_VALUE
from pbtwist.decoding.trees.paths import ROOT
from pbtwist.decoding.trees.tree import TOO_DEEP, Tree, Use
from pbtwist.decoding.values import or_zero, text
from pbtwist.wire.protofiles import message_class
from pbtwist.wire.vendors import POOL

_PATH = fields_of("gnmi.Path", "element", "elem", "target")
_ELEMENT = fields_of("gnmi.PathElem", "name", "key")
_ENTRY = fields_of("gnmi.PathElem.KeyEntry", "key", "value")
_PathElem = message_class(POOL, "pbtwist.gnmi.PathElem")
_OLD_KEY = re.compile(r"\[([^=\[\]]*)=((?:[^\]\\]|\\.)*+)\]")
_MALFORMED = Refusal("malformed", "a path is not a valid gNMI Path")


class _Halves(NamedTuple):
    """Some prefixes and paths."""

    size: int
    half_of: Indexes  # This and the next have an item for each element.
    elements: pa.Array
    malformed: list[int]


class Addresses:
    """It says where some updates or deletes point. Each public array has an item for each of them."""

    @classmethod
    def of_paths(
        cls, tree: Tree, prefixes: pa.Array, prefix_of: Indexes, paths: pa.Array, owners: Indexes
    ) -> tuple[Self, pa.Array]:
        """Follow each of the paths on from its prefix. Also return the `target` of each prefix."""
        encoded = pa.concat_arrays([or_zero(prefixes), or_zero(paths)]).dictionary_encode()
        halves, targets = _read_halves(tree, encoded.dictionary)
        heads, tails = np.split(encoded.indices.to_numpy(), [len(prefixes)])
        return cls(tree, halves, heads[prefix_of], tails, owners), text(targets).take(heads)

    @classmethod
    def of_elements(cls, tree: Tree, lists: pa.Array, owners: Indexes) -> Self:
        """Follow lists of PathElem messages, from a prefix that has none."""
        halves = _Halves(len(lists) + 1, *items_of(lists), [])
        return cls(tree, halves, np.full(len(lists), len(lists)), np.arange(len(lists)), owners)

    def __init__(self, tree: Tree, halves: _Halves, heads: Indexes, tails: Indexes, owners: Indexes) -> None:
        self._tree = tree
        heads, tails, self._whole = distinct_pairs(heads, tails)

        # Reading the halves [head 0, tail 0, head 1, ...] in turn gives each whole path's elements, in order.
        members, both = Members(halves.half_of, halves.size), np.stack([heads, tails], axis=1)
        lengths = members.counts[both].sum(axis=1)
        tree.group.refuse(owners[(lengths > MAX_DEPTH)[self._whole]], TOO_DEEP)
        usable = np.flatnonzero(lengths <= MAX_DEPTH)
        tree.spend(lengths[usable].sum() / 4)  # These take far less memory than nodes do.
        places, steps = members.of(both[usable].ravel())
        encoded = halves.elements.dictionary_encode()
        bad = self._follow(len(heads), usable[places // 2], encoded.indices.to_numpy()[steps], encoded.dictionary)
        tree.group.refuse(owners[(bad | np.isin(both, halves.malformed).any(axis=1))[self._whole]], _MALFORMED)

    def _follow(self, count: int, whole_of: Indexes, steps: Indexes, elements: pa.Array) -> Indexes:
        """Go down all the whole paths together, an element at a time. Say which of them are malformed."""
        tree = self._tree
        (names, keys), malformed = _ELEMENT.read(elements)
        element_of, entries = items_of(keys)
        key_names, key_values = (or_zero(each) for each in _ENTRY.read(entries).columns)
        names, key_names = or_zero(names).dictionary_encode(), key_names.dictionary_encode()
        entries_of = Members(element_of, len(elements))
        # The reader has put each map in order, so equal sets of keys have equal bytes.
        key_sets = (
            pc.binary_join(keys.cast(pa.list_(pa.binary())), pa.scalar(b"")).dictionary_encode().indices.to_numpy()
        )

        path, parent, keyed = np.full(count, ROOT), np.full(count, ROOT), np.zeros(count, bool)
        instance, instances = np.zeros(count, np.int64), 1
        lengths = np.bincount(whole_of, minlength=count)
        starts, found = np.cumsum(lengths) - lengths, [(steps[:0], steps[:0], steps[:0])]
        self._passed = [(steps[:0], steps[:0], steps[:0])]  # Whole paths go through these paths and instances.
        for depth in range(lengths.max(initial=0)):
            at = np.flatnonzero(lengths > depth)
            step = steps[starts[at] + depth]
            below = tree.paths.below(path[at], names.take(step))
            named = at[below != path[at]]  # Junos puts the keys of an element on a next one, which has no name.
            parent[named], keyed[named] = path[named], False
            path[at] = below
            self._passed.append((at, below, instance[at]))
            at, step = at[has := entries_of.counts[step] > 0], step[has]
            different, _, place = distinct_pairs(instance[at], key_sets[step].astype(np.int64) * MAX_DEPTH + depth)
            keyed[at], instance[at], instances = True, instances + place, instances + len(different)
            self._passed.append((at, path[at], instance[at]))
            tree.spend(entries_of.counts[step].sum() / 4)
            places, entry = entries_of.of(step)
            found.append((at[places], tree.paths.below(path[at[places]], key_names.take(entry)), entry))

        self.path, self.parent = path[self._whole], parent[self._whole]
        self.is_entry = keyed[self._whole]
        """The last element has keys."""
        self.instance = instance[self._whole]
        """It is equal where all the keys are."""
        owning, self._key_columns, entry = map(np.concatenate, zip(*found, strict=True))
        self._keys, self._key_cells = Members(owning, count), tree.values.add(text(key_values)).take(entry)
        return np.bincount(whole_of, np.isin(steps, malformed), count) > 0

    def lead_to(self, which: Indexes, others: Indexes, message_of: Indexes) -> Indexes:
        """Say which of some addresses have one of the `others`, of the same message, at or below them."""
        others = others[np.isin(message_of[others], message_of[which])]
        if not len(others):
            return np.zeros(len(which), bool)
        wholes, paths, instances = map(np.concatenate, zip(*self._passed, strict=True))
        passed = Members(wholes, len(self._keys.counts))
        self._tree.spend(passed.counts[self._whole[others]].sum() / 16)
        places, steps = passed.of(self._whole[others])
        points = distinct_pairs(np.r_[self.path[which], paths[steps]], np.r_[self.instance[which], instances[steps]])[2]
        numbers = distinct_pairs(message_of[np.r_[which, others[places]]], points)[2]
        return np.isin(numbers[: len(which)], numbers[len(which) :])

    def add_keys(self, rows: Indexes, which: Indexes, wildcards: bool = False) -> None:
        """Give each row the keys of one of the addresses. With `wildcards`, a key of `*` is left out, to match all."""
        self._tree.spend(self._keys.counts[self._whole[which]].sum())
        places, keys = self._keys.of(self._whole[which])
        cells = self._key_cells.take(keys)
        if wildcards:
            cells.kind[where(pc.equal(self._tree.values.texts(cells), "*"))] = NO_VALUE
        self._tree.add_leaves(rows[places], self._key_columns[keys], cells, Use.KEY)


def _read_halves(tree: Tree, data: pa.Array) -> tuple[_Halves, pa.Array]:
    """Read Path messages. Also return their targets."""
    (old, new, targets), malformed = _PATH.read(data)
    (half_of, elements), (old_of, texts) = items_of(new), items_of(old)
    if len(only_old := where(pc.equal(pc.list_value_length(new), 0).take(old_of))):
        tree.spend(len(only_old))
        different = text(texts.take(only_old)).dictionary_encode()
        converted = pa.array(map(_from_old, different.dictionary.to_pylist()), pa.binary()).take(different.indices)
        half_of, elements = np.r_[half_of, old_of[only_old]], pa.concat_arrays([elements, converted])
    return _Halves(len(data), half_of, elements, malformed), targets


def _from_old(element: str) -> bytes:
    """Make a PathElem of an element in the old form, such as `interface[name=Ethernet1]`."""
    name, keys, at = element.partition("[")[0], {}, element.find("[")
    while at >= 0 and (key := _OLD_KEY.match(element, at)):
        keys[key[1]], at = re.sub(r"\\(.)", r"\1", key[2]).strip("'\""), key.end()
    return _PathElem(name=name, key=keys).SerializeToString()
