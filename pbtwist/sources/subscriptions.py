"""gNMI dial-in: a connection to each target of each `[[subscribe]]`, which is made again whenever it ends."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from pbtwist.config.settings import Config
from pbtwist.config.subscribe import Subscribe
from pbtwist.core.text import counted
from pbtwist.runtime.component import Apply, Context, Finding, Problem
from pbtwist.runtime.dialling import Dialler, TlsClient
from pbtwist.runtime.tasks import back_off
from pbtwist.sources.connections import ConnectedSource, Connection, PartialFrames
from pbtwist.sources.dialin import PATIENCE, Dial, SubscriptionRequest, Watchdog
from pbtwist.sources.grpc import GrpcConnection
from pbtwist.sources.inlet import Inlet, plain_address
from pbtwist.wire.grpc import Ending, GrpcClient

LONGEST_WAIT = 30
"""The wait before another attempt grows to this many seconds. One that has lasted as long starts it afresh."""

REFUSED_WAIT = 300
"""A refused login is tried again after this many seconds, or at a SIGHUP. More tries could lock the account."""

DIALS_A_SECOND = 100
"""Targets are first dialled at this pace. A thousand handshakes at once would outlast our patience with each."""

STATES = ("failed", "connecting", "subscribed", "paused", "streaming")

_REFUSALS = ("unauthenticated", "permission_denied")  # Devices answer a wrong password with either.
_CHECK_SECONDS = 3
_CHECK_THREADS = 64


class _DialledConnection(GrpcConnection):
    end: GrpcClient

    def __init__(self, source: ConnectedSource, target: "Target") -> None:
        super().__init__(source, target.inlet, "", target.dial.make_client())
        self.target = target
        self.closed = Deferred[BaseException | None]()
        self._watchdog = Watchdog(self.end, target.dial.request.settings.interval)

    def connectionMade(self) -> None:
        self._next_look = self.source.reactor.callLater(PATIENCE, self._look)
        super().connectionMade()
        self.host = self._tcp.getPeer().host
        self.target.address = plain_address(self.host)

    def dataReceived(self, data: bytes) -> None:
        self._watchdog.silent = 0
        super().dataReceived(data)

    def worked(self, has_delivered: bool) -> None:
        if self.end.ending:
            self._tcp.abortConnection()
        elif has_delivered:
            self.target.saw_data()

    def finish(self, reason: Failure) -> None:
        self._next_look.cancel()
        self.closed.callback(reason.value)

    def _look(self) -> None:
        self._next_look = self.source.reactor.callLater(PATIENCE, self._look)
        self._watchdog.look(self.paused)
        self._work()


class Target:
    """One subscription to one device."""

    def __init__(self, source: "Subscriptions", dial: Dial, inlet: Inlet) -> None:
        self.dial, self.inlet = dial, inlet
        self.address = dial.address[0]
        """Its messages come from this address. Until it has been reached, this may be a name."""
        self.number = 0
        """It belongs to this `[[subscribe]]`, counting from 1."""
        self.failures = 0
        self.last_error: Ending | None = None
        self.failed_at = 0.0
        self._source = source
        self._connection: _DialledConnection | None = None
        self._is_failing = False
        self._task: Deferred[None] | None = None

    @property
    def state(self) -> str:
        connection = self._connection
        if self.inlet.is_full and not self._is_failing:
            return "paused"
        if connection and connection.end.has_values:
            return "streaming"
        if connection and connection.end.http.greeted and not connection.end.ending:
            return "subscribed"
        return "failed" if self._is_failing else "connecting"

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def dial_after(self, seconds: float) -> None:
        """This takes the place of any wait for the next attempt."""
        self.stop_dialling()
        self._task = self._source.run(self._keep_subscribed(seconds))

    def stop_dialling(self) -> None:
        if self._task:
            self._task.cancel()

    def remove(self) -> None:
        connection = self._connection
        self.stop_dialling()
        if connection:
            connection.cut_off("truncated", "the subscription was changed or taken away")

    def saw_data(self) -> None:
        if self._is_failing:
            self._is_failing = False
            self._source.throttled.warn("The gNMI target {target} answers again", self, target=self.dial.target)

    async def _keep_subscribed(self, first_wait: float) -> None:
        source, delays = self._source, back_off(LONGEST_WAIT)
        await source.sleep(first_wait)
        while True:
            while self.inlet.is_full:  # Each new connection would bring a window's worth of messages.
                await source.sleep(0.25)
            began = source.reactor.seconds()
            self.last_error = error = await self._attempt()
            self.failures, self.failed_at, self._is_failing = self.failures + 1, source.context.now(), True
            target = self.dial.target
            source.throttled.warn(
                "The gNMI target {target} failed: {why}", (target, error), target=target, why=error.detail
            )
            if source.reactor.seconds() - began > LONGEST_WAIT:
                delays = back_off(LONGEST_WAIT)
            await source.sleep(REFUSED_WAIT if error.reason in _REFUSALS else next(delays))

    async def _attempt(self) -> Ending:
        dial, connection = self.dial, _DialledConnection(self._source, self)
        protocol = TlsClient(connection, dial.request.tls, dial.server_name) if dial.request.tls else connection
        try:
            await self._source.dialler.connect(*dial.address, PATIENCE, protocol)
        except OSError as error:
            return dial.explain(None, error)
        self._connection = connection
        try:
            return dial.explain(connection.end, await connection.closed)
        finally:
            self._connection = None


class Subscriptions(ConnectedSource):
    title = "the gNMI subscriptions"

    def __init__(
        self, context: Context, make_inlet: Callable[[str, Sequence[str]], Inlet], partial: PartialFrames
    ) -> None:
        super().__init__(context, partial)
        self.dialler = Dialler(context)
        self._make_inlet = make_inlet
        self._inlets: dict[tuple[str, ...], Inlet] = {}
        self._targets: dict[tuple[str, Subscribe], Target] = {}
        self._declare_metrics()

    def prepare(self, config: Config) -> Apply:
        """A target whose settings are unchanged keeps its connection. A new password or certificate serves its next."""
        wanted: dict[tuple[str, Subscribe], tuple[int, Dial]] = {}
        for number, settings in enumerate(config.subscribe, 1):
            request = SubscriptionRequest(settings)
            wanted |= {(name, request.settings): (number, Dial(name, request)) for name in settings.targets}

        def apply() -> None:
            for key in self._targets.keys() - wanted.keys():
                self._targets.pop(key).remove()
            for key, (number, dial) in wanted.items():
                if key not in self._targets:
                    self._targets[key] = Target(self, dial, self._inlet(dial.request.settings.sinks))
                self._targets[key].number, self._targets[key].dial = number, dial
            if self.running and not self.context.stop_began:
                self.start()

        return apply

    def findings(self) -> Iterator[Finding]:
        targets = self.targets
        with ThreadPoolExecutor(_CHECK_THREADS) as pool:
            outcomes = pool.map(lambda target: target.dial.try_out(_CHECK_SECONDS), targets)
            for target, outcome in zip(targets, outcomes, strict=True):
                title = f"the gNMI target {target.dial.target}"
                if isinstance(outcome, Ending):
                    yield Finding(title, outcome.detail, is_fault=True)
                else:
                    silent = f"it refused nothing, but sent no values within {_CHECK_SECONDS} s; check `paths`"
                    yield Finding(title, "it streams what was asked for" if outcome else silent)

    def start(self) -> None:
        if self._targets:
            self.log.info("Subscribing to {targets} with gNMI", targets=counted(len(self._targets), "target"))
        for place, target in enumerate(each for each in self._targets.values() if not each.is_connected):
            target.dial_after(place / DIALS_A_SECOND)

    def status(self) -> Iterator[Problem]:
        if failed := sum(target.state == "failed" for target in self._targets.values()):
            yield Problem(f"{failed:,} of {counted(len(self._targets), 'gNMI target')} failed")

    @property
    def targets(self) -> list[Target]:
        return list(self._targets.values())

    def lost(self, connection: Connection, reason: Failure) -> None:
        assert isinstance(connection, _DialledConnection)
        connection.finish(reason)

    async def stop(self) -> None:
        for target in self._targets.values():
            target.stop_dialling()
        await super().stop()

    def _inlet(self, sinks: tuple[str, ...]) -> Inlet:
        if sinks not in self._inlets:
            self._inlets[sinks] = self._make_inlet("gnmi", sinks)
            self._inlets[sinks].setServiceParent(self)
        return self._inlets[sinks]

    def _declare_metrics(self) -> None:
        def each() -> Iterator[tuple[tuple[str, str], Target]]:
            return (((target.dial.target, str(target.number)), target) for target in self._targets.values())

        reading, labels = self.context.metrics.reading, ("target", "subscription")
        reading(
            "pbtwist_target_state",
            "1 for the state that a gNMI target is in",
            lambda: {(*key, target.state): 1 for key, target in each()},
            *labels,
            "state",
        )
        reading(
            "pbtwist_target_failures",
            "Attempts and subscriptions that have failed or ended",
            lambda: {key: target.failures for key, target in each()},
            *labels,
            rising=True,
        )
        reading(
            "pbtwist_target_last_error_timestamp_seconds",
            "When a gNMI target last failed, and why",
            lambda: {(*key, target.last_error.reason): target.failed_at for key, target in each() if target.last_error},
            *labels,
            "reason",
        )
