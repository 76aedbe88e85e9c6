"""The other things that users call, and other shapes of message. Few have targets; they show the gaps."""

import json
import resource
import secrets
import ssl
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import load, workloads
from benchmarks.figures import Figure, show
from benchmarks.ingest import rate, tcp_cost
from pbtwist import ves
from pbtwist.client import Sender
from pbtwist.core.text import counted
from pbtwist.wire.acknowledgements import ID_SIZE, CountReader, Request
from pbtwist.wire.envelope import Envelope
from testbed.certificates import Authority
from testbed.collector import Collector, free_port, len32


def measure(quick: bool = False) -> Iterator[Figure]:
    passes = 1 if quick else 8
    for kind in workloads.KINDS:
        workload = workloads.of_kind(kind, 20_000)
        cost = tcp_cost(workload, passes if workload.rows > 20_000 or "KB" in kind else passes * 4)
        yield Figure(f"messages with {kind}", rate(cost), f"{cost.messages / cost.cpu / 1e3:,.0f} k messages/CPU-s")
    with tempfile.TemporaryDirectory() as folder:
        yield from over_tls(Path(folder), passes)
    yield from acknowledged(passes)
    yield from perf3gpp(passes)
    yield from rejects(passes)
    with load.collector() as collector:
        yield from sender(collector, passes)
        yield from commands(collector, passes)


def over_tls(folder: Path, passes: int) -> Iterator[Figure]:
    authority, port, stream = Authority(folder), free_port(), len32(workloads.standard("small").messages)
    cert, key = authority.issue("server")
    with load.collector(config=f'[[listen]]\ntcp = {port}\ntls = {{cert = "{cert}", key = "{key}"}}') as collector:
        context = ssl.create_default_context(cafile=authority.cert)
        with context.wrap_socket(collector.connect(port), server_hostname="localhost") as sock:
            cost = load.cost(collector, lambda: [sock.sendall(stream) for _ in range(passes)])
    plain = tcp_cost(workloads.standard("small"), passes)
    yield Figure("`small` over TLS", rate(cost), f"{cost.rate / plain.rate:.2f} of plain TCP")


def acknowledged(passes: int) -> Iterator[Figure]:
    """The same frames go to one collector with and without a request before them, in turns. Medians are compared."""
    messages = workloads.standard("small").messages

    def send(collector: Collector, senders: int, asks: bool) -> None:
        step = len(messages) if senders == 1 else 50
        pieces = [messages[at : at + step] for at in range(0, len(messages), step)]
        streams, counts = list(map(len32, pieces)), [0] * senders
        with ExitStack() as stack:
            sockets = [stack.enter_context(collector.connect()) for _ in range(senders)]
            readers = [CountReader() for _ in sockets] if asks else []

            def wait_for_counts() -> None:
                for sock, reader, count in zip(sockets, readers, counts, strict=False):
                    while reader.feed(data := sock.recv(1 << 16)) != count:
                        if not data:
                            raise ConnectionError("the collector closed the connection")

            for sock in sockets[: len(readers)]:
                sock.sendall(Request(secrets.token_bytes(ID_SIZE), 0).to_bytes())
            wait_for_counts()
            for turn in range(max(4, passes) * len(pieces)):
                sockets[turn % senders].sendall(streams[turn % len(pieces)])
                counts[turn % senders] += len(pieces[turn % len(pieces)])
            wait_for_counts()

    with load.collector() as collector:
        for senders in (1, 500):
            rates: dict[bool, list[float]] = {False: [], True: []}
            for asks in (False, True) * 3:
                rates[asks].append(load.cost(collector, partial(send, collector, senders, asks)).rate)
            plain, own = map(statistics.median, rates.values())
            what = f"`small` with acknowledgements, from {counted(senders, 'sender')}"
            beside = f"{own / plain:.2f} of plain TCP"
            yield Figure(what, f"{own / 1e3:,.0f} k rows/CPU-s", beside, "0.85", own / plain >= 0.85)


def perf3gpp(passes: int) -> Iterator[Figure]:
    port = free_port()
    results = [{f"cell{c}": {f"type{t}": i * t + c for t in range(10)} for c in range(5)} for i in range(5000)]
    stream = b"".join(ves.frame(ves.perf3gpp(f"nf{i % 200}", each)) for i, each in enumerate(results))
    with load.collector("--ves-port", port) as collector, collector.connect(port) as sock:
        cost = load.cost(collector, lambda: [sock.sendall(stream) for _ in range(2 * passes)])
    yield Figure("perf3gpp events of 50 results", rate(cost))


def rejects(passes: int) -> Iterator[Figure]:
    good = workloads.standard("small").messages[:50_000]
    floods = {
        "a flood of garbage": [message[7:] for message in good],
        "a flood of an unknown type": [
            message.replace(b"\x1a\x0bTestMessage", b"\x1a\x0bTestMissing") for message in good
        ],
        "one bad message in 100": [m[:-1] + b"\xff" if i % 100 == 0 else m for i, m in enumerate(good)],
    }
    bomb = Envelope.FromString(good[0])
    bomb.message_data = b"\x0a\0" + b"\x22\0" * 8_000_000
    with load.collector() as collector:
        for what, messages in floods.items():
            cost = load.cost(collector, partial(load.over_tcp, collector, messages, passes))
            yield Figure(what, f"{cost.messages / cost.cpu / 1e3:,.0f} k messages/CPU-s")
        cost = load.cost(collector, partial(collector.send_tcp, bomb.SerializeToString()))
        yield Figure("refusing 8 M empty sub-messages in one message", f"{cost.cpu:.2f} CPU-s")


def sender(collector: Collector, passes: int) -> Iterator[Figure]:
    module = workloads.yardstick_module()
    for name, count in (("small", 10_000 * passes), ("wide", 1000 * passes)):
        source, root, *_ = module.WORKLOADS[name]
        payload = Envelope.FromString(workloads.standard(name).messages[0]).message_data
        message = module.compile_proto(source)[1][root].FromString(payload)
        for scheme, per_second in (("tcp", 0), ("udp", 0), *[("tcp", 10_000)] * (name == "small")):
            began = time.process_time()  # It counts the sender's thread too.
            with Sender(f"{scheme}://127.0.0.1:{collector.port}") as link:
                if per_second:
                    load.paced(link.send, [message], per_second, count / per_second)
                for _ in range(0 if per_second else count):
                    link.send(message)
            each = (time.process_time() - began) / count * 1e6
            what = f"`Sender`, `{name}`, {scheme.upper()}" + f", {per_second:,} a second" * bool(per_second)
            target = ("10 µs", each <= 10) if (name, scheme, per_second) == ("small", "tcp", 0) else ()
            yield Figure(what, f"{each:.1f} µs of CPU a message", "", *target)


def commands(collector: Collector, passes: int) -> Iterator[Figure]:
    def timed(*arguments: object) -> float:
        """CPU time of the command and the collector."""
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + collector.cpu_seconds()
        collector.cli(*arguments).check_returncode()
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + collector.cpu_seconds() - before

    (collector.folder / "small.proto").write_text(workloads.yardstick_module().SMALL)
    send = ("send", "--to", f"127.0.0.1:{collector.port}", "--proto", "small.proto", "--type", "TestMessage")
    line = json.dumps({"tm_name": "host", "tm_counter": 1, "tm_inner": [{"tm_inner_name": "in"}] * 2})
    load.cost(collector, lambda: None)
    for count in (1, 10_000 * passes):
        (collector.folder / "lines.json").write_text(f"{line}\n" * count)
        yield Figure(f"`pbtwist send`, {count:,} JSON lines", f"{timed(*send, 'lines.json'):.2f} CPU-s")
    load.cost(collector, partial(load.over_tcp, collector, workloads.standard("wide").messages, passes))
    ((rows,),) = (row.values() for row in collector.query("Router.Router.ports.queues", "COUNT(Router.ports.queues)"))
    yield Figure("`pbtwist tables`", f"{timed('tables'):.2f} CPU-s")
    for kind in ("parquet", "csv"):
        seconds = timed("export", "Router.ports.queues", "--all", "--output", f"rows.{kind}")
        yield Figure(
            f"`pbtwist export` of {rows / 1e6:.1f} M rows to .{kind}", f"{rows / seconds / 1e3:,.0f} k rows/CPU-s"
        )


if __name__ == "__main__":
    show(measure())
