"""The made-up fleets of the series benchmark. Each always gives the same readings, and writes them as messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks import series_wire as wire
from benchmarks.series_wire import Numbers
from benchmarks.yardstick import fleet

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

Labels = dict[str, str]


class Readings(NamedTuple):
    """This holds some rounds of reports. The axes of each array are the round, the router and then the entry."""

    times: Numbers
    sent: Numbers  # It is false where a report was lost.
    values: dict[str, Numbers]


@dataclass(frozen=True)
class Fleet:
    """Each router reports a table with a row for each port. Subclasses differ in their schema and their numbers."""

    routers: int
    hours: int
    start: int = fleet.START_US

    title: ClassVar[str]
    proto: ClassVar[str]
    table: ClassVar[str] = "Router.Router.ports"
    tags: ClassVar[tuple[str, ...]] = ("name", "port")
    column: ClassVar[str] = "in_octets"  # The questions are about this one.
    function: ClassVar[str] = "RATE"
    period: ClassVar[int] = 60 * SECOND
    ports: ClassVar[Sequence[str]] = fleet.PORTS

    @property
    def end(self) -> int:
        return self.start + self.hours * HOUR

    @property
    def names(self) -> list[str]:
        return [fleet.router_name(router) for router in range(self.routers)]

    def entries(self, column: str) -> list[Labels]:
        """Return the tags of each entry that has this column, apart from the router's name."""
        return [{"port": port} for port in self.ports]

    def readings(self) -> Iterator[Readings]:
        raise NotImplementedError

    def messages(self, readings: Readings) -> pa.Array:
        """Return a message of the type Router for each round and router, lost or not."""
        numbers = (wire.scalar(field, values) for field, values in enumerate(readings.values.values(), 2))
        return self._reports(wire.join(self._port_names(readings), *numbers))

    def _port_names(self, readings: Readings) -> pa.Array:
        return wire.choice(1, self.ports, np.tile(np.arange(len(self.ports)), readings.times.size))

    def _reports(self, ports: pa.Array) -> pa.Array:
        lists = wire.repeated(2, ports, len(self.ports))
        return wire.join(wire.choice(1, self.names, np.arange(len(lists)) % self.routers), lists)

    def _clock(self, rng: np.random.Generator, rounds: int) -> Iterator[tuple[Numbers, Numbers]]:
        """Yield the times of that many rounds at once, staggered and jittered, and the seconds since the one before."""
        phases = rng.integers(self.period // 1000 - 500, size=self.routers) * 1000
        last = self.start + phases[None] - self.period
        for first in range(self.start, self.end, rounds * self.period):
            jitter = rng.integers(200, size=(rounds, self.routers)) * 1000
            times = first + np.arange(rounds)[:, None] * self.period + phases + jitter
            yield times, np.diff(times, axis=0, prepend=last) / SECOND
            last = times[-1:]

    def _counters(self, rounds: int, columns: dict[str, float]) -> Iterator[Readings]:
        """Yield noisy counters, whose rates spread over four decades below each column's highest."""
        rng = np.random.default_rng(2)
        rates = {
            name: highest * 10 ** rng.uniform(-4, 0, (self.routers, len(self.entries(name))))
            for name, highest in columns.items()
        }
        values = {name: (rate[None] * 10**6).astype(np.uint64) for name, rate in rates.items()}
        for times, seconds in self._clock(rng, rounds):
            for name, rate in rates.items():
                steps = rate * seconds[:, :, None] * rng.uniform(0.5, 1.5, (rounds, *rate.shape)) + rng.random()
                values[name] = values[name][-1] + steps.astype(np.uint64).cumsum(0)
            yield Readings(times, np.ones(times.shape, bool), dict(values))


def _flat_schema(type: str, *names: str) -> str:
    fields = " ".join(f"{type} {name} = {number};" for number, name in enumerate(names, 2))
    return f"""syntax = "proto3"; message Router {{ string name = 1; repeated Port ports = 2; }}
        message Port {{ string port = 1; {fields} }}"""


class Yardstick(Fleet):
    title = "yardstick fleet"
    proto = fleet.PROTO

    def readings(self) -> Iterator[Readings]:
        for hour in fleet.hours(self.routers, self.hours):
            times = hour.pop("t") - fleet.START_US + self.start
            yield Readings(times, np.ones(times.shape, bool), hour)

    def messages(self, readings: Readings) -> pa.Array:
        state = wire.choice(2, ["DOWN", "UP"], readings.values["up"].view(np.uint8))
        numbers = (wire.scalar(at, readings.values[name]) for at, name in enumerate(["speed", *fleet.COUNTERS], 3))
        return self._reports(wire.join(self._port_names(readings), state, *numbers))


class Lifelike(Yardstick):
    """The yardstick's routers, with no declared keys, also have ports that flap, lose reports and reboot."""

    title = "flapping ports, loss and reboots"

    def readings(self) -> Iterator[Readings]:
        rng = np.random.default_rng(3)
        flaky = rng.random((self.routers, len(self.ports))) < 0.15
        before: dict[str, Numbers] = {}
        after: dict[str, Numbers] = {}
        for times, _, values in super().readings():
            outages = (rng.random(values["up"].shape) < 0.004) & flaky
            down = outages | np.roll(outages, 1, 0) | np.roll(outages, 2, 0)
            sent = rng.random(times.shape) > 0.01
            reboots = [(router, rng.integers(3, 60)) for router in np.flatnonzero(rng.random(self.routers) < 0.01)]
            for name in fleet.COUNTERS:
                counts = values[name].astype(np.int64)
                steps = np.diff(counts, axis=0, prepend=before.get(name, counts[:1])).clip(0) * ~down
                totals = after.get(name, counts[0]) + steps.cumsum(0)
                for router, minute in reboots:
                    totals[minute:, router] -= totals[minute - 1, router]
                    sent[minute - 3 : minute, router] = False
                before[name], after[name], values[name] = counts[-1:], totals[-1], totals.astype(np.uint64)
            yield Readings(times, sent, values | {"up": values["up"] & ~down})


class TenSeconds(Fleet):
    title = "10-second reports"
    proto = _flat_schema("uint64", "in_octets", "out_octets", "in_packets", "in_errors")
    period = 10 * SECOND
    ports = fleet.PORTS[:16]

    def readings(self) -> Iterator[Readings]:
        return self._counters(360, {"in_octets": 1e9, "out_octets": 1e9, "in_packets": 1e6, "in_errors": 0.1})


class ManySeries(Fleet):
    title = "many series"
    proto = _flat_schema("uint64", "in_octets", "out_octets")
    period = 120 * SECOND
    ports = tuple(f"pp0.{unit}" for unit in range(500))

    def readings(self) -> Iterator[Readings]:
        return self._counters(1, {"in_octets": 1e7, "out_octets": 1e8})


class Gauges(Fleet):
    title = "gauges"
    proto = _flat_schema("double", "celsius", "volts", "rx_dbm")
    column, function = "celsius", "AVG"

    def readings(self) -> Iterator[Readings]:
        rng = np.random.default_rng(4)
        level = rng.uniform(0.6, 1.4, (self.routers, len(self.ports)))
        for times, _ in self._clock(rng, 60):
            daily = level * (1 + 0.05 * np.sin(times[:, :, None] * (2 * np.pi / DAY)))
            values = {
                name: (usual * daily * rng.normal(1, 0.004, daily.shape)).round(digits)
                for name, usual, digits in (("celsius", 45, 1), ("volts", 3.3, 3), ("rx_dbm", -7, 2))
            }
            yield Readings(times, np.ones(times.shape, bool), values)


class Nested(Fleet):
    """The tables are shaped like those of Junos's interface sensor, with declared keys and queues five levels down."""

    title = "nested tables"
    proto = """syntax = "proto3"; import "telemetry_options.proto";
        message Router { string name = 1 [(pbtwist.telemetry_options).is_key = true]; string sensor = 2;
            Enterprise enterprise = 101; }
        message Enterprise { Vendor vendor = 2636; }
        message Vendor { Sensor interfaces = 3; }
        message Sensor { repeated Port ports = 1; }
        message Port { string port = 1 [(pbtwist.telemetry_options).is_key = true]; repeated Queue queues = 2;
            Stats ingress = 3; }
        message Stats { uint64 octets = 1; }
        message Queue { uint32 queue_number = 1 [(pbtwist.telemetry_options).is_key = true]; uint64 bytes = 2;
            uint64 packets = 3; uint64 drops = 4; }"""
    table = "Router.Router.enterprise.vendor.interfaces.ports.queues"
    tags = ("name", "port", "queue_number")
    column = "bytes"
    ports = fleet.PORTS[:8]
    _QUEUES = 8

    def entries(self, column: str) -> list[Labels]:
        ports = super().entries(column)
        queues = [port | {"queue_number": str(queue)} for port in ports for queue in range(self._QUEUES)]
        return ports if column == "octets" else queues

    def readings(self) -> Iterator[Readings]:
        return self._counters(60, {"bytes": 1e9, "packets": 1e6, "drops": 1, "octets": 1e10})

    def messages(self, readings: Readings) -> pa.Array:
        *counters, octets = readings.values.values()
        numbers = [np.arange(counters[0].size) % self._QUEUES, *counters]
        queues = wire.join(*(wire.scalar(field, values) for field, values in enumerate(numbers, 1)))
        ingress = wire.delimited(3, wire.scalar(1, octets))
        ports = wire.join(self._port_names(readings), wire.repeated(2, queues, self._QUEUES), ingress)
        inner = wire.repeated(1, ports, len(self.ports))
        for field in (3, 2636, 101):
            inner = wire.delimited(field, inner)
        router = np.arange(len(inner)) % self.routers
        sensor = wire.choice(2, ["ports:/junos/system/linecard/interface/:PFE"], router * 0)
        return wire.join(wire.choice(1, self.names, router), sensor, inner)


class RequestLog(Fleet):
    """Each server reports its last fifty requests. Every request has an id of its own, and so is its own series."""

    title = "request log"
    proto = """syntax = "proto3"; message Router { string name = 1; repeated Request requests = 2; }
        message Request { string trace = 1; uint64 request_id = 2; string status = 3; double millis = 4; }"""
    table = "Router.Router.requests"
    column, function = "millis", "AVG"
    period = 10 * SECOND
    ports = ("",) * 50

    def readings(self) -> Iterator[Readings]:
        rng = np.random.default_rng(5)
        for times, _ in self._clock(rng, 360):
            shape = (*times.shape, len(self.ports))
            values = {"id": rng.integers(10**17, 10**18, shape), "millis": rng.lognormal(3, 1, shape).round(1)}
            yield Readings(times, np.ones(times.shape, bool), values)

    def messages(self, readings: Readings) -> pa.Array:
        ids, millis = readings.values.values()
        trace = wire.delimited(1, pa.array(ids.ravel()).cast(pa.string()).cast(pa.binary()))
        status = wire.choice(3, ["200", "404", "500"], np.digitize(ids % 100, [90, 98]))
        return self._reports(wire.join(trace, wire.scalar(2, ids % 2**40), status, wire.scalar(4, millis)))
