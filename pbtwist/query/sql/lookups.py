"""Reads the files that `[lookups]` names, which SQL can then join with stored tables."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pbtwist.core.errors import SetupError
from pbtwist.query.sql.syntax import folded

MAX_CSV_BYTES = 32_000_000
MAX_PARQUET_BYTES = 256_000_000
"""A lookup stays in memory. This bounds what its values take there."""

_DELIMITERS = ",;\t|"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DAY = r"\d{4}-\d\d-\d\d"
_DATES = [
    f"{a}{mark}{b}{mark}{c}"
    for mark in "/.-"
    for a, b, c in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"), ("%Y", "%m", "%d"))
]
_DATES += ["%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]
_SPACES = " '\u00a0\u202f\u2019"  # These too may come between thousands.
_NO_VALUE = r"^(#[A-Z/0]+[!?]?|n/?a|nan|null|-)$"
_MOMENT = rf"{_DAY}[T ]\d\d:\d\d(:\d\d(\.\d{{1,6}})?)?"


class Lookup(NamedTuple):
    values: pa.Table
    texts: pa.Table | None = None  # For CSV, this has the same cells as they were written.


def read_lookups(paths: Mapping[str, Path]) -> dict[str, Lookup]:
    """Return the lookups by their names in lower case, or raise SetupError."""
    if len({folded(name) for name in paths}) < len(paths):
        raise SetupError("two names in [lookups] differ only in case, which SQL ignores")
    return {folded(name): _read(name, path) for name, path in paths.items()}


def _read(name: str, path: Path) -> Lookup:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CSV_BYTES + 1)
        lookup = _read_parquet(path) if data.startswith(b"PAR1") else _read_csv(data)
        names = Counter(map(folded, lookup.values.column_names))
        if twice := [each for each, count in names.items() if count > 1]:
            raise ValueError(f"two of its columns are called {twice[0]!r}")
        return lookup
    except (OSError, ValueError, csv.Error, pa.ArrowException) as error:
        why = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise SetupError(f"can't read the lookup `{name}` from {path}: {why}") from None


def _read_parquet(path: Path) -> Lookup:
    with pq.ParquetFile(path) as file:
        batches, size = [], 0
        for batch in file.iter_batches(8192):
            batches.append(batch)
            if (size := size + batch.nbytes) > MAX_PARQUET_BYTES:
                raise ValueError(f"its values take more than {MAX_PARQUET_BYTES:,} bytes")
        return Lookup(pa.Table.from_batches(batches, file.schema_arrow))


def _read_csv(data: bytes) -> Lookup:
    if data.startswith(_WORKBOOKS):
        raise ValueError("it is a workbook; save it as CSV")
    if len(data) > MAX_CSV_BYTES:
        raise ValueError(f"it is larger than {MAX_CSV_BYTES:,} bytes; convert it to Parquet")
    delimiter, rows = _rows(_decoded(data))
    if not rows:
        raise ValueError("it is empty; its first line must name the columns")
    texts = []
    for place, (name, *cells) in enumerate(zip_longest(*rows, fillvalue="")):
        text = pc.utf8_trim_whitespace(pa.array(cells, pa.string()))
        text = pc.if_else(pc.equal(text, ""), None, text)
        if name.strip():
            texts.append((name.strip(), text))
        elif (filled := text.drop_null()) and place:  # pandas leaves the first column, its index, without a name.
            raise ValueError(
                f"column {place + 1} has no name in the first line, but has the value {filled[0].as_py()[:50]!r};"
                f" remove any title above the names, and put quotes around a value with {delimiter!r} in it"
            )
    names = [name for name, _ in texts]
    values = [_typed(text, delimiter) for _, text in texts]
    return Lookup(pa.table(values, names), pa.table([text for _, text in texts], names))


def _decoded(data: bytes) -> str:
    """Excel's "Unicode Text" is UTF-16, and its plain "CSV" is in the code page of Windows."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data:
        raise ValueError("it is neither CSV nor Parquet; save it as CSV, in UTF-8")
    with suppress(UnicodeError):
        return data.decode("utf-8-sig")
    return data.decode("cp1252")


def _rows(text: str) -> tuple[str, list[list[str]]]:
    """Return the delimiter, which is the one that the first line has most of, and the rows that are not blank."""
    if declared := re.match(r'\s*"?sep=(.)"?[\r\n]', text):
        delimiter, text = declared[1], text[declared.end() :]
    else:
        first = re.match(r'\s*((?:"[^"]*"|[^"\r\n])*)', text)
        delimiter = max(_DELIMITERS, key=re.sub('"[^"]*"', "", first[1] if first else "").count)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return delimiter, [row for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(f"a quote is out of place, or never closed, by line {reader.line_num} ({error})") from None


def _typed(written: pa.Array, delimiter: str) -> pa.Array:
    """Give a column the type that all its cells have. Digits with a zero before them, as in 007, are no number."""
    text = pc.if_else(pc.match_substring_regex(written, _NO_VALUE, ignore_case=True), None, written)

    def all_match(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(text, f"^(?:{pattern})$", ignore_case=True)).as_py())

    # Where the comma is the decimal mark, spreadsheets put semicolons between the cells.
    for mark, grouping in [(",", "."), (".", ",")] if delimiter == ";" else [(".", ","), (",", ".")]:
        whole = rf"-?(0|[1-9]\d*|[1-9]\d{{0,2}}([{grouping}{_SPACES}]\d{{3}})+)"
        if all_match(rf"{whole}([{mark}]\d+)?(e[-+]\d\d\d?)?") and not all_match(r"\d+(\.\d+){3}"):
            plain = pc.replace_substring(pc.replace_substring_regex(text, f"[{grouping}{_SPACES}]", ""), mark, ".")
            with suppress(pa.ArrowInvalid):  # Too many digits for 64 bits make an id, and stay text.
                return plain.cast(pa.int64() if all_match(whole) else pa.float64())
    with suppress(pa.ArrowInvalid):
        if all_match("true|false"):
            return pc.equal(pc.utf8_lower(text), "true")
        if all_match(_DAY):
            return text.cast(pa.date32())
        if all_match(rf"{_DAY}|{_MOMENT}"):
            return text.cast(pa.timestamp("us")).cast(pa.timestamp("us", "UTC"))
        if all_match(rf"{_MOMENT}(Z|[-+]\d\d:?\d\d)"):
            return text.cast(pa.timestamp("us", "UTC"))
    return (_dates(text) if all_match(r".*\b\d{4}\b.*") else None) or written


def _dates(text: pa.Array) -> pa.Array | None:
    """Return the dates, if just one order of day and month suits all the cells."""
    encoded, found = text.dictionary_encode(), set()
    for spelling in _DATES:
        with suppress(ValueError):
            found.add(tuple(datetime.strptime(each.as_py(), spelling).date() for each in encoded.dictionary))
    return pa.array(found.pop()).take(encoded.indices) if len(found) == 1 else None
