"""Spells addresses, so that the commands, the API and the log all agree on them."""

from ipaddress import ip_address


def sender_name(text: str) -> str:
    """Return the name under which the collector knows the sender that a person has typed.

    An IP address is spelt as a socket spells it. Any other name stays as it is, since records from Kafka may have a
    sender such as "kafka:junos", and a gNMI target that was never reached goes by its host's name.
    """
    try:
        address = ip_address(text.strip().strip("[]"))
    except ValueError:
        return text.strip()
    return str(getattr(address, "ipv4_mapped", None) or address)


def with_port(host: str, port: int) -> str:
    """Return HOST:PORT, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
