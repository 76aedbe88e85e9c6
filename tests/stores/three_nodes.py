"""Three nodes and two collectors. It needs 4 GB of memory, so it runs only when named: `make test-cluster`."""

from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest

from pbtwist.config.cassandra import CassandraSettings, Consistency
from testbed import jvm
from testbed.cassandra import cluster
from testbed.collector import Collector, wait_for
from testbed.stores import cassandra_store
from tests.released import keyspaces
from tests.released.support import read
from tests.stores.support import N, check, make_rows
from tests.stores.test_cassandra_migration import check_whole_and_compactable
from tests.stores.traffic import Traffic, audit, wait_for_more
from tests.support import need


@pytest.mark.timeout(600)
def test_losing_one_node_loses_nothing_and_stops_nothing(tmp_path, request):
    need(jvm.available(), "Java and Maven, to run Cassandra")
    with cluster(tmp_path) as nodes:
        # Started together, on different nodes, so that both try to create the schema.
        one, other = collectors = [Collector(tmp_path / f"collector{n}", *nodes[n].flags("shared")) for n in (0, 1)]
        for collector in collectors:
            collector.spawn()
            request.addfinalizer(collector.kill)
        wait_for(lambda: all(jvm.listening(collector.metrics_port) for collector in collectors), "the collectors")

        def all_go_on():
            for collector in collectors:
                wait_for_more(collector, 2000)
                assert collector.query("N.N", "COUNT(N)", where=[[{"name": "name", "value": "r7", "op": 1}]])

        with Traffic(one) as first, Traffic(other, 1_000_000) as second:
            all_go_on()
            with nodes[2].session() as session:
                assert session.cluster.metadata.keyspaces["shared"].replication_strategy.dc_replication_factors == {
                    "datacenter1": 3
                }
            said = [len(collector.log) for collector in collectors]
            nodes[2].pause()
            all_go_on()
            nodes[2].resume()
            all_go_on()
            nodes[0].kill()  # the only one that the first collector was told of
            all_go_on()
            nodes[0].start()
            for node in nodes:
                node.wait_until(lambda node=node: node.nodetool("status").count("\nUN ") == 3)
            nodes[1].kill()  # now each read has one replica that missed some writes
            all_go_on()
        for collector, traffic in [(one, first), (other, second)]:
            collector.settle(len(traffic.sent))
        for collector, length in zip(collectors, said, strict=True):
            audit(collector, [*first.sent, *second.sent])
            assert "Cassandra at" not in collector.log[length:]


@pytest.mark.timeout(600)
def test_collectors_on_different_nodes_upgrade_together_and_compact_without_one(tmp_path, reactor, opened):
    need(jvm.available(), "Java and Maven, to run Cassandra")
    dump = read("keyspace")
    dump["ddl"][0] = dump["ddl"][0].replace(": 1}", ": 3}")
    with cluster(tmp_path) as nodes, ThreadPoolExecutor(3) as pool:
        keyspace = keyspaces.load(nodes[0], dump)
        settings = [CassandraSettings(hosts=(node.address,), keyspace=keyspace) for node in nodes]
        stores = list(pool.map(lambda each: opened(cassandra_store(reactor, each)), settings))
        nodes[2].kill()
        with nodes[0].session() as session:
            check_whole_and_compactable(stores[1], session, keyspace, tmp_path)


@pytest.mark.timeout(600)
def test_every_consistency_works(tmp_path, reactor, opened):
    need(jvm.available(), "Java and Maven, to run Cassandra")
    with cluster(tmp_path) as nodes:
        for run, level in enumerate(["THREE", *get_args(Consistency)]):
            settings = CassandraSettings(hosts=(nodes[0].address,), consistency=level)
            assert "replication 3" in check(settings, None)
            (store := opened(cassandra_store(reactor, settings))).write(make_rows({N: [run]}, run=run))
            wait_for(lambda store=store, run=run: store.read(N) == list(range(run + 1)), f"the row, at {level}")
