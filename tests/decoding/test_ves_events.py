"""Headers and perf3gpp results, read by the batch, against a plain reading of one event at a time."""

import random
import re
import subprocess
import sys

import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError

from pbtwist import ves
from pbtwist.decoding.ves_headers import _may_have_unknown_fields, read_headers, read_keys
from pbtwist.wire.framing import write_varint
from pbtwist.wire.unknown_fields import as_java_writes
from tests.support import samples

NEEDED = (1, 2, 4, 5, 6, 8, 9, 14, 16, 18)


def plain_route(data):
    try:
        header = ves.VesEvent.FromString(data).commonEventHeader
    except DecodeError:
        return None
    if set(NEEDED) - {field.number for field, _ in header.ListFields()}:
        return None
    if not re.fullmatch(r"7\.[0-9].*", header.vesEventListenerVersion):
        return None
    return header.stndDefinedNamespace if header.domain == "stndDefined" else header.domain


def routes(events):
    headers = read_headers(pa.array(events, pa.binary()))
    found = dict(zip(headers.places.tolist(), headers.routes.to_pylist(), strict=True))
    assert sorted([*found, *headers.faults]) == list(range(len(events)))
    return [found.get(place) for place in range(len(events))]


@pytest.mark.parametrize("number", NEEDED)
def test_a_header_that_lacks_a_needed_field_is_told_which(number):
    event = ves.event("perf3gpp", "gnb-1")
    name = ves.CommonEventHeader.DESCRIPTOR.fields_by_number[number].name
    event.commonEventHeader.ClearField(name)
    assert read_headers(pa.array([event.SerializeToString()])).faults == {0: f"the header lacks {name}"}


def test_listener_versions():
    versions = {
        "7.0": True,
        "7.2.1": True,
        "7.10 beta": True,
        "7": False,
        "7.": False,
        "7.x": False,
        "17.0": False,
        "7.0\n": False,
    }
    events = [ves.event("d", "s", vesEventListenerVersion=each).SerializeToString() for each in versions]
    assert [route == "d" for route in routes(events)] == list(versions.values())


def test_a_key_drops_zeros_and_keeps_fields_from_a_newer_sender():
    header = ves.event("d", "s").commonEventHeader.SerializeToString()
    newer, zero_sequence = b"\xa2\x01\x01x", b"\x18\x00"
    sent = newer + zero_sequence + header
    assert read_keys([pa.array([b"\x0a" + bytes([len(sent)]) + sent])])[0] == [header + newer]


def plain_key(event):
    whole = (header := ves.decode(event).commonEventHeader).SerializeToString()
    header.DiscardUnknownFields()
    return whole[: header.ByteSize()] + as_java_writes(whole[header.ByteSize() :])


@pytest.mark.parametrize("namespace", ["", "beat", "n" * 130])
@pytest.mark.parametrize("version", ["7.2", "7.2" + "0" * 130])
@pytest.mark.parametrize(
    "last", [b"\xa2\x01\x00", b"\x9a\x02\x01x", b"\xa2\x01\x06\x92\x01\x037.2", b"\xa2\x01\x07\x9a\x01\x04beat"]
)
def test_one_header_with_unknown_fields_is_found_even_if_they_look_like_known_ones(namespace, version, last):
    header = ves.event("d", "s", vesEventListenerVersion=version, stndDefinedNamespace=namespace).commonEventHeader
    plain, higher = header.SerializeToString(), b"\xa0\x06\x01"
    headers = [plain, plain + higher + last, plain]
    events = pa.array([b"\x0a" + write_varint(len(each)) + each for each in headers])
    assert read_keys([events])[0] == [plain, plain + last + higher, plain]


def test_one_doubtful_header_does_not_get_the_others_searched_for_unknown_fields():
    events = [ves.event("d", "s", stndDefinedNamespace=each, lastEpochMicrosec=1 << 50) for each in ("", "beat", "")]
    events.insert(1, ves.event("d", "s", sourceId=b"an id with \x92\x01 by chance"))
    keys = [each.commonEventHeader.SerializeToString() for each in events]
    assert _may_have_unknown_fields(pa.array(keys)).tolist() == [1]
    assert read_keys([pa.array([each.SerializeToString() for each in events])])[0] == keys


def test_damaged_events_are_judged_as_protobufs_own_parser_judges_them():
    chance = random.Random(2)
    fixed = {"eventId": "id", "lastEpochMicrosec": 1 << 50}
    sound = [
        ves.event(domain, "gnb-é", b"\xff\xff", stndDefinedNamespace=namespace, **fixed).SerializeToString()
        for domain in ("perf3gpp", "stndDefined")
        for namespace in ("", "beat")
    ]
    verdicts = set()
    for _ in range(200):
        events = []
        for _ in range(chance.choice([1, 2, 60])):
            data = bytearray(chance.choice(sound) + chance.choice([b"", *sound]))
            for _ in range(chance.choice([0, 1, 1, 3])):
                data[chance.randrange(len(data))] = chance.randrange(256)
            events.append(bytes(data[: chance.choice([None, None, chance.randrange(1, len(data))])]))
        expected = [plain_route(event) for event in events]
        assert routes(events) == expected
        valid = [event for event, route in zip(events, expected, strict=True) if route is not None]
        if valid:
            assert read_keys([pa.array(valid)])[0] == list(map(plain_key, valid))
        verdicts.update(expected)
    assert {None, "", "perf3gpp", "beat"} <= verdicts


@pytest.mark.parametrize("header_size", [0, 60, 20_000, 2_200_000])
@pytest.mark.parametrize("payload_size", [0, 127, 128, 16_384, 2_200_000])
def test_lengths_of_every_width(header_size, payload_size):
    event = ves.event("d", "s", b"\x0a" * payload_size, sourceId=bytes(header_size))
    data = event.SerializeToString()
    assert routes([data, data[:-1], data + b"\x00", data]) == ["d", None, None, "d"]
    assert read_keys([pa.array([b"x", data])[1:]])[0] == [event.commonEventHeader.SerializeToString()]


def plain_measurements(event):
    def item(items, number):
        return str(items[number - 1]) if 1 <= number <= len(items) else f"#{number}"

    def chosen(message, oneof):
        return getattr(message, name) if (name := message.WhichOneof(oneof)) else None

    header, collection = event.commonEventHeader, ves.Perf3gppFields.FromString(event.eventFields).measDataCollection
    for info in collection.measInfo:
        group = chosen(info, "MeasInfoId")
        for value in info.measValues:
            instance = chosen(value, "MeasObjInstId")
            for position, result in enumerate(value.measResults, 1):
                yield (
                    *(header.lastEpochMicrosec, header.sourceName, header.eventName, collection.measuredEntityDn),
                    "" if group is None else str(group),
                    item(collection.measObjInstIdList, instance) if isinstance(instance, int) else instance or "",
                    item(info.sMeasTypes.sMeasType or info.iMeasTypes.iMeasType, result.p or position),
                    None if result.HasField("isNull") else chosen(result, "xValue"),
                    value.suspectFlag,
                )


def random_event(chance):
    def some(make):
        return [make() for _ in range(chance.choice([0, 1, 2, 4]))]

    def word():
        return chance.choice(["", "a", "b", "ü", "cell=1"])

    def number():
        return chance.choice([0, 0, 1, 2, 3, 2**32 - 1])

    def result():
        integer = chance.choice([0, -(2**63), 2**63 - 1])
        return {"p": number()} | chance.choice([{}, {"iValue": integer}, {"rValue": chance.random()}, {"isNull": True}])

    def value():
        instance = chance.choice([{}, {"sMeasObjInstId": word()}, {"measObjInstIdListIdx": number()}])
        return {"measResults": some(result), "suspectFlag": chance.random() < 0.3} | instance

    def info():
        types = [{}, {"sMeasTypes": {"sMeasType": some(word)}}, {"iMeasTypes": {"iMeasType": some(number)}}]
        group = chance.choice([{}, {"iMeasInfoId": number()}, {"sMeasInfoId": word()}])
        return {"measValues": some(value)} | group | chance.choice(types)

    collection = {"measuredEntityDn": word(), "measObjInstIdList": some(word), "measInfo": some(info)}
    return ves.event(
        "perf3gpp", word(), ves.Perf3gppFields(measDataCollection=chance.choice([None, *[collection] * 5]))
    )


def test_indexes_resolve_as_in_a_plain_walk():
    chance = random.Random(3)
    total = 0
    for _ in range(150):
        events = [random_event(chance) for _ in range(chance.choice([1, 1, 3, 20]))]
        expected = [row for event in events for row in plain_measurements(event)]
        found = [tuple(each) for each in ves.measurements(event.SerializeToString() for event in events)]
        assert repr(found) == repr(expected)  # so that 1 differs from 1.0
        total += len(found)
    assert total > 1000


def test_what_is_built_reads_back():
    results = {"cell=1": {"users": 3, "load": 0.5}, "cell=2": {"load": None}}
    event = ves.perf3gpp("gnb-1", results, group="RRC", entity="ME=1", period=900, lastEpochMicrosec=10**15)
    assert event.commonEventHeader.startEpochMicrosec == 10**15 - 900 * 10**6
    assert list(ves.measurements([event.SerializeToString()])) == [
        (10**15, "gnb-1", "perf3gpp", "ME=1", "RRC", instance, name, value, False)
        for instance, values in results.items()
        for name, value in values.items()
    ]


def test_a_bad_event_is_reported_and_another_domains_is_passed_over():
    good = ves.perf3gpp("gnb-1", {"cell": {"users": 3}})
    half_bad = ves.event("perf3gpp", "gnb-2", good.eventFields + b"\x12\x03\x3a\x01\xff").SerializeToString()
    values = [half_bad, b"\xff", ves.event("other", "gnb-3", b"\xff").SerializeToString(), good.SerializeToString()]
    errors = []
    assert [each.sourceName for each in ves.measurements(values, lambda *error: errors.append(error))] == ["gnb-1"]
    assert errors == [(half_bad, "the event holds a bad MeasInfo"), (b"\xff", "the event holds a bad VesEvent")]
    with pytest.raises(ValueError, match="a bad MeasInfo"):
        list(ves.measurements(values))


def test_onaps_own_measurement():
    (found,) = ves.measurements([(samples("hvves") / "perf3gpp.wtp").read_bytes()[12:]])
    assert found[1:] == ("sampleSourceName", "sampleEventName01", "sampleEntityDn", "1", "#1", "1", 63888, False)


def test_the_package_is_light():
    code = "import sys, pbtwist.ves; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "pbtwist.ves" in loaded
    assert not {"twisted", "confluent_kafka", "pyarrow", "duckdb"} & set(loaded)
