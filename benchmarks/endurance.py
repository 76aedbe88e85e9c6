"""Twenty minutes of steady load under a retention of one: do memory, descriptors and the data folder stay flat?"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import click
import psutil

from benchmarks import load, workloads
from benchmarks.figures import Figure, show
from pbtwist import ves
from testbed.collector import Collector, free_port, len32


def measure(minutes: float) -> list[Figure]:
    port, samples = free_port(), []
    small, wide, varied = workloads.standard("small"), workloads.standard("wide"), workloads.many_types(50, 2000)
    events = [ves.frame(ves.perf3gpp(f"nf{i}", {"cell": {"a": i, "b": 0.5}})) for i in range(500)]
    with (
        load.collector("--ves-port", port, config=f'retention = "{minutes * 3}s"') as collector,
        ThreadPoolExecutor() as pool,
    ):

        def connect_and_send(frames: list[bytes], rate: float, port: int | None = None) -> None:
            with collector.connect(port) as sock:
                load.paced(sock.sendall, frames, rate, 5)

        end = time.monotonic() + minutes * 60
        while time.monotonic() < end:
            jobs = [
                pool.submit(load.over_udp, collector.port, [*small.messages[:999], b"garbage"], 2000, 5),
                pool.submit(connect_and_send, [len32([each]) for each in wide.messages[:1000]], 200),
                pool.submit(connect_and_send, [len32([each]) for each in varied.messages], 400),
                pool.submit(connect_and_send, events, 100, port),
            ]
            for job in jobs:
                job.result()
            collector.query("Router.Router.ports.queues", "T=10", "SUM(bytes)")
            process = psutil.Process(collector.process.pid)
            samples.append((process.memory_info().rss / 1e6, process.num_fds(), _size(collector) / 1e6))
        rows = collector.metric("pbtwist_rows_written_total")
    quarter = len(samples) // 4
    figures = []
    for (what, unit), values in zip(
        [("memory", " MB"), ("open files", ""), ("data folder", " MB")], zip(*samples, strict=True), strict=True
    ):
        early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
        what = f"{what} in the last quarter of {minutes:g} minutes, {rows / 1e6:.0f} M rows"
        figures.append(
            Figure(what, f"{late:.0f}{unit}", f"{early:.0f}{unit} in the second", "flat", late <= early * 1.1)
        )
    return figures


def _size(collector: Collector) -> int:
    """Files and folders expire meanwhile."""
    size = 0
    for folder, _, names in os.walk(collector.data_dir):
        for name in names:
            with suppress(FileNotFoundError):
                size += Path(folder, name).stat().st_size
    return size


@click.command()
@click.option("--minutes", default=20.0, help="The retention is a twentieth of this.")
def main(minutes: float) -> None:
    show(figures := measure(minutes))
    sys.exit(not all(figure.met for figure in figures))


if __name__ == "__main__":
    main()
