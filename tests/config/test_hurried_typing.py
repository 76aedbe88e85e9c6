"""Every setting, and every flag of the collector's, typed in a hurry: it means what was meant, or the error helps."""

import copy
import re
import tomllib
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from click.testing import CliRunner
from twisted.python.usage import UsageError

from pbtwist.cli import main
from pbtwist.config.files import read_secret
from pbtwist.config.settings import Config, load_config
from pbtwist.config.tables import TableReader, Where, alternatives, settings_of, table_names
from pbtwist.core.errors import SetupError
from pbtwist.options import Options
from pbtwist.runtime.kafka import Cluster
from tests.support import ROOT

READER = TableReader(Config, Path("/etc"))
DAY = 86400
CHOICES = ("mode", "encoding", "framing", "format", "start", "mechanism", "consistency", "time_unit", "ssh", "port")
PATHS = ("schemas", "paths")


def everything():
    """Return the annotated settings with no line commented out, which between them use every name."""
    text = re.sub(r"^# (?=\[+[\w.\"]+\]|\w+ = )", "", (ROOT / "etc" / "pbtwist.toml").read_text(), flags=re.M)
    return tomllib.loads(re.sub(r"^java_stores.*", "", text, flags=re.M))


def places(value, keys=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(key, str):
            yield (*keys, key), item
        if isinstance(item, dict | list):
            yield from places(item, (*keys, key))


def other_spellings(key, value):
    if isinstance(value, bool):
        yield from ("True", "yes", "ON", 1) if value else ("False", "no", "OFF", 0)
    elif isinstance(value, int):
        yield from (str(value), f" {value} ", float(value), f"{value:,}")
    elif isinstance(value, list):
        yield from value[:1] * (len(value) == 1)
        yield from [", ".join(map(str, value))] * (key not in PATHS and not isinstance(value[0], dict))
    elif key in CHOICES:
        yield from (value.upper(), value.lower(), f" {value.title()} ", value.replace("_", "-"))
    elif isinstance(value, str) and (size := re.fullmatch(r"(\d+)([MG]i?)B", value)):
        yield from (value.lower(), f"{size[1]} {size[2]}B", f"{size[1]}{size[2]}", f"{size[1]}.0{size[2]}")
    elif isinstance(value, str) and (length := re.fullmatch(r"(\d+)([smd])", value)):
        word = {"s": "second", "m": "minute", "d": "day"}[length[2]]
        yield from (f"{length[1]} {word}s", f"{length[1]}{word.upper()}", f" {length[1]}.0 {length[2]} ")


def test_each_setting_means_the_same_however_it_is_spelt():
    document, tried = everything(), 0
    meant = READER.read(document, Config, Where())
    for (*parents, key), value in places(document):
        is_users_name = parents in (["types"], ["lookups"], ["ves", "domains"])
        names = () if is_users_name else (key.upper(), key.replace("_", "-"), key.title().replace("_", ""))
        for name, typed in [*((name, value) for name in names), *((key, each) for each in other_spellings(key, value))]:
            table = reduce(getitem, parents, changed := copy.deepcopy(document))
            del table[key]
            table[name] = typed
            assert READER.read(changed, Config, Where()) == meant, (parents, name, typed)
            tried += 1
    assert tried > 400


EVERY_SETTING = [
    (header, name, kind) for header, section in table_names(Config) for name, kind in settings_of(section).items()
]


@pytest.mark.parametrize(
    "junk", ["", " ", "x", "a\0b", "9" * 5000, -1, 0, 1.5, float("nan"), 1 << 70, True, [], [[1]], {}]
)
def test_no_value_of_any_setting_gives_more_than_a_line_that_names_it(junk):
    assert len(EVERY_SETTING) > 120
    for _, name, kind in EVERY_SETTING:
        try:
            READER.read(junk, kind, Where((name,)))
        except ValueError as error:
            assert re.fullmatch(rf"\W*{name}\b.*(, and should be | needs |: ).{{,330}}", str(error))


def test_each_setting_refuses_a_pasted_key_with_its_valid_forms_and_without_quoting_it():
    for _, name, kind in EVERY_SETTING:
        with pytest.raises(ValueError, match=rf"{name}\b.* is .*, and should be \S") as error:
            READER.read("-----BEGIN PRIVATE KEY-----\nMIIEvQ\n", kind, Where((name,)))
        assert "MIIEvQ" not in str(error.value)
        for each in alternatives(kind):
            words = get_args(each) if get_origin(each) is Literal else ()
            assert all(f'"{word}"' in str(error.value) for word in words)


def test_each_misspelt_name_is_answered_with_the_right_one():
    for header, section in table_names(Config):
        for name in settings_of(section):
            with pytest.raises(ValueError, match=rf"unknown setting `.*{name}x`; is `{name}` meant"):
                READER.read({f"{name}x": 1}, section, Where((header,)))


def load(folder, text):
    (folder / "pbtwist.toml").write_text(text)
    return load_config(folder / "pbtwist.toml")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('[listen]\ntcp = 1\nframing = "VARINT"', '[[listen]]\ntcp = 1\nframing = "varint"'),
        ('[types.acme.Stats]\nkeys = "a"', '[types."acme.Stats"]\nkeys = ["a"]'),
        ('types.a.time.keys = ["k"]\ntypes.a.keys = ["j"]', 'types."a.time".keys = ["k"]\ntypes.a.keys = ["j"]'),
        ("kafka.tls = true", "kafka.tls = {}"),
        ("cassandra.tls = false", ""),
        ("port = false\nmetrics = false", 'port = "off"\nmetrics = "off"'),
        ('api.listen = "http://127.0.0.1:9/"', 'api.listen = "127.0.0.1:9"'),
        ('retention = "Forever"\nves.idle_timeout = 0', ""),
        ("ves.max_payload = 1048576", ""),
        ('publish = "off"', ""),
        ('retention = "1h6M"\njournal.drain = "6M30s"', 'retention = "66min"\njournal.drain = "390s"'),
        ("cassandra.local_dc = 1", 'cassandra.local_dc = "1"'),
    ],
)
def test_it_means_what_was_meant(tmp_path, typed, meant):
    assert load(tmp_path, typed) == load(tmp_path, meant)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ('retention = "6M"', "write 6min or 6mo"),
        ('retention = "6m"', "write 6min or 6mo"),
        ('types.A.retention = "1y6m"', "write 6min or 6mo"),
        ('retention = "6M12h"', "write 6min or 6mo"),
        ('retention = "1y2M3d4h5m6s"', "write 2min or 2mo"),
        ('retention = "6ms"', "a second or more"),
        ("cassandra.expire_stored_rows = -1", "should be true or false"),
        ("ves.domains.perf3gpp.kafka = true", "should be a table of brokers"),
        ("ves.domains.perf3gpp.kafka = false", "should be a table of brokers"),
        ('ves.domains.perf3gpp = {topic = "T", kafka.timeout = "9s"}', "so it needs `brokers`"),
        ('kafka.brokers = "SASL_SSL://k:9093"', "asks for TLS, so it needs `tls`"),
        ('interface = "off"', "should be an IP address"),
        ('retention = "120M"', "write 120min or 120mo"),
        ('[journal]\nretention = "30d"', "goes at the top of the file (before any [table]) or in [types.NAME]"),
        ('brokers = ["k"]', "goes in [kafka]"),
        ('api.token = "abc"', "is `token_file` meant?"),
        ("journal.max_size = 10", "a number above 0 and a unit"),
        ("retention = 30d", "text in straight quotes"),
        ("retention = \N{LEFT DOUBLE QUOTATION MARK}30d\N{RIGHT DOUBLE QUOTATION MARK}", "text in straight quotes"),
        ("[listen]\nudp = 1\n[listen]\nudp = 2", "[[listen]], in double brackets"),
        ("port = 1\nPORT = 2", "`port` is given twice"),
        ("[[listen]]\nudp = 1\n[[listen]]\nudp = 99999", "`udp` in [[listen]] number 2 is 99999, and should be a port"),
        ("[[listen]]\ntcp = 1\ntls = true", "`tls` in [[listen]] number 1 needs `cert`"),
        # Neither of these may be taken for "no restriction".
        ('ves.allow = ""', "should be an address or a network"),
        ('ves.tls = {cert = "c", client_ca = ""}', "should be the path of a file"),
    ],
)
def test_the_error_says_what_to_write(tmp_path, typed, advice):
    with pytest.raises(SetupError, match=re.escape(advice)):
        load(tmp_path, typed)


@pytest.mark.parametrize("typed", ["10.1.2.0/2", "10.1.2.3/0.0.0.0", "2001:db8::/6", "10.0.0.0 255.0.0.0"])
def test_a_slip_in_a_network_lets_no_one_else_in(tmp_path, typed):
    with pytest.raises(SetupError, match="should be an address or a network"):
        load(tmp_path, f'ves.allow = "{typed}"')


def test_a_network_may_be_wide_on_purpose_or_given_by_a_host_in_it(tmp_path):
    networks = ("0.0.0.0/0", "::/0", "fc00::/7", "10.1.2.3/8", "2001:db8::1/64", "10.0.0.0/255.0.0.0")
    assert load(tmp_path, f'ves.allow = "{", ".join(networks)}"').ves.allow == networks


@pytest.mark.parametrize("setting", ["kafka.brokers", "cassandra.hosts", "subscribe.paths = '/a'\nsubscribe.targets"])
@pytest.mark.parametrize("typed", ["9092", "9092:1", "010.0.0.1:1", "10.1:1", "off", "h 1", "h:99999", "u:hunter2@h:1"])
def test_a_server_is_never_taken_for_another_and_no_login_is_quoted(tmp_path, setting, typed):
    with pytest.raises(SetupError, match=r"should be .*HOST:PORT") as error:
        load(tmp_path, f'{setting} = "{typed}"')
    assert "hunter2" not in str(error.value).removeprefix(str(tmp_path))


def test_a_brokers_scheme_is_kept_from_librdkafka(tmp_path):
    kafka = load(tmp_path, 'kafka = {brokers = "PLAINTEXT://a:1, SSL://[::1]:2", tls = true}').kafka
    assert Cluster.of(kafka).brokers == "a:1,[::1]:2"


@pytest.mark.parametrize("name", ["a\N{NO-BREAK SPACE}b", "caf\udce9"])
def test_a_folder_may_have_any_name(name):
    assert READER.read(name, Path, Where()) == Path("/etc", name)


def test_a_type_has_a_retention_of_its_own(tmp_path):
    config = load(tmp_path, 'retention = "6mo"\ntypes = {A.retention = "90m", B.retention = "forever", C.keys = "a"}')
    assert config.retention == 180 * DAY
    assert [each.retention for each in config.types.values()] == [5400, float("inf"), None]


@pytest.mark.parametrize("saved", ["a b ", "a b \n", "a b \r\n  \r\n", "\ufeff\n\t\na b \r"])
def test_blank_lines_are_no_part_of_a_password(tmp_path, saved):
    (tmp_path / "pass").write_bytes(saved.encode())
    assert read_secret(tmp_path / "pass") == "a b "


def test_a_password_file_of_two_lines_is_refused(tmp_path):
    (tmp_path / "pass").write_text("# for Kafka\nsecret\n")
    with pytest.raises(SetupError, match="only the secret, on one line"):
        read_secret(tmp_path / "pass")


def flags(line):
    options = Options()
    options.parseOptions(line.split())
    return options


def test_each_flag_may_be_in_any_case_and_says_if_its_value_is_missing():
    names = [each[:-1] for each in Options().longOpt if each.endswith("=")]
    assert len(names) > 12
    for name in names:
        for typed in (f"--{name.upper()} 7", f"--{name.replace('-', '_')}=7", f"-{name} 7"):
            assert flags(typed) == flags(f"--{name} 7") != flags("")
        with pytest.raises(UsageError, match=f"--{name} needs a value"):
            flags(f"--{name} --port 1")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--schemas a.proto b.proto -p1", "--schemas a.proto --schemas b.proto --port 1"),
        ("--cassandra a --cassandra b, c", "--cassandra a,b,c"),
        ("--kafka a:1 b:1 --api OFF", "--kafka a:1,b:1 --api off"),
        ("--schema a --grpc 1 -p 2", "--schemas a --grpc-port 1 --port 2"),
        ("--interface ALL --metrics TCP:9", "--interface * --metrics tcp:9"),
        ("--kafka off --cassandra OFF", ""),
        ("-i::1 --ves 7", "--interface ::1 --ves-port 7"),
        ("--data-dir=~/d", f"--data-dir {Path.home()}/d"),
    ],
)
def test_flags_mean_what_was_meant(typed, meant):
    assert flags(typed).load() == flags(meant).load()


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("-n", "goes before `pbcollector`"),
        ("--pidfile=", "goes before `pbcollector`"),
        ("--retention 30d", "a setting for the file that --config names: it goes at the top"),
        ("--ca ca.pem", "--ca is no flag, but a setting"),
        ("--key server", "--key is no flag, but a setting"),
        ("--config=", "--config needs a value"),
        ("--hv-ves-config=", "--hv-ves-config needs a value"),
        ("--data-dir -n", "--data-dir needs a value"),
        ("-c a.toml -cb.toml", "--config is given twice"),
        ("--cassandra node 9042", "the Cassandra host '9042' should be HOST or HOST:PORT"),
        ("--casandra a", "try --cassandra"),
        ("pbtwist.toml", "goes after --config"),
        ("--port 0", "--port is '0', and should be \"off\", or a port from 1 to 65535"),
        ("--interface lo", "should be an IP address or host name of this machine"),
        ("--interface 127.0.0.1:3333", "with no port"),
        ("--interface 10.0.0.0/8", "should be an IP address"),
        ("--api 0.0.0.0", "a port on loopback from 1 to 65535, or HOST:PORT"),
        ("--kafka a:b", "--kafka: the broker 'a:b' should be HOST or HOST:PORT"),
    ],
)
def test_a_wrong_flag_is_explained(typed, advice):
    with pytest.raises((UsageError, SetupError), match=re.escape(advice)):
        flags(typed).load()


@pytest.mark.parametrize("flag", ["-c", "-config="])
def test_check_takes_no_letter_of_a_path_for_an_option_of_its_own(tmp_path, flag):
    result = CliRunner().invoke(main, ["check", f"{flag}{tmp_path}/No_Such.toml"])
    assert result.exit_code == 1
    assert f"can't read {tmp_path}/No_Such.toml" in result.stderr
