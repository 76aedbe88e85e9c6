"""Chooses which bundles to compact next. Nothing here does I/O.

Raw rows soon become small blocks. Neighbouring blocks of about one size are merged, so that a row is rewritten only a
few times, and when a day is over all its blocks become one. Blocks of the last hour stay short, as most queries are
about it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pbtwist.series.arrays import DAY, HOUR
from pbtwist.series.blocks import Header
from pbtwist.series.compaction import Load, day_of
from pbtwist.stores.contract import Bundle

RAW_ROWS = 50_000
"""This many raw rows are worth a block, and so are FEW bundles of any size."""
FEW, MANY = 4, 12
"""Between so many blocks are merged at once. Each holds a page in memory."""

_SMALL_ROWS = 1_000_000
_SHORT = HOUR // 12
_MANY_ENTRIES, _THIN_ROWS = 16_384, 32
_SETTLING = 2 * HOUR
"""A day is over when the table has rows from this long after it."""
_LATE_SHARE = 16
"""A few late rows don't have their day rewritten until they are this part of it, or stop coming."""


class Task(NamedTuple):
    bundles: Sequence[Bundle]
    is_quiet: bool  # Its day has stopped getting rows.


def tasks(
    bundles: Sequence[Bundle],
    in_order: Callable[[Bundle], bool],
    now: int,
    overdue: int,
    is_quiet: Callable[[int | None, Sequence[Bundle]], bool],
) -> Iterator[Task]:
    """Give tasks that share no bundle. A block with rows that arrived before `overdue` is rewritten without them.

    `is_quiet` says whether a day's bundles have stopped changing. Blocks that span several days have the day None,
    and a pile counts as a day of its own.
    """
    days = defaultdict(list)
    for bundle in sorted(bundles, key=lambda each: (each.first, each.last)):
        if bundle.ready and not bundle.scattered:
            days[bundle.pile or (day_of(bundle) if bundle.header else bundle.first // DAY)].append(bundle)
    newest = min(now, max((each.last for each in bundles), default=0))
    for day, own in days.items():
        quiet = (len(own) == 1 and bool(own[0].header)) or is_quiet(day, own)  # Most days need no watching.
        over = quiet or (day is not None and day >= 0 and (day + 1) * DAY + _SETTLING <= newest)
        raw, blocks = [each for each in own if not each.header], [each for each in own if each.header]
        stale = [each for each in blocks if not in_order(each) or Header.parse(each.header).arrivals[0] < overdue]
        if stale:
            yield from (Task([each], quiet) for each in stale)
        elif raw and (over or len(raw) >= FEW or sum(each.rows for each in raw) >= RAW_ROWS):
            # Larger blocks are merged afterwards, as the raw rows may take many tasks.
            together = over and _fits(blocks) and sum(each.rows for each in blocks) <= _SMALL_ROWS
            cool = [] if over else [each for each in raw if each.last < newest - HOUR]
            yield Task(blocks * together + (cool or raw), quiet)
        elif over:
            yield from (Task(run, quiet) for run in _runs(blocks, bool if quiet else _is_balanced))
        else:
            thin = list(filter(_is_thin, blocks))
            cool = [each for each in blocks if each not in thin and each.last < newest - HOUR]
            short = [each for each in blocks if each not in thin + cool and each.last - each.first < _SHORT]
            yield from (Task(run, quiet) for some in (cool, short) for run in _runs(some, _is_even))
            yield from (Task(run, quiet) for run in _runs(thin, _is_alike))


def _runs(blocks: Sequence[Bundle], is_due: Callable[[Sequence[Bundle]], bool]) -> Iterator[Sequence[Bundle]]:
    """Give the longest runs of neighbours that are due. Others would overlap in time once merged."""
    start = 0
    while start < len(blocks):
        ends = range(min(len(blocks), start + MANY), start + 1, -1)
        run = next((run for end in ends if is_due(run := blocks[start:end]) and _fits(run)), ())
        yield from [run] * bool(run)
        start += len(run) or 1


def _fits(blocks: Sequence[Bundle]) -> bool:
    load = Load()
    for block in blocks:
        load = load.plus(Load.of(block))
    return len(blocks) <= MANY and load.fits()


def _is_thin(block: Bundle) -> bool:
    """Its directory costs a query more than its rows do, so it is merged as soon as it can be, however new it is."""
    entries = Header.parse(block.header).entries
    return entries >= _MANY_ENTRIES and block.rows < _THIN_ROWS * entries


def _is_alike(run: Sequence[Bundle]) -> bool:
    return 3 * max(each.rows for each in run) <= 2 * sum(each.rows for each in run)


def _is_even(run: Sequence[Bundle]) -> bool:
    return len(run) >= FEW and 2 * max(each.rows for each in run) <= sum(each.rows for each in run)


def _is_balanced(run: Sequence[Bundle]) -> bool:
    largest = max(each.rows for each in run)
    return (sum(each.rows for each in run) - largest) * _LATE_SHARE >= largest
