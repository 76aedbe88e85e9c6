"""Random queries on random rows, against the documented meaning written out plainly."""

import math
import random
import re
from collections import defaultdict
from fractions import Fraction

import pytest

from pbtwist.core.rows import SOURCE, TIME
from pbtwist.query.engine import Limits
from tests.query.support import ListStore, S, attribute, row, tag
from tests.series.oracle import WHOLE_RANGE, Oracle
from tests.support import first

PORT, STATE = tag("port"), tag("state", series=False)
QUEUES = tag("queue", "uint"), tag("queue", "int")
COUNTS = attribute("n", "uint"), attribute("n", "int"), attribute("n", "double")
GAUGE = attribute("d", "double")


def random_rows(rng):
    rows, counts = [], COUNTS[: rng.randint(1, 3)]
    for message in range(rng.randint(20, 120)):
        seconds = 1000 + message * 20 + rng.choice([0, 0, 0, -20, -45])
        source = rng.choice(["10.0.0.1", "10.0.0.2"])
        for entry in range(rng.randint(1, 5)):
            count = rng.choice(counts)
            number = message * 100 + rng.randint(0, 300)
            values = {
                PORT: rng.choice(["a", "ab", "", None]),
                STATE: rng.choice(["UP", "DOWN"]),
                QUEUES[message > 60]: rng.randint(0, 1),
                count: rng.choice([number / 2, number / 2, math.nan]) if count.kind == "double" else number,
                GAUGE: rng.choice([rng.randint(-40, 40) / 4, rng.randint(0, 3) / 1, math.nan, None]),
            }
            if rng.random() < 0.1:
                del values[count]
            rows.append(row(seconds, values, message, entry, source))
    return rows


def random_query(rng):
    keys = rng.sample(["port", "state", "queue", "Source"], rng.randint(0, 2))
    times = rng.choice([[], [], ["T"], ["T=60"], ["T=10m"]])
    functions = ["SUM", "MIN", "MAX", "AVG", "COUNT", "COUNT_DISTINCT", "PERCENTILES", "RATE", "RATE", "INCREASE"]
    functions += ["LAST", "LAST", "LAST", "P95", "P0", "P33.3"]
    aggregates = sorted({f"{rng.choice(functions)}({rng.choice('nnd')})" for _ in range(rng.randint(0, 3))})
    rng.shuffle(aggregates)
    ranked = [each for each in aggregates if not each.startswith("PERC")]
    if ranked and rng.random() < 0.5:
        a, b, c = (rng.choice([*ranked, "2", "0", "0.5", "-3"]) for _ in range(3))
        aggregates.append(f"({ranked[0]} {rng.choice('+-*/')} {a}) {rng.choice('+-*/')} {b} {rng.choice('+-*/')} {c}")

    def term():
        name, op = rng.choice(["port", "state", "queue", "n", "d"]), rng.randint(1, 12)
        if name in ("port", "state"):
            return {"name": name, "op": op, "value": rng.choice(["a", "b", "UP", "a.*", ""]), "value2": "ab"}
        value = {"queue": rng.randint(0, 1), "n": rng.randint(0, 8000) / 2, "d": rng.randint(-8, 8) / 2}[name]
        return {"name": name, "op": 6 if op in (7, 8, 9, 12) else op, "value": value, "value2": value * 2 + 1}

    return {
        "select": times + keys + aggregates or ["n"],
        "where": [[term() for _ in range(rng.randint(1, 2))] for _ in range(rng.choice([0, 0, 1, 2]))],
        "start_time": rng.choice([0, 1100, 2100]) * S,
        "end_time": rng.choice([2500, 9000]) * S,
        "top": rng.choice([None, 1, 2]) if ranked else None,
    }


def flat(stored):
    values = {column.name.removeprefix("M."): value for column, value in stored.items() if value is not None}
    return values | {"Source": stored[SOURCE], "T": stored[TIME]}


def holds(term, values):
    if term["name"] not in values:
        return False
    value, low, high = values[term["name"]], term["value"], term["value2"]
    return {
        1: lambda: value == low,
        2: lambda: value != low,
        3: lambda: low <= value <= high,
        4: lambda: not low <= value <= high,
        5: lambda: value <= low,
        6: lambda: value >= low,
        7: lambda: value.startswith(low),
        8: lambda: re.fullmatch(low, value),
        9: lambda: low in value,
        10: lambda: value > low,
        11: lambda: value < low,
        12: lambda: not re.fullmatch(low, value),
    }[term["op"]]()


class Absent:
    """Arithmetic with it gives it."""

    def __add__(self, other):
        return self

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__


def formula(field, *context):
    def operand(match):
        value, _ = aggregate(match[0], *context)
        return "Absent()" if value is None else f"({value!r})"

    try:
        value = eval(re.sub(r"[A-Z][\w.]+\(\w\)", operand, field))
    except ZeroDivisionError:
        return None, False
    return None if isinstance(value, Absent) else value, False


def mark_latest(every, start, end, width):
    """Note in each row the columns of which it has its series' latest value in its bucket."""
    for name in "nd":
        series = defaultdict(list)
        for values in every:
            if start <= values["T"] <= end and not math.isnan(values.get(name, math.nan)):
                series[values["Source"], values.get("port"), values["queue"], values["T"] // width].append(values)
        for rows in series.values():
            for values in rows:
                values["latest", name, width] = values["T"] == max(each["T"] for each in rows)


def aggregate(field, rows, totals, place, width):
    """Return its value, and whether it makes the group exist. `totals` has the rates of each bucket and group."""
    if field.startswith("("):
        return formula(field, rows, totals, place, width)
    function, name = field[:-1].split("(")
    if function == "LAST":
        latest = [(values["T"], values[name]) for values in rows if values.get(("latest", name, width))]
        return (max(latest)[1], True) if latest else (None, False)
    if function in ("RATE", "INCREASE"):
        found = totals[name].get(place)
        return (found[function == "INCREASE"], True) if found else (None, False)
    numbers = sorted(values[name] for values in rows if not math.isnan(values.get(name, math.nan)))
    if function.startswith("COUNT"):
        return len(numbers if function == "COUNT" else set(numbers)), True
    if not numbers:
        return None, not function.startswith("P")
    if re.fullmatch(r"P[\d.]+", function):
        return numbers[max(0, math.ceil(len(numbers) * Fraction(function[1:]) / 100) - 1)], True
    if function == "PERCENTILES":
        return {f"{p:02}": numbers[-(-len(numbers) * p // 100) - 1] for p in (1, 5, 25, 50, 75, 95, 99)}, True
    return {"SUM": sum(numbers), "MIN": numbers[0], "MAX": numbers[-1], "AVG": sum(numbers) / len(numbers)}[
        function
    ], True


def last_if_absent(values):
    return [(value is None, value != value, value if value == value else 0) for value in values]


def expected(stored, select, where, start_time, end_time, top):
    def meets(values):
        return not where or any(all(holds(term, values) for term in terms) for terms in where)

    every = [flat(each) for each in stored]
    rows = [values for values in every if start_time <= values["T"] <= end_time and meets(values)]
    aggregates = [field for field in select if "(" in field]
    time = select[0] if select[0].startswith("T") else None
    keys = [field for field in select if field not in (time, *aggregates)]
    bucket = {"T": 1, "T=60": 60 * S, "T=10m": 600 * S, None: WHOLE_RANGE}[time]
    for width in (bucket, WHOLE_RANGE):
        mark_latest(every, start_time, end_time, width)

    def key_of(values):
        return tuple(math.nan if values.get(key) != values.get(key) else values.get(key) for key in keys)

    columns = list({column.key: column for each in stored for column in each}.values())
    oracles = {name: Oracle(stored, columns, f"M.{name}") for name in "nd"}
    group_of = [key_of(values) if meets(values) else None for values in every]
    by_bucket, overall = (
        {name: oracle.totals(group_of, start_time, end_time, width) for name, oracle in oracles.items()}
        for width in (bucket, WHOLE_RANGE)
    )

    groups, wholes = defaultdict(list), defaultdict(list)
    for values in rows:
        groups[values["T"] // bucket * bucket if time else 0, key_of(values)].append(values)
        wholes[key_of(values)].append(values)

    order = sorted(wholes, key=last_if_absent)
    if top:
        field = next(each for each in aggregates if not each.startswith("PERC"))
        scores = {key: aggregate(field, wholes[key], overall, (0, key), WHOLE_RANGE) for key in order}
        results = {
            key: [aggregate(each, wholes[key], overall, (0, key), WHOLE_RANGE) for each in aggregates] for key in order
        }
        order = [key for key in order if any(exists for _, exists in results[key])]
        order = sorted(order, key=lambda key: math.inf if scores[key][0] is None else -scores[key][0])[:top]
    answer = []
    for moment, key in sorted((g for g in groups if g[1] in order), key=lambda g: (g[0], order.index(g[1]))):
        results = {
            field: aggregate(field, groups[moment, key], by_bucket, (moment, key), bucket) for field in aggregates
        }
        if not aggregates or any(exists for _, exists in results.values()):
            values = {time[:2]: moment} if time else {}
            values |= {name: "NaN" if value != value else value for name, value in zip(keys, key, strict=True)}
            values |= {field: value for field, (value, _) in results.items()}
            answer.append({name: value for name, value in values.items() if value is not None})
    return answer


@pytest.mark.parametrize("seed", first(20, range(40)))
def test_answers_equal_the_plain_calculation(ask, tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng)
    for _ in range(6):
        query = random_query(rng)
        given = rng.choice([rows, rng.sample(rows, len(rows)), sorted(rows, key=lambda each: each[TIME])])
        store = ListStore(given, batch=rng.choice([7, 1000]))
        if rng.random() < 0.4:
            store.compact(tmp_path)
        limits = Limits(window_rows=rng.choice([5, 50, 5000]))
        wanted = expected(rows, **query)
        answer = ask(store, *query.pop("select"), limits=limits, **query)
        assert answer == [
            {
                key: pytest.approx(value) if key.startswith(("RATE", "AVG", "(")) else value
                for key, value in each.items()
            }
            for each in wanted
        ], query
