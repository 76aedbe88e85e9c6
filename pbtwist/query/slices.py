"""Cuts an export that groups by time into days, since DuckDB would otherwise hold all its groups until the end."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from pbtwist.query.plan import Plan
from pbtwist.series.arrays import DAY
from pbtwist.series.views import SeriesStore


def by_day(plan: Plan, series: SeriesStore) -> Iterator[Plan]:
    """Give plans that have the same columns, and between them the same rows. No bucket is cut."""
    query = plan.query
    time = next((each for each in query.fields if each.is_time and not each.function), None)
    if not time or query.top or query.limit or not any(each.is_aggregate for each in query.fields):
        yield plan
        return
    width = time.bucket or 1
    length = -(-DAY // width) * width
    with series.view(plan.table, query.start, query.end) as view:
        days = {each // length * length for bundle in view.snapshot.bundles for each in (bundle.first, bundle.last)}
        # A column or a kind that has come since the plan was made would change the answer's shape.
        known = [column for kinds in plan.columns.by_name.values() for column in kinds]
        table = replace(view.table, columns=(*known, *(each for each in view.table.columns if "." not in each.name)))
    cuts = [day for day in sorted(days)[1:] if query.start < day <= query.end]
    for start, end in pairwise([query.start, *cuts, query.end + 1]):
        yield Plan(replace(query, start=start, end=end - 1), table)
