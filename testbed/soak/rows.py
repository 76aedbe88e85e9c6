"""Reading the rows back through the API, and comparing them with what was sent."""

import base64
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from testbed.collector import Collector, http
from testbed.soak.streams import Id, Stream

_STREAMS_AT_ONCE = 400
"""Each query reads its whole table, so they are few. One whose answer is too large for a small disk is halved."""


@dataclass
class Rows:
    """What the store holds, by message."""

    copies: Counter[Id] = field(default_factory=Counter)  # how many rows the message itself has
    parts: Counter[Id] = field(default_factory=Counter)  # how many child rows it has
    places: Counter[Id] = field(default_factory=Counter)  # the sum of `place` over those
    versions: dict[Id, tuple[str, int]] = field(default_factory=dict)  # its type and its `T`
    misread: dict[Id, str] = field(default_factory=dict)  # what is wrong with its values


def read_rows(collector: Collector, streams: Sequence[Stream]) -> Rows:
    rows = Rows()
    tables = {each["name"] for each in _get(collector, "tables")}
    for name in sorted({name for stream in streams for name in stream.kind.types}):
        for path in (name, f"{name}.parts"):
            if f"StatTable.{name}.{path}" in tables:
                for row in _select(collector, name, path, len(streams)):
                    _add(rows, streams, name, row, child=path != name)
    return rows


def _get(collector: Collector, path: str) -> Any:
    status, answer = http(f"{collector.api}/analytics/{path}")
    if status != 200:
        raise RuntimeError(f"{status}: {answer.decode()}")
    return json.loads(answer)


def _select(collector: Collector, name: str, path: str, streams: int) -> Iterator[dict[str, Any]]:
    """Yield the table's rows with all their columns, named by their last word. Equal rows come once, with a count."""
    listed = [each["name"] for each in _get(collector, f"table/StatTable.{name}.{path}/schema")["columns"]]
    columns = [each for each in listed if each.startswith(f"{name}.") and ".commonEventHeader." not in each]
    select = ["T", "Source", "COUNT(*) AS copies"]
    for column in columns:
        word = column.rpartition(".")[2]
        select.append(f"SUM({column}) AS places" if word == "place" else f"{column} AS {word}")
    ranges = [(first, first + _STREAMS_AT_ONCE) for first in range(0, streams, _STREAMS_AT_ONCE)]
    for first, end in ranges:
        where = [[{"name": f"{path}.stream", "op": 3, "value": first, "value2": end - 1}]]
        try:
            yield from collector.query(f"{name}.{path}", *select, where=where)
        except RuntimeError as error:
            if not str(error).startswith("403") or end - first == 1:
                raise
            ranges += [(first, middle := (first + end) // 2), (middle, end)]


def _add(rows: Rows, streams: Sequence[Stream], name: str, row: dict[str, Any], child: bool) -> None:
    id = row["stream"], row["number"]
    stream, number, when = streams[id[0]], id[1], row.pop("T")
    (rows.parts if child else rows.copies)[id] += row.pop("copies")
    rows.places[id] += row.pop("places", 0)

    expected: dict[str, object] = {"Source": "127.0.0.1", **stream.fields(number)}
    expected[stream.kind.value] = expected.pop("value")
    if isinstance(filler := expected.get("filler"), bytes):
        expected["filler"] = base64.b64encode(filler).decode()
    if child:  # it inherits `value` only if that was a key when the message was stored
        wanted = {"Source", "host", "stream", "number", *row}
        expected = {column: value for column, value in expected.items() if column in wanted}

    if name not in stream.kind.types or (name == "StrictEvent" and not stream.is_complete(number)):
        rows.misread.setdefault(id, f"it is stored as {name}")
    elif when not in stream.times(number):
        rows.misread.setdefault(id, f"its T is {when}")
    elif row != expected:
        found, sent = (dict(one.items() - other.items()) for one, other in ((row, expected), (expected, row)))
        rows.misread.setdefault(id, f"it has {str(found)[:100]} for {str(sent)[:100]}")
    elif rows.versions.setdefault(id, (name, when)) != (name, when):
        rows.misread.setdefault(id, f"it has rows as {rows.versions[id]} and as {(name, when)}")
