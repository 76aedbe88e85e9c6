"""What the VES tests share."""

import contextlib
import os
import re
import ssl

from pbtwist import ves
from testbed.collector import wait_for
from tests.support import ROOT


def events(count, domain="perf3gpp", size=16, **header):
    """Distinct events, as bytes."""
    base = ves.event(domain, "gnb-1", **header)
    made = []
    for number in range(count):
        base.commonEventHeader.sequence = number
        base.eventFields = os.urandom(size)
        made.append(base.SerializeToString())
    return made


def wire(*groups):
    return b"".join(ves.frame(event) for group in groups for event in group)


def send(collector, data, port=None, tls: ssl.SSLContext | None = None):
    """Write and close at once. A collector that hangs up is no error here."""
    with (
        contextlib.suppress(ConnectionError, ssl.SSLError),
        collector.connect(port) as plain,
        tls.wrap_socket(plain, server_hostname="localhost") if tls else plain as sock,
    ):
        sock.sendall(data)


def values(kafka, topic):
    return sorted(record.value() for record in kafka.records(topic))


def reach(collector, value, name, timeout=60, **labels):
    """Wait for a metric to reach exactly that value."""

    def now():
        return collector.metric(name, **labels)

    wait_for(
        lambda: now() >= value, lambda: f"{name}{labels} to be {value}, not {now()}:\n{collector.log}", timeout, 0.1
    )
    assert now() == value


def documented(language, containing, page="hv-ves.md"):
    """A code block of a page of the manual."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [each for each in blocks if containing in each]
    return block
