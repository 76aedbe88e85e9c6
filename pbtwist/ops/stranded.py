"""Data that the folder holds, and that the present settings give no way out."""

import shlex
from collections.abc import Iterator

from pbtwist.config.outputs import TOPIC
from pbtwist.config.routes import KAFKA
from pbtwist.core.batches import STORE, Additions
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable
from pbtwist.journal.journal import Journal
from pbtwist.ops.control import Client
from pbtwist.runtime.component import Component, Problem
from pbtwist.runtime.datadir import EMBEDDED_STORE

_LAST_STORE = "last store"


class Stranded(Component):
    title = "the watch for stranded data"

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.context)
        self._journal = journal
        self._diverted: list[Problem] = []

    def start(self) -> None:
        self.run(self._announce(self._journal.pending().get(STORE, 0)))

    async def _announce(self, backlog: int) -> None:
        if STORE in self._journal.flow.sinks:
            cassandra = self.context.config.cassandra
            now = f"Cassandra's keyspace {cassandra.keyspace}" if cassandra.hosts else "the embedded store"
            before = (await self._journal.notes(_LAST_STORE)).get(_LAST_STORE, now.encode()).decode()
            if backlog and before != now:
                self._diverted = [Problem(f"{backlog:,} messages that were waiting for {before} go to {now} instead.")]
            self._journal.add(Additions(notes={(_LAST_STORE, _LAST_STORE): now.encode()}))
        for problem in self.status():
            self.log.warn("{text}", text=printable(problem.text))

    def status(self) -> Iterator[Problem]:
        yield from self._diverted
        for sink, count in self._backlogs().items():
            way_out = "start with a listener, or with `rows` on in [ves]" if sink == STORE else "start with a VES port"
            if sink.startswith(KAFKA):
                way_out = f"give the VES route {sink.removeprefix(KAFKA)} a topic and Kafka brokers again"
                way_out += ", and a VES port" * (self.context.config.uses_kafka and not self.context.config.uses_ves)
            elif sink.startswith(TOPIC):
                way_out = f'start with Kafka brokers, and with `publish = "{sink.removeprefix(TOPIC)}"` again'
            yield Problem(
                f"{count:,} messages for {sink} are stranded in the journal. To deliver them, {way_out}; "
                f"to delete them, run: pbtwist discard {shlex.quote(sink)}"
            )
        config = self.context.config
        store = config.data_dir / EMBEDDED_STORE
        if (config.cassandra.hosts or STORE not in self._journal.flow.sinks) and store.exists():
            way_out = "To use them, start with a listener and without Cassandra"
            if config.cassandra.hosts:
                way_out = "To copy them to Cassandra, run `pbtwist move` with this collector's flags"
            yield Problem(
                f"The rows of the embedded store are stranded, and no query sees them. {way_out}; "
                f"to delete them, remove {store}* and {store.with_suffix('')}/"
            )

    async def discard(self, client: Client, sink: str) -> None:
        if sink not in self._backlogs():
            raise SetupError(
                f"no messages for {sink!r} are stranded; stranded sinks: {', '.join(self._backlogs()) or 'none'}"
            )
        client.send({"stranded": self._backlogs()[sink]})
        await client.receive()  # The operator has agreed.
        count = await self._journal.discard(sink)
        self.log.info("Discarded {count} messages for {sink}, as asked", count=count, sink=printable(sink))
        client.send({"discarded": count})

    def _backlogs(self) -> dict[str, int]:
        return {sink: n for sink, n in self._journal.pending().items() if n and sink not in self._journal.flow.sinks}
