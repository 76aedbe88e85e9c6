"""Simulates the devices of `pbtwist demo`. Each device's number seeds its random choices."""

import math
import random
from typing import Any

_SITES = ("ams", "fra", "lhr", "nyc", "sin")
_PORTS = 4
_QUEUE_SHARES = (0.7, 0.2, 0.08, 0.02)
_LINE_RATE = 10e9 / 8
_PACKET = 700
_CELLS = 3


class SimulatedRouter:
    """A router's traffic swells, bursts and now and then loses a link. `advance` updates `report`, a demo.Router."""

    def __init__(self, message_class: Any, number: int) -> None:
        self._random = rng = random.Random(number)
        site = _SITES[number % len(_SITES)]
        self.report = message_class(name=f"{site}-edge{number // len(_SITES) + 1}", site=site)
        self._waves = [(rng.uniform(0.1, 0.55), rng.uniform(200, 700), rng.uniform(0, math.tau)) for _ in range(_PORTS)]
        self._bursts = [0.0] * _PORTS
        for index in range(_PORTS):
            port = self.report.ports.add(port=f"xe-0/0/{index}", state="UP")
            for queue in range(len(_QUEUE_SHARES)):
                port.queues.add(queue=queue)

    def advance(self, now: float, seconds: float) -> None:
        rng, total = self._random, 0.0
        for index, (port, (base, period, phase)) in enumerate(zip(self.report.ports, self._waves, strict=True)):
            if rng.random() < seconds / (3000 if port.state else 20):
                port.state = 1 - port.state
            burst = self._bursts[index] * math.exp(-seconds / 20) + (rng.random() < seconds / 300) * rng.uniform(
                0.2, 0.6
            )
            self._bursts[index] = burst
            offered = port.state * (base * (1 + 0.4 * math.sin(now * math.tau / period + phase)) + burst)
            load = min(1.0, offered * rng.uniform(0.97, 1.03))
            total += load
            port.out_octets += (sent := int(load * _LINE_RATE * seconds))
            port.in_octets += int(sent * rng.uniform(0.55, 0.6))
            port.in_errors += rng.random() < 0.02 * load * seconds
            port.rx_power_dbm = round(rng.gauss(-3 - 5 * base, 0.05), 2) if port.state else -40
            for queue, share in zip(port.queues, _QUEUE_SHARES, strict=True):
                queue.packets += int(sent * share / _PACKET)
                queue.drops += int(max(0, offered - 0.7) * share**2 * 2000 * seconds)
        self.report.cpu_percent = round(8 + 60 * total / _PORTS + rng.uniform(0, 4), 1)
        self.report.temperature_celsius = round(38 + 15 * total / _PORTS + rng.uniform(0, 0.3), 1)


class BaseStation:
    """A base station's cells fill and empty, and turn callers away when they are nearly full."""

    def __init__(self, number: int) -> None:
        self._random = rng = random.Random(number)
        self.name = f"{_SITES[number % len(_SITES)]}-gnb{number // len(_SITES) + 1}"
        self.dn = f"ManagedElement={self.name}"
        self._waves = [(rng.uniform(0.2, 0.65), rng.uniform(200, 700), rng.uniform(0, math.tau)) for _ in range(_CELLS)]

    def measure(self, now: float, seconds: float) -> dict[str, dict[str, float]]:
        """Return the results of the last `seconds`, by cell and measurement type."""
        rng, results = self._random, {}
        for cell, (base, period, phase) in enumerate(self._waves, 1):
            load = min(1.0, base * (1 + 0.5 * math.sin(now * math.tau / period + phase)) * rng.uniform(0.95, 1.05))
            attempts = round(load * 40 * seconds * rng.uniform(0.8, 1.2))
            results[f"NRCell={cell}"] = {
                "RRC.ConnMean": round(load * 400),
                "RRC.ConnEstabAtt": attempts,
                "RRC.ConnEstabSucc": round(attempts * (1 - max(0, load - 0.75))),
                "RRU.PrbTotDl": round(load * 100, 1),
                "DRB.UEThpDl": round(250_000 * (1.05 - load) * rng.uniform(0.9, 1.1), 1),
            }
        return results
