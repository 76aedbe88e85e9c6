"""Wiring for `twistd pbcollector`.

    sources ── journal ─┬─ store sink ── store ── query API
                        └─ Kafka sinks

Services start in the order in which they are added, and stop in reverse. Optional parts are imported only when
they are used, which keeps a small collector small.
"""

import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import pyarrow as pa
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from twisted.application.service import MultiService
from twisted.internet.threads import deferToThread

from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable
from pbtwist.decoding.dialects.protobuf import Schemas
from pbtwist.decoding.dialects.ves import VesFormat
from pbtwist.decoding.library import Library
from pbtwist.journal.journal import Journal
from pbtwist.ops import manhole, watching
from pbtwist.ops.control import ControlService
from pbtwist.ops.health import HealthService
from pbtwist.ops.manhole import ShellName
from pbtwist.ops.rejects import Rejects
from pbtwist.ops.reload import Reloader
from pbtwist.options import Options
from pbtwist.runtime import datadir
from pbtwist.runtime.tasks import OrderedServices, Reactor
from pbtwist.sinks.rows import StoreSink
from pbtwist.sources.intake import Intake
from pbtwist.sources.listeners import Listeners
from pbtwist.sources.senders import Senders
from pbtwist.stores.contract import Store

__all__ = ["Collector", "Options", "makeService"]


def makeService(options: Options) -> "Collector":
    from twisted.internet import reactor  # only now has twistd installed the one that --reactor names

    try:
        collector = Collector(reactor, options.load)
    except SetupError as error:
        raise SystemExit(f"pbcollector: {printable(str(error))}") from None
    if (uid := options.twistd_option("uid")) is not None:
        datadir.hand_over(collector.config.data_dir, uid, options.twistd_option("gid"))
    return collector


class Collector(OrderedServices):
    def __init__(self, reactor: Reactor, load_config: Callable[[], Config]) -> None:
        super().__init__()
        self.config = config = load_config()
        library = Library.load(config)
        self._lock = datadir.claim(config.data_dir)
        _tune_process()
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(pid=os.getpid, registry=registry)

        self.journal = Journal(reactor, config.data_dir, config.journal.max_size, registry)
        self.senders = Senders(reactor, self.journal, registry)
        intake = Intake(reactor, self.journal, self.senders, registry)
        self.listeners = Listeners(intake, config.listeners, registry)
        self.store = self.sink = self.api = self.ves = self.health = self.ssh = None
        if config.listeners or config.ves.rows:
            self.store = store = _store(reactor, config)
            self.sink = StoreSink(reactor, self.journal, store, config.data_dir, config.journal.drain, registry)
            _prepare_schemas(self.sink.schemas, config, library)()
            if config.api.listen != "off":
                from pbtwist.web.service import ApiService

                self.api = ApiService(reactor, config.api, store, self.journal, self.senders, config.data_dir, registry)
        if config.ves.port != "off" or config.kafka.brokers:
            from pbtwist.sources.ves.service import VesService

            self.ves = VesService(intake, config, registry, store=config.ves.rows)
        if config.metrics != "off":
            self.health = HealthService(reactor, config.metrics, registry, self.why_dead, self.why_not_ready)
        self.reloader = Reloader(reactor, config, load_config, self._prepare_reload, registry)
        self.control = ControlService(reactor, config.data_dir, self._commands(reactor))
        if config.manhole.ssh != "off":
            from pbtwist.ops.ssh import SshManhole

            self.ssh = SshManhole(reactor, config.manhole, config.data_dir, self._shell_names(reactor))

        sources = MultiService()  # so that they all stop at once
        for source in [self.listeners, self.ves] if self.ves else [self.listeners]:
            source.setServiceParent(sources)
        watchers = [self.health, self.control, self.ssh, self.senders]
        for service in [self.journal, *watchers, self.sink, self.api, sources, self.reloader]:
            if service is not None:
                service.setServiceParent(self)

    def why_dead(self) -> str | None:
        """Only what a restart would mend."""
        return "the store's sink has stopped" if self.running and self.sink and not self.sink.alive else None

    def why_not_ready(self) -> str | None:
        """A store or broker that is away doesn't count: the journal goes on accepting."""
        if not self.running:
            return "stopping"
        return self.why_dead() or self.journal.trouble or (self.ves.trouble if self.ves else None)

    def _commands(self, reactor: Reactor) -> dict[str, Callable[..., object]]:
        rejects = Rejects(self.journal)
        return {
            "shell": partial(manhole.shell, self._shell_names(reactor)),
            "tail": partial(watching.tail, self.sink),
            "top": partial(watching.top, reactor, self.journal, self.senders, self.sink, self.registry),
            "rejects": rejects.show,
            "dump": rejects.dump,
            "retry": rejects.retry,
        }

    def _shell_names(self, reactor: Reactor) -> dict[str, ShellName]:
        return {
            "services": ShellName(self, "the collector; list(services), services.reloader.config"),
            "journal": ShellName(self.journal, "journal.backlogs, journal.size, journal.rejects({})"),
            "schemas": ShellName(
                self.sink and self.sink.schemas, "schemas.library, schemas.memory.last(address, type)"
            ),
            "store": ShellName(self.store, "deferToThread(store.tables)"),
            "senders": ShellName(self.senders, "senders.by_address"),
            "reactor": ShellName(reactor, "Twisted's"),
            "deferToThread": ShellName(
                deferToThread, "for calls that block; a Deferred's result is shown when it comes"
            ),
        }

    def _prepare_reload(self, config: Config, library: Library) -> list[Callable[[], None]]:
        """Everything that can fail happens here, before any of the steps is taken."""
        steps = [self.listeners.prepare_reload(config.listeners), lambda: self.journal.resize(config.journal.max_size)]
        if self.sink:
            steps.append(_prepare_schemas(self.sink.schemas, config, library))
        if self.api:
            steps.append(self.api.prepare_reload(config.api))
        if self.ves:
            steps.append(self.ves.prepare_reload(config))
        if self.ssh:
            steps.append(self.ssh.prepare_reload(config.manhole))
        return steps


def _prepare_schemas(schemas: Schemas, config: Config, library: Library) -> Callable[[], None]:
    return partial(schemas.use, library, {"ves": VesFormat(library, config.ves)})


def _store(reactor: Reactor, config: Config) -> Store:
    if config.cassandra.hosts:
        from pbtwist.stores.cassandra import CassandraStore

        return CassandraStore(reactor, config.cassandra, config.retention)
    from pbtwist.stores.embedded.store import EmbeddedStore

    return EmbeddedStore(reactor, config.data_dir, config.retention)


def _tune_process() -> None:
    # glibc keeps freed blocks for reuse up to the size of the largest that it has seen freed. Without this, every
    # batch's buffers go back to the kernel and are faulted in anew.
    bytes(30 << 20)
    # Arrow's own allocator would hold a second stock of freed memory beside that one, and is no faster.
    pa.set_memory_pool(pa.system_memory_pool())
    # Importing Parquet would otherwise load the SDKs of three clouds, which take 12 MB and are never used.
    for name in ("pyarrow._s3fs", "pyarrow._azurefs", "pyarrow._gcsfs"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # The usual soft limit is 1,024 open files.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has no hard limit, and won't take that as a soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
