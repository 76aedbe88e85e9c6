"""The CPU time of servers, exact enough for a query of a millisecond."""

import ctypes
import statistics
import time
from collections.abc import Callable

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
