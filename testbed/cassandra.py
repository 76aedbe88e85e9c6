"""Real Cassandra nodes on loopback. `python -m testbed.cassandra` runs one until interrupted."""

import json
import os
import secrets
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import click

from testbed import jvm
from testbed.collector import free_port

ARTIFACT = "org.apache.cassandra:cassandra-all:5.0.9"

_BASE_PACKAGES = """java.io java.lang java.lang.module java.lang.reflect java.math java.net java.nio java.util
java.util.concurrent java.util.concurrent.atomic sun.nio.ch jdk.internal.loader jdk.internal.math jdk.internal.misc
jdk.internal.module jdk.internal.ref jdk.internal.reflect"""
_OTHER_PACKAGES = """java.sql/java.sql java.rmi/sun.rmi.registry java.rmi/sun.rmi.server
jdk.management/com.sun.management.internal java.management/com.sun.jmx.remote.security
java.management.rmi/com.sun.jmx.remote.internal.rmi"""
_OPENS = [
    f"--add-opens={package}=ALL-UNNAMED"
    for package in [*(f"java.base/{name}" for name in _BASE_PACKAGES.split()), *_OTHER_PACKAGES.split()]
]
_LOGBACK = """<configuration><appender name="out" class="ch.qos.logback.core.ConsoleAppender">
<encoder><pattern>%date %level %logger{0} %msg%n</pattern></encoder></appender>
<root level="INFO"><appender-ref ref="out"/></root></configuration>"""


class Cassandra(jvm.Jvm):
    """One node. Starts on entering a `with`; may be stopped, killed and started again on the same folder and ports.

    `settings` go into cassandra.yaml. A node for `measuring` has a larger heap, Java's optimising compiler and
    Cassandra's default commit log. Any other starts faster, and syncs before it confirms, so a kill loses nothing.
    """

    def __init__(
        self,
        folder: Path,
        host: str = "127.0.0.1",
        port: int | None = None,
        seed: "Cassandra | None" = None,
        measuring: bool = False,
        **settings: object,
    ) -> None:
        self.folder = folder = folder.absolute()
        folder.mkdir(parents=True, exist_ok=True)
        self.host = host
        self.port: int = seed.port if seed else port or free_port()
        self.address = f"{host}:{self.port}"
        self._gossip_port: int = seed._gossip_port if seed else free_port()
        self._jmx_port = free_port()
        self._jars = jvm.classpath(ARTIFACT)
        # Tests make hundreds of tables, and a slab of memory for each would fill the heap.
        tuning = {"memtable_allocation_type": "unslabbed_heap_buffers"}
        if measuring:
            tuning = {"commitlog_sync": "periodic", "commitlog_sync_period": "10s"}
        yaml = {
            "cluster_name": "testbed",
            "num_tokens": 4,
            "auto_bootstrap": False,
            "partitioner": "Murmur3Partitioner",
            "endpoint_snitch": "SimpleSnitch",
            "seed_provider": [
                {
                    "class_name": "org.apache.cassandra.locator.SimpleSeedProvider",
                    "parameters": [{"seeds": f"{(seed or self).host}:{self._gossip_port}"}],
                }
            ],
            "listen_address": host,
            "rpc_address": host,
            "storage_port": self._gossip_port,
            "native_transport_port": self.port,
            "start_native_transport": True,
            "commitlog_sync": "batch",
            "auto_snapshot": False,
            **tuning,
            **settings,
        }
        (folder / "cassandra.yaml").write_text(json.dumps(yaml, indent=2))  # JSON is YAML
        (folder / "logback.xml").write_text(_LOGBACK)
        properties = {
            "cassandra-foreground": "yes",
            "cassandra.config": (folder / "cassandra.yaml").as_uri(),
            "cassandra.storagedir": folder,
            "cassandra.jmx.local.port": self._jmx_port,
            "cassandra.skip_wait_for_gossip_to_settle": 0,
            "cassandra.superuser_setup_delay_ms": 0,
            "cassandra.ring_delay_ms": 1000,
            "cassandra.streaminghistogram.roundseconds": 1,  # Or it sees only by the minute what has expired in a file.
            "jdk.attach.allowAttachSelf": "true",
            "logback.configurationFile": folder / "logback.xml",
        }
        (jamm,) = (jar for jar in self._jars.split(os.pathsep) if Path(jar).name.startswith("jamm-"))
        arguments = [
            *(["-Xms3g", "-Xmx3g"] if measuring else ["-Xms1g", "-Xmx2g", "-XX:TieredStopAtLevel=1"]),
            "-XX:+UseParallelGC",
            f"-javaagent:{jamm}",
            *_OPENS,
            *(f"-D{name}={value}" for name, value in properties.items()),
            *("-cp", self._jars, "org.apache.cassandra.service.CassandraDaemon"),
        ]
        super().__init__(arguments, folder / "cassandra.log")

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> Self:
        self.spawn()
        self.wait_until(self.listening)
        return self

    def listening(self) -> bool:
        return jvm.listening(self.port, self.host)

    def flags(self, keyspace: str | None = None) -> list[str]:
        """For a collector: this node, and a keyspace that nothing else uses unless one is named."""
        return ["--cassandra", self.address, "--keyspace", keyspace or new_keyspace()]

    @contextmanager
    def session(self, **options: Any) -> Iterator[Any]:
        """A driver session of its own, for looking behind the collector's back."""
        from cassandra.cluster import Cluster  # here, as importing it installs a reactor

        with Cluster([self.host], self.port, protocol_version=4, **options) as cluster:
            session = cluster.connect()
            session.default_timeout = 60
            yield session

    def nodetool(self, *arguments: str) -> str:
        command = [
            *("java", "-Xmx256m", "-XX:TieredStopAtLevel=1", *_OPENS, "-cp", self._jars),
            *("org.apache.cassandra.tools.NodeTool", "-h", "127.0.0.1", "-p", str(self._jmx_port), *arguments),
        ]
        environment = os.environ | {"JAVA_TOOL_OPTIONS": f"-Duser.home={self.folder}"}  # where it keeps a history
        return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout

    def disk_bytes(self, keyspace: str) -> int:
        """The size of a keyspace's files, indexes included. Flush first."""
        return sum(file.stat().st_size for file in (self.folder / "data" / keyspace).rglob("*") if file.is_file())


def new_keyspace() -> str:
    return f"test_{secrets.token_hex(6)}"


@contextmanager
def cluster(folder: Path, size: int = 3) -> Iterator[Sequence[Cassandra]]:
    """Nodes on 127.0.0.1, 127.0.0.2 and so on, once each sees all the others."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(Cassandra(folder / "1"))]
        for number in range(2, size + 1):
            nodes.append(stack.enter_context(Cassandra(folder / str(number), f"127.0.0.{number}", seed=nodes[0])))
        for node in nodes:
            node.wait_until(lambda node=node: node.nodetool("status").count("\nUN ") == size)
        yield nodes


@click.command()
@click.option("--port", default=9042, show_default=True)
@click.option("--data-dir", type=Path, default="pbtwist-cassandra", show_default=True)
@click.argument("command", nargs=-1)
def main(port: int, data_dir: Path, command: tuple[str, ...]) -> None:
    """Run one Cassandra node on loopback until interrupted, or for as long as COMMAND (after `--`) runs."""
    if not jvm.available():
        raise click.ClickException("this needs Java 17 (`java`) and Maven (`mvn`)")
    if jvm.listening(port):
        raise click.ClickException(f"port {port} is in use")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo("Starting Cassandra. The first run fetches about 70 MB of jars.")
    with suppress(KeyboardInterrupt), Cassandra(data_dir, port=port) as node:
        click.echo(f"Cassandra is up, with its files in {data_dir}. Use it with --cassandra {node.address}")
        if command:
            raise SystemExit(subprocess.call(command))
        signal.pause()


if __name__ == "__main__":
    main()
