"""The fuzzer's targets, on what it has found and on a few seeded mutations."""

import random

import pytest

from testbed.fuzzing import Targets

NAMES = (
    *("framings", "envelopes", "descriptor-sets", "payloads", "ves-frames", "ves-events"),
    *("cisco-headers", "grpc-dial-out", "grpc-dial-in", "gnmi-paths"),
    *("cisco-messages", "huawei-messages", "gnmi-messages", "query-terms", "queries"),
)


@pytest.fixture(scope="module")
def targets():
    found = Targets().all
    assert tuple(found) == NAMES
    return found


@pytest.mark.parametrize("name", NAMES)
def test_mutations(targets, name, capfd):
    rng, (target, seeds) = random.Random(name), targets[name]
    for seed in seeds:
        target(seed)
    for _ in range(15 if name.endswith("-messages") else 100):  # One of the vendors' takes ten times as long.
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        target(bytes(data))
    assert "panic" not in capfd.readouterr().err
