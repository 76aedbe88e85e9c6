"""Random fleets of routers, as the rows that their messages would become, with the traffic that made the counters."""

import math
from dataclasses import dataclass, field
from decimal import Decimal

from pbtwist.core.roles import Role, marker
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, TIME, Column

S = 1_000_000
HOUR = 3600 * S
DAY = 24 * HOUR
MIDNIGHT = 20_000 * DAY
COUNTER = "M.ports.n"
LOAD = Column("M.ports.load", "double")
LEVEL = Column("M.ports.level", "int")

FAULTS = (
    *("jitter", "loss", "outages", "reboots", "zeros", "first zeros", "spikes", "repeats", "absences", "idling"),
    *("moves", "returns", "short lives", "retypes", "durations", "wraps", "schemas"),
    *("edits", "flaps", "blinks", "classes", "ties", "twins", "requests", "shifts", "swaps"),
)
ROLES = {
    "keyed": {"name": Role.KEY, "ports.port": Role.KEY},
    "unkeyed": {"name": Role.FIRST, "site": Role.TAG, "ports.port": Role.FIRST}
    | {"ports.state": Role.TAG, "ports.note": Role.TAG, "ports.request_id": Role.ID},
    "released": None,
}
TAGS = {"name": "string", "site": "string", "ports.port": "string", "ports.state": "string", "ports.note": "string"}
TAG_COLUMNS = [Column(f"M.{name}", kind, tag=True, series=True) for name, kind in TAGS.items()]
REQUEST = Column("M.ports.request_id", "uint", tag=True, series=True)


@dataclass
class Port:
    name: str
    rate: int
    count: float
    state: str = "UP"
    note: str | None = "a"
    habit: str = ""
    zeros: int = 0
    stages: str = ""  # Each letter is its state for one report to come.
    is_listed: bool = True


@dataclass
class Fleet:
    """Each message is a list of rows. Each item of `traffic` is a router, a port, two times and what passed between."""

    start: int
    end: int
    faults: frozenset
    messages: list = field(default_factory=list)
    traffic: list = field(default_factory=list)
    periods: list = field(default_factory=list)


def random_fleet(rng, faults, periods, seconds, routers, ports, rarity=0.02):
    """`rarity` is the chance of each of the faults at each report."""
    start = MIDNIGHT - rng.choice([0, rng.randrange(seconds), rng.randrange(86400)]) * S
    fleet, schema = Fleet(start, start + seconds * S, frozenset(faults)), rng.choice(list(ROLES))
    for number in range(routers):
        own = rng.choice(list(ROLES)) if "schemas" in faults else schema
        fleet.periods.append(period := rng.choice(periods) * S)
        fleet.messages += _reports(rng, fleet, number, own, period, ports, rarity)
    fleet.messages.sort(key=lambda rows: rows[0][TIME])
    for number, rows in enumerate(fleet.messages):
        for entry, row in enumerate(rows):
            row |= {ID_HIGH: 7, ID_LOW: number << 20 | entry, ARRIVED: row[TIME] + S}
    return fleet


def _ports(rng, fleet, count, schema, narrow, period):
    ports = []
    for number in range(count):
        rate = rng.choice([10**7 * S // period, 10**9 * S // period, 100] if narrow else [1, 100, 10**4, 10**8])
        counted = rng.randrange(1 << 32) if narrow else rng.choice([10**6, 10**12]) * rng.randint(1, 999)
        if "likeness" in fleet.faults:  # The routers have one name and much the same counts, which wrap if they can.
            rate, counted = 1000, (1 << 32) - 10**6
        if "durations" in fleet.faults and not narrow:  # A Duration is far smaller than these counters.
            rate, counted = min(rate, 10**4), counted % 10**9 + 10**6
        habits = [each for each in ("flaps", "blinks", "classes", "ties", "twins", "requests") if each in fleet.faults]
        habits = [each for each in habits if (each, schema) != ("classes", "keyed")]  # They would be twins.
        ports.append(port := Port(f"p{number}", rate, counted, habit=rng.choice(["", *habits])))
        if port.habit in ("classes", "ties", "twins") or (port.habit == "requests" and rng.random() < 0.5):
            state = "SLOW" if port.habit == "classes" else "UP"
            ports.append(Port(port.name, rate // 50 + 1, counted // 1000, state, habit=port.habit))
    return ports


def _marker(schema, narrow):
    roles = {(role, f"M.{name}") for name, role in (ROLES[schema] or {}).items()}
    return {marker(frozenset(roles | ({(Role.NARROW, COUNTER)} if narrow else set()))): True} if roles else {}


def _reports(rng, fleet, number, schema, period, count, rarity):
    def happens(fault, times=1.0):
        return fault in fleet.faults and rng.random() < rarity * times

    narrow = "wraps" in fleet.faults and rng.random() < 0.7
    ports, marked = _ports(rng, fleet, count, schema, narrow, period), _marker(schema, narrow)
    kinds = ["uint", *["int", "double"] * ("retypes" in fleet.faults), *["decimal"] * ("durations" in fleet.faults)]
    kinds = kinds[:1] if narrow else kinds
    kind, source, site, silent = rng.choice(kinds), f"10.0.{number}.1", "ams", 0
    start, end = fleet.start + rng.choice([0, rng.randrange(period // S) * S, rng.randrange(period)]), fleet.end
    if "short lives" in fleet.faults and rng.random() < 0.5:
        start, end = sorted(rng.randrange(start, end) for _ in range(2))
    bounces = 0
    last, is_reversed, name = start, False, "r0" if "likeness" in fleet.faults else f"r{number}"
    for report, due in enumerate(range(start, end + 1, period)):
        time = due + (rng.randrange(period // 5) if "jitter" in fleet.faults and report else 0)
        for port in ports:
            passed = port.rate * (time - last) / S * (rng.uniform(0.5, 1.5) if "varying" in fleet.faults else 1)
            passed = 0 if "idling" in fleet.faults and (report // 40 + port.rate) % 3 == 0 else passed
            fleet.traffic.append((f"r{number}", port.name, last, time, passed))
            port.count += passed
        last = time
        if happens("reboots", 0.5):
            for port in ports:
                port.count = port.rate * rng.choice([0, 1, 5])
        source = f"10.{report}.{number}.2" if happens("moves", 0.3) else source
        source = f"10.0.{number}.{rng.randint(1, 3)}" if happens("returns", 0.3) else source
        bounces = rng.choice([1, 1, 2, 3, 3, 5]) if happens("bounces", 0.3) else max(0, bounces - 1)
        source = f"10.0.{number}.{1 + source.endswith('1')}" if bounces else source
        site = rng.choice(["ams", "fra"]) if happens("edits", 0.3) else site
        kind = rng.choice(kinds) if happens("retypes", 0.3) else kind
        silent = rng.choice([3, 20, 200]) if happens("outages", 0.3) else max(0, silent - 1)
        if report and (silent or happens("loss", 5)):
            continue

        messages = [[], []]
        for place, port in enumerate(ports):
            value = int(port.count) % (1 << 32 if narrow else 1 << 63)
            port.zeros = (
                rng.choice([1, 1, 2, 40])
                if happens("zeros" if report > 9 else "first zeros")
                else max(0, port.zeros - 1)
            )
            value = 0 if port.zeros else rng.choice([value // 2, value * 3 + 10**6]) if happens("spikes") else value
            value = value % (1 << 32) if narrow else value
            value = {"double": float(value), "decimal": Decimal(value) + Decimal("0.25") * bool(value)}.get(kind, value)
            if happens("absences", 3):
                value = rng.choice([None, math.nan, math.inf]) if kind == "double" else None
            port.note = rng.choice(["a", "b", "", None, f"n{report}"]) if happens("edits") else port.note
            if port.habit == "flaps" and happens("flaps", 5):
                port.state = "DOWN" if port.state == "UP" else "UP"
            port.stages = "DTIA"[: 2 + place % 3] if happens("stages") else port.stages[1:]
            state = None if port.habit == "blinks" and report % 2 else port.stages[:1] or port.state
            request = report * 100 + rng.randrange(10) * 10 + place if port.habit == "requests" else None
            if port.habit == "ties" and happens("shifts", 1 + 10 * (number % 2)):
                port.is_listed = not port.is_listed
            if not port.is_listed:
                continue
            apart = port.habit in ("classes", "twins") and place > 0 and ports[place - 1].name == port.name
            messages[apart].append(
                {TIME: time + apart * (period // 3) * (number % 2), SOURCE: source}
                | dict(zip(TAG_COLUMNS, [name, site, port.name, state, port.note], strict=True))
                | {REQUEST: request, Column(COUNTER, kind): value, LEVEL: report // 25 % 3}
                | {LOAD: rng.choice([rng.randint(-40, 40) / 4, 1.0, 1.0, None, math.nan]), **marked}
            )
        is_reversed ^= happens("swaps", 1 + 20 * (number % 2))
        for rows in filter(None, messages):
            rows = rows[::-1] if is_reversed else rows
            yield rows
            if happens("repeats", 3):
                yield [dict(row) for row in rows]
