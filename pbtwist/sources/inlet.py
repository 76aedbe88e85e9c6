"""The way from a source into the journal. An Inlet is all that a source may touch."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from ipaddress import ip_address, ip_network

import numpy as np
import pyarrow as pa
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall

from pbtwist.core.batches import FRAMES, NO_NOTES, STORE, Additions, Batch, Notes, Places, Reject, Routing
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Component
from pbtwist.sources.senders import Senders
from pbtwist.wire.framing import Fault

BATCH_DELAY = 0.05
"""This is half of the 100 ms within which a frame is synced."""
BATCH_BYTES = 4 << 20
BATCH_FRAMES = 16_384

MAX_PAUSED = 12_288
"""A paused connection is never seen to close, so those of a dead topic would in time crowd out all others."""

Route = Callable[[Batch], Routing | None]
"""It decides where each message of a batch goes. With None, all go to the inlet's own sinks."""


def plain_address(host: str) -> str:
    """A dual-stack socket shows an IPv4 sender as an IPv6 one."""
    return host.removeprefix("::ffff:") if "." in host else host


def allow_list(networks: Iterable[str] | None) -> Callable[[str], bool] | None:
    if networks is None:
        return None
    allowed = [ip_network(network, strict=False) for network in networks]

    @lru_cache(maxsize=1 << 16)
    def allows(host: str) -> bool:
        address = ip_address(plain_address(host))
        return any(address in network for network in allowed)

    return allows


class Feed:
    """Something that gives frames to an inlet, and can be paused: a connection, a stream or a UDP port."""

    paused = False
    sinks: frozenset[str] = frozenset()  # It has sent messages for these.

    def pause_changed(self) -> None:
        """This is called when `paused` has changed."""


class Inlet(Component):
    """Frames of one kind go in, and reach the journal in batches. It must stop after the sources that use it."""

    title = "an inlet"

    def __init__(
        self,
        journal: Journal,
        senders: Senders,
        kind: str,
        sinks: Sequence[str] = (STORE,),
        route: Route | None = None,
        batch_bytes: int = BATCH_BYTES,
    ) -> None:
        super().__init__(journal.context)
        self.kind = kind
        self.note_watchers: list[Callable[[Notes], None]] = []
        """Each is called with notes that have just been synced, together with the frames that came with them."""
        self._journal, self._senders = journal, senders
        self._sinks, self._route, self._batch_bytes = sinks, route, batch_bytes
        self._feeds: set[Feed] = set()
        self._paused = 0
        self._frames: list[bytes] = []
        self._reads: list[tuple[str, float, int, Feed, bytes]] = []  # Each call of `add` leaves one.
        self._notes: dict[tuple[str, str], bytes | None] = {}
        self._size = 0
        self._timer: IDelayedCall | None = None
        journal.flow_watchers.append(lambda: self._regulate(list(self._feeds)))

    @property
    def is_full(self) -> bool:
        """A feed for all of its sinks would be paused."""
        return self._journal.flow.must_pause(frozenset(self._sinks))

    def attach(self, feed: Feed) -> None:
        """From now on the feed is paused whenever the journal has no room for it, which may be at once."""
        self._feeds.add(feed)
        feed.sinks = frozenset(() if self._route else self._sinks)
        self._regulate([feed])

    def detach(self, feed: Feed) -> None:
        self._feeds.remove(feed)
        self._paused -= feed.paused

    def add(
        self, feed: Feed, frames: list[bytes], size: int, host: str, metadata: bytes = b"", notes: Notes = NO_NOTES
    ) -> None:
        """Take frames, of about `size` bytes in all, that have just come from the address `host`.

        `metadata` stays with each of them, for their dialect to read. `notes`, such as an offset or a sequence number,
        are committed with them: after a crash, the journal has both or neither.
        """
        self._frames += frames
        self._reads.append((host, self.context.now(), len(frames), feed, metadata))
        self._size += size
        if notes:
            self._notes.update(notes)
        if self._timer is None:
            self._timer = self.reactor.callLater(BATCH_DELAY, self.flush)
        if self._size >= self._batch_bytes or len(self._frames) >= BATCH_FRAMES:
            self.flush()

    def refuse(self, faults: Sequence[Fault], host: str, notes: Notes = NO_NOTES) -> None:
        """Count and keep what never became a whole frame. It is committed ahead of the batch that is being filled."""
        sender, now = plain_address(host), int(self.context.now() * 1e6)
        self._senders.saw_broken(len(faults))
        rejects = [Reject(each.reason, each.detail, sender, now, self.kind, each.data) for each in faults]
        self._submit(Additions(rejects=rejects, notes=notes))

    def commit(self, notes: Notes) -> None:
        """Commit notes that belong to no frame, ahead of the batch that is being filled."""
        self._submit(Additions(notes=notes))

    def notes(self, topic: str) -> Deferred[dict[str, bytes]]:
        """Give the notes that have been committed under a topic, in this run or an earlier one."""
        return self._journal.notes(topic)

    def flush(self) -> Deferred[int]:
        """End the batch. The result fires when all that has been added is synced, and so accepted."""
        if self._timer and self._timer.active():
            self._timer.cancel()
        self._timer = self.reactor.callLater(1, self.flush)  # If the batch can't be made now, it is not lost.
        batch, additions = self._batch() if self._frames else (None, Additions(notes=self._notes))
        self._timer.cancel()
        self._frames, self._reads, self._notes, self._size, self._timer = [], [], {}, 0, None
        synced = self._submit(additions)
        if batch:
            self._senders.saw(batch)
        return synced

    async def close(self) -> None:
        self.flush()

    def _submit(self, additions: Additions) -> Deferred[int]:
        def tell(result: int) -> int:
            for watcher in self.note_watchers:
                watcher(additions.notes)
            return result

        return self._journal.add(additions).addCallback(tell)

    def _batch(self) -> tuple[Batch, Additions]:
        frames = self._frames
        hosts, times, counts, feeds, metadata = zip(*self._reads, strict=True)
        read = np.repeat(np.arange(len(counts)), counts)
        distinct = pa.array(hosts, pa.string()).dictionary_encode()
        senders = pa.DictionaryArray.from_arrays(
            distinct.indices.to_numpy()[read],
            pa.array(map(plain_address, distinct.dictionary.to_pylist()), pa.string()),
        )
        offsets = np.zeros(len(frames) + 1, np.int32)  # pa.array would copy the bytes again each time that it grew.
        np.cumsum(np.fromiter(map(len, frames), np.int32, len(frames)), out=offsets[1:])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(frames))]
        data = pa.Array.from_buffers(pa.binary(), len(frames), buffers)
        made = pa.record_batch([data, senders, pa.array((np.array(times) * 1e6).astype(np.int64)[read])], FRAMES)
        if any(metadata):
            made = made.append_column("metadata", pa.array(metadata, pa.binary()).take(read))
        batch = Batch(self.kind, made)
        if routing := self._route and self._route(batch):
            return batch, self._routed(batch, routing, feeds, read)
        if len(self._sinks) > 1:  # One of them may be away for good, while its feeds go on for the sake of another.
            return batch, self._routed(batch, Routing([(self.kind, self._sinks, np.arange(len(batch)))]), feeds, read)
        return batch, Additions([(batch, self._sinks)], (), self._notes)

    def _routed(self, batch: Batch, routing: Routing, feeds: Sequence[Feed], read_of: Places) -> Additions:
        """`feeds` has the feed of each call of `add`, and `read_of` says which call brought each frame."""
        fed = [{feeds[read] for read in np.unique(read_of[places]).tolist()} for _, _, places in routing.parts]
        for (_, sinks, _), own in zip(routing.parts, fed, strict=True):
            for feed in [feed for feed in own if not feed.sinks.issuperset(sinks)]:
                feed.sinks |= set(sinks)
        if self._journal.flow.full:
            self._regulate(self._feeds.intersection(feeds))
        batches, rejects = [], list(routing.rejects)
        for (kind, sinks, places), own in zip(routing.parts, fed, strict=True):
            part, wanted = batch.select(places, kind), list(sinks)
            for sink in sinks:
                if (refusal := self._journal.flow.overflow(sink)) and not all(feed.paused for feed in own):
                    rejects += part.rejects(dict.fromkeys(range(len(part)), refusal), sink)
                    wanted.remove(sink)
            batches += [(part, wanted)] * bool(wanted)
        return Additions(batches, rejects, self._notes)

    def _regulate(self, feeds: Iterable[Feed]) -> None:
        for feed in feeds:
            crowded = bool(self._route) and not feed.paused and self._paused >= MAX_PAUSED
            if feed.paused != self._journal.flow.must_pause(feed.sinks, crowded):
                feed.paused = not feed.paused
                self._paused += 1 if feed.paused else -1
                feed.pause_changed()
