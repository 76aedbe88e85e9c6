"""Socket to committed rows in the embedded store, in rows per CPU-second of the whole collector process."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks import load, workloads
from benchmarks.figures import Figure, show
from benchmarks.load import Cost
from benchmarks.workloads import Workload
from testbed.collector import free_port, len32, wait_for

JUNOS = Path(__file__).parents[2] / "shared" / "samples" / "junos"
"""Real routers' datagrams, which are kept outside the repository. Without them, that row is left out."""

_STALL_METER = """
import time
from twisted.internet.task import LoopingCall
services.ticks = []
LoopingCall(lambda: services.ticks.append(time.monotonic())).start(0.005).called
"""


def rate(cost: Cost) -> str:
    return f"{cost.rate / 1e3:,.0f} k rows/CPU-s"


def tcp_cost(workload: Workload, passes: int, senders: int = 1) -> Cost:
    with load.collector() as collector:
        cost = load.cost(collector, partial(load.over_tcp, collector, workload.messages, passes, senders))
    if cost.rows != workload.rows * passes:
        raise AssertionError(f"{cost.rows} rows were written, not {workload.rows * passes}")
    return cost


def compacted_cost(workload: Workload, passes: int) -> Cost:
    """Count all that the collector does until `pbtwist compact` has ended."""
    with load.collector(compacting=True) as collector:

        def send() -> None:
            load.cost(collector, partial(load.over_tcp, collector, workload.messages, passes))
            subprocess.run([collector.bin / "pbtwist", "compact", "--api", collector.api], check=True, stdout=2)

        cost = load.cost(collector, send)
        if (rewritten := collector.metric("pbtwist_compaction_rows_total")) < cost.rows:
            raise AssertionError(f"only {rewritten} of {cost.rows} rows were compacted")
    return cost


def udp_cost(messages: list[bytes], per_second: int, seconds: int, config: str = "", port: int = 0) -> tuple[Cost, int]:
    """And how many datagrams were lost."""
    with load.collector(config=config) as collector:
        cost = load.cost(collector, partial(load.over_udp, port or collector.port, messages, per_second, seconds))
    return cost, per_second * seconds - int(cost.messages)


def against_yardstick(what: str, name: str, target: float, runs: int, run: Callable[[], Cost]) -> tuple[Cost, Figure]:
    """The median run. The yardstick runs before and after each, as a machine's speed drifts."""
    results = []
    for _ in range(runs):
        before, cost = workloads.yardstick(name), run()
        yardstick = statistics.mean([before, workloads.yardstick(name)])
        results.append((cost.rate / yardstick, cost, yardstick))
    ratio, cost, yardstick = sorted(results)[runs // 2]
    beside = f"yardstick {yardstick / 1e3:,.0f} k: **{ratio:.2f}x**"
    return cost, Figure(what, rate(cost), beside, f"{target:g}x", ratio >= target)


def share(what: str, cost: Cost, base: Cost, of: str, least: float) -> Figure:
    ratio = cost.rate / base.rate
    return Figure(
        what, f"{rate(cost)}, {cost.memory / 1e6:.0f} MB", f"{ratio:.2f} of {of}", f"{least:.2f}", ratio >= least
    )


def measure(quick: bool = False) -> Iterator[Figure]:
    small, wide = workloads.standard("small"), workloads.standard("wide")
    runs, passes, seconds = (1, 4, 3) if quick else (3, 20, 30)
    tcp = {}
    for name, workload, target in (("small", small, 2), ("wide", wide, 3)):
        tcp[name], figure = against_yardstick(f"TCP, `{name}`", name, target, runs, partial(tcp_cost, workload, passes))
        yield figure
        parser = workloads.yardstick(name, "--parse-only")
        yield Figure("that, beside the parser alone", rate(tcp[name]), f"{tcp[name].rate / parser:.2f} of its rate")
        what = f"TCP, `{name}`, to the end of `pbtwist compact`"
        yield against_yardstick(what, name, 0.4 * target, 1, partial(compacted_cost, workload, passes))[1]
    memory = max(cost.memory for cost in tcp.values())
    yield Figure("peak memory in those", f"{memory / 1e6:.0f} MB", "", "500 MB", memory < 500e6)

    udp, lost = {}, {}
    for name, workload, per_second, target in (("wide", wide, 4000, 2), ("small", small, 100_000, 1)):

        def run(name: str = name, messages: list[bytes] = workload.messages, per_second: int = per_second) -> Cost:
            cost, lost[name] = udp_cost(messages, per_second, seconds)
            return cost

        udp[name], figure = against_yardstick(f"UDP, `{name}`, {per_second:,} a second", name, target, 1, run)
        yield figure
    sent = 100_000 * seconds
    took = f"sent in {udp['small'].wall:.0f} s, with the drain"
    yield Figure(f"lost of those {sent:,} small datagrams", f"{lost['small']:,}", took, "0", not lost["small"])
    if JUNOS.is_dir():
        port = free_port()
        config = f'schemas = ["{JUNOS / "ports.proto"}"]\n[[listen]]\nudp = {port}\ntype = "TelemetryStream"'
        cost, _ = udp_cost([file.read_bytes() for file in JUNOS.glob("ifd*.bin")], 20_000, seconds // 2, config, port)
        yield share("real Junos datagrams, bare, 20,000 a second", cost, udp["wide"], "UDP `wide`", 0.7)

    types = tcp_cost(workloads.many_types(200, 100_000), 2 * passes, senders=1000)
    yield share("200 types from 1,000 senders", types, tcp["small"], "TCP `small`", 0.5)
    yield Figure("peak memory in that", f"{types.memory / 1e6:.0f} MB", "", "500 MB", types.memory < 500e6)
    yield share("a 1 MB schema", tcp_cost(workloads.large_schema(100_000), passes), tcp["small"], "TCP `small`", 1 / 3)
    for name, workload in (("small", small), ("wide", wide)):
        yield from at_half_load(name, workload, tcp[name].messages / tcp[name].cpu / 2, seconds)
    yield from idle(seconds)
    if not quick:
        yield share("10x the rows of `wide`", tcp_cost(wide, passes * 10), tcp["wide"], "TCP `wide`", 0.9)
        few, many = (tcp_cost(workloads.many_types(count, 100_000), passes, senders=10) for count in (20, 200))
        yield share("10x the tables: 400", many, few, f"40, with {few.memory / 1e6:.0f} MB", 0.9)
        short, long = (catching_up(wide, count) for count in (6, 60))
        yield share("10x the backlog: 24 M rows", long, short, f"2.4 M, with {short.memory / 1e6:.0f} MB", 0.9)


def at_half_load(name: str, workload: Workload, per_second: float, seconds: int) -> Iterator[Figure]:
    frames = [len32([message]) for message in workload.messages]
    step = max(1, int(per_second // 2000))
    bursts = [b"".join(frames[at : at + step]) for at in range(0, len(frames) - step, step)]
    with load.collector() as collector, collector.connect() as sock:
        collector.cli("shell", input=_STALL_METER)
        load.cost(collector, partial(load.paced, sock.sendall, bursts, per_second / step, seconds))
        delay = partial(collector.metric, "pbtwist_delivery_delay_seconds_bucket")
        within = delay(le="1.5") / delay(le="+Inf")
        stall = float(
            collector.cli("shell", input="max(b - a for a, b in zip(services.ticks, services.ticks[1:]))").stdout
        )
    what = f"at half load, `{name}`, {per_second:,.0f} messages a second"
    yield Figure(f"{what}: batches queryable in 1.5 s", f"{within:.1%}", "", "99%", within >= 0.99)
    yield Figure(f"{what}: the reactor's longest stall", f"{stall * 1e3:.0f} ms", "", "100 ms", stall < 0.1)


def idle(seconds: int) -> Iterator[Figure]:
    began = time.monotonic()
    with load.collector() as collector:
        wait_for(lambda: collector.health("ready") == 200, "readiness")
        ready = time.monotonic() - began
        time.sleep(2)
        cpu = collector.cpu_seconds()
        time.sleep(seconds)
        busy = (collector.cpu_seconds() - cpu) / seconds
        memory = psutil.Process(collector.process.pid).memory_info().rss
        collector.send_tcp(workloads.standard("small").messages[0])
        collector.settle(1)
        used = psutil.Process(collector.process.pid).memory_info().rss
    yield Figure("idle: CPU", f"{busy:.2%} of a core", "", "1%", busy < 0.01)
    yield Figure(
        "idle: memory",
        f"{memory / 1e6:.0f} MB",
        f"{used / 1e6:.0f} MB once it has stored a row",
        "150 MB",
        memory < 150e6,
    )
    yield Figure("start to ready", f"{ready:.1f} s", "", "2 s", ready < 2)


def catching_up(workload: Workload, passes: int) -> Cost:
    """From the start of a collector whose journal holds all this."""
    with load.collector() as collector:
        collector.hold()
        load.over_tcp(collector, workload.messages, passes)
        count = len(workload.messages) * passes
        wait_for(lambda: collector.metric("pbtwist_journal_pending_messages") == count, "the journal", 120)
        collector.stop()
        return load.cost(collector.start(), lambda: None)


if __name__ == "__main__":
    show(measure())
