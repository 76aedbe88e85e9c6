"""Reads the flags of `twistd pbcollector`, for the commands that take them too."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from pbtwist.core.text import printable

if TYPE_CHECKING:
    from pbtwist.options import Options


def parse_flags(flags: Sequence[str]) -> "Options":
    from twisted.python.usage import UsageError

    from pbtwist.options import Options

    options = Options()
    try:
        options.parseOptions(flags)
    except UsageError as error:
        raise click.UsageError(f"{printable(str(error))}; see twistd pbcollector --help") from None
    return options
