"""Reads the address of a server that the collector is to reach: a Cassandra node, a Kafka broker or a gNMI target."""

import re
from ipaddress import ip_address

from pbtwist.config.forms import is_off, shown


def is_host(name: str) -> bool:
    """Digits alone must be a whole address. A resolver would take 9042 for 0.0.35.82, and 010.0.0.1 for 8.0.0.1."""
    if re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", name, re.ASCII) and not re.fullmatch(r"[\d.]+", name):
        return not is_off(name)
    try:
        return bool(ip_address(name))
    except ValueError:
        return False


def read_server(text: str, noun: str, default_port: int | None = None) -> tuple[str, int]:
    """Return the host and port in HOST:PORT. With a default port, HOST will do, even an IPv6 address as it is."""
    match = re.fullmatch(r"(?:([^:\[\]]+)|\[(.+)\])(?::([0-9]{1,5}))?", text.strip())
    host, port = (match[1] or match[2], match[3]) if match else (text.strip(), None)
    if is_host(host) and 0 < (number := int(port or default_port or 0)) < 65536:
        return host, number
    forms = "HOST or HOST:PORT" if default_port else "HOST:PORT, with an IPv6 address in brackets"
    raise ValueError(f"the {noun} {shown(text)} should be {forms}")
