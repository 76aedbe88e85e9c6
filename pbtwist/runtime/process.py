"""Changes to the whole process. They are made only where it is the collector's own, and never in a host application."""

import resource
import sys
from contextlib import suppress

import pyarrow as pa

from pbtwist.runtime.ownership import make_files_private


def tune() -> None:
    make_files_private()
    # glibc keeps freed blocks for reuse up to the size of the largest that it has seen freed. Without this, every
    # batch's buffers go back to the kernel and are faulted in anew.
    bytes(30 << 20)
    # Arrow's own allocator would hold a second stock of freed memory beside that one, and is no faster.
    pa.set_memory_pool(pa.system_memory_pool())
    # Importing Parquet would otherwise load the SDKs of three clouds, which take 12 MB and are never used.
    for name in ("pyarrow._s3fs", "pyarrow._azurefs", "pyarrow._gcsfs"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # The usual soft limit is 1,024 open files.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has no hard limit, and won't take that as a soft one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
