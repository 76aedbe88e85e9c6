"""Data that the folder holds, and that the present settings give no way out."""

import shlex
from collections.abc import Iterator

from pbtwist.config.routes import KAFKA
from pbtwist.core.batches import STORE
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable
from pbtwist.journal.journal import Journal
from pbtwist.ops.control import Client
from pbtwist.runtime.component import Component, Problem
from pbtwist.runtime.datadir import EMBEDDED_STORE


class Stranded(Component):
    title = "the watch for stranded data"

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.context)
        self._journal = journal

    def start(self) -> None:
        for problem in self.status():
            self.log.warn("{text}", text=printable(problem.text))

    def status(self) -> Iterator[Problem]:
        for sink, count in self._backlogs().items():
            way_out = "start with a listener, or with `rows` on in [ves]" if sink == STORE else "start with a VES port"
            if sink.startswith(KAFKA):
                way_out = f"give the VES route {sink.removeprefix(KAFKA)} a topic and Kafka brokers again"
            yield Problem(
                f"{count:,} messages for {sink} are stranded in the journal. To deliver them, {way_out}; "
                f"to delete them, run: pbtwist discard {shlex.quote(sink)}"
            )
        config = self.context.config
        store = config.data_dir / EMBEDDED_STORE
        if (config.cassandra.hosts or STORE not in self._journal.flow.sinks) and store.exists():
            yield Problem(
                f"The rows of the embedded store are stranded, and no query sees them. To use them, start with a "
                f"listener and without Cassandra; to delete them, remove {store}* and {store.with_suffix('')}/"
            )

    async def discard(self, client: Client, sink: str) -> None:
        if sink not in self._backlogs():
            others = f"; those of {', '.join(self._backlogs())} are" * bool(self._backlogs())
            raise SetupError(f"no messages for {sink!r} are stranded{others}")
        count = await self._journal.discard(sink)
        self.log.info("Discarded {count} messages for {sink}, as asked", count=count, sink=printable(sink))
        client.send({"discarded": count})

    def _backlogs(self) -> dict[str, int]:
        return {sink: n for sink, n in self._journal.pending().items() if n and sink not in self._journal.flow.sinks}
