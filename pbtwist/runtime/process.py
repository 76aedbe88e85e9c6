"""Changes to the whole process. They are made only where it is the collector's own, and never in a host application."""

import resource
import sys
from contextlib import suppress

import pyarrow as pa

from pbtwist.runtime.ownership import make_files_private

_UNUSED = ("pandas", "pyarrow._s3fs", "pyarrow._azurefs", "pyarrow._gcsfs")


class _Hiding:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in _UNUSED:
            raise ModuleNotFoundError(f"{name} is hidden from the collector", name=name)


def hide_unused_modules() -> None:
    """Call this before Arrow is used. It would load the SDKs of three clouds, and any pandas, which take 60 MB."""
    sys.meta_path.insert(0, _Hiding())


def tune() -> None:
    make_files_private()
    # glibc keeps freed blocks for reuse up to the size of the largest that it has seen freed. Without this, every
    # batch's buffers go back to the kernel and are faulted in anew.
    bytes(30 << 20)
    # Arrow's own allocator would hold a second stock of freed memory beside that one, and is no faster.
    pa.set_memory_pool(pa.system_memory_pool())
    # The usual soft limit is 1,024 open files.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has no hard limit, and won't take that as a soft one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
