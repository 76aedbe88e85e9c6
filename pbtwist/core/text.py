"""Senders' text, made safe to show."""


def printable(text: str) -> str:
    """Escape whatever a terminal or a log reader would act on: control codes, newlines, direction marks."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
