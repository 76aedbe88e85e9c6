"""Compares a site's answers with the truth."""

from collections import Counter

import numpy as np

from testbed.year.fleet import AT_RANDOM, DAY, Fleet
from testbed.year.site import Site


def wrong_answers(site: Site, fleet: Fleet) -> list[str]:
    """The fleet must have forgotten exactly the rows that have expired."""
    listed, wrong = {table.name.path: str(table.name) for table in site.store.tables()}, []

    def compare(what: str, found: object, true: object) -> None:
        if found != true:
            wrong.append(f"{what} is {str(found)[:200]}, and should be {str(true)[:200]}")

    for path in fleet.tables:
        truth = fleet.truth(path)
        if path not in listed:
            compare(f"the number of rows of {path}, which is not listed,", 0, len(truth))
            continue
        days = site.query(listed[path], "T=86400", "COUNT(value)", "SUM(value)")
        for field, values in [("COUNT(value)", np.ones(len(truth), int)), ("SUM(value)", truth["value"])]:
            true = _sums(truth["time"] // DAY * DAY, values)
            compare(f"each day's {field} of {path}", {day["T="]: day[field] for day in days}, true)
        if path.endswith(".ports"):
            truth = np.sort(truth[truth["router"] != AT_RANDOM], order=["router", "port", "time"])
            series, rises = truth["router"] * 100 + truth["port"], np.diff(truth["value"])
            is_interval = (np.diff(series) == 0) & (rises >= 0)
            is_last = np.append(np.diff(series) != 0, True)
            for field, true in [
                ("INCREASE(value)", _sums(series[1:][is_interval], rises[is_interval])),
                ("LAST(value)", _sums(series[is_last], truth["value"][is_last])),
            ]:
                rows = site.query(listed[path], "name", "port", field)
                found = {int(row["name"][1:]) * 100 + int(row["port"][1:]): row.get(field) for row in rows}
                found = {key: value for key, value in found.items() if key // 100 != AT_RANDOM}
                compare(f"what differs of each port's {field}", sorted(found.items() ^ true.items()), [])
    return wrong


def _sums(keys: np.ndarray, values: np.ndarray) -> dict[int, int]:
    sums = Counter[int]()
    for key, value in zip(keys.tolist(), values.tolist(), strict=True):
        sums[key] += value
    return dict(sorted(sums.items()))
