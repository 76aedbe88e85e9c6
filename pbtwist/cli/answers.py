"""Prints an answer of either language as CSV or as JSON lines, and words its values for a table."""

import codecs
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from http.client import HTTPResponse
from typing import IO

from pbtwist.cli.api_client import pieces
from pbtwist.cli.grid import local_time
from pbtwist.core.text import printable_lines


class JsonNumber(str):
    """This is a number as the JSON spelled it, so that no digit is lost."""


decoded = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber).decode


def copy_csv(response: HTTPResponse, file: IO[bytes]) -> Iterator[int]:
    """Copy the response, and yield the number of rows so far. A newline inside quotes does not end a row.

    On a terminal, whatever it would act on is escaped.
    """
    lines = quoted = 0
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), translate=False)
    for data in pieces(response):
        file.write(printable_lines(decoder.decode(data).replace("\r\n", "\n")).encode() if file.isatty() else data)
        parts = data.split(b'"')
        lines += b"".join(parts[quoted::2]).count(b"\n")
        quoted = (quoted + len(parts) - 1) % 2
        yield lines - 1


def print_csv(response: HTTPResponse) -> int:
    """Return the number of rows."""
    return max(copy_csv(response, sys.stdout.buffer))


def print_json(rows: Iterable[str]) -> int:
    """Return the number of rows."""
    count = 0
    for row in rows:
        count += 1
        # Outside its strings a row is printable, and inside them JSON has its own escapes.
        sys.stdout.write((row if row.isprintable() else "".join(map(_escaped, row))) + "\n")
    return count


def _escaped(character: str) -> str:
    return character if character.isprintable() else json.dumps(character)[1:-1].replace("\x7f", "\\u007f")


def local_times(values: Sequence[str | int | None]) -> list[str]:
    """The values are in microseconds. They are all shown as precisely as any of them needs."""
    times = {value: int(value) for value in values if value is not None}
    steps = (("seconds", 1_000_000), ("milliseconds", 1000), ("microseconds", 1))
    precision = next(name for name, step in steps if not any(time % step for time in times.values()))
    texts = {value: local_time(time, precision) for value, time in times.items()}
    return ["" if value is None else texts[value] for value in values]


def rounded(value: object) -> str:
    """Round a quotient, whose last digits say nothing and hide its size."""
    if not isinstance(value, JsonNumber):
        return in_words(value)
    number = Decimal(value)
    return f"{number:.3f}" if not number or 0.1 <= abs(number) < 1e20 else f"{number:.3g}"


def in_words(value: object) -> str:
    """An object's keys that are numbers are those of PERCENTILES."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(in_words, value))}]"
    if isinstance(value, dict):
        return " ".join(f"{'p' * key.isdecimal()}{key}={in_words(item)}" for key, item in value.items())
    return "" if value is None else json.dumps(value)
