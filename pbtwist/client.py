"""Sends any protobuf message to a collector, and asks it questions.

    with Sender("localhost:3333") as sender:
        sender.send(message)

    frame = sql("SELECT * FROM ports").to_pandas()

Sending needs only protobuf, in version 5 or later.
"""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from pbtwist.core.errors import SetupError
from pbtwist.query.errors import QueryError
from pbtwist.sending.errors import SendError, TooLarge
from pbtwist.sending.message_sender import Sender

if TYPE_CHECKING:
    import pyarrow as pa

__all__ = ["QueryError", "SendError", "Sender", "TooLarge", "sql"]


def sql(
    text: str,
    api: str | None = None,
    *,
    token_file: Path | str | None = None,
    ca: Path | str | None = None,
    cert: Path | str | None = None,
    key: Path | str | None = None,
) -> "pa.Table":
    """Have a collector answer one SELECT, and return an Arrow table. Any failure is a QueryError.

    The other arguments are the options of `pbtwist sql`, and default to the same variables of the environment.
    """
    from pbtwist.query import remote
    from pbtwist.query.sql.received import read_answer

    url = api or os.environ.get("PBTWIST_API") or remote.DEFAULT_URL
    try:
        token = remote.token_from(token_file or os.environ.get("PBTWIST_TOKEN_FILE"))
        collector = remote.Remote(url, token, ca or os.environ.get("PBTWIST_CA"), cert, key)
        with collector.call("POST", "sql?format=arrow", {"sql": text}) as response:
            data = b"".join(remote.pieces(response))
    except SetupError as error:
        raise QueryError(str(error)) from None
    for warning in remote.warnings_in(response):
        warnings.warn(warning, stacklevel=2)
    return read_answer(data)
