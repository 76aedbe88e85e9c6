import signal
from contextlib import ExitStack
from itertools import count

import pytest

from testbed.collector import Collector

pytest_plugins = ["tests.stores.fixtures", "tests.ves.fixtures", "tests.web.fixtures"]

# A shell ignores SIGINT in a background job, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def start(tmp_path):
    """Starts real collectors. The first one's folder is `tmp_path`, so its config can name files there."""
    numbers = count()
    with ExitStack() as stack:

        def start(*flags, **options):
            number = next(numbers)
            return stack.enter_context(Collector(tmp_path / str(number) if number else tmp_path, *flags, **options))

        yield start


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests run in several processes. Those that share a Java server go to one, and so do the others of a module.

    Cassandra's group is the longest, so it holds no test that can do without the server.
    """
    for item in items:
        if "cassandra" in item.fixturenames or "cassandra" in item.nodeid:  # A parameter may ask for the fixture.
            group = "cassandra"
        else:
            group = "kafka" if "kafka" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
