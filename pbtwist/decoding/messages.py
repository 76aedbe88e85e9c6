"""Decoding several batches at once, so that each dialect and table is handled once for all of them."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.batches import Batch, positions_of
from pbtwist.core.errors import Refusal
from pbtwist.core.rows import Rows, byte_offsets
from pbtwist.decoding.dialects.dialect import Dialect, Opened, Schemas
from pbtwist.decoding.groups import Budget, Indexes, MessageGroup, Origin

GROUP_BYTES = 2 << 20
GROUP_MESSAGES = 32_768


class Decoded(NamedTuple):
    rows: list[Rows]
    refusals: dict[int, Refusal]  # They go by position.
    unopened: list[int]  # These were refused at once, and left no trace in the memory of schemas.

    def without(self, positions: Sequence[int]) -> "Decoded":
        rows = [part.filter(~np.isin(part.positions["message"], positions)) for part in self.rows]
        refusals = {position: self.refusals[position] for position in sorted(self.refusals.keys() - positions)}
        return Decoded([part for part in rows if part.size], refusals, self.unopened)


def decode(
    batches: Sequence[Batch], schemas: Schemas, budget: Budget, refused: Mapping[int, Refusal] = {}
) -> Generator[None, None, Decoded]:
    """Make the rows of all messages but those `refused` already. It yields often, and may raise TooMuch."""
    budget.unknown.next_round()
    opened = []
    for batch in batches:
        dialect = schemas.dialects.get(batch.kind.partition(":")[0])
        unknown = Refusal("unknown_type", f"this collector has no dialect for {batch.kind}")
        opened.append(dialect.open(batch, schemas) if dialect else Opened.alike(batch, unknown))
        yield
    numbered: dict[Dialect | Refusal, int] = {}
    dialect_of = np.concatenate(
        [
            np.array([numbered.setdefault(one, len(numbered)) for one in each.dialects])[each.dialect_of]
            for each in opened
        ]
    )
    dialects = list(numbered)
    data = pa.concat_arrays([each.data for each in opened])
    origin, addresses = _origin(batches, opened)
    del opened
    costs = np.diff(byte_offsets(data)) + GROUP_BYTES // GROUP_MESSAGES

    decoded = Decoded([], dict(refused), [])
    wanted = np.flatnonzero(~np.isin(origin.position, list(refused)))
    wanted = wanted[np.argsort(dialect_of[wanted], kind="stable")]
    for alike in _runs(wanted, dialect_of[wanted]):
        reader = dialects[dialect_of[alike[0]]]
        if isinstance(reader, Refusal):
            decoded.unopened.extend(positions := origin.position[alike].tolist())
            decoded.refusals.update(dict.fromkeys(positions, reader))
            continue
        for which in _runs(alike, np.cumsum(costs[alike]) // (GROUP_BYTES * reader.group_scale)):
            group = MessageGroup(
                budget, _pick(data, which), own := Origin(*(_pick(each, which) for each in origin)), addresses
            )
            yield from reader.unpack(group)
            for rows in group.finish():
                decoded.rows.extend([rows] * bool(rows.size))
                yield
            decoded.refusals.update(
                zip(own.position[list(group.refusals)].tolist(), group.refusals.values(), strict=True)
            )
    return decoded


def _origin(batches: Sequence[Batch], opened: Sequence[Opened]) -> tuple[Origin, pa.Array]:
    """Return where the messages came from, and the addresses of their senders."""
    senders = pa.concat_arrays([batch.frames["sender"] for batch in batches])
    ids = np.concatenate([batch.ids().T for batch in batches], axis=1)
    origin = Origin(
        np.concatenate([each.time for each in opened]),
        np.concatenate([batch.frames["arrived"].to_numpy() for batch in batches]),
        senders.indices.to_numpy(),
        ids[0],
        ids[1],
        np.repeat([batch.run for batch in batches], list(map(len, batches))),
        positions_of(batches),
        pa.concat_arrays([batch.metadata for batch in batches]),
        np.repeat([batch.retried for batch in batches], list(map(len, batches))),
        np.concatenate([batch.turns for batch in batches]),
    )
    return origin, senders.dictionary


def _runs(items: Indexes, keys: Indexes) -> list[Indexes]:
    """Cut the items wherever their keys change."""
    return np.split(items, np.flatnonzero(np.diff(keys)) + 1) if len(items) else []


def _pick(values: Indexes | pa.Array, which: Indexes) -> Any:
    """Take the values at these ascending places, without a copy if they follow one another."""
    return values[which[0] : which[-1] + 1] if which[-1] - which[0] < len(which) else values.take(which)
