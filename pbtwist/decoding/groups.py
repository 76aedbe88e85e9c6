"""A group of messages that one dialect unpacks together, and the limits on what they may become."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pbtwist.core import roles
from pbtwist.core.errors import Refusal, TooMuch
from pbtwist.core.ids import ROW_POSITION
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, TIME, Column, Rows, TableName
from pbtwist.decoding.limits import MAX_EXPANSION, MAX_LEVELS, MAX_ROUND_EXPANSION, MAX_ROWS
from pbtwist.decoding.marking import roles_from_flags
from pbtwist.decoding.quota import Quota
from pbtwist.decoding.reader import Reader
from pbtwist.decoding.schema import Layout
from pbtwist.decoding.sequences import Numbered, is_numbered, numbered
from pbtwist.decoding.times import Times
from pbtwist.decoding.unknown import UnknownFields
from pbtwist.decoding.values import is_set, or_zero

Indexes = npt.NDArray[Any]

_TRUE = pa.scalar(True)
_EXACT_MARKERS = 16
_MARKERS_TRIED = 100
"""Only a table's newest markers are tried, which bounds the work for each version. They are also the widest."""


@dataclass
class Budget:
    """What the groups of one round share. A replay has no quota, and all the room that it needs."""

    quota: Quota | None
    unknown: UnknownFields
    room: float = MAX_ROUND_EXPANSION
    numbered: list[Numbered] = field(default_factory=list)
    """It gains the sequence numbers of the messages that have them."""
    markers: dict[TableName, list[Column]] = field(default_factory=dict)
    """Where there is no quota to ask, this has the markers that each table has been given in this round."""


class Origin(NamedTuple):
    """Where messages came from. Each array has an item for each message."""

    time: Times
    arrived: Times
    sender: Indexes  # It points into an array of addresses.
    id_high: Indexes
    id_low: Indexes
    run: Indexes
    position: Indexes
    metadata: pa.Array
    retried: Indexes
    turn: Indexes


class MessageGroup:
    """Messages of one dialect, which are about 20 ms of work, and the rows that they have made so far.

    `owners` is always an ascending array that gives, for each row or instance, the place of its message in `data`.
    A message may be refused at any point, and then none of its rows are kept.
    """

    def __init__(self, budget: Budget, data: pa.Array, origin: Origin, addresses: pa.Array) -> None:
        self.budget = budget
        self.data = data
        self.time = origin.time
        """A dialect may fill this in. Where it stays 0, the arrival time is used."""
        self.metadata = origin.metadata
        """It holds what the source knew about each message, as bytes."""
        self.alive = np.ones(len(data), bool)
        self.refusals: dict[int, Refusal] = {}
        self.json_columns = np.zeros(len(data), np.int64)
        """Each message has had this many columns of Structs so far."""
        self._origin = origin
        self._addresses = addresses
        self._levels = np.zeros(len(data), np.int64)
        self._rows = np.zeros(len(data), np.int64)
        self._size = np.zeros(len(data))
        self._emitted: list[tuple[TableName, Indexes, Indexes, dict[Column, pa.Array], Times | None]] = []

    def refuse(self, owners: Indexes | Iterable[int], refusal: Refusal) -> None:
        """A message keeps the first reason that it was given."""
        places = np.asarray(owners, np.int64)
        self.refusals.update(dict.fromkeys(sorted(set(places[self.alive[places]].tolist())), refusal))
        self.alive[places] = False

    def sample_unknown(self, layout: Layout, data: pa.Array, owners: Indexes) -> None:
        """Look for unknown fields in instances of a type. The owners of any that are malformed have been refused."""
        if self.budget.unknown.is_due(layout) and (alive := self.alive[owners]).any():
            self.budget.unknown.sample(
                layout,
                data if alive.all() else data.filter(alive),
                lambda part: pa.DictionaryArray.from_arrays(self._origin.sender[owners[alive][part]], self._addresses),
            )

    def some(self, messages: Indexes) -> pa.Array:
        """Return the messages at these ascending places."""
        return self.data if len(messages) == len(self.data) else self.data.take(messages)

    def read(self, reader: Reader, data: pa.Array, owners: Indexes, refusal: Refusal) -> list[pa.Array]:
        """Read the fields of sub-messages, and refuse the owners of those that are malformed. Null reads as empty."""
        reading = reader.read(or_zero(data))
        self.refuse(owners[reading.malformed], refusal)
        return reading.columns

    def note_numbers(self, owners: Indexes, fields: dict[str, pa.Array]) -> None:
        """Take the sequence numbers, if there are any, from the top-level fields of some messages."""
        if is_numbered(fields):
            fresh = ~self._origin.retried[owners]
            senders = self._addresses.take(self._origin.sender[owners])
            self.budget.numbered += numbered(senders, self._origin.turn[owners], fields, fresh)

    def afford(self, owners: Indexes, width: int, extra: Indexes | None = None) -> npt.NDArray[np.bool_]:
        """Say which rows may be made, given that each has `width` fields and its `extra` bytes of text."""
        count = np.bincount(owners, minlength=len(self.data))
        size = count * 8.0 * (width + 5)
        if extra is not None:
            size += np.bincount(owners, extra, len(self.data))
        self._levels += count > 0
        self.expect(count)
        self._limit(self._levels, MAX_LEVELS, "too_many_tables", "has rows for more than {} tables")
        self.weigh(size)
        self.budget.room -= size[self.alive].sum()
        if self.budget.room < 0:
            raise TooMuch
        return self.alive[owners]

    def expect(self, rows: Indexes) -> None:
        """Refuse each message that would have too many rows with this many more."""
        self._limit(self._rows + rows, MAX_ROWS, "too_many_rows", "makes more than {:,} rows")

    def weigh(self, size: Indexes) -> None:
        """Count bytes, for each message, toward the limit on its expansion."""
        self._size += size
        self._limit(self._size, MAX_EXPANSION, "too_large", "would fill more than {:,} bytes as rows")

    def has_room_for(self, table: TableName, owners: Indexes) -> bool:
        """Refuse those of the messages whose senders can't add this table, if it is new. Say whether any are left.

        This charges nothing, and costs far less than making rows that are then refused.
        """
        if (quota := self.budget.quota) and quota.missing(table, ()) is not None:
            senders = self._origin.sender[owners]
            for sender in set(senders[self.alive[owners]].tolist()):
                if refusal := quota.bar_to_table(self._addresses[sender].as_py(), table):
                    self.refuse(owners[senders == sender], refusal)
        return bool(self.alive[owners].any())

    def marker_for(self, table: TableName, exact: Column, columns: Sequence[Column]) -> Column:
        """Return a marker for rows whose schema is unknown, so that `exact` follows from the columns that they have.

        Events may have any subset of their leaves. A table that has many versions already makes do with few more.
        A replay may thus give a row another marker than the first pass did, but one that says the same of that row.
        """
        quota = self.budget.quota
        known = quota.markers(table) if quota else self.budget.markers.setdefault(table, [])
        marker = exact
        if len(known) >= _EXACT_MARKERS and exact not in known:
            marker = roles.covering(exact, (column.name for column in columns), known[: -_MARKERS_TRIED - 1 : -1])
        if not quota and marker not in known:
            known.append(marker)
        return marker

    def admit(self, table: TableName, columns: Sequence[Column], users: Callable[[int], Indexes]) -> None:
        """Charge each new name to the first sender who needs it and can pay, and refuse the messages of the others.

        `users` gives the messages that use the column at a place. `emit` calls this, so a dialect need do so only to
        learn early that rows are not worth making.
        """
        quota = self.budget.quota
        if not quota or (missing := quota.missing(table, columns)) is None:
            return
        new = set(missing)
        needs: dict[int, dict[Column, list[int]]] = defaultdict(lambda: defaultdict(list))
        found = [(np.unique(users(place)), column) for place, column in enumerate(columns) if column in new]
        for messages, column in found:
            messages = messages[self.alive[messages]]
            for message, sender in zip(messages.tolist(), self._origin.sender[messages].tolist(), strict=True):
                needs[sender][column].append(message)
        for sender, used in sorted(needs.items(), key=lambda need: min(each[0] for each in need[1].values())):
            if (wanted := quota.missing(table, used)) is not None:
                try:
                    quota.admit(self._addresses[sender].as_py(), table, wanted)
                except Refusal as refusal:
                    self.refuse(np.concatenate([used[column] for column in wanted]), refusal)

    def emit(
        self,
        table: TableName,
        owners: Indexes,
        columns: dict[Column, pa.Array],
        times: Times | None = None,
        marker: Column | None = None,
    ) -> None:
        """Add rows. Each may have a time of its own in `times`; where that is 0, it has its message's.

        The rows also get a marker, from `core.roles`. By default it follows from the flags of the columns, so a dialect
        that leaves out the tags which no row has must give one, lest a row's series depend on its neighbours.
        """
        columns = columns | {marker or roles.marker(roles_from_flags(columns)): pa.repeat(_TRUE, len(owners))}
        arrays = list(columns.values())
        self.admit(table, list(columns), lambda place: owners[is_set(arrays[place])])
        # With owners [0, 0, 2], and 1, 4 and 5 rows made before, the new rows are at the places [1, 2, 5].
        count = np.bincount(owners, minlength=len(self.data))
        places = (self._rows + count - np.cumsum(count))[owners] + np.arange(len(owners))
        self._rows += count
        self._emitted.append((table, owners, places, columns, times))

    def finish(self) -> Iterator[Rows]:
        """Yield what is left of each `emit`, which may be no rows."""
        origin = self._origin
        time = np.where(self.time > 0, self.time, origin.arrived)
        of_message = np.zeros(len(time), ROW_POSITION)
        of_message["run"], of_message["message"] = origin.run, origin.position
        for table, owners, places, columns, times in self._emitted:
            system = {
                TIME: pa.array(time.take(owners) if times is None else np.where(times > 0, times, time.take(owners))),
                SOURCE: pa.DictionaryArray.from_arrays(origin.sender.take(owners), self._addresses, safe=False),
                ARRIVED: pa.array(origin.arrived.take(owners)),
                ID_HIGH: pa.array(origin.id_high.take(owners)),
                ID_LOW: pa.array(origin.id_low.take(owners) | places.view(np.uint64)),
            }
            rows = Rows(table, system | columns, of_message.take(owners))
            rows.positions["row"] = places
            if self.refusals:
                rows = rows.filter(self.alive[owners])
                rows = rows._replace(columns={c: values for c, values in rows.columns.items() if is_set(values).any()})
            yield rows

    def _limit(self, used: Indexes, limit: int, reason: str, detail: str) -> None:
        if used.max() > limit:
            self.refuse(np.flatnonzero(used > limit), Refusal(reason, "the message " + detail.format(limit)))
