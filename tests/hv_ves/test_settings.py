import json

import pytest

from pbtwist.config.routes import plan_routes
from pbtwist.config.settings import load_config
from pbtwist.core.errors import SetupError
from pbtwist.hv_ves.settings import load_hv_ves_config
from pbtwist.sinks.kafka.producer import Cluster

YAML = """\
logLevel: INFO
server.idleTimeoutSec: 300
security.sslDisable: true
streams_publishes:
  perf3gpp: &kafka
    type: kafka
    aaf_credentials: {username: ves, password: 0123}
    kafka_info:
      bootstrap_servers: ${BROKERS}
      topic_name: HV_VES_PERF3GPP
      max_payload_size_bytes: 2097152
  ves-3gpp-heartbeat:
    <<: *kafka
    aaf_credentials:
    kafka_info: {bootstrap_servers: "other:9092", topic_name: BEATS}
  dmaap:
    type: message_router
"""
JAAS = r'org.apache.kafka.ScramLoginModule required username="hv-ves" password="a \"b\" username=c;";'


@pytest.fixture
def load(tmp_path):
    def load(text=YAML, base=None, save=str.encode, **environ):
        (tmp_path / "base.json").write_bytes(save(json.dumps(base or {"server.listenPort": 7000}, indent=2)))
        (tmp_path / "app.yaml").write_bytes(save(text))
        environ = {"CBS_CLIENT_CONFIG_PATH": str(tmp_path / "app.yaml"), "BROKERS": "a:9092, b:9092"} | environ
        return load_hv_ves_config(tmp_path / "base.json", environ)

    return load


def test_the_yaml_file_overrides_the_json_file(load):
    config = load(
        base={"server.listenPort": 7000, "server.idleTimeoutSec": 9, "new": 1}, VESHV_HEALTH_CHECK_API_PORT="7001"
    )
    assert (config.ves.port, config.ves.idle_timeout, config.ves.reread, config.ves.max_payload) == (
        7000,
        300,
        5,
        2 << 20,
    )
    assert (config.port, config.api.listen, config.ves.rows) == ("off", "off", False)
    assert config.metrics.endswith(":7001")
    routes = plan_routes(config)
    assert {name: (route.topic, route.kafka.brokers, route.kafka.user) for name, route in routes.items()} == {
        "perf3gpp": ("HV_VES_PERF3GPP", ("a:9092", "b:9092"), "ves"),
        "ves-3gpp-heartbeat": ("BEATS", ("other:9092",), None),
    }
    assert (routes["perf3gpp"].kafka.mechanism, routes["perf3gpp"].kafka.password()) == ("PLAIN", "0123")


def test_a_jaas_line_selects_scram_and_its_password_stays_out_of_sight(load):
    config = load(USE_SCRAM="true", JAAS_CONFIG=JAAS)
    kafka = config.ves.domains["perf3gpp"].kafka
    assert (kafka.mechanism, kafka.user, kafka.password()) == ("SCRAM-SHA-512", "hv-ves", 'a "b" username=c;')
    assert "username=c" not in repr(config) + repr(Cluster.of(kafka))
    assert config == load(USE_SCRAM="true", JAAS_CONFIG=JAAS)
    assert config != load(USE_SCRAM="true", JAAS_CONFIG=JAAS.replace("=c", "=d"))


def test_a_variable_is_text_and_never_yaml(load):
    config = load(YAML.replace("0123", '"${SECRET}"'), SECRET='"}: #${x}')
    assert config.ves.domains["perf3gpp"].kafka.password() == '"}: #${x}'


def test_files_saved_on_windows_mean_the_same(load):
    assert load(save=lambda text: f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig")) == load()


def test_a_streams_type_may_be_in_any_case(load):
    assert load(YAML.replace("type: kafka", "type: Kafka")) == load()


def test_tls_is_on_unless_turned_off(load, tmp_path):
    text = YAML.replace("security.sslDisable: true", "")
    with pytest.raises(SetupError, match=r"TLS needs security\.keys\.keyStoreFile"):
        load(text)
    names = ["keyStoreFile", "keyStorePasswordFile", "trustStoreFile", "trustStorePasswordFile"]
    base = {f"security.keys.{name}": name for name in names}
    with pytest.raises(SetupError, match=r"keyStoreFile, is missing.*set security\.sslDisable to true"):
        load(text, base)
    for name in names:
        (tmp_path / name).touch()
    stores = load(text, base).ves.java_stores
    assert [stores.key_store, stores.key_store_password_file, stores.trust_store, stores.trust_store_password_file] == [
        tmp_path / name for name in names
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": YAML.replace("BROKERS", "UNSET")}, "variable UNSET, which is not set"),
        ({"text": YAML.replace("0123}", "0123: x: y}")}, "is not YAML, at line 7"),
        ({"text": YAML.replace("topic_name: BEATS", "")}, "'ves-3gpp-heartbeat'.*topic_name"),
        ({"text": YAML.replace("BEATS", "'a b'")}, "'a b' can't be a Kafka topic"),
        ({"text": YAML + "server:\n  listenPort: 1"}, "ignore `server: listenPort`; write it as `server.listenPort`"),
        ({"base": {"security": {"keys.keystorefile": "k"}}}, "base.json.* write it as `security.keys.keyStoreFile`"),
        (
            {"text": YAML.replace("max_payload_size_bytes", "maxPayloadSizeBytes")},
            "`kafka_info: max_payload_size_bytes`",
        ),
        ({"text": YAML.replace("type: kafka", "type: kafak")}, "'perf3gpp'.* needs `type: kafka`"),
        ({"text": ""}, "has no route"),
        ({"text": "- a list"}, "Expected `object`"),
        ({"base": {"server.listenPort": "many"}}, r"server\.listenPort"),
        ({"BROKERS": ""}, "`bootstrap_servers` is empty"),
        ({"USE_SCRAM": "true"}, "JAAS_CONFIG should be"),
        ({"VESHV_HEALTH_CHECK_API_PORT": "0"}, "VESHV_HEALTH_CHECK_API_PORT"),
        ({"PBTWIST_JOURNAL_MAX_SIZE": "big"}, "PBTWIST_JOURNAL_MAX_SIZE"),
        ({"CBS_CLIENT_CONFIG_PATH": "/no/such.yaml"}, "is missing; CBS_CLIENT_CONFIG_PATH"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, change, message):
    with pytest.raises(SetupError, match=message) as error:
        load(**change)
    assert "\n" not in str(error.value)
    assert "0123" not in str(error.value)


def plan(tmp_path, text):
    (tmp_path / "pbtwist.toml").write_text(text)
    routes = plan_routes(load_config(tmp_path / "pbtwist.toml"))
    return {name: (route.topic, route.rows) for name, route in routes.items()}


def test_native_routes(tmp_path):
    kafka = "kafka.brokers = ['k']\n"
    assert plan(tmp_path, "") == {"perf3gpp": (None, True)}
    assert plan(tmp_path, kafka + "ves.domains.perf3gpp.topic = 'PM'\nves.domains.mine.type = 'a.B'") == {
        "perf3gpp": ("PM", True),
        "ves-3gpp-fault-supervision": ("SEC_3GPP_FAULTSUPERVISION_OUTPUT", False),
        "ves-3gpp-provisioning": ("SEC_3GPP_PROVISIONING_OUTPUT", False),
        "ves-3gpp-heartbeat": ("SEC_3GPP_HEARTBEAT_OUTPUT", False),
        "ves-3gpp-performance-assurance": ("SEC_3GPP_PERFORMANCEASSURANCE_OUTPUT", False),
        "mine": (None, True),
    }
    only = kafka + "ves = {default_routes = false, rows = false, domains.perf3gpp = {}}"
    assert plan(tmp_path, only) == {"perf3gpp": ("HV_VES_PERF3GPP", False)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ves.domains.mine.topic = 'T'", "'mine' leads nowhere"),
        ("ves.rows = false", "have no route"),
        ("ves.max_payload = '1GB'", "at most 16,777,216 bytes"),
        ("ves.allow = ['everyone']", "'everyone'"),
        ("kafka.user = 'u'", "`user` and `password_file` go together"),
        ("kafka.brokers = ['a:1;b:2']", "should be HOST or HOST:PORT"),
        ("kafka.password = 'p'", "is `password_file` meant"),
    ],
)
def test_native_mistakes(tmp_path, text, message):
    with pytest.raises(SetupError, match=message):
        plan(tmp_path, text)
