"""Prepares text that people will read, in errors, in the log and on a terminal.

This is also the one place that depends on how msgspec words its errors.
"""

import math
import re
from collections.abc import Sequence
from difflib import get_close_matches


def printable(text: str) -> str:
    """Escape whatever a terminal or a log reader would act on: control codes, newlines, direction marks."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """Escape text as `printable` does, but keep its newlines."""
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    """Return "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spell_out(value: object) -> object:
    """Replace NaN and the infinities, which JSON has no numbers for, with their names. A list's items are replaced."""
    if isinstance(value, list):
        return [spell_out(item) for item in value]
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def suggestions(word: str, known: Sequence[str]) -> str:
    """List the known words that resemble a misspelt one, or all of them if none does."""
    return ", ".join(get_close_matches(word, known) or known)


def validation_text(error: Exception, subject: str = "Object") -> str:
    """Reword a ValidationError of msgspec's, which says "Object" for `subject` and starts a path with "$."."""
    return str(error).replace("Object ", f"{subject} ").replace(" - at `$.", ", at `")


def unknown_field(error: Exception) -> tuple[str, bool] | None:
    """If msgspec refused an unknown field, return its name, and whether it was below the document's top level."""
    match = re.search("unknown field `(.{1,100}?)`", str(error))
    return (match[1], " - at `$." in str(error)) if match else None
