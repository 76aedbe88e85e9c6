"""Describes tables and their columns, in the JSON that Contrail's clients expect."""

from collections.abc import Collection
from urllib.parse import quote

from pbtwist.core.rows import Column
from pbtwist.query.names import UUID, Columns, shortest_tails
from pbtwist.query.values import NUMBERS, merge
from pbtwist.series.identity import Identity
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import Table

DETAILS = ("columns", "span")


def href(base: str, table: Table) -> str:
    return f"{base}/analytics/table/{quote(str(table.name), safe='')}"


def describe(series: SeriesStore, table: Table, base: str, details: Collection[str] = ()) -> dict[str, object]:
    entry: dict[str, object] = {
        "name": str(table.name),
        "href": href(base, table),
        "type": "STAT",
        "display_name": table.name.stat_attr,
        "stat_name": table.name.stat_name,
    }
    if "columns" in details:
        entry["columns"] = schema(table)
        entry["series"] = Identity(table, series.keys(table.name)).described()
    if "span" in details:
        entry["span"] = series.store.span(table.name)
        entry["retention"] = series.store.retention.seconds(table.name)
    return entry


def schema(table: Table) -> list[dict[str, object]]:
    columns = Columns(table)
    short = shortest_tails(columns.by_name)
    return [
        {
            "name": name,
            "datatype": _datatype(kinds),
            "index": any(column.tag for column in kinds),
            "short_name": short[name],
            "kinds": ["uuid"] if name == UUID else sorted(column.kind for column in kinds),
            "series": any(column.series for column in kinds),
            "counter": any(column.counter for column in kinds),
            "duration": columns.is_duration(name),
        }
        for name, kinds in columns.by_name.items()
    ]


def tags(table: Table) -> list[str]:
    return [name for name, kinds in Columns(table).by_name.items() if any(column.tag for column in kinds)]


def _datatype(kinds: list[Column]) -> str:
    """Choose among the three types that Contrail knows."""
    numbers = merge({column.kind: "" for column in kinds}).keys() & NUMBERS
    return "string" if not numbers else "int" if numbers == {"int"} else "double"
