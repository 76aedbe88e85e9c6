"""Decides which leaves of a tree are tags, and hands those down to the rows below. docs/vendor-rows.md gives the rules.

Each decision follows from the row's own leaves and those above it, so no other message can change a row's series.
"""

from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc

from pbtwist.decoding.groups import Indexes
from pbtwist.decoding.marking import is_id_name, last_word, may_change
from pbtwist.decoding.trees.arrays import Members, ranks
from pbtwist.decoding.trees.cells import INT, KIND_NAMES, STRING, UINT
from pbtwist.decoding.trees.tree import NO_ROW, Leaves, Tree, Use
from pbtwist.decoding.values import or_zero

_NUMBER = r"^\s*-?[0-9]+(\.[0-9]+)?\s*$"
_TIME = r"^\d{4}-\d\d-\d\d[T ]\d|(^|\s)\d+:[0-5]\d:[0-5]\d(\.\d+)?(\s|$)|^(\d+[ywdhms] ?){2,}$"
"""Text that tells a time, such as "2026-05-17T14:30Z", "00:12:05" or "1d02h", is no key even where it comes first."""
_SINGLE = np.array([not kind.endswith("[]") for kind in KIND_NAMES])


def names_something(path: str) -> bool:
    """Say whether a number under this name is likely to tell the entries of a list apart."""
    name = path.rpartition(".")[2]
    return is_id_name(name) or last_word(name) == "name"


def choose_tags(tree: Tree, leaves: Leaves, configured: Collection[str]) -> None:
    """Set the use of each leaf that is a tag. `configured` has the columns that the settings make keys."""
    paths = tree.paths
    naming, chosen = paths.having(names_something), paths.having(configured.__contains__)
    at = np.flatnonzero((leaves.use <= Use.NARROW) & ((leaves.kind == STRING) | (naming | chosen)[leaves.column]))
    if not len(at):
        return
    row, column, kind, item, use = leaves.take(at)
    undeclared = np.ones(tree.size, bool)
    for rows in tree.identified:
        undeclared[rows] = False
    firsts, plain = np.full(tree.size, len(leaves.row)), np.flatnonzero(leaves.use != Use.KEY)
    np.minimum.at(firsts, leaves.row[plain], plain)
    first, undeclared, is_text = firsts[row] == at, undeclared[row], kind == STRING

    # NX-OS sends counters as text. Were they tags, each reading would be a series of its own.
    digits = _matching(tree, item, is_text, _NUMBER)
    words = is_text & ~digits
    leading = undeclared & words & first
    number = digits | (kind == INT) | (kind == UINT)
    changing = paths.having(lambda name: may_change(name.rpartition(".")[2]))
    leaves.use[at] = np.select(
        [
            leading & ~changing[column] & ~_matching(tree, item, leading, _TIME),
            undeclared & words,
            undeclared & (number & naming[column] | digits & first),
            words | digits & naming[column] | chosen[column] & _SINGLE[kind],
        ],
        [Use.FIRST, Use.TAG, Use.ID, Use.DESCRIBES],
        use,
    )


def _matching(tree: Tree, items: Indexes, which: Indexes, pattern: str) -> Indexes:
    """Say which of some leaves match the pattern. Only those in `which`, whose items are text, are tried."""
    found = np.zeros(len(items), bool)
    matches = pc.match_substring_regex(tree.values.array(STRING).take(items[which]), pattern)
    found[which] = matches.to_numpy(zero_copy_only=False)
    return found


def with_inherited(tree: Tree, leaves: Leaves, parents: Indexes, stored: Indexes) -> Leaves:
    """Return the leaves of the rows that are `stored`, after the tags of all the rows above each, outermost first."""
    tags = leaves.take(np.flatnonzero(leaves.use >= Use.DESCRIBES))
    members = Members(tags.row, tree.size)
    parts = [leaves if (own := stored[leaves.row]).all() else leaves.take(own)]
    heirs = above = np.flatnonzero(stored)
    while (has := parents[above] != NO_ROW).any():
        heirs, above = heirs[has], parents[above[has]]
        tree.spend(members.counts[above].sum())
        places, which = members.of(above)
        parts.append(tags.take(which)._replace(row=heirs[places]))
    joined = Leaves.joined(parts[::-1]) if len(parts) > 1 else parts[0]
    return _without_clashes(tree, joined, len(joined.row) - len(parts[0].row))


def _without_clashes(tree: Tree, leaves: Leaves, inherited: int) -> Leaves:
    """Keep a leaf from overwriting a key or an inherited tag of its name. The first `inherited` leaves are from above.

    Most often it repeats the key, and is left out. Otherwise it gets a number, so that a second `name` is `name_2`.
    """
    holds = leaves.use == Use.KEY
    holds[:inherited] = True
    contested = np.zeros(len(tree.paths.names), bool)
    contested[leaves.column[holds]] = True
    at = np.flatnonzero(contested[leaves.column])
    pairs = leaves.row[at] << 32 | leaves.column[at]
    if np.diff(np.sort(pairs)).all():
        return leaves
    order = np.lexsort([~holds[at], leaves.use[at] != Use.KEY, pairs])
    at, rank = at[order], ranks(pairs[order])
    holder = at[np.arange(len(at)) - rank]
    later = (rank > 0) & holds[holder]
    at, rank, holder = at[later], rank[later], holder[later]
    own, held = (tree.values.texts(leaves.cells.take(each)) for each in (at, holder))
    repeats = or_zero(pc.equal(own, held)).to_numpy(zero_copy_only=False) & (leaves.use[at] != Use.KEY)
    renamed, which = np.unique(leaves.column[at[~repeats]] << 32 | rank[~repeats] + 1, return_inverse=True)
    names = [f"{tree.paths.names[each >> 32]}_{each & 0xFFFFFFFF}" for each in renamed.tolist()]
    leaves.column[at[~repeats]] = np.array(list(map(tree.paths.number, names)), np.int64)[which]
    return leaves.take(np.delete(np.arange(len(leaves.row)), at[repeats]))
