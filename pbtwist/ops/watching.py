"""`pbtwist tail` and `pbtwist top`, from the collector's side. Each costs a bounded amount, and only while watched."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from twisted.internet.defer import Deferred

from pbtwist.core.errors import SetupError
from pbtwist.core.roles import is_marker
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, Rows
from pbtwist.core.text import spell_out
from pbtwist.decoding.groups import Indexes
from pbtwist.ops.control import Client
from pbtwist.sinks.rows import RowSink
from pbtwist.status import wording
from pbtwist.status.overview import Overview

TAIL_CELLS = 20_000
TAIL_BYTES = 1 << 20
"""A viewer is shown this much of one write to the store, and is told how many rows it missed."""


async def tail(sink: RowSink | None, client: Client, table: str | None, sender: str | None) -> None:
    if sink is None:
        raise SetupError("this collector makes no rows")
    skipped = 0

    def show(written: Sequence[Rows]) -> None:
        nonlocal skipped
        shown: list[tuple[int, dict[str, object]]] = []
        cells, size = (0, 0) if client.behind else (TAIL_CELLS, TAIL_BYTES)
        for rows in written:
            if table and not (fnmatchcase(name := str(rows.table), table) or fnmatchcase(name, f"*.{table}")):
                continue
            which = _from(rows, sender)
            taken = which[: math.ceil(cells / len(rows.columns))] if size > 0 and cells > 0 else which[:0]
            if len(taken):
                sizes = np.cumsum(sum(_sizes(values, taken) for values in rows.columns.values()))
                taken = taken[: np.searchsorted(sizes, size) + 1]
                cells, size = cells - len(taken) * len(rows.columns), size - sizes[len(taken) - 1]
                shown += _plain(rows, taken)
            skipped += len(which) - len(taken)
        if not client.behind and (shown or skipped):
            client.send({"rows": [row for _, row in sorted(shown, key=lambda pair: pair[0])], "skipped": skipped})
            skipped = 0

    sink.watchers.append(show)
    try:
        client.send({"rows": [], "skipped": 0})
        await Deferred()
    finally:
        sink.watchers.remove(show)


def _from(rows: Rows, sender: str | None) -> Indexes:
    if sender is None:
        return np.arange(rows.size)
    sources = rows.columns[SOURCE]
    return np.flatnonzero(sources.indices.to_numpy() == sources.dictionary.index(sender).as_py())


def _sizes(values: pa.Array, which: Indexes) -> Indexes:
    """Estimate how many bytes each value has, without copying any."""
    if pa.types.is_dictionary(values.type):
        return _sizes(values.dictionary, values.indices.take(which).fill_null(0))
    if pa.types.is_list(values.type):
        each = values.values.nbytes // max(1, len(values.values))
        return pc.list_value_length(values).take(which).fill_null(0).to_numpy() * each
    if values.type in (pa.string(), pa.binary()):
        return pc.binary_length(values).take(which).fill_null(0).to_numpy().astype(np.int64)
    return np.full(len(which), 8)


def _plain(rows: Rows, which: Indexes) -> Iterator[tuple[int, dict[str, object]]]:
    """Give each row's id, and its values under names that start below the root type."""
    columns = {
        column: values.take(which).cast(column.type).to_pylist()
        for column, values in rows.columns.items()
        if not is_marker(column)
    }
    high, low = columns.pop(ID_HIGH), columns.pop(ID_LOW)
    del columns[ARRIVED]
    names = [column.name.removeprefix(f"{rows.table.stat_name}.") for column in columns]
    for place, values in enumerate(zip(*columns.values(), strict=True)):
        row = {name: spell_out(value) for name, value in zip(names, values, strict=True) if value is not None}
        yield high[place] << 64 | low[place], {"table": str(rows.table), "row": row}


async def top(overview: Overview, client: Client, interval: float, lines: int) -> None:
    senders, written = overview.senders, overview.written
    while True:
        before = {address: sender.messages for address, sender in senders.by_address.items()}
        messages, rows, began = written.messages.copy(), written.rows.copy(), overview.reactor.seconds()
        await overview.sleep(interval)
        if client.behind:
            continue
        seconds, now = overview.reactor.seconds() - began, overview.context.now()
        messages, rows = written.messages - messages, written.rows - rows
        by_sender = [
            (max(0, each.messages - before.get(address, 0)) / seconds, address, each.messages, now - each.last_seen)
            for address, each in senders.by_address.items()
        ]
        client.send(
            {
                "messages_per_second": sum(each[0] for each in by_sender),
                "rows_per_second": rows.total() / seconds,
                "senders": [
                    {"sender": address, "messages_per_second": rate, "messages": total, "silent_seconds": silent}
                    for rate, address, total, silent in sorted(by_sender, reverse=True)[:lines]
                ],
                "types": [
                    {"type": name, "messages_per_second": messages[name] / seconds, "rows_per_second": n / seconds}
                    for name, n in rows.most_common(lines)
                ],
                "targets": overview.targets()[:lines],
                "backlog": overview.journal.pending(),
                "lag": overview.lag(),
                "journal_bytes": overview.journal.size,
                "losses": {wording.label(loss): loss.count for loss in overview.losses()},
                "sender_losses": overview.latest_losses(lines),
                "trouble": overview.trouble(),
            }
        )
