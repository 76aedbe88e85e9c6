from functools import partial

import pytest

from pbtwist.config.forms import DURATION
from pbtwist.core.durations import in_words
from pbtwist.query.errors import QueryError
from pbtwist.query.times import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(("500ms", 0.5), ("90s", 90), (" 1.5 H ", 5400), ("1h30m", 5400), ("1m 1s 250ms", 61.25), ("5min", 300)),
        *(("1 hour", 3600), ("2 Hours, 1 minute", 7260), ("250000us", 0.25), (".5s", 0.5), ("1H30M", 5400)),
        *(("2w1d", 15 * 86400), ("30 days", 30 * 86400), ("6mo", 180 * 86400), ("1y", 365 * 86400)),
    ],
)
def test_settings_and_queries_take_the_same_spellings(text, seconds):
    assert DURATION.read(text, "drain") == seconds
    assert parse_duration(text) == seconds * 1_000_000


@pytest.mark.parametrize("text", ["", "30", "h", "1 mile", "5mss", "-1s", "1h30", "1e3s", "9" * 21 + "s"])
def test_an_error_names_the_valid_forms(text):
    for parse, error in ((partial(DURATION.read, name="drain"), ValueError), (parse_duration, QueryError)):
        with pytest.raises(error, match=r"a number and a unit \(ms, s, m, h, d, w, mo, y\), such as 90s"):
            parse(text)


def test_only_a_query_takes_zero():
    assert parse_duration("0s") == 0
    with pytest.raises(ValueError, match="above 0"):
        DURATION.read("0h0m", "drain")


def test_a_capital_m_is_refused_where_it_could_be_months():
    with pytest.raises(QueryError, match="write 6min or 6mo"):
        parse_duration("6M")


def test_lengths_in_words():
    lengths = (90 * 86400.0, 86400 + 5400, 61, 0.25, 0)
    words = ["90 days", "1 day 1 hour 30 minutes", "1 minute 1 second", "0.25 seconds", "0 seconds"]
    assert list(map(in_words, lengths)) == words
