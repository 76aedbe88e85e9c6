"""The one place from which the page, the API and `pbtwist top` learn of senders, backlogs and losses.

Its answers are ready to become JSON, with times in microseconds by the collector's clock. One that is not `private`
leaves out all text about the collector's own set-up, which may name its files, servers and accounts.
"""

import shlex
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from math import inf
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from pbtwist.core.text import counted
from pbtwist.journal.journal import Journal
from pbtwist.journal.rejects import Match, RejectGroup, matches
from pbtwist.runtime.component import Component
from pbtwist.runtime.losses import Loss, LossKind
from pbtwist.sinks.rows import RowSink
from pbtwist.sources.senders import SenderRecord, Senders
from pbtwist.sources.subscriptions import STATES, Subscriptions, Target
from pbtwist.status import wording
from pbtwist.status.written import Written

T = TypeVar("T")
Json = dict[str, Any]

RECENT = 600
"""For this many seconds a loss counts as going on."""

BEHIND = 5
"""A message that has waited this many seconds is a backlog. A sink that keeps up takes about one."""

MOST_SENDERS, MOST_GROUPS = 500, 200

_LOSSES_IN_A_LIST = 3
_REPORT_SECONDS = 60  # The messages of one report come within this time.
_ITEMS_IN_A_TURN = 2000
_OWN_REASONS = ("crash", "store", "backlog", "kafka")  # The detail of these is an error of a sink, not of the sender.
_WITHHELD = "The token for reading doesn't show why; `pbtwist top` and `pbtwist rejects` do."


class SenderState(IntEnum):
    """The worst comes first."""

    LOSING = 0
    SILENT = 1
    WARNING = 2  # It has unknown fields, rejects that are kept, a wrong clock, or a loss that is no longer recent.
    OK = 3


@dataclass(slots=True)
class _Known:
    """All that is known of one address. A sender that is refused has no record."""

    address: str
    record: SenderRecord | None = None
    losses: list[Loss] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    rejects: int = 0
    clock_offset: int | None = None

    def silent_after(self) -> float | None:
        """A subscription to changes may have nothing to say for days, and one whose samples stop fails by itself."""
        is_streaming = any(target.state == "streaming" for target in self.targets)
        return self.record.silent_after if self.record and not is_streaming else None

    def state(self, now: float) -> SenderState:
        since, record = now - RECENT, self.record
        if record and now - record.last_seen < record.silent_after:
            since = min(since, record.last_seen - _REPORT_SECONDS)  # A seldom report's loss counts until the next one.
        is_losing = any(loss.last > since and loss.kind != LossKind.UNKNOWN_FIELDS for loss in self.losses)
        if is_losing or any(target.state == "failed" for target in self.targets):
            return SenderState.LOSING
        if not record or now - record.last_seen > (self.silent_after() or inf):
            return SenderState.SILENT
        return SenderState.WARNING if self.losses or self.rejects or self.clock_offset else SenderState.OK

    def rank(self, now: float) -> tuple[int, float, str]:
        """Of the silent, the latest to stop comes first. Of the others, the one that was heard longest ago."""
        state, minutes = self.state(now), (now - self.record.last_seen) // 60 if self.record else 0
        return state, minutes if state == SenderState.SILENT else -minutes, self.address

    def matches(self, text: str) -> bool:
        return text in self.address.lower() or any(text in target.dial.target.lower() for target in self.targets)


class _Progress(NamedTuple):
    accepted: Counter[str]
    lag: dict[str, int]


class Overview(Component):
    title = "the overview"

    def __init__(
        self,
        collector: Component,
        journal: Journal,
        senders: Senders,
        subscriptions: Subscriptions,
        rows: RowSink | None,
    ) -> None:
        super().__init__(journal.context)
        self.journal, self.senders, self.written = journal, senders, Written()
        self._collector, self._subscriptions = collector, subscriptions
        self._losses = self.context.losses
        self._moments = deque([_Progress(Counter(), {})], BEHIND + 1)
        if rows:
            rows.watchers.append(self.written.saw)

    def start(self) -> None:
        self._started = self.context.now()
        self.every(1, self._tick)

    # These are about the collector as a whole.

    def summary(self, private: bool) -> Json:
        """This needs no thread and no store, so it answers whatever is held up."""
        trouble = self.trouble()
        if trouble and not private:
            trouble = [f"the collector reports {counted(len(trouble), 'problem')}. {_WITHHELD}"]
        return self._times() | {
            "trouble": trouble,
            "backlog": list(self._backlog()),
            "losses": self._describe_losses(self.losses(), private),
        }

    def trouble(self) -> list[str]:
        return [problem.text for problem in self._collector.problems()]

    def losses(self) -> list[Loss]:
        return [loss for totals in self._losses.totals.values() for loss in totals.values()]

    def latest_losses(self, limit: int) -> list[Json]:
        """Describe the losses of single senders that have happened last."""
        return self._describe_losses(list(islice(reversed(self._losses.of_senders.values()), limit)), private=True)

    def lag(self) -> dict[str, int]:
        """Count the records that each consumer has yet to read."""
        families = self.context.metrics.collect("pbtwist_consumer_lag")
        return {sample.labels["topic"]: int(sample.value) for family in families for sample in family.samples}

    def targets(self) -> list[Json]:
        return self._describe_targets(self._subscriptions.targets, private=True)

    # These are about senders.

    async def list_senders(self, private: bool, search: str = "", limit: int = MOST_SENDERS) -> Json:
        known, now = await self._known(), self.context.now()
        search, states, worst = search.strip().lower(), Counter[int](), list[tuple[tuple[int, float, str], _Known]]()
        async for some in self._in_turns(known.values()):
            ranked = [(each.rank(now), each) for each in some if not search or each.matches(search)]
            states.update(rank[0] for rank, _ in ranked)
            worst = sorted(worst + ranked, key=itemgetter(0))[:limit]
        return self._times() | {
            "states": {state.name.lower(): states[state] for state in SenderState},
            "senders": [self._describe(each, private, _LOSSES_IN_A_LIST) for _, each in worst],
        }

    async def sender(self, address: str, private: bool) -> Json | None:
        if not (known := (await self._known(address)).get(address)):
            return None
        groups = await self.reject_groups({"sender": address}, private)
        tables = [share._asdict() | {"table": str(share.table)} for share in self.written.of(address)]
        return self._times() | self._describe(known, private) | {"reject_groups": groups["groups"], "tables": tables}

    # These are about the rejects that are kept.

    async def reject_groups(self, match: Match, private: bool, limit: int = MOST_GROUPS) -> Json:
        groups, messages, count = await self.journal.reject_groups(match, limit), 0, 0
        async for some in self._in_turns((await self.journal.reject_counts()).items()):
            own = [n for (sender, reason), n in some if matches(match, sender, reason)]
            messages, count = messages + sum(own), count + len(own)
        described = [_describe_group(group, private) for group in groups]
        return self._times() | {"messages": messages, "group_count": count, "groups": described}

    async def newest_rejects(self, match: Match, private: bool) -> list[Json]:
        return [
            {
                "id": id,
                "size": size,
                "reason": reject.reason,
                "detail": _reject_detail(reject.reason, reject.detail, private),
                "sender": reject.sender,
                "arrived": reject.arrived,
            }
            for id, size, reject in await self.journal.rejects(match, with_data=False)
        ]

    # The rest is the overview's own.

    def _tick(self) -> None:
        accepted = Counter({sink: self.journal.accepted(sink) for sink in self.journal.flow.sinks})
        self._moments.append(_Progress(accepted, self.lag()))

    def _times(self) -> Json:
        return {"now": _microseconds(self.context.now()), "started": _microseconds(self._started)}

    def _backlog(self) -> Iterator[Json]:
        """A sink is behind if it has more waiting than has come lately. A stranded backlog is trouble instead."""
        for sink in sorted(self.journal.flow.sinks):
            waiting = self.journal.backlog(sink).messages
            if waiting > self.journal.accepted(sink) - self._moments[0].accepted[sink]:
                yield {"sink": sink, "messages": waiting}
        for topic, lag in self.lag().items():
            if lag and all(moment.lag.get(topic) for moment in self._moments):
                yield {"topic": topic, "messages": lag}

    async def _in_turns(self, items: Iterable[T]) -> AsyncIterator[list[T]]:
        """Give a few items in each turn of the reactor, so that looking at a flood of senders loses no datagram."""
        rest = iter(items)
        while some := list(islice(rest, _ITEMS_IN_A_TURN)):
            yield some
            await self.sleep(0)

    async def _known(self, only: str | None = None) -> dict[str, _Known]:
        counts, known = await self.journal.reject_counts(), dict[str, _Known]()

        def of(address: str) -> _Known:
            return known.get(address) or known.setdefault(
                address, _Known(address, self.senders.by_address.get(address))
            )

        async for addresses in self._in_turns(list(self.senders.by_address)):
            for address in addresses:
                if only in (None, address):
                    of(address)
        async for losses in self._in_turns(list(self._losses.of_senders.values())):
            for loss in losses:
                if only in (None, loss.sender):
                    of(loss.sender).losses.append(loss)
        async for groups in self._in_turns(counts.items()):
            for (address, _), count in groups:
                if only in (None, address):
                    of(address).rejects += count
        for target in self._subscriptions.targets:
            if only in (None, target.address):
                of(target.address).targets.append(target)
        for address, offset in self.written.clock_offsets(only).items():
            if address in known:
                known[address].clock_offset = offset
        return known

    def _describe(self, known: _Known, private: bool, most_losses: int | None = None) -> Json:
        record = known.record
        return {
            "address": known.address,
            "state": known.state(self.context.now()).name.lower(),
            "last_seen": record and _microseconds(record.last_seen),
            "silent_after": (seconds := known.silent_after()) and _microseconds(seconds),
            "messages": record.messages if record else 0,
            "messages_per_second": self.senders.rate(known.address),
            "rejects": known.rejects,
            "clock_offset": known.clock_offset,
            "loss_count": len(known.losses),
            "losses": self._describe_losses(known.losses, private, most_losses),
            "targets": self._describe_targets(known.targets, private),
        }

    def _describe_losses(self, losses: Sequence[Loss], private: bool, limit: int | None = None) -> list[Json]:
        """Those that are going on come first, and of those the largest. A count of samples says nothing of size."""
        since = self.context.now() - RECENT
        ranked = sorted(losses, key=lambda loss: (loss.kind == LossKind.UNKNOWN_FIELDS, loss.last < since, -loss.count))
        return [
            {
                "kind": loss.kind.value,
                "reason": loss.reason,
                "count": loss.count,
                "text": wording.sentence(loss),
                "last": _microseconds(loss.last),
                "recent": loss.last >= since,
                "sender": loss.sender or None,
                "detail": _reject_detail(loss.reason, loss.detail, private or loss.kind != LossKind.REJECTED),
                "advice": wording.advice(loss.kind, loss.reason),
            }
            for loss in ranked[:limit]
        ]

    def _describe_targets(self, targets: Sequence[Target], private: bool) -> list[Json]:
        """Those in the worst state come first."""
        now = self.context.now()
        return [
            {
                "target": target.dial.target,
                "subscription": target.number,
                "state": target.state,
                "failures": target.failures,
                "last_error": (error := target.last_error) and (error.detail if private else error.reason),
                "error_seconds_ago": error and now - target.failed_at,
            }
            for target in sorted(targets, key=lambda each: (STATES.index(each.state), -each.failed_at))
        ]


def _describe_group(group: RejectGroup, private: bool) -> Json:
    newest = group.newest
    retry = ["pbtwist", "rejects", "--sender", newest.sender, "--reason", newest.reason, "--retry"]
    return {
        "sender": newest.sender,
        "reason": newest.reason,
        "messages": group.messages,
        "id": group.newest_id,
        "arrived": newest.arrived,
        "detail": _reject_detail(newest.reason, newest.detail, private),
        "advice": wording.advice(LossKind.REJECTED, newest.reason),
        "retry": shlex.join(retry) if newest.sink else None,
    }


def _reject_detail(reason: str, detail: str, private: bool) -> str:
    return detail if private or reason not in _OWN_REASONS else _WITHHELD


def _microseconds(seconds: float) -> int:
    return int(seconds * 1_000_000)
