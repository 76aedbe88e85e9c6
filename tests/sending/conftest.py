import pytest

from testbed.certificates import Authority
from testbed.collector import Collector, free_port


@pytest.fixture(scope="package")
def collector(tmp_path_factory):
    """The tests share it, and each leaves it running."""
    folder, tls_port, ves_port = tmp_path_factory.mktemp("sending"), free_port(), free_port()
    authority = Authority(folder)
    cert, key = authority.issue("server")
    tls = f'{{ cert = "{cert}", key = "{key}", client_ca = "{authority.cert}" }}'
    with Collector(folder, "--ves-port", ves_port, config=f"[[listen]]\ntcp = {tls_port}\ntls = {tls}") as running:
        running.address, running.ves_address = f"127.0.0.1:{running.port}", f"127.0.0.1:{ves_port}"
        running.tls_address, running.authority = f"tls://localhost:{tls_port}", authority
        yield running
