"""The overview as time passes, in this process and on a Clock."""

import random
import re
from collections import Counter
from types import SimpleNamespace

import pyarrow as pa
import pytest

from pbtwist.core.batches import STORE, Additions, Reject
from pbtwist.core.errors import Outage
from pbtwist.core.rows import ARRIVED
from pbtwist.journal import rejects
from pbtwist.runtime import losses
from pbtwist.runtime.losses import Losses, LossKind
from pbtwist.status import wording, written
from pbtwist.status.overview import Overview
from testbed.decoder import ARRIVAL, Decoder
from tests.examples import EXAMPLE, example
from tests.sinks.simulation import Life, ListSink, SegmentStore
from tests.support import ROOT, proto


def start(folder):
    life = Life(folder, lambda context: SegmentStore(context, {}), sinks=[lambda context: ListSink(context, "a", [])])
    life.overview = Overview(life.root, life.journal, life.senders, SimpleNamespace(targets=[]), life.rows)
    life.overview.setServiceParent(life.root)
    inlet = life.inlet("raw", ["a"])
    feed = life.feed(inlet)
    life.send = lambda sender, count=1: inlet.add(feed, [b"x"] * count, count, sender)
    return life


def listed(life, field):
    return {each["address"]: each[field] for each in life.wait(life.overview.list_senders(True))["senders"]}


def reject(sender, reason="malformed", detail=""):
    return Reject(reason, detail, sender, 1, "envelope", b"x", STORE)


def test_rates_are_right_for_steady_senders_and_for_bursts_whenever_they_are_read(tmp_path):
    life = start(tmp_path / "0")
    life.run(0.3)
    for second in range(200):
        life.send("steady", 10)
        for name, period, phase in (("half", 30, 7), ("whole", 60, 29)):
            if second % period == phase:
                life.send(name, 120)
        if second < 40:
            life.send("stopped")
        life.run(1)
        rates = listed(life, "messages_per_second")
        assert second < 5 or rates["steady"] == pytest.approx(10, rel=0.02)
        assert second < 100 or rates == pytest.approx({"steady": 10, "half": 4, "whole": 2, "stopped": 0})


def test_a_sender_goes_from_losing_to_silent_and_its_rejects_outlive_a_restart(tmp_path):
    life = start(tmp_path / "0")
    life.wait(life.journal.add(Additions(rejects=[reject("once")] * 150)))
    for _ in range(3):
        life.send("once"), life.send("fine"), life.send("stops")
        life.run(1)
    assert list(listed(life, "state").items()) == [("once", "losing"), ("fine", "ok"), ("stops", "ok")]
    life.run(590)
    life.send("once"), life.send("fine")
    life.run(20)
    expected = [("stops", "silent"), ("once", "warning"), ("fine", "ok")]
    assert list(listed(life, "state").items()) == expected
    assert [(each["count"], each["recent"]) for each in life.overview.summary(True)["losses"]] == [(150, False)]
    later, life = life.clock.seconds(), start(life.end())
    life.clock.advance(later)
    life.run(1)
    assert list(listed(life, "state").items()) == expected
    assert listed(life, "rejects")["once"] == 150


def test_a_sender_is_silent_when_it_is_overdue_by_its_own_habit_which_outlives_a_restart(tmp_path):
    life, minute, silent = start(tmp_path / "0"), 60, {}
    reports = {
        "steady": lambda at: at < 30 * minute,
        "quarterly": lambda at: at % (15 * minute) < minute and at < 130 * minute and at // minute != 45,
        "back briefly": lambda at: at < 20 * minute or 100 * minute <= at < 102 * minute,
    }
    for at in range(0, 170 * minute, 30):
        if at == 55 * minute:
            later, life = life.clock.seconds(), start(life.end())
            life.clock.advance(later)
        for name in (name for name, sends in reports.items() if sends(at)):
            life.send(name)
        life.run(0.1)
        for name in (name for name, state in listed(life, "state").items() if state == "silent"):
            silent.setdefault(name, set()).add(at // minute)
        life.clock.advance(29.9)
    assert silent["steady"] == set(range(31, 170))
    # Its habit is not known until its second report, and one report that is lost is no silence.
    assert silent["quarterly"] == {*range(10, 15), *range(157, 170)}
    assert silent["back briefly"] == {*range(21, 100), *range(111, 170)}


def test_a_sender_that_reports_seldom_is_losing_until_a_report_gets_through(tmp_path):
    life, states = start(tmp_path / "0"), []
    for is_rejected in (False, True, False):
        life.send("r1")
        life.wait(life.journal.add(Additions(rejects=[reject("r1")] * is_rejected)))
        life.run(1)
        life.clock.advance(890)
        states.append(listed(life, "state")["r1"])
    assert states[1:] == ["losing", "warning"]


def test_a_gnmi_target_that_streams_is_not_silent_however_long_nothing_changes(tmp_path):
    life = start(tmp_path / "0")
    target = SimpleNamespace(address="r1", state="streaming", dial=SimpleNamespace(target="r1:57400"), number=1)
    vars(target).update(failures=0, failed_at=0, last_error=None)
    life.overview._subscriptions.targets.append(target)
    life.send("r1")
    life.run(1)
    life.clock.advance(86400)
    assert listed(life, "state") == {"r1": "ok"}
    target.state = "connecting"
    assert listed(life, "state") == {"r1": "silent"}


def test_only_messages_that_have_waited_are_a_backlog(tmp_path):
    life = start(tmp_path / "0")
    sink, deliver = life.sinks["a"], life.sinks["a"].deliver
    sink.round_period, seen, is_away = 0.6, [], False

    async def away(round):
        async def attempt():
            if is_away:
                raise Outage("no route to db.internal")
            return await deliver(round)

        return await round.retry(attempt)

    sink.deliver = away
    for step in range(400):
        is_away = 100 <= step < 200
        life.send("a", 1000)
        life.run(0.1)
        seen.append((life.overview.summary(True), life.journal.pending()["a"]))
    assert max(waiting for _, waiting in seen[:100]) > 3000
    assert not any(summary["backlog"] for summary, _ in seen[:130] + seen[-50:])
    assert all(summary["backlog"] == [{"sink": "a", "messages": waiting}] for summary, waiting in seen[170:200])
    assert "db.internal" in seen[199][0]["trouble"][0]


def test_evicted_rejects_are_a_loss_of_their_sender(tmp_path, monkeypatch):
    monkeypatch.setattr(rejects, "MAX_WEIGHT", 200_000)
    life = start(tmp_path / "0")
    life.wait(life.journal.add(Additions(rejects=[reject("light"), *[reject("heavy")] * 1000])))
    heavy, light = (life.wait(life.overview.sender(each, True)) for each in ("heavy", "light"))
    assert 0 < heavy["rejects"] < 150
    found = {each["kind"]: each["count"] for each in heavy["losses"]}
    assert found == {"rejected": 1000, "evicted": 1000 - heavy["rejects"]}
    assert [each["kind"] for each in light["losses"]] == ["rejected"]


@pytest.mark.parametrize("private", [True, False])
def test_the_error_of_a_sink_is_private_wherever_a_reject_shows(tmp_path, private):
    life = start(tmp_path / "0")
    made = [reject("r1", "backlog", "no route to db.internal"), reject("r1", detail="not an envelope")]
    life.wait(life.journal.add(Additions(rejects=made)))
    overview = life.overview
    asked = [overview.list_senders(private), overview.sender("r1", private)]
    asked += [overview.reject_groups({}, private), overview.newest_rejects({}, private)]
    for answer in map(str, [overview.summary(private), *map(life.wait, asked)]):
        assert ("db.internal" in answer, "not an envelope" in answer) == (private, True)


def test_a_flood_of_addresses_and_names_is_bounded_and_the_totals_stay_whole():
    record = Losses(lambda: 0)
    for n in range(3 * losses.MAX_OF_SENDERS):
        record.count(LossKind.UNKNOWN_FIELDS, f"{n}" + "x" * 300, sender=f"stranger {n}", detail="y" * 1000)
        if n % 1000 == 0:
            record.count(LossKind.GAP, by=2, sender="regular")
    totals = record.by_reason(LossKind.UNKNOWN_FIELDS)
    assert (len(totals), sum(totals.values())) == (losses.MAX_REASONS + 1, 3 * losses.MAX_OF_SENDERS)
    assert len(record.of_senders) == losses.MAX_OF_SENDERS
    assert record.of_senders["regular", LossKind.GAP, ""].count == 120
    assert max(len(each.reason + each.detail) for each in record.of_senders.values()) == 700


@pytest.mark.parametrize("most", [1000, 30])
def test_each_senders_tables_agree_with_its_rows_and_the_stalest_are_forgotten(monkeypatch, most):
    monkeypatch.setattr(written, "_MAX_UNMERGED_PARTS", 3)
    monkeypatch.setattr(written, "MAX_PAIRS", most)
    chance, decoder, record = random.Random(most), Decoder(), written.Written()
    rows, times, senders = Counter(), {}, [f"10.0.0.{n}" for n in range(40)]
    for round in range(1, 21):
        chosen = ["regular", *chance.choices(senders, k=chance.choice([1, 10]))]
        sent = [(sender, chance.randint(sender == "regular", 2), chance.randint(1, 10**15)) for sender in chosen]
        inner = {"tm_inner_name": "a"}
        frames = [
            proto(EXAMPLE).envelope("TestMessage", {"tm_name": "", "tm_inner": [inner] * n}, t) for _, n, t in sent
        ]
        parts = decoder.decode(*frames, senders=chosen).parts
        for part in parts:
            part.columns[ARRIVED] = pa.array([round] * part.size)
        record.saw(parts)
        for sender, count, time in sent:
            for table, n in [("TestMessage", 1), *[("TestMessage.tm_inner", count)] * bool(count)]:
                rows[sender, table] += n
                times[sender, table] = round, time
    found = {(each, share.table.stat_attr): share[1:] for each in ["regular", *senders] for share in record.of(each)}
    expected = {key: (count, *times[key]) for key, count in rows.items()}
    assert record.rows.total() == rows.total()
    assert record.messages.total() == sum(n for (_, table), n in rows.items() if table == "TestMessage")
    if most > len(expected):
        assert found == expected
    else:
        assert len(found) == most
        assert all(found[key] == expected[key] for key in expected if key[0] == "regular")


def test_a_clock_is_off_only_while_all_of_a_senders_recent_tables_say_so():
    decoder, record, hour = Decoder(), written.Written(), 3_600_000_000
    types = proto('syntax = "proto3"; message A { int32 n = 1; } message B { int32 n = 1; }')

    def store(sender, name, offset, later=0):
        (part,) = decoder.decode(types.envelope(name, {"n": 1}, ARRIVAL + later + offset), senders=[sender]).parts
        part.columns[ARRIVED] = pa.array([ARRIVAL + later])
        record.saw([part])

    assert record.clock_offsets() == {}
    store("on change", "A", -50 * hour), store("on change", "B", 1000)
    store("mended", "A", hour), store("mended", "A", 0)
    store("broken since", "A", 0), store("broken since", "B", -2 * hour, later=hour)
    store("ahead", "A", 3 * hour), store("ahead", "B", hour)
    assert record.clock_offsets() == {"broken since": -2 * hour, "ahead": hour}


def test_a_reject_that_is_retried_is_lost_only_if_it_fails_again_and_then_only_once(tmp_path):
    life = start(tmp_path / "0")
    good = Reject("unknown_type", "", "mended", 1, "envelope", example(), STORE)
    life.wait(life.journal.add(Additions(rejects=[good, reject("broken")] * 20)))
    life.wait(life.journal.retry({}))
    life.drain()
    assert [each["text"] for each in life.overview.summary(True)["losses"]] == ["20 messages rejected as malformed"]
    assert listed(life, "rejects") == {"broken": 20}


def test_every_reason_in_the_source_has_advice():
    source = "".join(path.read_text() for path in (ROOT / "pbtwist").rglob("*.py"))
    rejected = re.findall(r'(?:Refusal|Fault|abandon|cut_off|guard|_break)\(\s*"([a-z_]+)"(?:,|\))', source)
    rejected += re.findall(r'overflow_reason = "(\w+)"', source) + re.findall(r'_limit\([^"\n]*"(\w+)"', source)
    refused = re.findall(r'turn_away\([\w.]+, "(\w+)"', source)
    assert len(set(rejected)) > 18 and len(set(refused)) > 5
    assert [reason for reason in rejected if not wording.advice(LossKind.REJECTED, reason)] == []
    assert [reason for reason in refused if not wording.advice(LossKind.REFUSED, reason)] == []
