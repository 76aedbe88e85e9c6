"""A consumer whose data folder is restored from a backup, while its rows are in Cassandra."""

import shutil
from contextlib import closing

from confluent_kafka import Consumer, TopicPartition

from testbed.collector import wait_for
from tests.sources.test_consumers import SOURCE, expect, produce, reading, settings


def test_a_backup_on_cassandra_reads_again_just_what_the_lost_journal_held(start, kafka, cassandra, tmp_path):
    def read_up_to(last, first):
        produce(kafka, topic, [reading("restored", n) for n in range(first, last + 1)], partition=0)
        wait_for(lambda: kafka.committed(topic, f"of-{topic}") == [last], "the offset")

    def said_delivered():
        with closing(Consumer({"bootstrap.servers": kafka.address, "group.id": f"of-{topic}"})) as consumer:
            return consumer.committed([TopicPartition(topic, 0)], 30)[0].metadata.split()[-1]

    (tmp_path / "other.proto").write_text(SOURCE)
    topic = kafka.create_topic(partitions=1)
    collector = start(*cassandra.flags(), config=settings(kafka, topic))
    read_up_to(100, 1)
    collector.cli("backup", tmp_path / "copy").check_returncode()
    read_up_to(200, 101)
    wait_for(lambda: said_delivered() == "200", "the group to be told what is stored")
    collector.hold()
    read_up_to(300, 201)
    collector.kill()
    shutil.rmtree(collector.data_dir)
    (tmp_path / "copy").rename(collector.data_dir)
    collector.start()
    expect(collector, "restored", range(1, 301))
    assert "up to the offset 300" in collector.log and "reads on from 200" in collector.log
