"""What tests of every part need."""

import os
import tempfile
from functools import cache
from pathlib import Path

import pytest

from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import build_pool, compile_protos, message_class

ROOT = Path(__file__).parent.parent


def need(present, what):
    """Skip without a program that the test needs, except in CI, where that is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def first(count, cases, *before):
    """Parameters, of which those after the first `count` are marked `thorough`. Each is given `before` and one case."""
    return [
        pytest.param(*before, case, marks=[pytest.mark.thorough] if number >= count else [])
        for number, case in enumerate(cases)
    ]


def samples(name):
    """A folder of other projects' real bytes, which are kept outside the repository."""
    folder = ROOT.parent / "shared" / "samples" / name
    if not folder.is_dir():
        pytest.skip(f"the {name} samples are not beside the checkout")
    return folder


class Proto:
    """One .proto text, compiled."""

    def __init__(self, source):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test.proto").write_text(source)
            self.files = compile_protos([Path(folder, "test.proto")])
        self.pool = build_pool(self.files.file)

    def __getitem__(self, name):
        return message_class(self.pool, name)

    def envelope(self, name, data, time=1_800_000_000_000_000, schema=True):
        """`data` is a message's bytes, or its fields."""
        data = self[name](**data).SerializeToString() if isinstance(data, dict) else data
        files = self.files.SerializeToString() if schema else None
        return Envelope(
            timestamp=time, proto_files=files, type_name=name.encode(), message_data=data
        ).SerializeToString()


proto = cache(Proto)
