"""Reads a gNMI path as people write it: `/interfaces/interface[name=Ethernet1/1]/state`, perhaps after `origin:`."""

import re
from typing import Any

_ORIGIN = re.compile(r"([\w.-]+):(?=/)")
_KEY = re.compile(r"\[([^\[\]=]+)=((?:\\.|[^\\\]])*)\]")
_VALUE = re.compile(r"""\s*(['"]?)((?:\\.|[^\\])*?)\1\s*$""")
_ELEMENT = re.compile(rf"([^\s,/\[\]]+)((?:{_KEY.pattern})*)(?:/|$)")


def parse_path(text: str) -> dict[str, Any]:
    """Return the fields of a Path message, or raise ValueError."""
    if not (rest := text.strip()):
        raise ValueError("a path is empty; write / to ask for everything")
    origin = _ORIGIN.match(rest)
    rest, elements = rest[origin.end() if origin else 0 :].removeprefix("/"), []
    while rest:
        if not (element := _ELEMENT.match(rest)):
            raise ValueError(
                f"the path {text!r} can't be read at {rest!r}; write it like /interfaces/interface[name=eth0]/state"
            )
        keys = {name.strip(): _key_value(value) for name, value in _KEY.findall(element[2])}
        elements.append({"name": element[1], "key": keys})
        rest = rest[element.end() :]
    return {"origin": origin[1] if origin else "", "elem": elements}


def _key_value(text: str) -> str:
    """Spaces and XPath's quotes around a value are not part of it. A backslash escapes what follows."""
    return re.sub(r"\\(.)", r"\1", _VALUE.sub(r"\2", text, count=1))
