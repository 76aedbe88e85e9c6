"""`pbtwist check` takes no port, so it must know from the settings alone which two would clash at a start."""

import socket
from itertools import product

import pytest
from twisted.internet.task import Clock

from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.runtime.component import Context
from pbtwist.runtime.ports import TcpPort
from testbed.collector import free_port

HOSTS = [None, "0.0.0.0", "127.0.0.1", "127.0.0.2", "localhost", *["::", "::1", "[::1]"] * socket.has_dualstack_ipv6()]


def fails(call, *arguments):
    try:
        call(*arguments)
    except SetupError:
        return True
    return False


@pytest.mark.parametrize("hosts", list(product(HOSTS, repeat=2)), ids=str)
def test_two_ports_are_said_to_clash_just_when_the_kernel_says_so(hosts):
    context = Context(Clock(), Config())
    first, second = (TcpPort(context, host, 1, print, "a test") for host in hosts)
    first.declare("a port")
    with first.bind(free_port()) as taken:  # The kernel might choose one that a client has on another address.
        assert fails(second.declare, "a port") == fails(lambda: second.bind(taken.getsockname()[1]).close())
