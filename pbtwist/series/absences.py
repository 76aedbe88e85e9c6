"""Keeps a counter from counting twice when its sender moves to another address and back. docs/series.md has the rule.

The first address then has one long step, an *absence*, inside which a *namesake* has the same counter: another series
with the same keys, but for `Source`. That may be in another shard, or fail the query's condition. So the absences of a
window are noted as it is read, and only if there are any are the namesakes looked for. If they turn out to cover some,
the window is read again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pbtwist.series.arrays import (
    HOUR,
    NEVER,
    Hashes,
    Ints,
    Mask,
    Numbers,
    among,
    gap,
    mix,
    numbered,
    runs,
)
from pbtwist.series.entries import Chosen
from pbtwist.series.identity import senders
from pbtwist.series.intervals import WRAP
from pbtwist.series.overlaps import inside
from pbtwist.series.presence import BRIEF, Presence
from pbtwist.series.readings import Readings, Slab
from pbtwist.series.thinning import Grid, long_steps

_NO_HASHES = np.empty(0, np.uint64)
_BOUNCE = 5
"""A hand-over bounces for at most so many periods. Like routers that take turns by chance overlap for longer."""

Sieve = Callable[[Sequence[Chosen]], list[Chosen]]
Search = Callable[[Grid, Sieve], Iterable[tuple[Readings, Grid]]]
"""It gives the readings of the entries that a sieve keeps, in parts of a time range, each with its own range."""


class _Steps(NamedTuple):
    """Each array has an item for each of some long steps. One that leads to or from nothing has an endless time."""

    name: Hashes
    key: Hashes
    kin: Hashes
    namesakes: Hashes  # This is `kin` without the sender.
    start: Ints
    end: Ints
    low: Numbers  # This and the next are the values at its start and its end.
    high: Numbers
    bounce: Ints  # A hand-over may take so long. It is known only for absences.

    def take(self, which: Ints) -> "_Steps":
        return _Steps(*(values[which] for values in self))

    @property
    def leeway(self) -> Ints:
        """A namesake may arrive so long before an absence and leave so long after, since a hand-over may bounce."""
        return np.minimum((self.end - self.start) // BRIEF, self.bounce) * (self.low < self.high)

    @classmethod
    def joined(cls, parts: Iterable["_Steps"]) -> "_Steps":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def between(cls, readings: Readings, slab: Slab, before: Ints, after: Ints) -> "_Steps":
        entry, start = slab.entry[before], slab.times[before]
        key, kin = readings.key_of(entry), readings.kin_of(entry)
        name = key + mix(start.view(np.uint64))
        low, high = (slab.values[each].astype(np.longdouble) for each in (before, after))
        namesakes = kin - readings.sender_of(entry)
        return cls(name, key, kin, namesakes, start, slab.times[after], low, high, np.zeros_like(start))


class _Mark(NamedTuple):
    time: int
    value: np.longdouble
    has_step: bool  # A long step leads to it or from it.
    key: int


_Marks = tuple[Ints, Hashes, Ints, Numbers, Mask, Hashes]
"""For each of some marks, it has the place of an absence, the namesake's kin, and then the fields of a _Mark."""
_Visits = dict[tuple[int, int], tuple[list[_Mark], list[_Mark]]]
"""For the place of an absence and a namesake's kin, it has the marks at which that arrives, and at which it leaves."""


class _Cover(NamedTuple):
    """Namesakes have reported so much time and so much of the rise of an absence, which has this kin and these ends."""

    kin: int
    ends: tuple[int, int]
    length: int
    rise: np.longdouble


class Absences:
    def __init__(self, unit: int) -> None:
        self._unit = unit
        self._covers: dict[int, _Cover] = {}  # They go by their absences' names.
        self._noted: list[_Steps] = []
        self._crowded: list[Hashes] = []  # These kin have several series, which may cover each other's absences.
        self._judged = _NO_HASHES

    def slabs(self, readings: Readings) -> Iterator[Slab]:
        """Give the slabs, cut at the absences that are known to be covered, and take note of any others."""
        if self._covers:  # The steps on either side of a cut matter, and thinning may have left them out.
            entries, times = readings.entries, np.sort([each.ends for each in self._covers.values()], axis=None)
            kin = np.array([each.kin for each in self._covers.values()], np.uint64)
            holds = times.searchsorted(entries.first) < times.searchsorted(entries.last, "right")
            entries.whole |= holds & among(readings.kin_of(np.arange(len(holds))), kin)
        for slab in readings.slabs():
            at = _long(slab)
            # An absence that starts at a stray value would make a peak.
            low, high = slab.values[at], slab.values[at + 1]
            may_wrap = slab.narrow(at) & (high > 0) & (high < low) & (low < WRAP * self._unit)
            has_fallen = (at > 0) & (slab.series[at - 1] == slab.series[at]) & (low < slab.values[at - 1])
            rises = (low < high) & np.isin(at, _surges(slab))
            if len(at := at[(low >= 0) & ~has_fallen & (rises | may_wrap)]):
                steps = _Steps.between(readings, slab, at, at + 1)._replace(bounce=_BOUNCE * _periods(slab, at))
                self._noted.append(steps.take(np.flatnonzero(~among(steps.name, self._judged))))
                kin = readings.kin_of(slab.entry[runs(slab.series)[:-1]])
                # Of entries that tie, only some may have been read beyond the window.
                self._crowded += [kin[1:][kin[1:] == kin[:-1]], steps.kin[readings.entries.ties[slab.entry[at]] > 1]]
                slab = self._cut(slab, at, steps.name)
            yield slab

    def judge(self, window: Grid, search: Search) -> bool:
        """Look into the absences that have been noted. Say whether any is covered, which changes the window's rates."""
        noted, crowded, known = self._noted, np.concatenate([_NO_HASHES, *self._crowded]), len(self._covers)
        self._noted, self._crowded = [], []
        if not noted or not len((steps := _Steps.joined(noted)).name):
            return False
        self._judged = np.append(self._judged, steps.name[steps.end > window.end])  # Later windows have these too.
        numbers, firsts = numbered(steps.namesakes)
        several = np.bincount(numbers, (steps.kin != steps.kin[firsts][numbers]) | among(steps.kin, crowded)) > 0
        suspects = partial(_suspects, steps.namesakes[firsts], steps.kin[firsts[~several]])
        span = Grid(max(0, int((steps.start - steps.leeway).min())), int((steps.end + steps.leeway).max()))
        found = search(span, suspects)
        visits = _visits(
            marks
            for readings, part in found
            for slab in readings.slabs()
            for marks in _marks(steps, readings, slab, part, self._unit)
        )
        stays = defaultdict(list)
        for (place, _), (arrivals, departures) in _without_neighbours(steps, visits, search).items():
            if arrivals and departures and _is_stay(steps, place, first := min(arrivals), last := max(departures)):
                # A namesake that has been here before counts the hand-over to it in a step of its own.
                since = (
                    first._replace(time=int(steps.start[place]), value=steps.low[place]) if first.has_step else first
                )
                stays[place].append((since, last))
        for place, own in stays.items():
            length, rise = (_covered([(first[n], last[n]) for first, last in own]) for n in (0, 1))
            start, end, low, high = (each[place] for each in (steps.start, steps.end, steps.low, steps.high))
            if high < low:  # This may be a reboot and no wrap, so none of the step is left to count.
                length, rise = end - start, high - low
            self._covers[int(steps.name[place])] = _Cover(int(steps.kin[place]), (start, end), length, rise)
        return len(self._covers) > known

    def _cut(self, slab: Slab, at: Ints, names: Hashes) -> Slab:
        """End a series at each covered absence. The next starts with a reading moved back by what is not covered."""
        covered = among(names, np.array(list(self._covers), np.uint64))
        if not len(at := at[covered]):
            return slab
        *_, lengths, rises = map(np.array, zip(*map(self._covers.__getitem__, names[covered].tolist()), strict=True))
        times, values, cut = slab.times.copy(), slab.values.copy(), slab.series[at]
        times[at + 1], values[at + 1] = times[at] + lengths, values[at].astype(np.longdouble) + rises
        return slab._replace(
            times=times,
            values=values,
            series=slab.series + np.cumsum(np.bincount(at + 1, minlength=len(times))),
            deleted=None if slab.deleted is None else np.insert(slab.deleted, cut, slab.deleted[cut]),
            moved=(at + 1, slab.times[at + 1]),
        )


def _is_stay(steps: _Steps, place: int, first: _Mark, last: _Mark) -> bool:
    """A zero may be a stray value, and then most of the step's rise is not traffic, which no namesake will match."""
    least = 0 if steps.low[place] else steps.high[place] / 2
    return first.time < last.time and bool(last.value - first.value > least)


def _long(slab: Slab) -> Ints:
    """Return the readings at which a long step starts."""
    first, last = _triples(slab)
    return np.union1d(first, last + 2)


def _triples(slab: Slab) -> Iterator[Ints]:
    """Give the first readings of a series' three steps of which the first is long, and then of those whose last is."""
    return (at[slab.series[at] == slab.series[at + 3]] for at in long_steps(slab.times, slab.gaps))


def _surges(slab: Slab) -> Ints:
    """Return the starts of the long steps that rise by more than one of the short steps beside them.

    A counter that is sent only when it changes has long steps though its sender is there, and they rise no more.
    """
    found = []
    for at, own in zip(_triples(slab), (0, 2), strict=True):
        rises = np.array([gap(slab.values[at + n], slab.values[at + n + 1]) for n in range(3)])
        found.append(at[rises[own] > rises.min(0)] + own)
    return np.concatenate(found)


def _periods(slab: Slab, long: Ints) -> Ints:
    """Return the longer of the two short steps beside each of some long steps, on the side where that is less."""
    periods = np.full(len(slab.times), NEVER)
    for at, own, short in zip(_triples(slab), (0, 2), (1, 0), strict=True):
        lengths = np.diff([slab.times[at + short + n] for n in range(3)], axis=0)
        periods[at + own] = np.minimum(periods[at + own], lengths.max(0))
    return periods[long]


def _pieces(slab: Slab) -> Ints:
    """Return a number for each reading, which changes at each series and long step."""
    return slab.series + np.cumsum(np.bincount(_long(slab) + 1, minlength=len(slab.times)))


def _unwrapped(values: Numbers, low: Numbers, high: Numbers, unit: int) -> Numbers:
    """In an absence that falls from `low` to `high`, a value below `low` comes after a wrap."""
    return values + WRAP * unit * ((high < low) & (values < low))


def _suspects(namesakes: Hashes, but: Hashes, chosen: Sequence[Chosen]) -> list[Chosen]:
    """Keep only the entries that are among these namesakes, but for those of some kin."""
    found = []
    for each in chosen:
        directory = each.rows.directory
        kin = directory.keys.kin[each.entries]
        wanted = among(kin - senders(directory.tags)[each.entries], namesakes) & ~among(kin, but)
        found += [each._replace(entries=each.entries[wanted])] * bool(wanted.any())
    return found


def _visits(found: Iterable[tuple[int, _Marks]]) -> _Visits:
    """Among many like routers, most that arrive in an absence don't also leave in it, so those are dropped first."""
    sides: tuple[list[_Marks], list[_Marks]] = [], []
    for side, marks in found:
        sides[side].append(marks)
    visits: _Visits = defaultdict(lambda: ([], []))
    if all(sides):
        columns = [list(map(np.concatenate, zip(*parts, strict=True))) for parts in sides]
        codes = [mix(places.astype(np.uint64)) + kin for places, kin, *_ in columns]
        for side, own in enumerate(columns):
            paired = among(codes[side], codes[1 - side])
            for place, kin, *mark in zip(*(each[paired].tolist() for each in own), strict=True):
                visits[place, kin][side].append(_Mark(*mark))
    return visits


def _without_neighbours(absences: _Steps, visits: _Visits, search: Search) -> _Visits:
    """Drop the marks of namesakes that report side by side with the absent series, shortly before or after.

    Routers that are alike have much the same counts, and one may well get through while another is cut off. A mark
    in the leeway stays only for another sender that fills the absence, and has no such mark within it.
    """
    if not visits:
        return visits
    margin = np.maximum(HOUR, absences.end - absences.start)
    since, until, places = absences.start - margin, absences.end + margin, [place for place, _ in visits]
    kins, keys = Presence(), Presence()
    suspects = partial(_suspects, absences.namesakes[places], _NO_HASHES)
    for readings, part in search(Grid(max(0, int(since[places].min())), int(until[places].max())), suspects):
        for slab in readings.slabs():
            pieces = _pieces(slab)
            kins.note(readings.kin_of(slab.entry), slab.times, pieces, part)
            keys.note(readings.key_of(slab.entry), slab.times, pieces, part)

    def apart(place: int, kin: int, marks: list[_Mark]) -> list[_Mark]:
        own_kin, own_key = int(absences.kin[place]), int(absences.key[place])
        near, ends = (since[place], until[place]), (absences.start[place], absences.end[place])
        bounce = absences.bounce[place]
        within = [each for each in marks if each.time not in ends]
        if kin == own_kin:
            return [e for e in within if e.key == own_key or not keys.side_by_side(own_key, e.key, near, ends, bounce)]
        if kins.side_by_side(own_kin, kin, near, ends, bounce):
            return []
        return within or (marks if kins.fills(kin, *ends) else [])

    return {
        visit: (apart(*visit, arrivals), apart(*visit, departures)) for visit, (arrivals, departures) in visits.items()
    }


def _marks(absences: _Steps, readings: Readings, slab: Slab, part: Grid, unit: int) -> Iterator[tuple[int, _Marks]]:
    """Give the marks inside absences at which a namesake arrives (0) or leaves (1).

    It arrives at its first reading, or after a long step that the absence starts in. It leaves in the same way. A mark
    that is in an absence's leeway is moved to the absence's own start or end.
    """
    at, bounds = _long(slab), runs(slab.series)
    firsts, lasts, long = bounds[:-1], bounds[1:] - 1, _Steps.between(readings, slab, at, at + 1)
    births = _Steps.between(readings, slab, firsts, firsts)._replace(start=np.full(len(firsts), -NEVER))
    deaths = _Steps.between(readings, slab, lasts, lasts)._replace(end=np.full(len(lasts), NEVER))
    kins = None
    for side, steps in enumerate([_Steps.joined([long, births]), _Steps.joined([long, deaths])]):
        times, values = (steps.start, steps.low) if side else (steps.end, steps.high)
        keys = readings.key_of(slab.entry[np.append(at, lasts) if side else np.append(at + 1, firsts)])
        own = np.flatnonzero((times >= part.start) & (times <= part.end))
        starts, ends = absences.start - absences.leeway * (1 - side), absences.end + absences.leeway * side
        for absence, step in inside(absences.namesakes, starts, ends, steps.namesakes[own], times[own]):
            step, outer = own[step], absences.take(absence)
            fits = steps.end[step] >= outer.end if side else steps.start[step] <= outer.start
            value, high = (_unwrapped(each, outer.low, outer.high, unit) for each in (values[step], outer.high))
            time, (edge, level) = times[step], (outer.end, high) if side else (outer.start, outer.low)
            is_beyond = time >= edge if side else time <= edge
            # Beyond the absence, the values that fit are as wide a range, next to its own.
            shift = is_beyond * (high - outer.low) * (1 if side else -1)
            fits &= (value >= outer.low + shift) & (value <= high + shift)
            # After a brief outage of a whole fleet, each router is in the leeway of all the others' next.
            if len(beyond := np.flatnonzero(fits & is_beyond)):
                if not kins:
                    (kins := Presence()).note(readings.kin_of(slab.entry), slab.times, _pieces(slab), part)
                fits[beyond] = kins.may_fill(steps.kin[step[beyond]], outer.start[beyond], outer.end[beyond], part)
            time, value = np.where(is_beyond, edge, time)[fits], np.where(is_beyond, level, value)[fits]
            absence, step = absence[fits], step[fits]
            yield side, (absence, steps.kin[step], time, value, step < len(at), keys[step])


def _covered(spans: Sequence[tuple[Any, Any]]) -> Any:
    """Return the length of the union of some ranges."""
    starts, ends = np.array(sorted(spans)).T
    reached = np.append(starts[0], np.maximum.accumulate(ends)[:-1])
    return np.maximum(0, ends - np.maximum(starts, reached)).sum()
