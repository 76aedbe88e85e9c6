"""What the API and the commands say of senders and losses, against what was done to a real collector."""

import json
import shlex
import time

import pytest

from testbed.collector import http
from tests.status import troubled as t
from tests.status.troubled import status
from tests.web.support import get


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with t.troubled_collector(tmp_path_factory.mktemp("troubled")) as collector:
        yield collector


def counts(losses):
    return {(each["kind"], each["reason"]): each["count"] for each in losses}


def test_every_loss_is_counted_once_and_top_agrees(collector):
    found = status(collector)
    assert counts(found["losses"]) == {
        ("rejected", "unknown_type"): 151,
        ("rejected", "malformed"): 1,
        ("rejected", "truncated"): 1,
        ("dropped", "not_allowed"): 12,
        ("refused", "not_allowed"): 1,
        ("kernel", str(collector.small_port)): collector.drops,
        ("gap", ""): 6,
        ("unknown_fields", "TelemetryStream"): 1,
    }
    assert all(each["advice"] and each["recent"] for each in found["losses"])
    assert (found["trouble"], found["backlog"]) == (["1 of 2 gNMI targets failed"], [])
    assert found["now"] == pytest.approx(time.time() * 1e6, abs=30e6)
    top = json.loads(collector.cli("top", "--json", "-n", 1, "--interval", 0.1, "--lines", 20).stdout)
    assert sorted(top["losses"].values()) == sorted(counts(found["losses"]).values())
    assert top["trouble"] == found["trouble"]
    assert (t.BARRED, "12 datagrams dropped as not_allowed") in [(e["sender"], e["text"]) for e in top["sender_losses"]]


def test_the_list_has_senders_that_never_got_in_and_the_worst_come_first(collector):
    found = status(collector, "/senders")
    assert [(each["address"], each["state"]) for each in found["senders"]] == [
        *((each, "losing") for each in (t.FLOODING, t.GARBLING, t.BARRED, t.GAPPY, t.CUT_SHORT, "localhost")),
        *((each, "warning") for each in (t.NEWER, t.SLOW_CLOCK)),
        *((each, "ok") for each in ("127.0.0.1", t.HEALTHY)),
    ]
    assert found["states"] == {"losing": 6, "silent": 0, "warning": 2, "ok": 2}
    for search, address in (("0.0.5%20", t.BARRED), (collector.target, "127.0.0.1"), ("LOCAL", "localhost")):
        assert [each["address"] for each in status(collector, f"/senders?search={search}")["senders"]] == [address]


def test_each_sender_has_its_own_trouble_and_no_other(collector):
    def sender(address):
        return status(collector, f"/senders/{address}")

    healthy = sender(f"::FFFF:{t.HEALTHY}")
    assert (healthy["messages"], healthy["losses"], healthy["clock_offset"]) == (3, [], None)
    tables = {each["table"]: each["rows"] for each in healthy["tables"]}
    assert tables == {"StatTable.Switch.Switch": 3, "StatTable.Switch.Switch.ports": 9}
    barred = sender(t.BARRED)
    assert barred["last_seen"] is None
    assert counts(barred["losses"]) == {("dropped", "not_allowed"): 12, ("refused", "not_allowed"): 1}
    assert counts(sender(t.GAPPY)["losses"]) == {("gap", ""): 6}
    assert [each["detail"] for each in sender(t.NEWER)["losses"]] == ["field numbers 9, 10"]
    assert sender(t.SLOW_CLOCK)["clock_offset"] == pytest.approx(-3 * 3600e6, abs=90e6)
    assert [(each["target"], each["state"]) for each in sender("127.0.0.1")["targets"]] == [
        (collector.target, "streaming")
    ]
    code, text = http(f"{collector.api}/analytics/status/senders/10.1.1.1%1b", headers={"X-Auth-Token": t.FULL})
    assert (code, text.startswith(b"Nothing is known of 10.1.1.1\\x1b.")) == (404, True)


def test_one_senders_150_rejects_hide_no_others(collector):
    found = status(collector, "/rejects")
    groups = {(each["sender"], each["reason"]): each for each in found["groups"]}
    assert {key: each["messages"] for key, each in groups.items()} == {
        (t.FLOODING, "unknown_type"): 150,
        (t.GARBLING, "unknown_type"): 1,
        (t.GARBLING, "malformed"): 1,
        (t.CUT_SHORT, "truncated"): 1,
    }
    assert (found["messages"], found["group_count"], groups[t.CUT_SHORT, "truncated"]["retry"]) == (153, 4, None)
    assert collector.cli("rejects", "--dump", groups[t.CUT_SHORT, "truncated"]["id"]).stdout.endswith("cut")
    assert status(collector, f"/rejects?sender={t.GARBLING}&reason=malformed")["groups"] == [
        groups[t.GARBLING, "malformed"]
    ]
    own = get(collector, f"/analytics/rejects?sender={t.GARBLING}", headers={"X-Auth-Token": t.READING})
    assert [each["reason"] for each in own] == ["unknown_type", "malformed"]
    lines = collector.cli("rejects", "--summary", "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == found["groups"]
    text = collector.cli("rejects", "--summary").stdout
    assert all(each["advice"] in text for each in found["groups"])
    assert "\x1b" not in text


def test_the_token_for_reading_sees_losses_and_nothing_of_the_set_up(collector):
    settings = collector.config_file.read_text()
    collector.reload(settings.replace("junos.proto", "private/plans.proto"))
    full, reading = (status(collector, token=token) for token in (t.FULL, t.READING))
    assert "plans.proto" in str(full["trouble"])
    assert "plans.proto" not in str(reading)
    assert reading["trouble"][0].startswith("the collector reports 2 problems")
    assert reading["losses"] == full["losses"]
    full, reading = (status(collector, "/senders/localhost", token)["targets"][0] for token in (t.FULL, t.READING))
    assert ("refused" in full["last_error"], reading["last_error"]) == (True, "unreachable")
    for path in ("", "/senders", "/senders/localhost", "/rejects"):
        assert http(f"{collector.api}/analytics/status{path}")[0] == 401


def test_the_command_that_is_offered_retries_just_that_group(collector):
    (group,) = status(collector, f"/rejects?sender={t.FLOODING}")["groups"]
    assert collector.cli(*shlex.split(group["retry"])[1:]).stdout.startswith("Fed 150 messages in again\n")
