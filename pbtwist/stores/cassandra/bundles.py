"""Decides which blocks and raw partitions make up one day of a table. There is no I/O here.

Every collector decides alike from the same directory, which is why they need no lock.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import msgspec

from pbtwist.core.rows import TableName
from pbtwist.stores.cassandra.blocks import Manifest, StoredBlock
from pbtwist.stores.cassandra.directory import PartitionExtent, PartitionState
from pbtwist.stores.cassandra.segments import HOUR, Partition
from pbtwist.stores.contract import Bundle

NEVER = 2**63 - 1

_QUIET = 30_000_000
"""A partition is ready this long after it has closed and was last written. Clocks may differ by about as much."""

_LONGEST_RAW_END = 6 * HOUR
"""Rows are not compacted in the last quarter of their retention, or for this long if that is shorter.

A block expires with its first row, and the rest of its day is then compacted again. This bounds how often that happens.
"""


@dataclass(frozen=True, kw_only=True)
class BlockBundle(Bundle):
    stored: StoredBlock


@dataclass(frozen=True, kw_only=True)
class RawBundle(Bundle):
    """This is one partition at one version, or all the scattered partitions of an hour."""

    hour: int
    packed: bytes  # It has each partition's stretch and extent, in a tenth of the memory that objects would take.

    def partitions(self, table: TableName) -> Iterator[tuple[Partition, PartitionExtent]]:
        for stretch, extent in msgspec.msgpack.decode(self.packed):
            yield Partition(table, self.hour, stretch), PartitionExtent(*extent)


class Inputs(NamedTuple):
    """This is what a bundle passes on to a block that replaces it."""

    versions: bytes
    expires: int
    ready_until: int


class DayView:
    """A day as it is at the time `now`, to a collector that has flushed all that was written until `flushed`."""

    def __init__(self, now: int, flushed: int) -> None:
        self._now, self._flushed = now, flushed
        self.bundles: list[Bundle] = []
        self.inputs: dict[str, Inputs] = {}
        self.until = NEVER
        """The passing of time alone changes nothing before this."""

    def add_block(self, block: StoredBlock, manifest: Manifest) -> None:
        self._has_come(manifest.expires)
        ready = not self._has_come(manifest.ready_until)
        described = block.id, *manifest.times, manifest.rows, manifest.header, ready
        self.bundles.append(BlockBundle(*described, pile=block.day.pile, stored=block))
        self.inputs[block.id] = Inputs(manifest.inputs, manifest.expires, manifest.ready_until)

    def add_raw(self, partitions: Mapping[Partition, PartitionState]) -> None:
        scattered: defaultdict[int, dict[Partition, PartitionState]] = defaultdict(dict)
        for partition, state in partitions.items():
            if state.ttl:
                self._has_come(self._now + state.ttl * 1_000_000)
            if state.scattered:
                scattered[partition.hour][partition] = state
            else:
                self._add_together({partition: state})
        for together in scattered.values():
            self._add_together(together)

    def _add_together(self, partitions: Mapping[Partition, PartitionState]) -> None:
        state = reduce(PartitionState.join, partitions.values())
        expires = state.arrived + state.shortest_retention if state.shortest_retention else NEVER
        raw_end = min(state.shortest_retention // 4, _LONGEST_RAW_END)
        closes = max(partition.closes for partition in partitions)
        settled = state.written <= self._flushed or self._has_come(max(closes, state.written) + _QUIET)
        ready = state.scattered or (settled and not self._has_come(expires - raw_end))
        versions = b"".join(each.version for each in partitions.values())
        packed = msgspec.msgpack.encode([(partition.stretch, each.extent) for partition, each in partitions.items()])
        first, last, _ = state.extent
        described, one = (versions.hex(), first, last, state.rows, b"", ready, state.scattered), next(iter(partitions))
        self.bundles.append(RawBundle(*described, pile=one.day.pile, hour=one.hour, packed=packed))
        # A block stays ready for longer than its inputs, so that the small ones that are made first can be merged.
        self.inputs[versions.hex()] = Inputs(versions, expires, expires - raw_end // 2)

    def _has_come(self, time: int) -> bool:
        if time > self._now:
            self.until = min(self.until, time)
        return time <= self._now


def choose(
    blocks: Mapping[StoredBlock, Manifest | None], partitions: Mapping[Partition, PartitionState], now: int
) -> dict[StoredBlock, Manifest]:
    """Return the blocks to read, of every variant. Their inputs are current, and within a variant they are disjoint.

    The block with the most inputs goes first, and of equal ones the newest. So a block always beats those that it was
    made from. If two collectors make {a, b, c} and {c, d} at once, both then take the first, and d raw.
    """
    current = {state.version for state in partitions.values()}
    unclaimed: defaultdict[str, set[bytes]] = defaultdict(current.copy)
    live = [(block, manifest) for block, manifest in blocks.items() if manifest and manifest.expires > now]
    chosen = {}
    for block, manifest in sorted(live, key=lambda each: (len(each[1].inputs), each[0]), reverse=True):
        if (versions := manifest.versions) <= unclaimed[manifest.variant]:
            unclaimed[manifest.variant] -= versions
            chosen[block] = manifest
    return chosen
