"""Declares the options that say which rows are wanted, as `contrail-stats` spells them, and makes a query of them."""

import functools
import re
import time
from collections.abc import Sequence
from datetime import UTC
from typing import Any

import click
from click.shell_completion import CompletionItem

from pbtwist.cli.api_client import complete_column, complete_table
from pbtwist.cli.parameters import Command, Decorator, option_group
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import EVERY_COLUMN, parse_field, split_fields
from pbtwist.query.terms import Alternatives, parse_conditions
from pbtwist.query.times import SECOND, instant_in, is_relative, parse_duration, parse_time

_LISTS = ("--select", "-s", "--where", "-w", "--filter", "--sort")
_add_options = option_group(
    click.argument("table", required=False, shell_complete=complete_table),
    click.option("--table", "--dtable", "table_option", metavar="TABLE", shell_complete=complete_table,
                 help="Another way to give TABLE."),
    click.option("--select", "-s", multiple=True, metavar="FIELD...", shell_complete=complete_column,
                 help="Columns, T=5m and aggregates: 'P95(x)', 'RATE(x) / LAST(y) AS use'.  [default: all columns]"),
    click.option("--where", "-w", multiple=True, metavar="TERM...", shell_complete=complete_column,
                 help="All must hold: a=v, a!=v, 'a>v', 'a=*part*', 'a=low<high', a~regex, 'a=x OR b=y'."),
    click.option("--filter", "filters", multiple=True, metavar="TERM...", help="Terms on aggregates: 'SUM(x)>=10'."),
    click.option("--last", metavar="LENGTH", help="Start this long before the end: 90s, 10m, 12h, 7d, 6mo."),
    click.option("--start-time", "--from", "start", metavar="TIME",
                 help="now-1h, 2026-05-17, '2026-05-17 14:30' (local), 2026-05-17T14:30Z, or a Unix time."),
    click.option("--end-time", "--to", "end", metavar="TIME",
                 help="As --start-time. A date alone takes in its whole day.  [default: now]"),
    click.option("--all", "all_time", is_flag=True, help="Rows of any time."),
    click.option("--limit", "-n", type=click.IntRange(1), help="At most this many rows."),
)  # fmt: skip


class ListCommand(click.Command):
    """This kind of command lets one `--select` take several words, as `contrail-stats` does."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        spread: list[str] = []
        option = None
        for word in words:
            if word.startswith("-"):
                option = word if word.lower() in _LISTS else None
            elif option and spread[-1] != option:
                spread.append(option)
            spread.append(word)
        context.meta["in_list"] = bool(option)
        return super().parse_args(context, spread)

    def shell_complete(self, context: click.Context, typed: str) -> list[CompletionItem]:
        if context.meta["in_list"] and not typed.startswith("-"):
            return [CompletionItem(name) for name in complete_column(context, None, typed)]
        return super().shell_complete(context, typed)


class Selection:
    def __init__(self, options: dict[str, Any], default_length: str | None) -> None:
        """Remove the options that select rows from `options`, and check them."""
        tables = [table for table in (options.pop("table"), options.pop("table_option")) if table]
        if len(tables) != 1:
            raise click.UsageError("name one table, before --select or --where; `pbtwist tables` lists them")
        self.table: str = tables[0]
        self.fields = split_fields(options.pop("select")) or [EVERY_COLUMN]
        self.body: dict[str, Any] = {
            "table": self.table,
            "select_fields": self.fields,
            "where": _alternatives(_joined(options.pop("where"))),
            "filter": _alternatives(_joined(options.pop("filters"))),
            "limit": options.pop("limit"),
        }
        start, end, last, all_time = (options.pop(name) for name in ("start", "end", "last", "all_time"))
        self.has_default_range = not (start or end or last or all_time)
        if (start and last) or (all_time and (start or end or last)):
            raise click.UsageError("give one of --last, --start-time and --all")
        self.body["start_time"], self.body["end_time"] = _range(
            start, end, None if all_time else last or default_length
        )
        for field in self.fields:
            parse_field(field)


def _joined(words: Sequence[str]) -> list[str]:
    """Without quotes, `a=x OR a=y` and `a = x` arrive as three words each. Put those together again."""
    conditions: list[str] = []
    is_open = False
    for word in words:
        joins = bool(re.fullmatch("(?i)AND|OR|[=!<>~]+", word))
        if conditions and (joins or is_open):
            conditions[-1] += f" {word}"
        else:
            conditions.append(word)
        is_open = joins
    # The brackets keep `a==x OR b=y` from being taken for one literal value.
    return [text if text in words else f"({text})" for text in conditions]


def _alternatives(conditions: Sequence[str]) -> Alternatives:
    """Return the conditions as the API takes them. A term that has a time gets this machine's zone at that date."""
    parsed = parse_conditions(conditions)
    for term in (term for terms in parsed for term in terms):
        high = term["value2" if "value2" in term else "value"]
        for key, value, end in (("zone", term["value"], False), ("zone2", high, True)):
            local, universal = (instant_in(value, 0, zone, end) for zone in (None, UTC))
            if local is not None and universal is not None:
                minutes = (universal - local) // (60 * 10**9)
                term[key] = f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
    return parsed


def _range(start: str | None, end: str | None, length: str | None) -> Sequence[int | str]:
    """Return the start and the end. `now` is left to the collector, whose clock may differ from this machine's."""

    def moment(text: str, end: bool = False) -> int:
        return max(0, parse_time(text, time.time_ns() // 1000, unit=None, zone=None, end=end))

    def sent(text: str, end: bool = False) -> int | str:
        value = moment(text, end)
        return text if is_relative(text) else value

    if start:
        return sent(start), sent(end or "now", end=True)
    if not length:
        return 0, sent(end, end=True) if end else 2**62
    if end:
        last = moment(end, end=True)
        is_day = not is_relative(end) and last != moment(end)
        return max(0, last + is_day - parse_duration(length)), last
    return f"now-{parse_duration(length) / SECOND:f}s", "now"


def selects_rows(default_length: str | None) -> Decorator:
    """Add the options, and pass the command a Selection. Without `default_length`, the default is all time."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**options: Any) -> None:
            try:
                selection = Selection(options, default_length)
            except QueryError as error:
                raise click.UsageError(str(error)) from None
            command(selection=selection, **options)

        return _add_options(call)

    return decorate
