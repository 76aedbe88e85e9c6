"""Turns .proto files and descriptor sets into descriptor pools.

Each pool is private, so schemas never clash with each other or with generated code. This is the one place that depends
on how protobuf words its errors.
"""

import graphlib
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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


class FileSet(NamedTuple):
    """The files of one folder, or of one descriptor set. No two have one name, but they may clash in other ways."""

    place: str
    files: bytes  # It is a descriptor set, which may also hold files that they import from elsewhere.
    own: list[str]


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
            by_name[name] = google_file(name)
            unchecked.append(by_name[name])
    pool = DescriptorPool()
    try:
        for name in graphlib.TopologicalSorter(
            {name: file.dependency for name, file in by_name.items()}
        ).static_order():
            add_to_pool(pool, by_name[name])
    except graphlib.CycleError as error:
        raise ValueError(f"{error.args[1][0]} imports itself, directly or through others") from None
    return pool


def add_to_pool(pool: DescriptorPool, file: FileDescriptorProto) -> None:
    """Add a file whose imports are there already, or raise ValueError with the cause."""
    try:
        pool.Add(file)
    except TypeError as error:
        raise ValueError(str(error).removeprefix("Couldn't build proto file into descriptor pool: ")) from None


def google_file(name: str) -> FileDescriptorProto:
    """Return one of GOOGLE_FILES."""
    module = importlib.import_module(name.replace("/", ".").removesuffix(".proto") + "_pb2")
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def load_pool(paths: Sequence[Path]) -> DescriptorPool:
    try:
        return build_pool(compile_protos(paths).file)
    except ValueError as error:
        raise SetupError(f"the schema in {', '.join(map(str, paths))} can't be used: {error}") from None


def compile_protos(paths: Sequence[Path]) -> FileDescriptorSet:
    """Compile files that must all be right. The paths are as for `compile_apart`."""
    file_sets, failures = compile_apart(paths)
    if failures:
        raise SetupError(next(iter(failures.values())))
    return FileDescriptorSet.FromString(b"".join(file_set.files for file_set in file_sets))


def compile_apart(paths: Sequence[Path], also: Sequence[Path] = ()) -> tuple[list[FileSet], dict[Path, str]]:
    """Return the files that compile, in the order of the paths, and why each of the others does not.

    A path is a .proto file, a descriptor set, or a folder of either, which is also where imports start. An import
    that the file's own folder lacks is looked for under the other paths, and then under those in `also`.
    """
    folders = [path.resolve() for path in (*paths, *also) if path.is_dir()]
    sources: dict[Path, list[str]] = {}
    found: dict[Path, FileSet | None] = {}  # It keeps the order of folders and sets.
    failures: dict[Path, str] = {}
    for path in paths:
        for file in _files_at(path):
            if file.suffix.lower() == ".proto":
                root = next((folder for folder in folders if file.is_relative_to(folder)), file.parent)
                sources.setdefault(root, []).append(file.relative_to(root).as_posix())
                found[root] = None
                continue
            try:
                files = _read_set(file)
                found[file] = FileSet(str(file), files.SerializeToString(), [each.name for each in files.file])
            except SetupError as error:
                failures[file] = str(error)
    others = [*sources, *(path.resolve() if path.is_dir() else path.parent.resolve() for path in also), OWN_PROTOS]
    for (root, names), (compiled, failed) in zip(sources.items(), _protoc(sources, others), strict=True):
        found[root] = FileSet(str(root), compiled, [name for name in dict.fromkeys(names) if name not in failed])
        failures |= {root / name: why for name, why in failed.items()}
    return [file_set for file_set in found.values() if file_set and file_set.own], failures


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


def _protoc(sources: dict[Path, list[str]], others: Sequence[Path]) -> list[tuple[bytes, dict[str, str]]]:
    """Compile some files of each folder. Return each folder's descriptor set, and the errors of the files left out."""
    if not sources:
        return []
    jobs = [
        {"roots": list(map(str, dict.fromkeys([root, *others]))), "names": list(dict.fromkeys(names))}
        for root, names in sources.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", str(Path(__file__).with_name("protoc_worker.py")), folder]
        result = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise SetupError(f"protoc ended with the status {result.returncode} on {', '.join(map(str, sources))}")
        return [(Path(folder, f"{n}.desc").read_bytes(), failed) for n, failed in enumerate(json.loads(result.stdout))]
