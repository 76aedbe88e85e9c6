"""setup.cfg names exactly what pbtwist imports, and constraints.txt exactly what the tests run on."""

import ast
import configparser
import re
import sys
from importlib.metadata import distribution, packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT


def applying(lines, extras=()):
    wanted = [Requirement(line) for line in lines if line.strip() and not line.startswith("#")]
    return [
        each for each in wanted if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras))
    ]


def test_every_dependency_has_one_exact_version_which_is_the_one_installed():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert all(re.fullmatch(r"|#[^/]*|[\w.-]+==[\d.]+(; python_version .*)?", line) for line in lines)
    pinned = {canonicalize_name(each.name): str(each.specifier) for each in applying(lines)}
    assert len(pinned) == len(applying(lines))

    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    needed = applying(f"{setup['options']['install_requires']}\n{setup['options.extras_require']['dev']}".splitlines())
    assert [str(each.specifier) for each in needed if each.name == "ptars"] == [pinned["ptars"]]
    for each in needed:
        needed += [
            inner for inner in applying(distribution(each.name).requires or (), each.extras) if inner not in needed
        ]
    # A virtual environment brings its own setuptools.
    installed = {canonicalize_name(each.name): f"=={distribution(each.name).version}" for each in needed}
    installed.pop("setuptools", None)
    assert {name: pinned.get(name) for name in installed} == installed


def test_the_requirements_are_what_the_package_imports():
    nodes = [node for path in (ROOT / "pbtwist").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    imported = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"pbtwist"}
    installed = packages_distributions()
    providers = {name: set(map(canonicalize_name, installed.get(name, ()))) for name in imported}

    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    required = {canonicalize_name(each.name) for each in applying(setup["options"]["install_requires"].splitlines())}
    assert [name for name, names in providers.items() if not names & required] == []
    assert required.difference(*providers.values()) == {"python-dateutil"}  # setup.cfg says why.
