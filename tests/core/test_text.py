"""These fail if msgspec changes the words that `core.text` depends on."""

import msgspec
import pytest

from pbtwist.core.text import unknown_field, validation_text


class Inner(msgspec.Struct, forbid_unknown_fields=True):
    size: int = 0


class Outer(msgspec.Struct, forbid_unknown_fields=True):
    inner: Inner


@pytest.mark.parametrize(
    ("document", "text", "unknown"),
    [
        ({}, "the query missing required field `inner`", None),
        ({"inner": {"size": "x"}}, "Expected `int`, got `str`, at `inner.size`", None),
        ({"iner": {}}, "the query contains unknown field `iner`", ("iner", False)),
        ({"inner": {"sise": 1}}, "the query contains unknown field `sise`, at `inner`", ("sise", True)),
    ],
)
def test_msgspecs_errors_are_understood(document, text, unknown):
    with pytest.raises(msgspec.ValidationError) as raised:
        msgspec.convert(document, Outer)
    assert (validation_text(raised.value, "the query"), unknown_field(raised.value)) == (text, unknown)
