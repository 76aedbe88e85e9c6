"""The CPU time of servers, exact enough for a query of a millisecond."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from testbed.collector import wait_for

CpuClock = Callable[[], float]

_ROUNDS = 5
_PATIENCE = 6
"""No further round begins after this many seconds, so a slow query is not repeated for minutes."""


def cpu_clock(pid: int) -> CpuClock:
    """Return the kernel's own clock for a process. It counts nanoseconds, and includes threads that have ended."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"the process {pid} has no CPU clock")
    return lambda: time.clock_gettime(clock.value)


def family_clock(pid: int) -> CpuClock:
    """Return a clock for a process together with its children, both those that run and those that have ended."""
    own, folder = cpu_clock(pid), Path(f"/proc/{pid}")

    def clock() -> float:
        running = 0.0
        for listed in folder.glob("task/*/children"):
            with suppress(OSError):  # A thread or a child has just ended.
                running += sum(cpu_clock(int(child))() for child in listed.read_text().split())
        ticks = (folder / "stat").read_text().rpartition(")")[2].split()[13:15]
        return own() + running + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    return clock


def wait_until_quiet(cpu: CpuClock) -> None:
    def quiet() -> bool:
        before = cpu()
        time.sleep(1)
        return cpu() - before < 0.05

    wait_for(quiet, "a server to go quiet", 900, 0)


def cpu_of(work: Callable[[], object], cpu: CpuClock, least: float) -> float:
    """Return the CPU time of one call, as the median of some rounds that each last at least `least` seconds."""
    costs: list[float] = []
    deadline = time.monotonic() + _PATIENCE
    while len(costs) < _ROUNDS and time.monotonic() < deadline:
        calls, before, until = 0, cpu(), time.monotonic() + least
        while time.monotonic() < until:
            work()
            calls += 1
        costs.append((cpu() - before) / calls)
    return statistics.median(costs)
