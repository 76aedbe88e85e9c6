"""The forms that a single value can take, in the settings and in any command's flags.

A form reads whatever plainly means one of its values, so that 3333 and "3333" are the same port. It also has the words
that tell a person what to write instead. A setting gets a form from its type, as `Port` does here.
"""

import math
import re
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pbtwist.core.durations import LENGTHS, AmbiguousLength, parse_retention, parse_seconds

_YES = ("true", "yes", "on", "enabled", "1")
_NO = ("false", "no", "off", "disabled", "none")
_NEVER = (*_NO, "0", "never", "forever", "infinite", "unlimited")

_FEWEST_PLAIN_BYTES = 65536
"""A smaller number without a unit was probably meant as megabytes or gigabytes."""


class Form(NamedTuple):
    wanted: str  # This completes the sentence "It should be ...".
    parse: Callable[[Any], Any]  # It raises ValueError.

    def read(self, value: object, name: str) -> Any:
        """Return what the value means, or raise a ValueError that calls it `name` and gives the valid forms."""
        try:
            return self.parse(value)
        except AmbiguousLength as error:
            raise ValueError(f"{name}: {error}") from None
        except ValueError:
            raise ValueError(f"{name} is {shown(value)}, and should be {self.wanted}") from None


def shown(value: object) -> str:
    """Describe a wrong value. It may be a key that was pasted in, or a URL with a login, so not all is quoted."""
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    if not isinstance(value, str):
        return str(value).lower()
    line, is_cut, _ = value.partition("\n")
    _, at, rest = line.rpartition("@")
    return repr("...@" * bool(at) + rest[:80]) + "..." * bool(is_cut or rest[80:])


def loosely(word: object) -> str:
    """Return what all spellings of a name have in common: "ON-CHANGE" and "onChange" both give "onchange"."""
    return re.sub(r"[\s_-]", "", str(word)).lower()


def is_off(value: object) -> bool:
    return _folded(value) in _NO


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def one_of(*words: str) -> Form:
    def parse(value: object) -> str:
        return words[[loosely(word) for word in words].index(loosely(value))]

    return Form(listed(f'"{word}"' for word in words), parse)


def any_of(*forms: Form) -> Form:
    """The first of the forms that takes a value decides what it means."""

    def parse(value: object) -> object:
        for form in forms[:-1]:
            with suppress(ValueError):
                return form.parse(value)
        return forms[-1].parse(value)

    return Form(", or ".join(form.wanted for form in forms), parse)


def whole_number(least: int, most: int | None = None, noun: str = "a whole number") -> Form:
    def parse(value: object) -> int:
        match = re.fullmatch(r"([-+]?(?:\d{1,3}(?:,\d{3})+|[\d_]+))(?:\.0)?", _text(value))
        if not match or not least <= (number := int(match[1].replace(",", ""))) <= (math.inf if most is None else most):
            raise ValueError
        return number

    return Form(f"{noun}, {least} or more" if most is None else f"{noun} from {least} to {most}", parse)


def parse_size(value: object) -> int:
    """Return the number of bytes in "10GB", "10G", "64MiB" or "64Mi"."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?(b|bytes?)?", _text(value).lower())
    if not match:
        raise ValueError
    number, prefix, binary, unit = match.groups()
    size = int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    if not (1 if prefix or unit else _FEWEST_PLAIN_BYTES) <= size < 1 << 63:
        raise ValueError
    return size


def _text(value: object) -> str:
    if type(value) not in (str, int, float) or not (text := str(value).strip()).isprintable():
        raise ValueError
    return text


def _folded(value: object) -> str:
    return str(value).strip().lower()


def _words(wanted: str, meanings: dict[tuple[str, ...], object]) -> Form:
    def parse(value: object) -> object:
        for spellings, meaning in meanings.items():
            if _folded(value) in spellings:
                return meaning
        raise ValueError

    return Form(wanted, parse)


def _duration(value: object) -> float:
    if not (seconds := parse_seconds(_text(value))):
        raise ValueError
    return float(seconds)


def _kept(value: object) -> float:
    """Less than a second is a slip, such as "6ms" for six months."""
    if (seconds := parse_retention(_text(value))) < 1:
        raise ValueError
    return float(seconds)


def _path(value: object) -> Path:
    """A name may have any space in it, and bytes that are no UTF-8."""
    if type(value) not in (str, int) or not str(value).strip() or re.search(r"[\0-\x1f]", str(value)):
        raise ValueError
    return Path(str(value))


def _network(value: object) -> str:
    """A host's address may stand for its network, but not for a vast one: 10.1.2.0/2 is a slip for 10.1.2.0/24."""
    network = ip_network(text := _text(value), strict=False)
    ip_network(text, strict=network.prefixlen < network.max_prefixlen // 4)
    return text


def _interface(value: object) -> str:
    """A device's name, such as eth0, is refused, since it would be looked up as a host's."""
    text = _text(value)
    if text.lower() in ("*", "all", "any"):
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    is_name = re.fullmatch(r"|[\w.-]*[a-z][\w.-]*", text, re.IGNORECASE) and not is_off(text)
    if not is_name or text in dict(socket.if_nameindex()).values():
        ip_address(text.strip("[]"))
    return text


def _place(value: object) -> str:
    """Whether the host or the endpoint is a usable one is for `runtime.ports` to find."""
    text = _text(value)
    if url := re.fullmatch(r"(?i)http://([^/]+)/?", text):
        text = url[1]
    if ":" not in text:
        raise ValueError
    return re.sub(r"^\w+:", lambda start: start[0].lower(), text.removeprefix("*"))


SWITCH = _words("true or false", {_YES: True, (*_NO, "0"): False})
TEXT = Form("one line of text", _text)
PATH = Form("the path of a file or folder", _path)
PORT = whole_number(1, 65535, "a port")
OFF = _words('"off"', {_NO: "off"})
SIZE = Form('a size: a number above 0 and a unit (B, KB, MB, GB, TB, KiB, MiB, GiB, TiB), such as "10GB"', parse_size)
DURATION = Form(f"a length of time above 0: {LENGTHS}", _duration)
_KEPT = Form(f"a second or more: {LENGTHS}", _kept)
_NETWORK = Form(
    'an address or a network, such as "192.0.2.1" or "10.0.0.0/8"; a wider one must be given by its first address',
    _network,
)
_PLACE = Form('HOST:PORT, or a Twisted endpoint such as "tcp:6060"', _place)

Port = Annotated[int, PORT]
PortOrOff = Annotated[int | Literal["off"], any_of(OFF, PORT)]
Place = Annotated[int | str, any_of(OFF, whole_number(1, 65535, "a port on loopback"), _PLACE)]
Interface = Annotated[str, Form('an IP address or host name of this machine, with no port, or "all"', _interface)]
Network = Annotated[str, _NETWORK]
Word = Annotated[str, TEXT]  # Unlike plain text, several of these may be given in one string.
TextOrOff = Annotated[str | None, any_of(_words('"off"', {_NO: None}), TEXT)]
LowerCase = Annotated[str, Form(TEXT.wanted, lambda value: _text(value).lower())]
Size = Annotated[int, SIZE]
Duration = Annotated[float, DURATION]
DurationOrNever = Annotated[float | None, any_of(_words('"never"', {_NEVER: None}), DURATION)]
Retention = Annotated[float | None, any_of(_words('"forever"', {_NEVER: None}), _KEPT)]
OwnRetention = Annotated[float, any_of(_words('"forever"', {_NEVER: math.inf}), _KEPT)]
