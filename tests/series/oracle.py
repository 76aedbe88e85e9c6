"""The rules of docs/series.md, written out plainly and slowly. Time is in whole microseconds."""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from fractions import Fraction
from functools import partial
from itertools import accumulate, groupby, pairwise, product, starmap
from typing import NamedTuple

from pbtwist.core.ids import ROW_BITS
from pbtwist.core.roles import Role, is_marker, roles_in
from pbtwist.core.rows import ID_HIGH, ID_LOW, SOURCE, TIME

S = 1_000_000
WRAP = 1 << 32
WHOLE_RANGE = 1 << 62


class Key(NamedTuple):
    """Each part is a set of names with their values. `soft` tags may only describe, and `ids` are some of those."""

    hard: frozenset
    soft: frozenset
    ids: frozenset

    def without(self, names):
        return self.hard, frozenset(tag for tag in self.soft if tag[0] not in names)

    def besides(self, *names):
        return frozenset(tag for tag in self.hard if tag[0] not in names)

    def filled(self, names):
        return {name for name, value in self.soft if name in names and value != ""}


class Reading(NamedTuple):
    time: int
    value: int | Fraction
    row: int  # This is a place in the list of rows.
    narrow: bool
    key: Key
    ties: int  # So many entries of its message tie with it, itself included.
    moved_from: int = 0  # It ends an absence at this time, and was moved back by what no namesake covers.


class Interval(NamedTuple):
    """Its series is alive over (start, end]. `row` is the one at which it ends."""

    start: int
    end: int
    rise: int | Fraction
    row: int
    moved_from: int


class Life(NamedTuple):
    """A series is alive from `start` up to but not at `end`, through an interval and perhaps for a period after."""

    start: int
    end: int
    series: int
    interval: Interval


def level_of(name):
    return name.rpartition(".")[0]


def released_roles(columns):
    """Rows from 0.1.0 go by their table's flags, and any of their integers may have 32 bits."""
    roles = {(Role.NARROW, column.name) for column in columns if column.kind in ("int", "uint")}
    for level in {level_of(column.name) for column in columns} - {""}:
        tags = [column for column in columns if column.tag and level_of(column.name) == level]
        if all(column.series for column in tags):
            roles |= {(Role.FIRST if column.name == tags[0].name else Role.TAG, column.name) for column in tags}
        else:
            roles |= {(Role.KEY, column.name) for column in tags if column.series}
    return roles


def key_of(values, roles, configured):
    keyed_levels = {level_of(name) for name in configured if name in values}
    roles = [(role, name) for role, name in roles if role == Role.KEY or level_of(name) not in keyed_levels]

    def tags(*wanted):
        return frozenset((name, values[name]) for role, name in roles if role in wanted and name in values)

    declared = {(name, values[name]) for name in (SOURCE.name, *configured) if name in values}
    return Key(tags(Role.KEY, Role.FIRST) | declared, tags(Role.TAG, Role.ID), tags(Role.ID))


def readings_by_key(rows, columns, counter, configured):
    roles_of = {column: roles_in(column, [each.name for each in columns]) for column in columns if is_marker(column)}
    released, entries, found = released_roles(columns), Counter(), defaultdict(dict)
    for place, row in sorted(enumerate(rows), key=lambda each: each[1][ID_LOW]):
        roles = next((roles for marker, roles in roles_of.items() if marker in row), released)
        values = {column.name: value for column, value in row.items() if value is not None}
        key = key_of(values, roles, configured)
        entries[tie := (key, row[ID_HIGH], row[ID_LOW] >> ROW_BITS, row[TIME])] += 1
        key = key._replace(hard=key.hard | {("entry", entries[tie])})
        if math.isfinite(value := values.get(counter, math.nan)):
            value = value if isinstance(value, int) else Fraction(value)
            reading = Reading(row[TIME], value, place, (Role.NARROW, counter) in roles, key, tie)
            found[key].setdefault((reading.time, value), reading)
    return {key: sorted(each._replace(ties=entries[each.ties]) for each in own.values()) for key, own in found.items()}


def lanes(by_key, columns):
    """Give the lists of readings in which a change of tags is looked for, each with the tags that may change."""
    soft = {name for key in by_key for name, _ in key.soft}
    names = sorted(dict.fromkeys(each.name for each in columns if each.name in soft), key=lambda name: name.count("."))
    for free in [[name] for name in names] + [names[first:] for first in reversed(range(len(names) - 1))]:
        alike = defaultdict(list)
        for key, readings in by_key.items():
            alike[key.without(free)].append(readings)
        for parts in alike.values():
            if len(parts) > 1:
                yield sorted(reading for part in parts for reading in part), free

    single = sorted(readings[0] for key, readings in by_key.items() if key.ids and len(readings) == 1)
    for free in (lambda key: dict(key.ids)), (lambda key: soft):
        ranks, alike = Counter(), defaultdict(list)
        for reading in single:
            rest = reading.key.without(free(reading.key))
            ranks[rest, reading.time] += 1
            alike[rest, ranks[rest, reading.time]].append(reading)
        for lane in alike.values():
            yield lane, []


def rate_between(a, b):
    """Return None unless time passed and the counter did not fall."""
    return float(b.value - a.value) / (b.time - a.time) if a and b and b.time > a.time and b.value >= a.value else None


def may_wrap(narrow, high, low):
    return narrow and low.value < high.value and WRAP / 4 <= high.value < WRAP


def rise_between(a, b):
    return b.value - a.value + WRAP * (may_wrap(a.narrow, a, b) and a.value - b.value > WRAP / 2)


def pace(a, b):
    """Do as `rate_between` does, but allow for a wrap."""
    return a and b and rate_between(a, b._replace(value=a.value + rise_between(a, b)))


def in_order(narrow, a, b, c):
    return (a.value <= b.value) + (b.value <= c.value) + may_wrap(narrow, a, c) >= 2


def runs_on(earlier, old, new, later, by_key):
    if pace(old, new) is None or new.value <= 0:
        return False
    if (earlier and earlier.time == old.time) or (later and later.time == new.time):
        return False
    steps = [step for step in ((earlier, old), (new, later)) if pace(*step) is not None]
    beside = [pace(a, b) for a, b in steps if a.key == b.key or not contradicted(a, b, by_key)]
    return bool(beside) and rise_between(old, new) <= (10 * max(beside) * (new.time - old.time) or 100)


def neighbour(by_key, reading, step):
    """Return a reading with the same key, so many away. Without one, the time is endless."""
    readings = by_key[reading.key]
    at = bisect_left(readings, reading) + step
    return readings[at] if 0 <= at < len(readings) else reading._replace(time=step * math.inf)


def contradicted(old, new, by_key):
    own = partial(neighbour, by_key)
    last_new, next_old = own(new, -1), own(old, 1)
    was_there, comes_back = math.isfinite(last_new.time), math.isfinite(next_old.time)
    lacking = next_old.value == 0 and old.value != 0
    was_higher = last_new.time >= own(old, -2).time and not in_order(old.narrow, last_new, old, new)
    stays_lower = next_old.time <= own(new, 2).time and not in_order(old.narrow, old, new, next_old)
    return (was_there and was_higher) or (comes_back and stays_lower and not lacking)


def side_by_side(old, new, lane, free, by_key):
    own = partial(neighbour, by_key)
    recurs = math.isfinite(own(new, -1).time) or math.isfinite(own(old, 1).time)
    olds, news = ([own(each, step).time for step in range(-5, 3)] for each in (old, new))
    in_turn = all(a <= b for a, b in pairwise(time for pair in zip(olds, news, strict=True) for time in pair))
    apart = recurs and old.key.filled(free) == new.key.filled(free) and (in_turn or keep_pace(olds, news))
    apart = apart and not all(in_passing(each, lane, by_key) for each in (old, new))
    return apart or contradicted(old, new, by_key)


def in_passing(reading, lane, by_key):
    """Say whether another key has three readings in a row between this one and each of its own key's beside it."""
    own = [each for step in (-1, 0, 1) if math.isfinite((each := neighbour(by_key, reading, step)).time)]
    between = (lane[bisect_right(lane, a) : bisect_left(lane, b)] for a, b in pairwise(own))
    return all(any(len([*run]) >= 3 for _, run in groupby(part, lambda each: each.key)) for part in between)


def keep_pace(olds, news):
    steps = [list(pairwise(filter(math.isfinite, times))) for times in (olds, news)]
    shortest = min(end - start for own in steps for start, end in own)
    ours, theirs = ([(start, end) for start, end in own if end - start <= 1.5 * shortest] for own in steps)
    return sum(a < d and c < b for a, b in ours for c, d in theirs) >= 2


def changes(by_key, columns):
    """Give the pairs of readings between which tags change and a counter runs on."""
    for lane, free in lanes(by_key, columns):
        for earlier, old, new, later in zip([None, *lane], lane, lane[1:], [*lane[2:], None], strict=False):
            if old.key != new.key and runs_on(earlier, old, new, later, by_key):
                yield from [] if side_by_side(old, new, lane, free, by_key) else [(old, new)]


def linked(by_key, columns):
    """Return the readings of each series."""
    nonzero = {key: [each for each in own if each.value] for key, own in by_key.items()}
    links = [*changes(by_key, columns)]
    for old, new in changes({key: own for key, own in nonzero.items() if own}, columns):
        beside = neighbour(by_key, old, 1), neighbour(by_key, new, -1)
        if any(each.value == 0 and old.time < each.time < new.time for each in beside):
            links.append((old, new))
    onward, back = {}, {}
    for old, new in sorted(links, key=lambda link: (rise_between(*link), link[1].time - link[0].time)):
        onward.setdefault(old.row, new)
        back.setdefault(new.row, old)
    following = {row: new for row, new in onward.items() if back[new.row].row == row}
    preceded = {new.row for new in following.values()}
    for readings in by_key.values():
        for old, new in pairwise(readings):
            if old.row not in following and new.row not in preceded:
                following[old.row] = new
                preceded.add(new.row)
    series = [[reading] for readings in by_key.values() for reading in readings if reading.row not in preceded]
    for readings in series:
        while readings[-1].row in following:
            readings.append(following[readings[-1].row])
    return [list(part) for readings in series for _, part in groupby(readings, lambda each: each.ties)]


def unswapped(series):
    """Where one of some entries that tie falls, match them by size, if none falls then."""
    together, following = defaultdict(list), {}
    for a, b in (step for readings in series for step in pairwise(readings)):
        following[a.row] = b
        if a.ties > 1:
            together[*((each.key.besides("entry"), each.key.soft, each.time) for each in (a, b))].append((a, b))
    for steps in together.values():
        matched = list(zip(*map(sorted, zip(*steps, strict=True)), strict=True))
        rises = [b.value - a.value for a, b in matched]
        may_wrap = any(a.narrow for a, _ in steps) and all(a.value < WRAP for a, _ in steps) and sum(rises) > 1 << 26
        if any(b.value < a.value for a, b in steps) and min(rises) >= 0 and not may_wrap:
            following |= {a.row: b for a, b in matched}
    series = [readings[:1] for readings in series]
    for readings in series:
        while readings[-1].row in following:
            readings.append(following[readings[-1].row])
    return series


def without_leaps(series):
    """Where a tied entry reaches a value from which another falls in the same time, cut the series of both."""
    steps = defaultdict(list)
    for readings in series:
        for a, b in pairwise(each for each in readings if each.value and each.ties > 1):
            steps[b.key.besides("entry"), b.key.soft].append((a, b))
    leaps = set()
    for own in steps.values():
        for high, low in own:
            if low.value < high.value and not (high.narrow and low.value + WRAP / 2 < high.value < WRAP):
                near = ((a, b) for a, b in own if a.time <= high.time < b.time or a.time < low.time <= b.time)
                leaps |= {row for a, b in near if a.value < high.value <= b.value for row in (b.row, low.row)}
    for readings in series:
        cuts = [0, *(at for at, each in enumerate(readings) if each.row in leaps), len(readings)]
        yield from (readings[start:end] for start, end in pairwise(cuts))


def long_steps(readings):
    """Return the two readings of each, after the reading before it, or the first again if there is none."""
    lengths = [math.inf] * 2 + [b.time - a.time for a, b in pairwise(readings)] + [math.inf] * 2
    return [
        (readings[max(0, at - 1)], a, b)
        for at, (a, b) in enumerate(pairwise(readings))
        if b.time - a.time > 2.5 * min(max(lengths[at : at + 2]), max(lengths[at + 3 : at + 5]))
    ]


def presence(others, label, wanted):
    """Give the stretches of time in which readings with this label follow each other, with no long step."""
    for readings, long in others:
        ends = {b.row for _, _, b in long}
        pieces = zip(accumulate(each.row in ends for each in readings), map(label, readings), readings, strict=True)
        for (_, own), piece in groupby(pieces, lambda each: each[:2]):
            times = [each.time for *_, each in piece]
            yield from [(times[0], times[-1])] * (own == wanted)


def are_neighbours(a, b, other, others, bounce):
    """Say whether a namesake reports side by side with the series of a long step, near that step."""
    is_kin = kin_of(a) == kin_of(other)
    label = (lambda each: each.key) if is_kin else kin_of
    margin = max(3600 * S, b.time - a.time)
    near = [(a.time - margin, b.time + margin)]
    own, theirs = ([*presence(others, label, label(each))] for each in (a, other))
    together = time_in_all(near, own, theirs)
    is_brief = together <= bounce and all(10 * together <= time_in_all(near, each) for each in (own, theirs))
    return a.key != other.key and together > 0 and not (is_brief and fills(a, b, theirs))


def kin_of(reading):
    return reading.key.besides("entry")


def fills(a, b, spans):
    return time_in_all([(a.time, b.time)], spans) > 0.75 * (b.time - a.time)


def time_in_all(*lists):
    """Return how much time is in a span of each list."""
    spans = ((max(starts), min(ends)) for starts, ends in starmap(zip, product(*lists)))
    return union([(start, end) for start, end in spans if start < end])


def stays_inside(a, b, others, bounce):
    """Give the first and the last reading of each namesake that is there only between two readings, or nearly so.

    One that comes back counts the hand-over itself, and so is taken to be there from the first of the two.
    """

    def after_wrap(each):
        return each._replace(value=each.value + WRAP * (b.value < a.value and each.value < a.value))

    def is_just_beyond(each, edge, way):
        time, rise = way * (each.time - edge.time), way * (each.value - edge.value)
        leeway = min((b.time - a.time) // 10, bounce)
        is_near = a.value < b.value and 0 <= time < leeway and 0 <= rise <= b.value - a.value
        return is_near and kin_of(each) != kin_of(a) and fills(a, b, [*presence(others, kin_of, kin_of(each))])

    arrivals, departures, high = defaultdict(list), defaultdict(list), after_wrap(b).value
    early, late = {}, {}
    for readings, long in others:
        if readings[0].key.besides("entry", SOURCE.name) != a.key.besides("entry", SOURCE.name):
            continue
        for found, beyond, edge, way, marks in (
            (arrivals, early, a, -1, [readings[0], *(new for _, old, new in long if old.time <= a.time)]),
            (departures, late, b, 1, [readings[-1], *(old for _, old, new in long if new.time >= b.time)]),
        ):
            for each in map(after_wrap, marks):
                if a.time < each.time < b.time and a.value <= each.value <= high:
                    found[kin_of(each)] += [] if are_neighbours(a, b, each, others, bounce) else [each]
                elif is_just_beyond(each, edge, way) and not are_neighbours(a, b, each, others, bounce):
                    beyond[kin_of(each)] = edge
    for kin in {*arrivals, *early}:
        first, last = min(arrivals[kin], default=early.get(kin)), max(departures[kin], default=late.get(kin))
        if first and last and first.time < last.time and last.value - first.value > (0 if a.value else high / 2):
            yield (first if any(first.row == readings[0].row for readings, _ in others) else a), last


def union(spans):
    edges = sorted({edge for span in spans for edge in span})
    return sum(high - low for low, high in pairwise(edges) if any(a <= low and high <= b for a, b in spans))


def short_steps(readings, a, b):
    """Return the two steps before a long one and the two after it, if it is long beside them."""
    at = readings.index(a)
    sides = ([*pairwise(side)] for side in (readings[max(0, at - 2) : at + 1], readings[at + 1 : at + 4]))
    return [two for two in sides if len(two) == 2 and all(b.time - a.time > 2.5 * (d.time - c.time) for c, d in two)]


def without_absences(series):
    """Cut the series at each long step inside which a namesake has the same counter, and keep the rest of the step."""
    everything = [(readings, long_steps(readings)) for readings in series]
    for whole, long in everything:
        readings = whole
        for before, a, b in long:
            short = short_steps(whole, a, b)
            surges = any(b.value - a.value > max(0, d.value - c.value) for two in short for c, d in two)
            rises = surges or (a.narrow and 0 < b.value < a.value < WRAP)
            bounce = 5 * min(max(d.time - c.time for c, d in two) for two in short)
            if 0 <= a.value >= before.value and rises and (stays := list(stays_inside(a, b, everything, bounce))):
                length, rise = (union([(first[n], last[n]) for first, last in stays]) for n in (0, 1))
                yield readings[: (at := readings.index(b))]
                moved = b._replace(time=a.time + length, value=a.value + rise, moved_from=b.time)
                readings = [moved if a.value < b.value else b, *readings[at + 1 :]]
        yield readings


def after_dip(readings, at):
    """Return the place of the reading after a run of zeros, or after any other single reading."""
    end = at + 1
    while readings[at].value == 0 and end < len(readings) and readings[end].value == 0:
        end += 1
    return end


def has_wrapped(readings, at):
    """Say whether the step that ends at that reading is a wrap."""
    a, b = readings[at - 1], readings[at]
    if not (a.narrow and b.narrow and 0 < a.value - b.value < WRAP):
        return False
    if b.value == 0 and (end := after_dip(readings, at)) < len(readings) and readings[end].value > a.value:
        return False
    for other in [*range(at - 1, at - 9, -1), *(range(at + 1, at + 9) if b.value else ())]:
        if 1 <= other < len(readings) and (rate := rate_between(readings[other - 1], readings[other])) is not None:
            return b.value + WRAP - a.value <= 4.5 * rate * (b.time - a.time)
    return False


def unwrapped(readings):
    """Return the values, with 2**32 added for each wrap so far."""
    values, added = [], 0
    for at, reading in enumerate(readings):
        added += WRAP if at and has_wrapped(readings, at) else 0
        values.append(reading.value + added)
    return values


def glitches(readings, values):
    found = set()
    for zeros in (1, 2):
        first = [each.value for each in readings[: zeros + 2]]
        if len(first) == zeros + 2 and not any(first[:zeros]) and 0 < 1000 * (first[-1] - first[-2]) < first[-2]:
            found |= set(range(zeros))
    for at in range(1, len(values)):
        if values[at] >= values[at - 1]:
            continue
        if (end := after_dip(readings, at)) < len(values) and values[end] >= values[at - 1]:
            found |= set(range(at, end))
        elif at >= 2 and readings[at - 2].value != 0 and readings[at].value != 0:
            before, peak, after = values[at - 2 : at + 1]
            if after >= before and peak - before > 10 * (after - before):
                found.add(at - 1)
    return found


def intervals_of(readings):
    """Return the intervals, and the readings at which a step ends that is not one counter's."""
    values = unwrapped(readings)
    falls = [b < a and reading.value != 0 for (a, b), reading in zip(pairwise(values), readings[1:], strict=True)]
    nines = (range(at, min(at + 9, len(falls))) for at in range(max(1, len(falls) - 8)))
    confused = {step for nine in nines if sum(falls[nine.start : nine.stop]) >= 3 for step in nine}
    ignored = glitches(readings, values)
    intervals = [
        Interval(readings[a].time, readings[b].time, values[b] - values[a], readings[b].row, readings[a].moved_from)
        for a, b in pairwise(at for at in range(len(readings)) if at not in ignored)
        if values[b] >= values[a] and readings[b].time > readings[a].time and confused.isdisjoint(range(a, b))
    ]
    return intervals, [readings[step + 1] for step in confused]


def lives_of(series, intervals, confused):
    for at, interval in enumerate(intervals):
        since = confused[before - 1] if (before := bisect_left(confused, interval.end)) else 0
        recent = [each for each in intervals[max(at - 4, 0) : at + 1] if each.end > since]
        period = statistics.median_high(each.end - each.start for each in recent)
        following = intervals[at + 1].start if at + 1 < len(intervals) else math.inf
        start = min(max(interval.start, interval.moved_from) + 1, interval.end)
        yield Life(start, min(interval.end + period, following) + 1, series, interval)


def stretches_of(lives):
    """Give the lives of each stretch of time in which some series is alive."""
    stretch, end = [], 0
    for life in sorted(lives):
        if stretch and life.start > end:
            yield stretch
            stretch = []
        stretch.append(life)
        end = max(end, life.end)
    yield stretch


def group_totals(lives, start, end, width):
    """Give each bucket of one group, with its rate and its increase."""
    ended = defaultdict(lambda: defaultdict(list))
    for life in lives:
        if start <= life.interval.end <= end:
            ended[life.interval.end // width * width][life.series].append(life.interval)
    buckets = sorted(ended)

    def overlaps(low, high):
        low, high = max(low, start), min(high, end + 1)
        for bucket in buckets[bisect_right(buckets, low - width) : bisect_left(buckets, high)] if low < high else ():
            yield bucket, min(high, bucket + width) - max(low, bucket)

    any_alive, weighted = Counter(), Counter()
    own_rates = {
        (bucket, series): float(sum(each.rise for each in own)) / sum(each.end - each.start for each in own)
        for bucket in buckets
        for series, own in ended[bucket].items()
    }
    for stretch in stretches_of(lives):
        first = min(stretch, key=lambda life: (life.start, life.interval.end))
        last = max(stretch, key=lambda life: (life.end, life.interval.end))
        for part, low, high in ("trimmed", first.interval.end, last.interval.end + 1), ("all", first.start, last.end):
            for bucket, length in overlaps(low, high):
                any_alive[bucket, part] += length
            for life in stretch:
                covering = float(life.interval.rise) / (life.interval.end - life.interval.start)
                for bucket, length in overlaps(max(low, life.start), min(high, life.end)):
                    weighted[bucket, part] += length * own_rates.get((bucket, life.series), covering)
    for bucket in buckets:
        part = bucket, "trimmed" if any_alive[bucket, "trimmed"] else "all"
        increase = sum(each.rise for own in ended[bucket].values() for each in own)
        yield bucket, weighted[part] / any_alive[part] * S, increase


class Oracle:
    """It knows one counter of some rows, which are dictionaries by Column. `configured` names the settings' keys."""

    def __init__(self, rows, columns, counter, configured=()):
        self.lives, self.confused = [], []
        series = linked(readings_by_key(rows, columns, counter, configured), columns)
        self.series = list(without_absences(without_leaps(unswapped(series))))
        for number, readings in enumerate(self.series):
            intervals, confused = intervals_of(readings)
            self.lives += lives_of(number, intervals, sorted(each.time for each in confused))
            self.confused += confused

    def totals(self, groups, start, end, width=WHOLE_RANGE):
        """Return the rate and the increase of each bucket and group. `groups` has each row's group, or None."""
        grouped = defaultdict(list)
        for life in self.lives:
            if (group := groups[life.interval.row]) is not None:
                grouped[group].append(life)
        return {
            (bucket, group): (rate, increase)
            for group, lives in grouped.items()
            for bucket, rate, increase in group_totals(lives, start, end, width)
        }

    def warns(self, groups, start, end):
        return any(start <= each.time <= end and groups[each.row] is not None for each in self.confused)
