"""1,000 devices, each streaming gNMI over its own gRPC connection to a collector on one core.

A device reports 48 interfaces of 20 counters every ten seconds, with a write for each interface, evenly spread.
"""

import asyncio
import os
import resource
import ssl
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from benchmarks.figures import Figure, show
from benchmarks.yardstick import vendor_workloads
from pbtwist.wire.dialout import JUNOS_PATH
from pbtwist.wire.vendors import SubscribeResponse
from testbed import jvm
from testbed.cassandra import Cassandra
from testbed.certificates import Authority
from testbed.collector import Collector, free_port, wait_for
from testbed.grpc_sender import GrpcSender, writes

PERIOD = 10 / vendor_workloads.INTERFACES
"""A device writes a message this often."""

TICKS = 50
"""The devices' writes are spread over this many moments of each period."""

MAX_MEGABYTES = 600
TABLE = "gnmi.interfaces.interface.state.counters"


def workload(count: int, seconds: int) -> list[list[bytes]]:
    """Return each device's messages. They share 20 sets of values, and differ in which interface they report first."""
    size = vendor_workloads.INTERFACES
    sets = [[each for each, _ in vendor_workloads.gnmi_bundled(seconds // 10 * size, seed)] for seed in range(20)]
    return [
        [sets[device % 20][at - at % size + (at + device // 20) % size] for at in range(len(sets[0]))]
        for device in range(count)
    ]


def address(device: int) -> str:
    return f"127.1.{device // 250}.{device % 250 + 1}"


@contextmanager
def on_one_core(folder: Path, *flags: object, config: str = "") -> Iterator[Collector]:
    with Collector(folder, *flags, config=config) as collector:
        for thread in Path(f"/proc/{collector.process.pid}/task").iterdir():  # Later threads inherit it.
            os.sched_setaffinity(int(thread.name), {max(os.sched_getaffinity(0))})
        yield collector


def outcome(what: str, collector: Collector, messages: list[list[bytes]], send: Callable[[], str]) -> Figure:
    """Run `send`, which returns a remark, and compare each device's stored counters with those that it sent."""
    cpu, count = collector.cpu_seconds(), len(messages)
    remark = send()
    collector.settle(count * len(messages[0]), timeout=600)
    load = (collector.cpu_seconds() - cpu) / (len(messages[0]) * PERIOD)
    megabytes = collector.peak_memory() / 1e6
    sent = [sum(SubscribeResponse.FromString(each).update.update[0].val.uint_val for each in own) for own in messages]
    stored = collector.query(TABLE, "Source", "SUM(in_octets) AS total")
    is_whole = sorted(row["total"] for row in stored) == sorted(sent)
    return Figure(
        f"gRPC, {count:,} streams of {20 / PERIOD:.0f} leaves a second, {what}",
        f"{load:.0%} of a core, {megabytes:.0f} MB; {'nothing' if is_whole else 'something'} lost",
        remark,
        f"every leaf, on one core, under {MAX_MEGABYTES} MB",
        is_whole and megabytes < MAX_MEGABYTES and load < 1,
    )


def send_steadily(senders: list[GrpcSender], messages: list[list[bytes]]) -> str:
    began = time.monotonic()
    for turn in range(len(messages[0])):
        for tick in range(TICKS):
            time.sleep(max(0, began + (turn + tick / TICKS) * PERIOD - time.monotonic()))
            for sender, own in zip(senders[tick::TICKS], messages[tick::TICKS], strict=True):
                sender.send(writes([own[turn]]))
    for sender in senders:
        sender.end()
    return ""


def connect_all(stack: ExitStack, collector: Collector, port: int, count: int, ca: Path | None) -> list[GrpcSender]:
    context = ca and ssl.create_default_context(cafile=ca)

    def connect(device: int) -> GrpcSender:
        sock = collector.connect(port, address(device))
        sock = context.wrap_socket(sock, server_hostname="localhost") if context else sock
        return GrpcSender(stack.enter_context(sock), JUNOS_PATH)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(connect, range(count)))


def dial_out(folder: Path, authority: Authority, count: int, seconds: int, tls: bool) -> Figure:
    port, messages, (cert, key) = free_port(), workload(count, seconds), authority.issue("collector")
    config = f"[[listen]]\ngrpc = {port}\n" + f'tls = {{ cert = "{cert}", key = "{key}" }}' * tls
    with on_one_core(folder, config=config) as collector, ExitStack() as stack:
        senders = connect_all(stack, collector, port, count, authority.cert if tls else None)
        what = f"dial-out, {'TLS' if tls else 'no TLS'}"
        return outcome(what, collector, messages, lambda: send_steadily(senders, messages))


def outage(folder: Path, count: int, seconds: int, is_cassandra: bool) -> Figure:
    """Cassandra is killed, with room in the journal. The embedded store is held, and its journal soon fills."""
    port, messages = free_port(), workload(count, seconds + 10)
    with ExitStack() as stack:
        node = stack.enter_context(Cassandra(folder / "node")) if is_cassandra else None
        flags, config = (node.flags(), "") if node else ([], f'journal.max_size = "{count * seconds // 2}KB"')
        collector = stack.enter_context(on_one_core(folder, "--grpc-port", port, *flags, config=config))
        senders = connect_all(stack, collector, port, count, None)

        def send() -> str:
            with ThreadPoolExecutor(1) as pool:
                sending = pool.submit(send_steadily, senders, messages)
                collector.settle(count)
                node.kill() if node else collector.hold()
                time.sleep(seconds)
                backlog, is_paused = (
                    collector.metric("pbtwist_journal_pending_messages"),
                    collector.health("ready") != 200,
                )
                node.start() if node else collector.release()
                sending.result()
            return f"{backlog:,.0f} messages waited in the journal{', which was full' * is_paused}"

        what = f"dial-out, with {'Cassandra' if node else 'the embedded store'} away for {seconds} s"
        return outcome(what, collector, messages, send)


def dial_in(folder: Path, authority: Authority, count: int, seconds: int) -> Figure:
    """The devices are grpcio's server, on a loopback address for each."""
    port, messages, (cert, key) = free_port(), workload(count, seconds), authority.issue("device")
    targets = [f"{address(device)}:{port}" for device in range(count)]
    config = f'[[subscribe]]\ntargets = {targets}\npaths = ["/interfaces"]\ninterval = "10s"\nserver_name = "localhost"'

    async def serve(collector: Collector) -> str:
        calls = 0

        async def subscribe(*_: Any) -> AsyncIterator[bytes]:
            nonlocal calls
            calls += 1
            began = time.monotonic()
            for turn, message in enumerate(messages[calls - 1]):
                await asyncio.sleep(began + turn * PERIOD - time.monotonic())
                yield message
            with suppress(asyncio.CancelledError):  # The collector has hung up.
                await asyncio.Event().wait()

        handlers = {"Subscribe": grpc.stream_stream_rpc_method_handler(subscribe)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("gnmi.gNMI", handlers)])
        credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
        for target in targets:
            server.add_secure_port(target, credentials)
        await server.start()
        began = time.monotonic()
        await asyncio.to_thread(collector.reload, f'{config}\ntls = {{ ca = "{authority.cert}" }}')
        await asyncio.to_thread(wait_for, lambda: calls >= count, "every call", 120)
        remark = f"all were subscribed {time.monotonic() - began:.1f} s after SIGHUP"
        await asyncio.sleep(seconds)
        await asyncio.to_thread(collector.settle, count * len(messages[0]))
        await asyncio.to_thread(collector.reload, "")
        await server.stop(5)
        return remark

    with on_one_core(folder) as collector:
        return outcome("dial-in, TLS", collector, messages, lambda: asyncio.run(serve(collector)))


def measure(quick: bool = False) -> Iterator[Figure]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    count, seconds = 1000, 20 if quick else 60
    with tempfile.TemporaryDirectory() as name:
        authority = Authority(folder := Path(name))
        yield dial_out(folder / "plain", authority, count, seconds, tls=False)
        yield dial_out(folder / "tls", authority, count, seconds, tls=True)
        yield dial_in(folder / "dial-in", authority, count, seconds)
        yield outage(folder / "embedded", count, seconds, is_cassandra=False)
        if jvm.available() and not quick:
            yield outage(folder / "cassandra", count, seconds, is_cassandra=True)


if __name__ == "__main__":
    show(measure(quick="--quick" in sys.argv))
