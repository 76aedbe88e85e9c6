"""A cluster of two brokers, of which one is away."""

from confluent_kafka.admin import NewTopic

from testbed import jvm
from testbed.collector import free_port, wait_for
from testbed.kafka import Kafka
from tests.support import need
from tests.ves.support import events, reach, send, values, wire


def test_the_log_names_too_few_replicas_and_the_events_wait_for_them(start, tmp_path):
    need(jvm.available(), "Java and Maven, to run Kafka")
    with Kafka(tmp_path / "first") as first, Kafka(tmp_path / "second", joins=first) as second:
        admin = first.admin()
        topic = NewTopic("PM", 1, replica_assignment=[[1, 2]], config={"min.insync.replicas": "2"})
        admin.create_topics([topic])["PM"].result(60)
        settings = f"kafka.brokers = '{first.address}'\nves = {{rows = false, domains.perf3gpp.topic = 'PM'}}"
        collector = start("--ves-port", port := free_port(), config=settings)
        second.stop()
        wait_for(lambda: admin.list_topics("PM", 10).topics["PM"].partitions[0].isrs == [1], "the replica to be missed")
        send(collector, wire(sent := events(100)), port)
        collector.wait_for_log("partition 0 of PM has only 1 of its 2 replicas in sync")
        assert collector.metric("hvves_messages_sent_total") == 0
        second.start()
        reach(collector, 100, "hvves_messages_sent_total")
        assert values(first, "PM") == sorted(sent)
