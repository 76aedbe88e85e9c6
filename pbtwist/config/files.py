"""Reads the files that settings name."""

from pathlib import Path

from pbtwist.core.errors import SetupError


def read_text(path: Path) -> str:
    """Read a file that a person wrote, with or without a byte order mark, or raise SetupError."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_secret(path: Path) -> str:
    """Return the file's one line, with any spaces that it has. Blank lines are no part of a secret."""
    lines = [line for line in read_text(path).split("\n") if line.strip()]
    if len(lines) != 1:
        raise SetupError(f"{path} should hold only the secret, on one line" if lines else f"{path} is empty")
    return lines[0]
