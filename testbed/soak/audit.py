"""What must hold at the end of a run.

All that a Sender was given must be in the store, once.

Any other sender never learns what was accepted, so the audit works it out. A message was accepted if it was ever seen
in the journal, in rejects or in the store. So was all that came before it on its connection, and so was each earlier
stream that the same listener of the same process had read to its end.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from testbed.soak.rows import Rows
from testbed.soak.snapshot import Reject
from testbed.soak.streams import VES, Id, Stream
from testbed.soak.traffic import Traffic, identify


@dataclass
class Record:
    """What the run saw along the way. A life is the time from one start of the collector to its end."""

    streams: list[Stream] = field(default_factory=list)
    seen: set[Id] = field(default_factory=set)  # found in the journal or in rejects, at the end of a life
    accepted: dict[int, float] = field(default_factory=dict)  # each life accepted at least so many fresh messages
    synced: set[int] = field(default_factory=set)  # the lives that had the chance to sync all that they read
    reasons: set[str] = field(default_factory=set)  # of all the rejects that were seen
    backlogs: list[int] = field(default_factory=list)  # how many messages each stop left for the store
    outstanding: dict[int, int] = field(default_factory=dict)  # what the Sender still held when each life began
    faults: Counter[str] = field(default_factory=Counter)
    complaints: list[str] = field(default_factory=list)


def whole_messages(rejects: Sequence[Reject]) -> list[tuple[Id, Reject]]:
    """Leave out the frames that were cut off, which were never accepted."""
    return [(id, each) for each in rejects if each.reason != "truncated" and (id := identify(each.data))]


def given_to_sender(record: Record) -> set[Id]:
    queued = [each for each in record.streams if each.kind.listener == "acknowledged"]
    return {(each.number, number) for each in queued for number in range(each.sent)}


def audit(record: Record, traffic: Traffic, rows: Rows, rejects: Sequence[Reject]) -> Iterator[str]:
    """Yield each way in which the promise is broken. The journal must be empty."""
    streams = record.streams
    refused = whole_messages(rejects)
    times_refused = Counter(id for id, _ in refused)
    present = rows.copies.keys() | times_refused.keys()
    finished, accepted = _accepted(record, present | record.seen)

    def reject_is_wrong(id: Id, reject: Reject) -> bool:
        stream, number = streams[id[0]], id[1]
        sent = "127.0.0.1", traffic.message(stream, number)
        return reject.reason not in stream.reasons(number) or (reject.sender, reject.data) != sent

    def is_torn(id: Id) -> bool:
        parts = rows.copies[id] * streams[id[0]].kind.parts
        return (rows.parts[id], rows.places[id]) != (parts, parts // 2 * (1 + 2))

    doubled = {id for id, count in rows.copies.items() if count > 1}
    cut = Counter(identify(each.data) for each in rejects if each.reason == "truncated")
    findings: dict[str, Collection[Id]] = {
        "accepted messages were lost": accepted - present,
        "messages that a Sender was given are not in the store": given_to_sender(record) - rows.copies.keys(),
        "messages were doubled in the store": doubled,
        "messages were doubled in rejects": [id for id, count in times_refused.items() if count > 1],
        "messages are both in the store and in rejects": rows.copies.keys() & times_refused.keys(),
        "messages have too few or too many child rows": list(filter(is_torn, rows.copies.keys() | rows.parts.keys())),
        "messages were misread": {id: why for id, why in rows.misread.items() if id not in doubled},
        "stored messages were malformed, or never sent": [
            id for id in rows.copies if streams[id[0]].is_bad(id[1]) or id[1] >= streams[id[0]].sent
        ],
        "rejects have the wrong reason, sender or bytes": {
            id: f"{each.reason}, from {each.sender}" for id, each in refused if reject_is_wrong(id, each)
        },
        "cut frames are not in rejects exactly once": [
            (each.number, each.sent) for each in finished if each.cut and cut[each.number, each.sent] != 1
        ],
    }
    for what, ids in findings.items():
        yield from _complain(record, what, ids)
    if strange := [each for each in rejects if each.reason != "truncated" and not identify(each.data)]:
        yield f"{len(strange)} rejects are not messages that were sent, such as {str(strange[0])[:200]}"
    left = Counter(streams[stream].life for stream, _ in present)
    for life, count in record.accepted.items():
        if left[life] < count:
            yield f"start {life} counted at least {count:.0f} messages as accepted, and {left[life]} are left"


def audit_last_rejects(record: Record, rejects: Sequence[Reject]) -> Iterator[str]:
    """After a retry with all the schemas, only what is malformed may be left."""
    left = {id: each.reason for id, each in whole_messages(rejects) if each.reason != "malformed"}
    return _complain(record, "messages are still refused", left)


def audit_kafka(record: Record, rows: Rows, rejects: Sequence[Reject], published: Collection[Id]) -> Iterator[str]:
    """An event is published whether or not its payload can be decoded."""
    present = {*rows.copies, *dict(whole_messages(rejects))}
    events = {id for id in present | record.seen if record.streams[id[0]].kind is VES}
    yield from _complain(record, "accepted events never reached Kafka", events.difference(published))
    yield from _complain(record, "events are only in Kafka", set(published) - present)


def _accepted(record: Record, found: set[Id]) -> tuple[list[Stream], set[Id]]:
    """Return the streams that were accepted to their end, and all the messages that are known to be accepted."""
    reached: defaultdict[int, int] = defaultdict(int)
    for stream, number in found:
        reached[stream] = max(reached[stream], number + 1)
    last_episode: dict[tuple[int, str], int] = {}
    for stream in record.streams:
        if reached[stream.number]:
            last_episode[stream.life, stream.kind.listener] = stream.episode
    finished, accepted = [], set(found)
    for stream in record.streams:
        followed = last_episode.get((stream.life, stream.kind.listener), -1) > stream.episode
        count = 0 if stream.kind.listener == "udp" else reached[stream.number]
        if stream.read and (followed or stream.life in record.synced):
            finished.append(stream)
            count = stream.sent
        accepted.update((stream.number, number) for number in range(count))
    return finished, accepted


def _complain(record: Record, what: str, ids: Collection[Id]) -> Iterator[str]:
    """Say how many messages of each kind are affected, and show one. A mapping gives a detail for each."""
    if ids:
        kinds = Counter(record.streams[stream].kind.name for stream, _ in ids)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        first = min(ids)
        example = f"message {first[1]} of stream {first[0]}, in episode {record.streams[first[0]].episode}"
        yield f"{len(ids)} {what} ({counts}), such as {example}" + (
            f": {ids[first]}" if isinstance(ids, Mapping) else ""
        )
