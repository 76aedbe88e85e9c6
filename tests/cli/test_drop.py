"""`pbtwist drop` takes what was meant, and no more or less."""

from tests.support import proto

SITE = """syntax = "proto3"; package site;
message Router { string name = 1; repeated Port ports = 2; message Card { string slot = 1; } }
message Port { string port = 1; repeated Queue queues = 2; }
message Queue { uint32 drops = 1; }
message RouterLog { string text = 1; }"""
ROUTER, PORTS, QUEUES = (f"StatTable.site.Router.site.Router{tail}" for tail in ("", ".ports", ".ports.queues"))
OTHERS = ["StatTable.site.Router.Card.site.Router.Card", "StatTable.site.RouterLog.site.RouterLog"]


def test_a_type_goes_with_all_its_tables_and_nothing_else(start):
    collector, site = start(config='[types."site.Router.ports"]\nretention = "2w"'), proto(SITE)
    router = site.envelope("site.Router", {"name": "secret", "ports": [{"port": "a", "queues": [{"drops": 1}]}]})
    collector.send_tcp(router, site.envelope("site.Router.Card", {"slot": "1"}), site.envelope("site.RouterLog", {}))
    collector.settle(3)

    def left():
        return sorted(collector.cli("tables", "-f", "names").stdout.split())

    assert collector.cli("tables").stdout.count(", kept for 14 days\n") == 2
    for wrong in (["--type", "site"], ["--type", "Router"], ["--type", "site.Route"]):
        refused = collector.cli("drop", "--yes", *wrong)
        assert refused.returncode == 1
        assert f"no stored type has the whole name '{wrong[1]}'; the nearest are:\n  site.Router" in refused.stderr
    assert "either a TABLE or --type" in collector.cli("drop", "--yes", "queues", "--type", "site.Router").stderr
    asked = collector.cli("drop", "--type", "site.Router", input="n\n").stderr
    assert [line.partition(",")[0] for line in asked.splitlines()[:3]] == [ROUTER, PORTS, QUEUES]
    assert "Drop these 3 tables?" in asked
    assert left() == sorted([ROUTER, PORTS, QUEUES, *OTHERS])

    alone = collector.cli("drop", "--yes", ROUTER)
    assert alone.stdout == f"Dropped {ROUTER}\n"
    assert alone.stderr.endswith(f"`pbtwist drop --type site.Router` takes them too:\n  {PORTS}\n  {QUEUES}\n")
    assert collector.cli("drop", "--type", "site.Router", input="y\n").stdout.count("Dropped") == 2
    assert left() == OTHERS
