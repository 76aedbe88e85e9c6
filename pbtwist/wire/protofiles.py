"""Turns .proto files and descriptor sets into descriptor pools.

Each pool is private, so schemas never clash with each other or with generated code. This is the one place that depends
on how protoc and protobuf word their errors.
"""

import graphlib
import importlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from pbtwist import protos
from pbtwist.core.errors import SetupError

OWN_PROTOS = Path(protos.__file__).parent

GOOGLE_FILES = frozenset(
    f"google/protobuf/{name}.proto"
    for name in (
        *("any", "api", "descriptor", "duration", "empty", "field_mask"),
        *("source_context", "struct", "timestamp", "type", "wrappers"),
    )
)
"""A descriptor set may import these without holding them."""

_SET_SUFFIXES = (".desc", ".pb", ".binpb", ".protoset")


def message_class(pool: DescriptorPool, name: str) -> Any:
    """Return the class of a message type. Its fields are known only at run time, so its static type is Any."""
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def build_pool(files: Iterable[FileDescriptorProto]) -> DescriptorPool:
    """Make a new pool from files in any order. If they don't make a whole, raise ValueError with the cause."""
    by_name: dict[str, FileDescriptorProto] = {}
    for file in files:
        if not file.name:
            raise ValueError("one of its files has no name")
        if by_name.setdefault(file.name, file) != file:
            raise ValueError(f"it has two different files named {file.name}")
    unchecked = list(by_name.values())
    for file in unchecked:
        for name in [name for name in file.dependency if name not in by_name]:
            if name not in GOOGLE_FILES:
                raise ValueError(f"{file.name} imports {name}, which is missing")
            module = importlib.import_module(name.replace("/", ".").removesuffix(".proto") + "_pb2")
            by_name[name] = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            unchecked.append(by_name[name])
    pool = DescriptorPool()
    try:
        for name in graphlib.TopologicalSorter(
            {name: file.dependency for name, file in by_name.items()}
        ).static_order():
            pool.Add(by_name[name])
    except graphlib.CycleError as error:
        raise ValueError(f"{error.args[1][0]} imports itself, directly or through others") from None
    except TypeError as error:
        raise ValueError(str(error).removeprefix("Couldn't build proto file into descriptor pool: ")) from None
    return pool


def load_pool(paths: Sequence[Path]) -> DescriptorPool:
    try:
        return build_pool(compile_protos(paths).file)
    except ValueError as error:
        raise SetupError(f"the schema in {', '.join(map(str, paths))} can't be used: {error}") from None


def compile_protos(paths: Sequence[Path]) -> FileDescriptorSet:
    """A path is a .proto file, a descriptor set, or a folder of either, which is also where imports start."""
    folders = [path.resolve() for path in paths if path.is_dir()]
    sources: dict[Path, list[Path]] = {}
    files = FileDescriptorSet()
    for path in paths:
        for file in _files_at(path):
            if file.suffix.lower() == ".proto":
                root = next((folder for folder in folders if file.is_relative_to(folder)), file.parent)
                sources.setdefault(root, []).append(file)
            else:
                files.MergeFrom(_read_set(file))
    for root, inputs in sources.items():
        files.MergeFrom(_protoc([root, *sources, OWN_PROTOS], inputs))
    return files


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise SetupError(f"there is no schema at {path}")
    if not path.is_dir():
        return [path.parent.resolve() / path.name]
    root = path.resolve()
    # Hidden files are skipped, as editors, Finder and Kubernetes leave copies there.
    found = [
        file
        for file in sorted(root.rglob("*"))
        if file.suffix.lower() in (".proto", *_SET_SUFFIXES)
        and not any(part.startswith(".") for part in file.relative_to(root).parts)
    ]
    if not found:
        raise SetupError(f"{path} holds no .proto file or descriptor set")
    return found


def _read_set(path: Path) -> FileDescriptorSet:
    try:
        files = FileDescriptorSet.FromString(path.read_bytes())
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    except DecodeError:
        files = FileDescriptorSet()
    if not files.file:
        raise SetupError(f"{path} is not a descriptor set, and its name does not end in .proto")
    return files


def _protoc(roots: Sequence[Path], inputs: Sequence[Path]) -> FileDescriptorSet:
    """Run protoc in a process of its own, since it prints its errors rather than return them."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "set")
        command = [sys.executable, "-P", "-m", "grpc_tools.protoc", "--include_imports", f"-o{target}"]
        result = subprocess.run(
            [*command, *(f"-I{root}" for root in roots), *inputs], capture_output=True, text=True, errors="replace"
        )
        if not result.returncode:
            return _read_set(target)
    errors = [line for line in result.stderr.splitlines() if not re.search(r"^W\d|^WARNING|: warning:", line)] or [
        result.stderr.strip()
    ]
    if errors[0].endswith("File not found.") and len(errors) > 1:
        raise SetupError(f"{errors[1]} Name the folder that imports start from as a schema too.")
    raise SetupError(errors[0])
