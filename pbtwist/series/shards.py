"""A block with very many series is cut into *shards*, so that no directory is too large to work with.

Series are dealt to 2**bits *shares* by the first bits of their `lot`, which is a hash of the sender and one key. A
shard has the rows of one share, and is a whole block. Shards lie end to end in one file, before a list of them.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from pbtwist.series.arrays import Ints
from pbtwist.series.blocks import BlockSection, Header
from pbtwist.series.identity import LOT_BITS, Keys
from pbtwist.stores.contract import Bundle, NewBlock

SHARD_ENTRIES = 1 << 16
"""A shard has between half as many entries and this many. A block with up to twice as many stays in one piece."""


class Share(NamedTuple):
    number: int = 0
    bits: int = 0

    @classmethod
    def all(cls, bits: int) -> list["Share"]:
        return [cls(number, bits) for number in range(1 << bits)]

    def among(self, bits: int) -> int:
        """Return the number of the share that holds this one, where there are as many or fewer."""
        return self.number >> self.bits - bits

    def of(self, keys: Keys, settled: int) -> Ints:
        """Return the places of the keys that are in the share. They are a shard's, which has `settled` so many bits.

        Those bits are not looked at again, so each of a shard's keys is sure to be in just one of its shares.
        """
        count = 1 << self.bits - settled
        return np.flatnonzero((keys.lot >> LOT_BITS - self.bits) % count == self.number % count)


class Shard(NamedTuple):
    number: int
    header: bytes
    first: int
    last: int
    rows: int


def bits_of(bundle: Bundle) -> int:
    return Header.parse(bundle.header).bits if bundle.header else 0


def bits_for(entries: int) -> int:
    return ((entries - 1) // SHARD_ENTRIES).bit_length() if entries > 2 * SHARD_ENTRIES else 0


def read_shards(listing: bytes) -> list[Shard]:
    return msgspec.msgpack.decode(listing, type=list[Shard])


def join_shards(path: Path, bits: int, blocks: Iterable[tuple[Share, NewBlock]]) -> NewBlock | None:
    """Move the blocks of some shares to one file, unless there are none."""
    shards, headers = list[Shard](), list[Header]()
    with path.open("wb") as file:
        for share, block in blocks:
            headers.append(header := msgspec.structs.replace(Header.parse(block.header), start=file.tell()))
            shards.append(Shard(share.number, msgspec.msgpack.encode(header), *block.times, block.rows))
            with block.path.open("rb") as part:
                shutil.copyfileobj(part, file)
            block.path.unlink()
        listing = msgspec.msgpack.encode(shards)
        section = BlockSection(file.tell(), file.write(listing), xxhash.xxh3_64_intdigest(listing), 0)
    if not shards:
        return None
    arrivals = min(each.arrivals[0] for each in headers), max(each.arrivals[1] for each in headers)
    whole = Header(
        headers[0].variant,
        section,
        section.offset + section.size,
        sum(each.entries for each in headers),
        max(each.longest for each in headers),
        max(each.width for each in headers),
        arrivals,
        any(each.on_the_hour for each in headers),
        bits,
        max(each.entries for each in headers),
    )
    times = min(each.first for each in shards), max(each.last for each in shards)
    return NewBlock(
        path, whole.variant, msgspec.msgpack.encode(whole), sum(each.rows for each in shards), times, arrivals
    )
