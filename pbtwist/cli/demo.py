"""`pbtwist demo` sends the reports of simulated devices, first for the recent past and then live."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import click

from pbtwist.cli.parameters import destination_options
from pbtwist.cli.simulation import BaseStation, SimulatedRouter
from pbtwist.client import Sender
from pbtwist.sending.event_sender import EventSender
from pbtwist.sending.events import perf3gpp
from pbtwist.wire.protofiles import OWN_PROTOS, load_pool, message_class


@click.command()
@click.option("--routers", "--functions", "size", type=click.IntRange(1), default=5, help="How many to simulate.")
@click.option("--ves", is_flag=True, help="Send perf3gpp events from base stations, each on its own connection.")
@click.option("--interval", type=click.FloatRange(0, min_open=True), default=2.0, help="Seconds between reports.")
@click.option("--history", type=click.IntRange(0), default=600, help="First send this many seconds of the past.")
@click.option("--count", type=click.IntRange(0), help="Stop after this many live reports. [default: never]")
@destination_options
def demo(size: int, ves: bool, interval: float, history: int, count: int | None, to: str, **tls: Any) -> None:
    """Send made-up router statistics, or VES events."""
    (_base_stations if ves else _routers)(size, interval, _moments(interval, history, count), to, tls)


def _routers(routers: int, interval: float, moments: Iterator[float], to: str, tls: dict[str, Any]) -> None:

    report = message_class(load_pool([OWN_PROTOS / "demo.proto"]), "demo.Router")
    fleet = [SimulatedRouter(report, number) for number in range(routers)]
    with Sender(to, **tls) as sender:
        click.echo(
            f"Sending reports from {routers} routers to {to}. Try:\n"
            "  pbtwist query --dtable demo.Router.demo.Router --select name 'AVG(cpu_percent)' --last 5m",
            err=True,
        )
        for now in moments:
            for router in fleet:
                router.advance(now, interval)
                sender.send(router.report, int(now * 1e6))


def _base_stations(stations: int, interval: float, moments: Iterator[float], to: str, tls: dict[str, Any]) -> None:

    with ExitStack() as stack:
        fleet = [(BaseStation(number), stack.enter_context(EventSender(to, **tls))) for number in range(stations)]
        click.echo(
            f"Sending perf3gpp events from {stations} base stations to {to}. Try:\n"
            "  pbtwist query --table perf3gpp --select measType 'AVG(value)' --last 5m",
            err=True,
        )
        for now in moments:
            for station, sender in fleet:
                details: dict[str, Any] = {"period": math.ceil(interval), "lastEpochMicrosec": int(now * 1e6)}
                results = station.measure(now, interval)
                sender.send(perf3gpp(station.name, results, group="NRCell", entity=station.dn, **details))


def _moments(interval: float, history: int, count: int | None) -> Iterator[float]:
    start, past = time.time(), int(history / interval)
    for step in itertools.count(-past) if count is None else range(-past, count):
        moment = start + step * interval
        time.sleep(max(0, moment - time.time()))
        yield moment
