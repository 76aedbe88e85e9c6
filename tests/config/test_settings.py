import re
import tomllib
from pathlib import Path

import pytest

from pbtwist.config.settings import Config, load_config
from pbtwist.config.tables import TableReader, Where, settings_of, table_names
from pbtwist.core.errors import SetupError
from pbtwist.decoding.library import Library
from pbtwist.options import Options
from pbtwist.wire.protofiles import compile_protos, load_pool
from tests.examples import EXAMPLE
from tests.support import ROOT, proto

ANNOTATED = ROOT / "etc" / "pbtwist.toml"
SUBSCRIBE = '[[subscribe]]\ntargets = ["r1:1"]\npaths = ["/a"]\n'


def load(folder, text, *flags):
    (folder / "pbtwist.toml").write_bytes(text.encode())
    options = Options()
    options.parseOptions(["--config", str(folder / "pbtwist.toml"), *flags])
    return options.load()


def test_flags_override_the_file_and_each_path_starts_where_it_was_written(tmp_path):
    text = 'port = 1\ndata_dir = "data"\nschemas = ["a"]\n[api]\nlisten = 2\ntoken_file = "token"'
    config = load(tmp_path, text, "--port", "off", "--api", "3", "--schemas", "b", "--schemas", "c")
    assert (config.port, config.api.listen) == ("off", 3)
    assert (config.data_dir, config.api.token_file) == (tmp_path / "data", tmp_path / "token")
    assert config.schemas == (Path.cwd() / "b", Path.cwd() / "c")


def test_the_grpc_flag_adds_a_listener_unless_the_file_has_that_one(tmp_path):
    text = '[[listen]]\ngrpc = 57400\nallow = ["10.0.0.0/8"]'
    assert [each.grpc for each in load(tmp_path, text, "--grpc-port", "57500").listen] == [57400, 57500]
    assert load(tmp_path, text, "--grpc-port", "57400") == load(tmp_path, text)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = 'retention = "1.5 H"\n\n[journal]\nmax_size = "2GiB"\n'
    config = load(tmp_path, text)
    assert (config.retention, config.journal.max_size) == (5400, 2 << 30)
    assert load(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port = \n", "line 1"),
        ("retention = 30", "a unit"),
        ('retention = "0d"', "a second or more"),
        ("[journal]\nlimit = 1", "unknown setting `journal.limit`; here there are max_size, drain"),
        ('[[listen]]\ntype = "T"', "needs `udp` or `tcp`"),
        ('[[listen]]\ntcp = 1\nframing = "len8"', "len8"),
        ('[[listen]]\nudp = 1\nallow = ["10.0.0.0/33"]', "10.0.0.0/33"),
        ('[[listen]]\nudp = 1\ntls = {cert = "c"}', "can't protect `udp`"),
        ('[[listen]]\ngrpc = 1\ntype = "T"', "takes no `type`"),
        ('[[listen]]\ntcp = 1\nformat = "cisco"\ntype = "T"', "name their own types"),
        ('[[listen]]\nudp = 1\nformat = "huawei"', "have the device use gRPC"),
        ("[[listen]]\nudp = 1\nrows = false", "would go nowhere"),
        ('publish = "a b"', "can't be a Kafka topic"),
        ('publish = "frames"', "give `brokers`"),
        ('[[subscribe]]\ntargets = ["r1:1"]', "needs `paths`"),
        ('[[subscribe]]\ntargets = ["r1"]\npaths = ["/a"]', "should be HOST:PORT"),
        ('[[subscribe]]\ntargets = ["::1:57400"]\npaths = ["/a"]', "IPv6 address in brackets"),
        ('[[subscribe]]\ntargets = ["r1:1", "r1:1"]\npaths = ["/a"]', "named twice"),
        (SUBSCRIBE.replace("/a", "/a[name"), "can't be read at 'a[name'"),
        (SUBSCRIBE + 'mode = "sample"', "go together"),
        (SUBSCRIBE + 'mode = "on_change"\ninterval = "1s"', "takes no `interval`"),
        (SUBSCRIBE + 'user = "me"', "`user` and `password_file`"),
        (SUBSCRIBE + 'tls = false\nserver_name = "r1"', "needs `tls`"),
        ("[manhole]\nssh = 22", "needs `authorized_keys`"),
        ('[[listen]]\nudp = 1\ntype = "Nope"', "takes Nope, which is not in `schemas`"),
        ('[types.TestMessage]\nkeys = ["tm_inner.nope"]', "no such field"),
        ('[types.TestMessage]\nkeys = ["tm_inner"]', "must be a single value"),
        ('[types.TestMessage]\ntime = "tm_name"', "must be one number or Timestamp"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    (tmp_path / "example.desc").write_bytes(proto(EXAMPLE).files.SerializeToString())
    with pytest.raises(SetupError, match=re.escape(cause)):
        Library.load(load(tmp_path, text, "--schemas", str(tmp_path / "example.desc")))


def test_a_folder_is_where_imports_start(tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "base.proto").write_bytes(b'\xef\xbb\xbfsyntax = "proto3";\r\nmessage Base {}\r\n')
    (top := tmp_path / "acme" / "top.proto").write_text(
        'syntax = "proto3"; import "acme/base.proto"; message Top { Base b = 1; }'
    )
    (tmp_path / "._top.proto").write_bytes(b"\0\5\x16\7")
    assert load_pool([top, tmp_path]).FindMessageTypeByName("Top").file.name == "acme/top.proto"
    with pytest.raises(SetupError, match=r"acme/base\.proto.*Name the folder"):
        compile_protos([top])


def test_the_annotated_config_shows_the_defaults():
    assert load_config(ANNOTATED) == Config()
    lines = re.findall(r"^(?:# )?(\[\w+\]$|\w+ = .*)", ANNOTATED.read_text().split("\n# Examples\n")[0], re.M)
    shown = tomllib.loads("\n".join(line for line in lines if "# example" not in line))
    assert len(shown) > 5
    assert TableReader(Config, ROOT).read(shown, Config, Where()) == Config()


def test_the_annotated_config_has_every_setting_and_all_of_it_loads(tmp_path):
    text = re.sub(r"^# (?=\[+[\w.\"]+\]|\w+ = )", "", ANNOTATED.read_text(), flags=re.M)
    names = {name for _, section in table_names(Config) for name in settings_of(section)}
    assert names - set(re.findall(r"(\w+)(?: = |[\].])", text)) == set()
    text = re.sub(r"^java_stores.*", "", text, flags=re.M)  # it takes the place of `tls`
    assert 50000 in [each.udp for each in load(tmp_path, text).listen]


def test_the_allow_at_the_top_is_for_each_port_that_has_none_of_its_own(tmp_path):
    text = (
        'allow = "10.0.0.0/8"\n[[listen]]\nudp = 1\n[[listen]]\nudp = 2\nallow = "::1"\n[[listen]]\nudp = 3\nallow = []'
    )
    (file := tmp_path / "pbtwist.toml").write_text(text)
    (options := Options()).parseOptions(["--config", str(file), "--grpc-port", "4"])
    top, found = ("10.0.0.0/8",), {each.number: each.allow for each in options.load().sockets}
    assert found == {3333: top, 1: top, 2: ("::1",), 3: (), 4: top}
