"""Routers that report as real ones do, and the truth about what they have said.

They restart, go quiet, send what they have held back, get new software, and are replaced. One has a clock in 1970, one
gives random times, and one sends rubbish. Besides their reports, they log events that each have an id of their own.
"""

import random
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import build_pool, compile_protos, message_class

DAY = 86_400_000_000
PORTS = 8
IN_1970, AT_RANDOM, RUBBISH = range(3)
"""These are the places in the fleet of the routers that misbehave."""

_SCHEMA = """syntax = "proto3"; package site;
message Router {{ string name = 1; uint64 value = 2; repeated Port ports = 3; uint32 extra_{release} = 4; }}
message Port {{ string port = 1; string status = 2; uint64 value = 3; }}
message Event {{ string name = 1; string request = 2; uint64 value = 3; }}
message Trial{release} {{ string name = 1; uint64 value = 2; }}"""

READING = np.dtype([("arrived", "i8"), ("time", "i8"), ("router", "i8"), ("port", "i8"), ("value", "i8")])
"""Each is the truth about one row."""


class Release(NamedTuple):
    """Each release of the routers' software has a field and a type that no other has."""

    number: int
    files: bytes
    types: dict[str, type]

    def envelope(self, name: str, time: int, /, **fields: object) -> bytes:
        data = self.types[name](**fields).SerializeToString()
        return Envelope(
            timestamp=time, proto_files=self.files, type_name=name.encode(), message_data=data
        ).SerializeToString()


@cache
def _release(number: int) -> Release:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "site.proto")).write_text(_SCHEMA.format(release=number))
        files = compile_protos([path])
    pool, names = build_pool(files.file), ("site.Router", "site.Event", f"site.Trial{number}")
    return Release(number, files.SerializeToString(), {name: message_class(pool, name) for name in names})


class Message(NamedTuple):
    data: bytes
    time: int
    rows: list[tuple[str, int, int]]  # Each has its table's path, its port and its value.


@dataclass
class Router:
    number: int
    release: Release
    counters: list[int] = field(default_factory=lambda: [0] * PORTS)
    tested: int = PORTS  # This port has another status.
    silent_for: int = 0
    held: list[Message] = field(default_factory=list)

    @property
    def address(self) -> str:
        return f"10.0.{self.number // 250}.{self.number % 250 + 1}"


class Fleet:
    """A new release comes every `release_every` turns, and spreads slowly. All chances are for one turn."""

    def __init__(self, size: int, release_every: int, seed: int) -> None:
        self._rng, self._release_every, self._turn = random.Random(seed), release_every, 0
        self._routers = [Router(number, _release(0)) for number in range(size)]
        self._next_number = size
        self._truth: dict[str, deque[np.ndarray]] = {}

    def report(self, now: int) -> list[tuple[str, bytes]]:
        """Return the address and the bytes of each message that arrives at this time."""
        self._turn += 1
        sent, readings = [], {}
        for place in range(len(self._routers)):
            router = self._aged(place)
            router.held += self._messages(place, router, now)
            if router.silent_for:
                router.silent_for -= 1
                del router.held[: -8 * (router.number % 2) or None]  # Half of them keep their last few for later.
                continue
            for message in router.held:
                sent.append((router.address, message.data))
                for table, port, value in message.rows:
                    readings.setdefault(table, []).append((now, message.time, router.number, port, value))
            router.held = []
        for table, own in readings.items():
            self._truth.setdefault(table, deque()).append(np.array(own, READING))
        return sent

    def forget(self, table: str, before: int) -> None:
        """Leave the table's rows that arrived before then out of the truth."""
        turns = self._truth[table]
        while turns and turns[0]["arrived"][0] < before:
            turns.popleft()

    @property
    def tables(self) -> list[str]:
        """These have ever had rows."""
        return list(self._truth)

    def truth(self, table: str) -> np.ndarray:
        return np.concatenate([np.empty(0, READING), *self._truth[table]])

    def _aged(self, place: int) -> Router:
        router, chance = self._routers[place], self._rng.random()
        if chance < 0.0002 and place > RUBBISH:
            router = self._routers[place] = Router(self._next_number, router.release)
            self._next_number += 1
        elif chance < 0.002 and min(router.counters) > 100_000:  # Or a rate might take the restart for a glitch.
            router.counters = [0] * PORTS
        elif chance < 0.004:
            router.silent_for = self._rng.randrange(1, 30)
        elif chance < 0.006 and (self._turn + place) % 8 == 0:
            router.tested = self._rng.randrange(2 * PORTS)
        elif chance < 0.006 + 10 / self._release_every:
            router.release = _release(self._turn // self._release_every)
        return router

    def _messages(self, place: int, router: Router, now: int) -> Iterator[Message]:
        rng, release, name = self._rng, router.release, f"r{router.number}"
        time = now - rng.randrange(5_000_000)
        time = {IN_1970: self._turn * DAY // 24, AT_RANDOM: rng.randrange(1, 2**56)}.get(place, time)
        router.counters = [count + rng.randrange(1000, 1500) for count in router.counters]
        ports = [
            {"port": f"p{port}", "status": "TESTING" if port == router.tested else "UP", "value": count}
            for port, count in enumerate(router.counters)
        ]
        rows = [("site.Router.ports", port, count) for port, count in enumerate(router.counters)]
        load = rng.randrange(100)
        data = release.envelope("site.Router", time, name=name, value=load, ports=ports)
        yield Message(data, time, [("site.Router", 0, load), *rows])
        for _ in range(5 * (place == RUBBISH)):
            yield Message(data[: rng.randrange(len(data) // 2, len(data) - 1)], time, [])
        if rng.random() < 0.3:
            data = release.envelope("site.Event", time, name=name, request=rng.randbytes(8).hex(), value=load)
            yield Message(data, time, [("site.Event", 0, load)])
        if rng.random() < 0.02:
            trial = f"site.Trial{release.number}"
            yield Message(release.envelope(trial, time, name=name, value=load), time, [(trial, 0, load)])
