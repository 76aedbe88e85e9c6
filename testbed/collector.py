"""A real `twistd pbcollector`, on loopback ports of its own."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")
BIN = Path(sys.executable).parent
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_handed_out: set[int] = set()


def free_port() -> int:
    """A port free for TCP and UDP, below the range from which the kernel gives clients theirs.

    Each of pytest's workers has ports of its own, or one might take that of a collector which another is restarting.
    """
    worker, workers = os.environ.get("PYTEST_XDIST_WORKER", "gw0"), os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")
    while True:
        port = random.SystemRandom().randrange(10_000 + int(worker.removeprefix("gw")), 32_000, int(workers))
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp, contextlib.suppress(OSError):
            tcp.bind(("127.0.0.1", port))
            udp.bind(("127.0.0.1", port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def wait_for(check: Callable[[], T], what: str | Callable[[], str], timeout: float = 30, every: float = 0.05) -> T:
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(every)
    return result


def http(
    url: str, body: object = None, headers: dict[str, str] | None = None, method: str | None = None
) -> tuple[int, bytes]:
    """GET, or POST `body` as JSON."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})}, method=method)
    try:
        with _direct.open(request, timeout=120) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def len32(messages: Iterable[bytes]) -> bytes:
    return b"".join(struct.pack(">I", len(message)) + message for message in messages)


class Collector:
    """Starts on entering a `with`; may be stopped, killed and started again on the same folder and ports."""

    process: subprocess.Popen[bytes]

    def __init__(self, folder: Path, *flags: object, config: str = "", env: dict[str, str] | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.data_dir = folder / "pbtwist-data"
        self.config_file = folder / "pbtwist.toml"
        self.config_file.write_text(config)
        self.port, self.api_port, self.metrics_port = free_port(), free_port(), free_port()
        self.api = f"http://127.0.0.1:{self.api_port}"
        self.bin = BIN
        self.env = env or {}
        self.launcher = ["twistd", "-n", "--pidfile="]
        self.flags = [
            *("--config", self.config_file, "--interface", "127.0.0.1"),
            *("--port", self.port, "--api", self.api_port, "--metrics", self.metrics_port),
            *flags,
        ]

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def spawn(self) -> None:
        command = [str(self.bin / self.launcher[0]), *self.launcher[1:], "pbcollector", *map(str, self.flags)]
        with (self.folder / "collector.log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=os.environ | self.env, stdout=log, stderr=log)

    def start(self) -> Self:
        self.spawn()
        try:
            wait_for(self._alive, lambda: f"the collector to start:\n{self.log}", 60)
        except BaseException:
            self.kill()
            raise
        return self

    def _alive(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the collector exited with {self.process.returncode}:\n{self.log}")
        with contextlib.suppress(OSError):
            return self.health("alive") == 200
        return False

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(60)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def reload(self, config: str | None = None) -> None:
        """Send SIGHUP, and wait for the log to say how it went."""
        if config is not None:
            self.config_file.write_text(config)
        before = self.log.count("Reload ")
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.log.count("Reload ") > before, "the reload")

    @property
    def log(self) -> str:
        return (self.folder / "collector.log").read_text()

    def wait_for_log(self, text: str, timeout: float = 30) -> None:
        wait_for(lambda: text in self.log, lambda: f"{text!r} in:\n{self.log}", timeout)

    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def peak_memory(self) -> int:
        """Bytes. Linux only."""
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def health(self, which: str) -> int:
        return http(f"http://127.0.0.1:{self.metrics_port}/health/{which}")[0]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples with that name and those labels. A name that the collector lacks is an error."""
        text = http(f"http://127.0.0.1:{self.metrics_port}/metrics")[1].decode()
        if not re.search(rf"^# TYPE ({name}|{re.sub('_(bucket|count|sum)$', '', name)}) ", text, re.M):
            raise KeyError(f"the collector has no metric {name}")
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(name))
        return sum(
            sample.value
            for family in text_string_to_metric_families(wanted)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def hold(self, sink: str = "store") -> None:
        """Stop that sink's runner, so that a backlog builds. `release` starts it again."""
        self._with_runner(sink, "task.cancel()")

    def release(self, sink: str = "store") -> None:
        self._with_runner(sink, "start()")

    def hold_compaction(self) -> None:
        """Stop compaction in the background, until the next start."""
        line = "[each.task.cancel() for each in services.walk() if each.title == 'compaction']"
        self.cli("shell", "--data-dir", self.data_dir, input=line).check_returncode()

    def _with_runner(self, sink: str, call: str) -> None:
        found = f"next(each for each in services.walk() if getattr(each, 'sink_name', '') == {sink!r}).parent"
        self.cli("shell", "--data-dir", self.data_dir, input=f"{found}.{call}").check_returncode()

    def settle(self, messages: int, sink: str = "store", timeout: float = 60) -> None:
        """Wait until the sink has delivered or rejected that many messages since this process started."""

        def done() -> float:
            return sum(self.metric(f"pbtwist_sink_{end}_total", sink=sink) for end in ("delivered", "rejected"))

        wait_for(lambda: done() >= messages, lambda: f"{messages} messages, got {done()}:\n{self.log}", timeout, 0.1)

    def send_udp(self, *datagrams: bytes, port: int | None = None, source: str = "127.0.0.1") -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.bind((source, 0))
            for datagram in datagrams:
                sock.sendto(datagram, ("127.0.0.1", port or self.port))

    def connect(self, port: int | None = None, source: str = "127.0.0.1") -> socket.socket:
        return socket.create_connection(("127.0.0.1", port or self.port), 120, (source, 0))

    def send_tcp(self, *messages: bytes, port: int | None = None, source: str = "127.0.0.1") -> None:
        with self.connect(port, source) as sock:
            sock.sendall(len32(messages))

    def query(self, table: str, *select: str, **more: object) -> list[dict[str, Any]]:
        """The answer's rows, over all time unless `more` says otherwise. `table` lacks "StatTable."."""
        body = {"table": f"StatTable.{table}", "select_fields": select, "start_time": 0, "end_time": 2**57, **more}
        status, answer = http(f"{self.api}/analytics/query", body)
        if status != 200:
            raise RuntimeError(f"{status}: {answer.decode()}")
        return json.loads(answer)["value"]

    def cli(self, *arguments: object, input: str | None = None) -> subprocess.CompletedProcess[str]:
        """Run `pbtwist` against this collector."""
        return subprocess.run(
            [self.bin / "pbtwist", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PBTWIST_API": self.api},
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
        )
