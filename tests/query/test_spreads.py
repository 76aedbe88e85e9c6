"""Percentiles of more rows than the trial looks at, beside the sorted values."""

import random
from collections import defaultdict

import pytest

from pbtwist.query.spreads import TRIAL_ROWS
from tests.query import support
from tests.query.support import ListStore, attribute, row, tag

COUNT = TRIAL_ROWS + 3000
MAKERS = {
    "counter": ("uint", lambda rng, _: rng.choice([rng.getrandbits(40), 2**64 - 1 - rng.getrandbits(20)])),
    "gauge": ("int", lambda rng, _: rng.randint(-3, 100)),
    "varied and then stuck": ("double", lambda rng, place: rng.gauss() if place < 25_000 else 1.5),
}


@pytest.mark.parametrize("column", MAKERS)
def test_the_answer_is_exact_whether_or_not_values_repeat(column, tmp_path):
    (kind, make), rng, rows, groups = MAKERS[column], random.Random(1), [], defaultdict(list)
    for place in range(COUNT):
        name, value = rng.choice("abcd"), None if rng.random() < 0.05 else make(rng, place)
        rows.append(row(place, {tag("name"): name, attribute("x", kind): value, attribute("y"): place % 10}))
        groups[name] += [value] * (value is not None and place % 10 > 0)
    store, ranks = ListStore(rows), (0, 1, 50, 95, 100)
    found = support.ask(store, tmp_path, "name", *(f"P{p}(x)" for p in ranks), where="y>0")
    assert [list(each.values()) for each in found] == [
        [name, *(sorted(own)[max(0, -(-len(own) * p // 100) - 1)] for p in ranks)]
        for name, own in sorted(groups.items())
    ]
    assert len(store.scans) == 1
