"""An empty answer says why it is empty."""

import json
import time

import pytest

from pbtwist.query import emptiness, layouts
from pbtwist.query.engine import Engine, Job, Limits
from tests.query.support import ListStore, S, attribute, plan_of, row, tag

VALUES = {tag("state"): "UP", attribute("n"): 5, attribute("list", "int[]"): [1], attribute("raw", "bytes"): b"a"}
ROWS = [row(60, VALUES | {tag("port"): "a"}), row(120, {tag("port"): "b"})]


def explained(store, folder, *select, **more):
    engine = Engine(store.series, folder, Limits())
    plan = plan_of(engine, *select, **more)
    with emptiness.explained_answer(engine, store, plan, layouts.contrail(plan), Job()) as file:
        file.seek(0)
        return json.load(file)


@pytest.mark.parametrize(
    ("select", "more", "words"),
    [
        ("port", {"start_time": 200 * S}, "The table's are from 1970-01-01T00:01:00Z to 1970-01-01T00:02:00Z."),
        ("port", {"where": "state=up"}, 'meet state=up. The nearest values of state are "UP".'),
        ("port", {"where": "port=b AND n>1"}, "meet n>1, of those that meet port=b. None of those rows has n."),
        ("port", {"where": "n!=1<9 OR port=c*"}, "In the first, none meets n!=1<9. The nearest values of n are 5."),
        ("port", {"where": "n=6<9"}, "meet n=6<9. In those rows n runs from 5 to 5."),
        ("port", {"where": "T>now-1h"}, "T runs from 1970-01-01T00:01:00Z"),
        ("port", {"where": "list>1"}, "The nearest values of list are [1]."),
        ("port", {"where": "raw>Yg=="}, 'The nearest values of raw are "YQ==".'),
        ("SUM(n)", {"filter": "SUM(n)>5"}, "No rows meet the filter SUM(n)>5."),
        ("RATE(n)", {}, "a rate needs two readings of n"),
    ],
)
def test_it_names_the_cause(tmp_path, select, more, words):
    store = ListStore(ROWS)
    store.span = lambda _: (60 * S, 120 * S)
    answer = explained(store, tmp_path, select, **more)
    assert answer["value"] == []
    assert answer["warnings"][0].startswith("No rows")
    assert words in answer["warnings"][0]


def test_an_answer_with_rows_costs_no_more(tmp_path):
    assert explained(store := ListStore(ROWS), tmp_path, "n", where="port=b") == {"value": [{}]}
    assert len(store.scans) == 1


def test_an_answer_is_still_given_if_its_reason_takes_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(emptiness, "_PATIENCE", 0.01)
    store = ListStore(ROWS)
    scan = store.scan
    store.scan = lambda *arguments: time.sleep(0.1) or scan(*arguments)
    assert explained(store, tmp_path, "port", where="port=c") == {"value": []}
