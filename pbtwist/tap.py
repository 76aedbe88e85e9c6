"""The wiring of `twistd pbcollector`.

    sources ── inlets ── journal ── runners ─┬─ rows ── store ── series ── query API
                                             ├─ Kafka, for each VES route and each published topic
                                             └─ the VES router

Importing this starts nothing and changes nothing. An optional part is imported only where it is used: that keeps a
small collector small, and klein and Cassandra's driver would install a reactor.
"""

import gc
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, cast

from twisted.internet.threads import deferToThread

from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable
from pbtwist.decoding.dialects.cisco import Cisco
from pbtwist.decoding.dialects.dialect import Dialect
from pbtwist.decoding.dialects.gnmi import Gnmi
from pbtwist.decoding.dialects.huawei import Huawei
from pbtwist.decoding.dialects.protobuf import Bare, Enveloped
from pbtwist.decoding.dialects.ves_topics import VesOfAnyDomain
from pbtwist.journal.journal import Journal
from pbtwist.ops import manhole, rejects, watching
from pbtwist.ops.backup import Backups
from pbtwist.ops.control import ControlSocket
from pbtwist.ops.expiry import RejectExpiry, UnusedRetentions
from pbtwist.ops.manhole import ShellName
from pbtwist.ops.reload import Reloader
from pbtwist.ops.retention import RetentionNotice
from pbtwist.ops.stranded import Stranded
from pbtwist.ops.systemd import SystemdNotifier
from pbtwist.options import Options
from pbtwist.runtime import process, twisted_internals
from pbtwist.runtime.component import Component, Context, Problem, Severity
from pbtwist.runtime.ownership import DataFolder, hand_over
from pbtwist.runtime.tasks import Reactor
from pbtwist.sinks.rows import RowSink
from pbtwist.sinks.runner import Runner
from pbtwist.sources.connections import PartialFrames
from pbtwist.sources.inlet import Inlet
from pbtwist.sources.listeners import Listeners
from pbtwist.sources.senders import Senders
from pbtwist.sources.subscriptions import Subscriptions
from pbtwist.status.overview import Overview
from pbtwist.stores.contract import Store

if TYPE_CHECKING:
    from pbtwist.stores.embedded.store import EmbeddedStore

__all__ = ["Options", "makeService"]

DIALECTS: dict[str, Dialect] = {
    "envelope": Enveloped(),
    "bare": Bare(),
    "ves": VesOfAnyDomain(),
    "cisco": Cisco(),
    "huawei": Huawei(),
    "gnmi": Gnmi(),
}


def makeService(options: Options) -> "Collector":
    if options.parent is not None:  # It was started as twistd's plugin, so no host application shares the process.
        process.tune()
    try:
        collector = Collector(options.load)
        for component in collector.walk():
            component.configure()
        for component in collector.walk():
            component.claim()
    except SetupError as error:
        raise SystemExit(f"pbcollector: {printable(str(error))}") from None
    if (uid := options.twistd_option("uid")) is not None:
        hand_over(collector.context.config.data_dir, uid, options.twistd_option("gid"))
    if options.parent is not None:
        gc.freeze()  # What is loaded by now stays for good, so no collection of garbage need look at it again.
    return collector


class Collector(Component):
    title = "the collector"

    def __init__(self, load: Callable[[], Config]) -> None:
        from twisted.internet import reactor  # Only now has twistd installed the one that --reactor names.

        twisted_internals.steady_timers(reactor)
        super().__init__(Context(cast(Reactor, reactor), config := load()))
        self.journal = Journal(self.context)
        self.senders = Senders(self.context, self.journal)
        self._embedded: EmbeddedStore | None = None
        self.rows = RowSink(self.journal, self._store(), DIALECTS) if config.uses_store else None
        self.reloader = Reloader(self, load)
        for component in self.components():
            component.setServiceParent(self)

    def components(self) -> Iterator[Component]:
        """They start in this order, and stop in reverse."""
        context, config, journal = self.context, self.context.config, self.journal
        inlet, partial_frames = partial(Inlet, journal, self.senders), PartialFrames()
        stranded, subscriptions = Stranded(journal), Subscriptions(context, inlet, partial_frames)
        overview = Overview(self, journal, self.senders, subscriptions, self.rows)

        yield from (
            DataFolder(context),
            backups := Backups(journal, self._embedded),
            journal,
            self.senders,
            stranded,
            overview,
            ControlSocket(context, self._commands(stranded, overview) | {"backup": backups.serve}),
        )
        if config.metrics != "off":
            from pbtwist.ops.health import Health

            yield Health(context, self.problems)
        if config.manhole.ssh != "off":
            from pbtwist.ops.ssh import SshManhole

            yield SshManhole(context, self._shell_names())
        if self.rows:
            from pbtwist.series.compactor import Compactor
            from pbtwist.series.views import SeriesStore

            yield from (RetentionNotice(context), UnusedRetentions(self.rows.store), RejectExpiry(journal))
            yield Runner(journal, self.rows)
            series = SeriesStore(self.rows.store, lambda: context.config.types)
            yield (compactor := Compactor(series, journal, self.rows.is_adopting))
            self.rows.watchers.append(compactor.saw)
            if config.api.listen != "off":
                from pbtwist.web.service import ApiService

                yield ApiService(series, compactor, overview)
        if config.uses_kafka:
            from pbtwist.hv_ves.metrics import HvVesMetrics
            from pbtwist.sinks.kafka.routes import KafkaRoutes
            from pbtwist.sinks.router import UNROUTED, Router
            from pbtwist.sources.batch_inlet import BatchInlet
            from pbtwist.sources.consumers import Consumers
            from pbtwist.sources.ves import BATCH_BYTES, VesSource

            metrics = HvVesMetrics(context, journal.rejected) if config.uses_ves else None
            yield KafkaRoutes(journal, metrics)
            if metrics:
                yield Runner(journal, router := Router(context, metrics))
                if config.ves.port != "off":
                    yield (events := inlet(UNROUTED, [UNROUTED], router.route_at_once, BATCH_BYTES))
                    yield VesSource(events, partial_frames, config.ves.port, metrics)
            yield Consumers(context, BatchInlet(journal, self.senders), DIALECTS)
        yield Listeners(context, inlet, partial_frames)
        yield subscriptions
        yield self.reloader
        yield SystemdNotifier(context)

    def status(self) -> Iterator[Problem]:
        if not self.running:
            yield Problem("stopping", Severity.NOT_READY)

    def _store(self) -> Store:
        if self.context.config.cassandra.hosts:
            from pbtwist.stores.cassandra.store import CassandraStore

            return CassandraStore(self.context)
        from pbtwist.stores.embedded.store import EmbeddedStore

        self._embedded = EmbeddedStore(self.context)
        return self._embedded

    def _commands(self, stranded: Stranded, overview: Overview) -> dict[str, Callable[..., Awaitable[None]]]:
        return {
            "shell": partial(manhole.shell, self._shell_names()),
            "tail": partial(watching.tail, self.rows),
            "top": partial(watching.top, overview),
            "rejects": partial(rejects.show, self.journal),
            "reject_summary": partial(rejects.summary, overview),
            "dump": partial(rejects.dump, self.journal),
            "retry": partial(rejects.retry, self.journal),
            "discard": stranded.discard,
        }

    def _shell_names(self) -> dict[str, ShellName]:
        rows = self.rows
        return {
            "services": ShellName(self, "the collector; list(services), services.reloader.config"),
            "journal": ShellName(self.journal, "journal.backlogs, journal.size, journal.rejects({})"),
            "schemas": ShellName(rows and rows.schemas, "schemas.library, schemas.memory.last(address, type)"),
            "store": ShellName(rows and rows.store, "deferToThread(store.tables)"),
            "senders": ShellName(self.senders, "senders.by_address"),
            "reactor": ShellName(self.reactor, "Twisted's"),
            "deferToThread": ShellName(deferToThread, "for calls that block; a Deferred is shown when it has fired"),
        }
