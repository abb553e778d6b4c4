"""TLS, SASL and ACLs, against a dedicated broker that has a listener for each security protocol."""

import json
import signal
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest
import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from streamer.errors import StreamerError
from streamer.kafka.client import KafkaLoop
from streamer.kafka.producer import KafkaSink
from streamer.kafka.protocol.outgoing import Message, MessageObjects
from streamer.kafka.sampling import sample_latest_records
from streamer.settings import Settings
from tests.kafka_broker import KafkaBroker, check_broker_prerequisites
from tests.worker.gateway import make_unsecured_token
from tests.worker.harness import KafkaTestHarness, generate_events

PASSWORD = "correct-horse-battery"
OAUTH = {"sasl_mechanism": "OAUTHBEARER"}
SCRAM_512 = {"sasl_mechanism": "SCRAM-SHA-512"}
SCRAM_256 = {"sasl_mechanism": "SCRAM-SHA-256"}
_PLAIN_LOGIN_MODULE = "org.apache.kafka.common.security.plain.PlainLoginModule"
_SCRAM_LOGIN_MODULE = "org.apache.kafka.common.security.scram.ScramLoginModule"
_OAUTH_LOGIN_MODULE = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"


@pytest.fixture(scope="module")
def secrets_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secrets")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    client_certificate = authority.issue_cert("client.example", common_name="writer")
    client_certificate.cert_chain_pems[0].write_to_path(directory / "client.pem")
    client_certificate.private_key_pem.write_to_path(directory / "client.key")
    broker_certificate = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    broker_key = load_pem_private_key(broker_certificate.private_key_pem.bytes(), None)
    pkcs8 = broker_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (directory / "broker.pem").write_bytes(pkcs8 + broker_certificate.cert_chain_pems[0].bytes())
    (directory / "password").write_text(PASSWORD + "\n")
    (directory / "token").write_text(make_unsecured_token())
    return directory


@pytest.fixture(scope="module")
def secure_broker(secrets_directory, tmp_path_factory):
    if reason := check_broker_prerequisites():
        pytest.skip(reason)
    plain_jaas_config = f'{_PLAIN_LOGIN_MODULE} required user_writer="{PASSWORD}" user_reader="{PASSWORD}";'
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": secrets_directory / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": secrets_directory / "ca.pem",
        "ssl.principal.mapping.rules": "RULE:^.*CN=(writer).*$/$1/,DEFAULT",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.login.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.login.plain.sasl.jaas.config": plain_jaas_config,
        "listener.name.login.scram-sha-512.sasl.jaas.config": f"{_SCRAM_LOGIN_MODULE} required;",
        "listener.name.login.oauthbearer.sasl.jaas.config": f"{_OAUTH_LOGIN_MODULE} required "
        'unsecuredLoginStringClaim_sub="broker";',
        "listener.name.clear.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.clear.plain.sasl.jaas.config": plain_jaas_config,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "auto.create.topics.enable": "true",
        "super.users": "User:ANONYMOUS;User:writer",
    }
    listeners = {"TLS": "SSL", "MUTUAL": "SSL", "LOGIN": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}
    with KafkaBroker(tmp_path_factory.mktemp("secured"), properties, listeners) as broker:
        scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
        user = admin.UserScramCredentialUpsertion("writer", scram, PASSWORD.encode())
        broker.admin.alter_user_scram_credentials([user])["writer"].result(60)
        broker.create_topic("probe")
        yield broker


@pytest.fixture
def harness(secure_broker, tmp_path):
    def new_topic(prefix, partitions=1, config=None):
        name = f"{prefix}-{tmp_path.name}"
        secure_broker.create_topic(name, partitions, config)
        return name

    with closing(KafkaTestHarness(secure_broker, new_topic, tmp_path)) as harness:
        yield harness.create_topics(1, 1)


@pytest.fixture
def token_url():
    class TokenEndpointHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200 if form.get("client_secret") == [PASSWORD] else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": make_unsecured_token(*form.get("client_id", ()))}).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), TokenEndpointHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


@pytest.fixture
def sasl_settings(secure_broker, secrets_directory):
    """Settings for PLAIN on the SASL_SSL listener, without the password."""
    return {
        "brokers": secure_broker.addresses["LOGIN"],
        "ssl_cafile": str(secrets_directory / "ca.pem"),
        "sasl_mechanism": "PLAIN",
        "sasl_username": "writer",
    }


@pytest.mark.parametrize("kind", ["mutual", "scram", "oauth"])
def test_every_client_of_a_worker_authenticates_and_the_password_is_never_exposed(
    harness, secure_broker, secrets_directory, sasl_settings, token_url, kind
):
    mutual_tls_settings = {
        "ssl_cafile": secrets_directory / "ca.pem",
        "ssl_certfile": secrets_directory / "client.pem",
        "ssl_keyfile": secrets_directory / "client.key",
    }
    settings = {
        "mutual": mutual_tls_settings | {"brokers": secure_broker.addresses["MUTUAL"]},
        "scram": sasl_settings | SCRAM_512,
        "oauth": sasl_settings | OAUTH | {"sasl_token_url": token_url},
    }[kind]
    events = generate_events(100)
    scores_topic = f"created-on-first-use-{kind}"
    harness.send_events(events)
    environment = {} if kind == "mutual" else {"STREAMER_SASL_PASSWORD": PASSWORD}
    worker = harness.create_worker(environment=environment, scores_topic=scores_topic, **settings).start()
    harness.drain_and_verify(events, worker)
    http_responses = "".join(worker.send_request(path)[1] for path in ("/", "/metrics", "/api/status"))
    worker.stop()
    assert len(secure_broker.read_messages(scores_topic)) == 25
    snapshot_bytes = b"".join(path.read_bytes() for path in (harness.directory / "worker").iterdir())
    assert PASSWORD not in http_responses + worker.log and PASSWORD.encode() not in snapshot_bytes


def test_tls_alone_sasl_plaintext_and_password_files_connect(harness, secure_broker, secrets_directory, sasl_settings):
    harness.send_events(generate_events(40))
    password_settings = {"sasl_password_file": str(secrets_directory / "password")}
    sasl_plaintext_settings = {
        "security_protocol": "sasl_plaintext",
        "sasl_mechanism": "plain",
        "sasl_username": "writer",
    }
    for settings in (
        {"brokers": secure_broker.addresses["TLS"], "ssl_cafile": str(secrets_directory / "ca.pem")},
        {"brokers": secure_broker.addresses["CLEAR"]} | sasl_plaintext_settings | password_settings,
        sasl_settings | password_settings,
        sasl_settings | OAUTH | {"sasl_username": "none"} | {"sasl_password_file": str(secrets_directory / "token")},
    ):
        records = sample_latest_records(Settings.parse(**settings), [harness.interactions_topic], 20)[
            harness.interactions_topic, 0
        ]
        assert [record.offset for record in records] == list(range(10, 30))


def test_a_mistyped_input_topic_is_not_auto_created(secure_broker):
    with pytest.raises(StreamerError, match="mistyped does not exist"):
        sample_latest_records(Settings.parse(brokers=secure_broker.address, connect_timeout="1s"), ["mistyped"], 1)
    assert secure_broker.count_partitions("mistyped") == 0


def test_a_deleted_input_topic_is_not_auto_created_and_may_be_recreated_with_fewer_partitions(harness, secure_broker):
    def count_assigned_partitions():
        (group,) = secure_broker.admin.describe_consumer_groups([worker.settings["group"]]).values()
        return [len(member.assignment.topic_partitions) for member in group.result(60).members]

    events = generate_events(200)
    harness.send_events(events[:100])
    worker = harness.create_worker(lateness="10m").start()
    worker.wait_for_value("waiting_events", 100)
    secure_broker.delete_topic(harness.recommendations_topic)
    worker.wait_until(lambda: "no longer exists" in worker.send_request("/healthz")[1], "the deletion to be reported")
    secure_broker.create_topic(harness.recommendations_topic, 3)  # This fails if the worker has created it.
    worker.wait_until(lambda: count_assigned_partitions() == [3], "a new assignment")
    worker.process.send_signal(signal.SIGSTOP)  # This time, the group must not see that the topic is missing.
    secure_broker.delete_topic(harness.recommendations_topic)
    secure_broker.create_topic(harness.recommendations_topic, 2)
    worker.process.send_signal(signal.SIGCONT)
    worker.wait_until(lambda: count_assigned_partitions() == [2], "a smaller assignment")
    harness.send_events(events[100:])
    harness.drain_and_verify(events, worker)
    assert worker.sum_series("input_gaps_total", stream="recommendations") == 3


def test_a_deleted_output_topic_is_auto_created(secure_broker):
    with (
        KafkaLoop(Settings.parse(brokers=secure_broker.address, scores_topic="deleted")) as kafka,
        KafkaSink(kafka) as sink,
    ):
        sink.send("deleted", MessageObjects([Message(b"key", b"value")]))
        sink.pending_deliveries[0].result(120)
    assert [message.value() for message in secure_broker.read_messages("deleted")] == [b"value"]


def test_each_connection_error_names_its_cause_and_no_weaker_protocol_is_tried(
    secure_broker, secrets_directory, sasl_settings, token_url
):
    trusted_ca = {"ssl_cafile": str(secrets_directory / "ca.pem")}
    valid_password = {"sasl_password": PASSWORD}
    wrong_password = {"sasl_password": "wrong-password"}
    for settings, expected_message in (
        (sasl_settings | wrong_password, "refused the PLAIN credentials"),
        (sasl_settings | SCRAM_512 | wrong_password, "refused the SCRAM-SHA-512 credentials"),
        (sasl_settings | SCRAM_256 | valid_password, "does not offer SCRAM-SHA-256"),
        (
            sasl_settings | OAUTH | {"sasl_password": make_unsecured_token(lifetime_seconds=-60)},
            "refused the OAUTHBEARER",
        ),
        (sasl_settings | OAUTH | wrong_password | {"sasl_token_url": token_url}, "status 401"),
        (sasl_settings | valid_password | {"ssl_cafile": "none"}, "is not trusted"),
        (
            sasl_settings | valid_password | {"ssl_cafile": "none", "brokers": secure_broker.addresses["CLEAR"]},
            "SASL_SSL",
        ),
        (sasl_settings | valid_password | {"security_protocol": "SASL_PLAINTEXT"}, "would ignore ssl_cafile"),
        (sasl_settings, "STREAMER_SASL_PASSWORD"),
        (trusted_ca | {"brokers": secure_broker.addresses["MUTUAL"]}, "client certificate"),
        (trusted_ca | {"brokers": secure_broker.address}, "closed the SSL connection"),
        ({"brokers": secure_broker.addresses["TLS"]}, "closed the PLAINTEXT connection"),
        (
            {"brokers": secure_broker.addresses["TLS"], "ssl_cafile": str(secrets_directory / "absent.pem")},
            "cannot use ssl_cafile",
        ),
    ):
        with (
            pytest.raises(StreamerError, match=expected_message) as raised,
            KafkaLoop(Settings.parse(**settings, connect_timeout="1ms")) as loop,
        ):
            loop.wait_for_topics({"probe": "interactions_topic"})
        assert PASSWORD not in str(raised.value) and "wrong-password" not in str(raised.value)


def test_read_acls_on_the_input_topics_and_the_group_suffice_and_each_denial_is_named(
    harness, secure_broker, secrets_directory, sasl_settings
):
    def grant_acl(resource_type, name, operation=admin.AclOperation.READ):
        pattern_type = admin.ResourcePatternType.LITERAL
        permission = admin.AclPermissionType.ALLOW
        binding = admin.AclBinding(resource_type, name, pattern_type, "User:reader", "*", operation, permission)
        secure_broker.admin.create_acls([binding])[binding].result(60)

    events = generate_events(100)
    harness.send_events(events)
    worker = harness.create_worker(
        **sasl_settings | {"sasl_username": "reader"},
        sasl_password_file=secrets_directory / "password",
    )
    grant_acl(admin.ResourceType.TOPIC, harness.interactions_topic)
    assert f"denies access to the topic {harness.recommendations_topic}" in worker.start().wait_for_failure()
    grant_acl(admin.ResourceType.TOPIC, harness.recommendations_topic)
    assert f"denies access to the group {worker.settings['group']}" in worker.start().wait_for_failure()
    grant_acl(admin.ResourceType.GROUP, worker.settings["group"])
    harness.drain_and_verify(events, worker.start())
    scores_topic = harness.new_topic("scores")
    grant_acl(admin.ResourceType.TOPIC, scores_topic)
    worker.kill()
    assert f"write to {scores_topic}" in worker.start(scores_topic=scores_topic).wait_for_failure()
    assert not list((harness.directory / "worker").glob("snapshot*")), "a restart would skip the undelivered scores"
