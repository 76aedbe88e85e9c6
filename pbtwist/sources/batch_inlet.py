"""The way into the journal for a source whose messages come in batches, with senders, times and ids of their own."""

from collections.abc import Callable, Sequence

from twisted.internet.defer import Deferred

from pbtwist.core.batches import Additions
from pbtwist.journal.journal import Journal
from pbtwist.sources.senders import Senders


class BatchInlet:
    def __init__(self, journal: Journal, senders: Senders) -> None:
        self._journal, self._senders = journal, senders
        self.notes = journal.notes
        self.flow_watchers = journal.flow_watchers

    def has_room(self, sinks: Sequence[str]) -> bool:
        """Such a source loses nothing by waiting, so it waits for each of its sinks."""
        return not any(self._journal.flow.must_pause({sink}) for sink in sinks)

    def delivery(self, sinks: Sequence[str]) -> Callable[[], bool]:
        """Return a function that says whether these sinks have confirmed all that has been synced for them by now."""
        journal, before = self._journal, {sink: self._journal.accepted(sink) for sink in sinks}
        return lambda: all(journal.backlog(sink).messages <= journal.accepted(sink) - n for sink, n in before.items())

    def add(self, additions: Additions) -> Deferred[int]:
        """The result fires when they are synced, all in one transaction."""
        synced = self._journal.add(additions)
        self._senders.saw_broken(len(additions.rejects))
        for batch, _ in additions.batches:
            self._senders.saw(batch)
        return synced
