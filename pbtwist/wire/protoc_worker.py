"""A program that compiles as many .proto files as it can, and says why each of the others fails.

protoc prints its errors, and stops at the first file that has one, or that clashes with another. So this runs in a
process of its own, where it can call protoc again and again at little cost. `protofiles` gives it a JSON list of jobs
on standard input. It imports nothing of pbtwist's, and is the one place that depends on how protoc words its errors.
"""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, EnumDescriptorProto, FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

_WARNING = re.compile(r"^W\d|^WARNING|: warning:")
_ALIKE = re.compile(
    r'(.+):\d+:\d+: (?:The default JSON name of field "(\w+)" .* conflicts with|Enum name (\w+) has the same name as)'
)
_IMPORT = re.compile(rb"""\bimport\s+(?:\w+\s+)?["']((?:\w[\w.-]*/)*\w[\w.-]*)["']""")
_DISGUISE = re.compile(r"_pbtwist\d+x\Z")


class Compilation:
    """It compiles files under the first of some folders. Imports are looked for in all of them, in order."""

    def __init__(self, roots: list[Path], scratch: Path) -> None:
        self.files: dict[str, FileDescriptorProto] = {}
        self.failures: dict[str, str] = {}
        self._scratch = scratch
        self._copies = {root: scratch / str(place) for place, root in enumerate(roots)}
        """A mended copy of a file takes the place of the original."""
        self._disguised = 0
        for folder in self._copies.values():
            folder.mkdir(parents=True)

    def mend_line_ends(self, names: list[str]) -> None:
        """protoc ends a comment only at a line feed, so one would swallow the rest of a file of carriage returns."""
        wanted, seen = list(names), set(names)
        for name in wanted:
            for root, copies in self._copies.items():
                with suppress(OSError):  # If no folder has a file that can be read, protoc will say so.
                    text, count = re.subn(rb"\r(?!\n)", b"\n", (root / name).read_bytes())
                    if count:
                        (copies / name).parent.mkdir(parents=True, exist_ok=True)
                        (copies / name).write_bytes(text)
                    imported = {each.decode() for each in _IMPORT.findall(text)} - seen
                    wanted += imported
                    seen |= imported
                    break

    def add(self, names: list[str]) -> None:
        errors = self._run(names)
        while errors and self._mend(errors):
            errors = self._run(names)
        if errors and len(names) > 1:
            self.add(names[: len(names) // 2])
            self.add(names[len(names) // 2 :])
        elif errors:
            self.failures[names[0]] = self._explain(errors)

    def _run(self, names: list[str]) -> list[str]:
        """Keep the files if they compile together, and otherwise return the errors."""
        (root, copies), target, printed = next(iter(self._copies.items())), self._scratch / "set", self._scratch / "log"
        folders = [folder for original, copy in self._copies.items() for folder in (copy, original)]
        inputs = [str(copies / name if (copies / name).exists() else root / name) for name in names]
        with printed.open("w") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
            failed = protoc.main(["protoc", "--include_imports", f"-o{target}", *(f"-I{f}" for f in folders), *inputs])
        if failed:
            lines = printed.read_text(errors="replace").splitlines()
            return [line for line in lines if not _WARNING.search(line)] or ["protoc failed, and did not say why"]
        for file in FileDescriptorSet.FromString(target.read_bytes()).file:
            if file.name not in self.files:
                self.files[file.name] = file
                if self._disguised:
                    _restore_names(file)
        return []

    def _mend(self, errors: list[str]) -> bool:
        """Disguise each name that protoc refuses only because it would be like another in JSON or in generated code.

        Huawei's files have many, such as `ifName` beside `if_name`. They are no trouble on the wire.
        """
        mended = False
        for path, name in dict.fromkeys((each[1], each[2] or each[3]) for each in map(_ALIKE.match, errors) if each):
            copy = self._copy_of(Path(path))
            if copy and not _DISGUISE.search(name):
                self._disguised += 1
                text = (copy if copy.exists() else Path(path)).read_bytes()
                text, count = re.subn(rf"\b{name}(?=\s*=)".encode(), f"{name}_pbtwist{self._disguised}x".encode(), text)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
                mended |= count > 0
        return mended

    def _copy_of(self, path: Path) -> Path | None:
        if path.is_relative_to(self._scratch):
            return path
        return next(
            (copy / path.relative_to(root) for root, copy in self._copies.items() if path.is_relative_to(root)), None
        )

    def _explain(self, errors: list[str]) -> str:
        text = errors[0]
        if text.endswith("File not found.") and len(errors) > 1:
            text = f"{errors[1]} Name the folder that imports start from as a schema too."
        for root, copy in self._copies.items():
            text = text.replace(f"{copy}/", f"{root}/")
        return text


def _restore_names(scope: FileDescriptorProto | DescriptorProto | EnumDescriptorProto) -> None:
    if isinstance(scope, EnumDescriptorProto):
        for value in scope.value:
            value.name = _DISGUISE.sub("", value.name)
        return
    is_file = isinstance(scope, FileDescriptorProto)
    for field in (*scope.extension, *getattr(scope, "field", ())):
        if _DISGUISE.search(field.name):
            field.name = _DISGUISE.sub("", field.name)
            if isinstance(scope, DescriptorProto):
                scope.options.deprecated_legacy_json_field_conflicts = True  # Or else a pool would refuse it too.
    for inner in (*scope.enum_type, *getattr(scope, "message_type" if is_file else "nested_type")):
        _restore_names(inner)


def main() -> None:
    """For job number n, write the descriptor set to the file `n.desc` in the folder that the command line names."""
    folder, failures = Path(sys.argv[1]), []
    builtin = Path(protoc.__file__).with_name("_proto")
    for place, job in enumerate(json.load(sys.stdin)):
        compilation = Compilation([*map(Path, job["roots"]), builtin], folder / str(place))
        compilation.mend_line_ends(job["names"])
        compilation.add(job["names"])
        (folder / f"{place}.desc").write_bytes(FileDescriptorSet(file=compilation.files.values()).SerializeToString())
        failures.append(compilation.failures)
    json.dump(failures, sys.stdout)


if __name__ == "__main__":
    main()
