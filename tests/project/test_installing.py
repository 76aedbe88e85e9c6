"""Installed outside the checkout, as users install it."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from testbed.collector import Collector, free_port, http
from tests.examples import check_defining_example, check_junos_samples, junos_config
from tests.support import ROOT, need

OLD_PROTOBUF = """
import sys
from google.protobuf import __version__, any_pb2, type_pb2
import pbtwist
from pbtwist.client import Sender

assert __version__.startswith("5.") and "site-packages" in pbtwist.__file__
boxed = any_pb2.Any()
boxed.Pack(type_pb2.EnumValue(number=5))
with Sender(sys.argv[1]) as sender:
    sender.send(type_pb2.Enum(name="old", options=[{"value": boxed}]))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it stands, committed."""
    need(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    git = ("git", f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=")
    run("git", "init", "--quiet", folder)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "commit.gpgsign=false", "commit", "--quiet", "--message", "test", cwd=ROOT)
    run("git", "checkout", "--quiet", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    run(sys.executable, "-m", "build", "--outdir", folder := tmp_path_factory.mktemp("built"), repository)
    return next(folder.glob("*.whl"))


def new_environment(folder):
    """Make an empty one, and return the command that installs into it."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--quiet", "--no-compile"


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, wheel, tmp_path_factory):
    """The wheel gets its dependencies afresh, which shows that they are all declared. git borrows the tests'."""
    install = new_environment(folder := tmp_path_factory.mktemp(request.param))
    if request.param == "wheel":
        run(*install, "--constraint", ROOT / "constraints.txt", wheel)
    else:
        run(*install, "--no-deps", "twisted", f"git+file://{repository}")
        next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(folder / "bin" / "python", "-c", "import pbtwist; print(pbtwist.__file__)", cwd=folder)
    assert Path(where.strip()).is_relative_to(folder)
    return folder / "bin"


def test_the_defining_example_the_page_and_the_protos(installed, tmp_path):
    collector = Collector(tmp_path)
    collector.bin = installed
    with collector:
        check_defining_example(collector)
        assert http(f"{collector.api}/")[0] == 200
        assert collector.cli("protos", "out").returncode == 0
        assert {file.name for file in (tmp_path / "out").glob("*.proto")} == {
            f.name for f in ROOT.glob("protos/*.proto")
        }
        assert "top" in collector.cli("--help").stdout  # which imports every command
        assert collector.cli("check").returncode == 0  # and this, most of the rest


def test_the_junos_samples(installed, tmp_path):
    port = free_port()
    collector = Collector(tmp_path, config=junos_config(port))
    collector.bin = installed
    with collector:
        check_junos_samples(collector, port)


def test_the_client_needs_only_protobuf_5(wheel, start, tmp_path):
    run(*new_environment(folder := tmp_path / "venv"), "--no-deps", "protobuf==5.26.1", wheel)
    collector = start()
    run(folder / "bin" / "python", "-I", "-c", OLD_PROTOBUF, f"127.0.0.1:{collector.port}")
    collector.settle(1)
    assert collector.query("google.protobuf.Enum.google.protobuf.Enum.options.value", "number") == [{"number": 5}]
