"""Cisco's and gNMI's messages from gRPC to committed rows, in leaves per CPU-second of the whole collector process."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from benchmarks import load
from benchmarks.figures import Figure, show
from benchmarks.load import Cost
from benchmarks.yardstick import vendor_workloads
from pbtwist.wire.dialout import CISCO_PATH, JUNOS_PATH
from testbed.collector import Collector, free_port
from testbed.grpc_sender import GrpcSender, Write, writes

SENDERS = 4
BURST = 16_384
LOADS = {"xr": (1000, 0.058), "gnmi-bundled": (50_000, 0.10), "gnmi-leaf": (250_000, 0.23)}
"""For each workload, these are one sender's messages, and the target as a share of the parse loop's speed."""
ROWS_A_MESSAGE = {"xr": vendor_workloads.INTERFACES, "gnmi-bundled": 1, "gnmi-leaf": 1}


@cache
def traffic(name: str, count: int) -> tuple[list[list[bytes]], int]:
    """Return each sender's requests, and the number of leaves in all of them."""
    made = [list(vendor_workloads.WORKLOADS[name][1](count, device)) for device in range(SENDERS)]
    wrap = vendor_workloads.xr_dialout if name == "xr" else bytes
    return [[wrap(message) for message, _ in own] for own in made], sum(leaves for own in made for _, leaves in own)


def send(collector: Collector, port: int, path: str, prepared: list[list[Write]]) -> None:
    def one(number: int) -> None:
        with collector.connect(port, f"127.0.0.{number + 1}") as sock:
            sender = GrpcSender(sock, path)
            sender.send(prepared[number])
            sender.end()

    with ThreadPoolExecutor(SENDERS) as threads:
        list(threads.map(one, range(SENDERS)))


def run(name: str, count: int, write_size: int) -> tuple[float, float, Cost]:
    """Return the collector's leaves per CPU-second, and the parse loop's, which is timed before and after."""
    requests, leaves = traffic(name, count)
    prepared, port = [writes(own, write_size) for own in requests], free_port()
    parse_rate = partial(vendor_workloads.parse_rate, name, max(100, count // 10))
    with load.collector("--grpc-port", port) as collector:
        before = parse_rate()
        cost = load.cost(
            collector, partial(send, collector, port, CISCO_PATH if name == "xr" else JUNOS_PATH, prepared)
        )
        after = parse_rate()
    if cost.rows != (rows := SENDERS * count * ROWS_A_MESSAGE[name]):
        raise AssertionError(f"{cost.rows} rows were written, not {rows}")
    return leaves / cost.cpu, statistics.mean([before, after]), cost


def measure(quick: bool = False) -> Iterator[Figure]:
    runs = 1 if quick else 3
    for name, (count, target) in LOADS.items():
        for how, write_size in (("in bursts", BURST), ("one message a write", 0)):
            results = [run(name, count // 2 if quick else count, write_size) for _ in range(runs)]
            rate, parse_rate, cost = sorted(results, key=lambda each: each[0] / each[1])[runs // 2]
            yield Figure(
                f"gRPC, `{name}`, {how}",
                f"{rate / 1e3:,.0f} k leaves/CPU-s, {cost.memory / 1e6:.0f} MB",
                f"parse loop {parse_rate / 1e3:,.0f} k: **{rate / parse_rate:.1%}**",
                f"{target:.1%}" if write_size else "",
                rate / parse_rate >= target if write_size else None,
            )
        traffic.cache_clear()


if __name__ == "__main__":
    show(measure())
