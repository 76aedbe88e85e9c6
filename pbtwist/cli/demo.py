"""`pbtwist demo` sends the reports of simulated devices, first for the recent past and then live.

Each device's number seeds its random choices.
"""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from pbtwist.cli.demo_vendors import send_as_cisco, send_as_gnmi
from pbtwist.cli.parameters import destination_options, seconds
from pbtwist.client import Sender
from pbtwist.sending.destination import Destination
from pbtwist.sending.event_sender import EventSender
from pbtwist.sending.events import perf3gpp
from pbtwist.wire.cisco_headers import xr_frame
from pbtwist.wire.protofiles import OWN_PROTOS, load_pool, message_class

_SITES = ("ams", "fra", "lhr", "nyc", "sin")
_SPEEDS_MBPS = (10_000, 10_000, 25_000, 1000)
_PORTS = len(_SPEEDS_MBPS)
_QUEUE_SHARES = (0.7, 0.2, 0.08, 0.02)
_PACKET = 700
_CELLS = 3
_VENDORS = {
    "cisco": (send_as_cisco, 57500, "--table generic_counters --select node interface_name 'RATE(bytes_received)'"),
    "gnmi": (send_as_gnmi, 57501, "--table state.counters --select target name 'RATE(in_octets)'"),
}
"""For each vendor's format, these are the way to send a report, the default port, and a query to try."""


class SimulatedRouter:
    """A router's traffic swells, bursts and now and then loses a link. Its reports are of the type demo.Router."""

    def __init__(self, message_class: Any, number: int, send: Callable[[Any, int], object]) -> None:
        self._send = send
        self._random = rng = random.Random(number)
        site = _SITES[number % len(_SITES)]
        queues = [{"queue": queue} for queue in range(len(_QUEUE_SHARES))]
        self._report = message_class(
            name=f"{site}-edge{number // len(_SITES) + 1}",
            site=site,
            ports=[
                {"port": f"xe-0/0/{index}", "state": "UP", "speed_mbps": speed, "queues": queues}
                for index, speed in enumerate(_SPEEDS_MBPS)
            ],
        )
        self._waves = [(rng.uniform(0.1, 0.55), rng.uniform(200, 700), rng.uniform(0, math.tau)) for _ in range(_PORTS)]
        self._bursts = [0.0] * _PORTS

    def send(self, now: float, seconds: float) -> None:
        """Move on by `seconds`, and report the new state."""
        rng, total = self._random, 0.0
        for index, (port, (base, period, phase)) in enumerate(zip(self._report.ports, self._waves, strict=True)):
            if rng.random() < seconds / (3000 if port.state else 20):
                port.state = 1 - port.state
            burst = self._bursts[index] * math.exp(-seconds / 20) + (rng.random() < seconds / 300) * rng.uniform(
                0.2, 0.6
            )
            self._bursts[index] = burst
            offered = port.state * (base * (1 + 0.4 * math.sin(now * math.tau / period + phase)) + burst)
            load = min(1.0, offered * rng.uniform(0.97, 1.03))
            total += load
            port.out_octets += (sent := int(load * port.speed_mbps * 1e6 / 8 * seconds))
            port.in_octets += (received := int(sent * rng.uniform(0.55, 0.6)))
            port.in_packets += received // _PACKET
            port.in_errors += rng.random() < 0.02 * load * seconds
            port.rx_power_dbm = round(rng.gauss(-3 - 5 * base, 0.05), 2) if port.state else -40
            for queue, share in zip(port.queues, _QUEUE_SHARES, strict=True):
                queue.packets += int(sent * share / _PACKET)
                queue.drops += int(max(0, offered - 0.7) * share**2 * 2000 * seconds)
        self._report.cpu_percent = round(8 + 60 * total / _PORTS + rng.uniform(0, 4), 1)
        self._report.temperature_celsius = round(38 + 15 * total / _PORTS + rng.uniform(0, 0.3), 1)
        self._send(self._report, int(now * 1e6))


class BaseStation:
    """A base station's cells fill and empty, and turn callers away when they are nearly full."""

    def __init__(self, number: int, sender: EventSender) -> None:
        self._sender = sender
        self._random = rng = random.Random(number)
        self._name = f"{_SITES[number % len(_SITES)]}-gnb{number // len(_SITES) + 1}"
        self._waves = [(rng.uniform(0.2, 0.65), rng.uniform(200, 700), rng.uniform(0, math.tau)) for _ in range(_CELLS)]

    def send(self, now: float, seconds: float) -> None:
        """Report the results of the last `seconds`, by cell and measurement type."""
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
        event = perf3gpp(
            self._name,
            results,
            group="NRCell",
            entity=f"ManagedElement={self._name}",
            period=math.ceil(seconds),
            lastEpochMicrosec=int(now * 1e6),
        )
        self._sender.send(event)


@click.command()
@click.option("--routers", "--functions", "size", type=click.IntRange(1), default=5, help="How many to simulate.")
@click.option("--ves", is_flag=True, help="Send perf3gpp events from base stations, each on its own connection.")
@click.option("--cisco", is_flag=True, help='Send IOS XR messages, to a listener of the format "cisco". Port: 57500.')
@click.option("--gnmi", is_flag=True, help='Send gNMI notifications, to a listener of the format "gnmi". Port: 57501.')
@click.option("--interval", type=seconds(0.001), default="2s", help="The time between reports.")
@click.option("--history", type=seconds(0), default="10m", help="First send this much of the past.")
@click.option("--count", type=click.IntRange(0), help="Stop after this many live reports. [default: never]")
@destination_options
def demo(
    size: int,
    ves: bool,
    cisco: bool,
    gnmi: bool,
    interval: float,
    history: float,
    count: int | None,
    to: str,
    **tls: Any,
) -> None:
    """Send made-up router statistics, or VES events.

    For --cisco, the collector's settings need these lines, and for --gnmi the like:

    \b
      [[listen]]
      format = "cisco"
      tcp = 57500
    """
    if ves + cisco + gnmi > 1:
        raise click.UsageError("give only one of --ves, --cisco and --gnmi")
    fleet: Sequence[BaseStation | SimulatedRouter]
    with ExitStack() as stack:
        if ves:
            senders = [stack.enter_context(EventSender(to, **tls)) for _ in range(size)]
            senders[0].check()
            fleet = [BaseStation(number, each) for number, each in enumerate(senders)]
            click.echo(
                f"Sending perf3gpp events from {size} base stations to {to}. Try:\n"
                "  pbtwist query --table perf3gpp --select measType 'AVG(value)' --last 5m",
                err=True,
            )
        else:
            report = message_class(load_pool([OWN_PROTOS / "demo.proto"]), "demo.Router")
            send: Callable[[Any, int], object]
            if cisco or gnmi:
                send_as, port, query = _VENDORS["cisco" if cisco else "gnmi"]
                destination = Destination(to, port, **tls)
                sender = stack.enter_context(Sender(destination.url, **tls))
                # Over TCP, the request for acknowledgements settles the framing.
                has_header = cisco and destination.scheme == "udp"
                send = partial(send_as, lambda data: sender.send_bare(xr_frame(data) if has_header else data))
            else:
                send = (sender := stack.enter_context(Sender(to, **tls))).send
                query = "--dtable demo.Router.demo.Router --select name 'AVG(cpu_percent)'"
            sender.check()
            fleet = [SimulatedRouter(report, number, send) for number in range(size)]
            click.echo(
                f"Sending reports from {size} routers to {to}. Try:\n  pbtwist query {query} --last 5m", err=True
            )
        # Routers keep their own clocks, so their reports are spread over the interval. Base stations share periods.
        leads = [0 if ves else interval * (size - 1 - number) / size for number in range(size)]
        for moment in _moments(interval, history, count):
            for device, lead in zip(fleet, leads, strict=True):
                if (wait := moment - lead - time.time()) > 0:
                    time.sleep(wait)
                device.send(moment - lead, interval)


def _moments(interval: float, history: float, count: int | None) -> Iterator[float]:
    start, past = time.time(), int(history / interval)
    for step in itertools.count(-past) if count is None else range(-past, count):
        yield start + step * interval
