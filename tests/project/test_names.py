"""A search for a class's name leads to one place."""

import re
from collections import Counter

from tests.support import ROOT


def test_no_two_classes_have_the_same_name():
    sources = (path.read_text() for path in (ROOT / "pbtwist").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
