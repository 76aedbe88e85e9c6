"""The sink that makes rows: it decodes a round, and writes it to the store.

The store and the journal can't commit together. So before each write, the journal is given a record of what was
decided: which messages were refused, and under which settings the others were read. A replay follows that record,
whatever the schemas, settings and budgets have become, and so makes the very rows that the store may have already.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import msgspec

from pbtwist.config.settings import Config
from pbtwist.core.batches import STORE, Additions, Batch, Notes, Reject, rejects_of
from pbtwist.core.errors import Refusal
from pbtwist.core.rows import Rows
from pbtwist.core.text import printable
from pbtwist.decoding import memory
from pbtwist.decoding.dialects.dialect import Dialect, Schemas, require_format
from pbtwist.decoding.groups import Budget
from pbtwist.decoding.library import Library
from pbtwist.decoding.messages import Decoded, decode
from pbtwist.decoding.quota import Quota
from pbtwist.decoding.sequences import Gaps
from pbtwist.decoding.unknown import UnknownFields
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Apply
from pbtwist.sinks.sink import Round, Sink
from pbtwist.stores.contract import Store, WriteSummary

ROUND_BYTES = 16 << 20
TABLE_BYTES = 128 << 10
"""Each table has a fixed cost in a round, so each that the last round wrote to makes the next this much larger."""
_LARGEST_ROUND = 32 << 20
"""A round with many tables takes about five times its size in memory, as frames, as rows, and in the store.

One of twice this size would be 30% quicker with 400 tables, and take 170 MB more.
"""

_LIBRARY = ("library", "saved")
"""This note holds the library with which the last round was begun."""


class _Record(msgspec.Struct):
    """What the first pass over a round decided."""

    refused: list[tuple[str, str, str, list[int]]]  # Each is the three parts of a Refusal, and then positions.
    unopened: set[int]
    notes: dict[tuple[str, str], bytes | None]
    write: WriteSummary

    @classmethod
    def of(cls, decoded: Decoded, notes: Notes, batches: Sequence[Batch]) -> Self:
        positions = defaultdict(list)
        for position, refusal in decoded.refusals.items():
            positions[refusal].append(position)
        refused = [(each.reason, each.detail, each.awaits, own) for each, own in positions.items()]
        return cls(refused, set(decoded.unopened), dict(notes), WriteSummary.of(decoded.rows, batches))

    @property
    def refusals(self) -> dict[int, Refusal]:
        return {position: Refusal(*each[:3]) for each in self.refused for position in each[3]}


class RowSink(Sink):
    title = "the store"
    sink_name = STORE
    round_bytes = ROUND_BYTES
    round_period = 0.6

    def __init__(self, journal: Journal, store: Store, dialects: Mapping[str, Dialect]) -> None:
        super().__init__(journal.context, store)
        self.store = store
        self.watchers: list[Callable[[Sequence[Rows]], None]] = []
        """Each is called with rows that the store has confirmed."""
        self._journal = journal
        self._thread = self.context.worker(self.reactor, "catalogue")
        compiler = memory.Compiler(self.reactor.seconds)
        self.schemas = Schemas(dialects, Library.load(Config()), memory.Memory({}, {}), compiler, self.throttled)
        self._quota, self._quota_read = Quota(self.reactor.seconds), -math.inf
        self._opened = self._past_format_1 = False
        metrics = self.context.metrics
        self._unknown = UnknownFields(metrics, self.context.losses, self.throttled)
        self._gaps = Gaps(metrics, self.context.losses, self.throttled)
        self._told: set[str] = set()
        self._rows = metrics.counter("pbtwist_rows_written", "Rows that the store has confirmed")
        self._seconds = metrics.counter("pbtwist_stage_seconds", "Time spent making and writing rows", "stage")
        metrics.reading("pbtwist_store_up", "Whether the last call worked", lambda: self._opened and not self.trouble)

    def prepare(self, config: Config) -> Apply:
        for listen in config.sockets:
            require_format(listen.format, self.schemas.dialects)
        return partial(self._use, Library.load(config))

    def _use(self, library: Library) -> None:
        self.schemas.library = library
        if self.running:
            self._tell_notes()

    def start(self) -> None:
        super().start()
        self._tell_notes()

    def _tell_notes(self) -> None:
        """Log each file that is left out, unless the last library left it out too."""
        notes = self.schemas.library.notes
        for note in filter(lambda note: note not in self._told, notes):
            self.log.warn("{note}", note=printable(note))
        self._told = set(notes)

    def check(self) -> str:
        """Each line after the first is about one file or setting that stops nothing."""
        config, notes = self.context.config, self.schemas.library.notes
        if not config.schemas and not any(each.schemas for each in (*config.sockets, *config.consume)):
            return "its schemas come from senders"
        verdict = (
            "its schemas hold the types that are named, but:"
            if notes
            else "its schemas compile, and hold the types that are named"
        )
        return "\n".join([verdict, *map(printable, notes)])

    async def open(self) -> None:
        notes = self._journal.notes
        self.schemas.memory = memory.Memory(await notes(memory.SETS), await notes(memory.USES))
        self._begun_with = (await notes(_LIBRARY[0])).get(_LIBRARY[1], b"")
        self._last_unrecorded = int((await notes("format 1"))["last begun"])
        await self.store.open()
        self._opened = True

    def is_adopting(self) -> bool:
        """Say whether messages may still come that 0.1.0 had begun to store."""
        self._past_format_1 |= self._opened and not self._journal.backlog(STORE).messages
        return not self._past_format_1

    async def deliver(self, round: Round) -> Additions:
        if self._quota.stale and not round.record and self.reactor.seconds() > self._quota_read + 10:
            tables = await round.retry(lambda: self._thread(self.store.tables))
            self._quota.reset((table.name, table.columns) for table in tables)
            self._quota_read = self.reactor.seconds()
        schemas, began = replace(self.schemas), self.reactor.seconds()
        first_pass = decode(round.batches, schemas, budget := Budget(self._quota, self._unknown))
        decoded = await round.compute(self._replay(round.batches, round.record) if round.record else first_pass)
        self._past_format_1 = round.batches[0].number > self._last_unrecorded
        if not self._past_format_1:
            decoded = decoded.without(await round.retry(partial(self.store.adopt, round.batches, decoded.rows)))
        additions = Additions(
            (), await round.compute(_rejects(round.batches, decoded.refusals)), schemas.memory.take_changes()
        )
        self._seconds.inc("decode", by=self.reactor.seconds() - began)
        if decoded.rows and not round.record:
            record = msgspec.msgpack.encode(_Record.of(decoded, additions.notes, round.batches))
            library = schemas.library.saved
            await round.begin(record, {} if library == self._begun_with else {_LIBRARY: library})
            self._begun_with = library
        if decoded.rows:
            await round.retry(lambda: self._write(round, decoded.rows))
        self._gaps.count(budget.numbered)
        return additions

    async def pass_over(self, round: Round) -> Notes:
        """Its sender's next messages may rely on the schema that it carries."""
        refused = {round.batches[0].start: Refusal("", "")}
        await round.compute(decode(round.batches, replace(self.schemas), Budget(None, self._unknown), refused))
        return self.schemas.memory.take_changes()

    async def retract(self, round: Round) -> Additions | None:
        record = msgspec.msgpack.decode(round.record or b"", type=_Record)
        if not await self.store.retract(record.write):
            return None
        return Additions((), rejects_of(round.batches, record.refusals, STORE), record.notes)

    def _replay(self, batches: Sequence[Batch], saved: bytes) -> Generator[None, None, Decoded]:
        record, library = msgspec.msgpack.decode(saved, type=_Record), self.schemas.library
        library = library if library.saved == self._begun_with else Library(self._begun_with)
        schemas, refusals = replace(self.schemas, library=library, budgeted=False), record.refusals
        batches = [batch.blanked(record.unopened) for batch in batches]
        decoded = yield from decode(batches, schemas, Budget(None, self._unknown, math.inf), refusals)
        if len(decoded.refusals) > len(refusals):
            raise RuntimeError("a replay has refused a message that the first pass took")
        self._quota.stale = True
        return decoded

    async def _write(self, round: Round, rows: Sequence[Rows]) -> None:
        began = self.reactor.seconds()
        with round.guard("store"):
            await self.store.write(rows)
        self._seconds.inc("write", by=self.reactor.seconds() - began)
        self._rows.inc(by=sum(part.size for part in rows))
        self.round_bytes = min(_LARGEST_ROUND, ROUND_BYTES + TABLE_BYTES * len({part.table for part in rows}))
        for watcher in self.watchers:
            with self.log.failuresHandled("Showing rows to `tail` or `top` failed"):
                watcher(rows)


def _rejects(batches: Sequence[Batch], refusals: Mapping[int, Refusal]) -> Generator[None, None, list[Reject]]:
    rejects = []
    for batch in batches if refusals else ():
        rejects += batch.rejects(refusals, STORE)
        yield
    return rejects
