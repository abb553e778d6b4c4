"""Confluent Cloud, Amazon MSK and Azure Event Hubs, each emulated on loopback with dummy keys."""

import asyncio
import base64
import json
import os
import selectors
import socket
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote_plus

import pytest

from streamer.errors import StreamerError
from streamer.kafka.admin import create_missing_topics
from streamer.kafka.auth import TokenError, build_connection_options
from streamer.kafka.client import KafkaLoop
from streamer.kafka.producer import KafkaSink
from streamer.kafka.protocol.outgoing import Message, MessageObjects
from streamer.settings import Settings
from tests.certificates import enable_strict_verification, write_certificates
from tests.kafka_broker import TIMEOUT_SECONDS, KafkaBroker, check_broker_prerequisites
from tests.worker.gateway import AmazonMsk, ConfluentCloud, EventHubs, Gateway, make_unsecured_token
from tests.worker.harness import KafkaTestHarness, generate_events

CLIENT_SECRET = "a+b:c%d e"
CONNECTION_STRING = "Endpoint=sb://dummy/;SharedAccessKeyName=dummy;SharedAccessKey=ZHVtbXk="
CONFLUENT_SETTINGS = {"sasl_extensions": "logicalCluster=lkc-1,identityPoolId=pool-1"}
AMAZON_SETTINGS = {"sasl_mechanism": "aws_msk_iam", "sasl_aws_region": AmazonMsk.REGION}
AZURE_SETTINGS = {"sasl_mechanism": "PLAIN", "sasl_username": "$ConnectionString"}
_PLAIN_LOGIN_MODULE = "org.apache.kafka.common.security.plain.PlainLoginModule"
_OAUTH_LOGIN_MODULE = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def cloud(certificates, tmp_path_factory):
    """The gateway. Its `kafka` is the broker behind it, and its `settings` connect a client to it."""
    ca_file, ssl_context = certificates
    if reason := check_broker_prerequisites():
        pytest.skip(reason)
    properties = {
        "listener.name.cloud.sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
        "listener.name.cloud.plain.sasl.jaas.config": f"{_PLAIN_LOGIN_MODULE} required "
        f'user_$ConnectionString="{CONNECTION_STRING}";',
        "listener.name.cloud.oauthbearer.sasl.jaas.config": f"{_OAUTH_LOGIN_MODULE} required "
        'unsecuredLoginStringClaim_sub="broker";',
    }
    with Gateway(ssl_context) as gateway:
        gateway.kafka = KafkaBroker(tmp_path_factory.mktemp("cloud"), properties, {"CLOUD": "SASL_PLAINTEXT"})
        gateway.broker_address = gateway.kafka.addresses["CLOUD"]
        gateway.kafka.advertised_addresses["CLOUD"] = gateway.address
        gateway.settings = {"brokers": gateway.address, "ssl_cafile": ca_file}
        with gateway.kafka:
            yield gateway


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    """No real proxy is used, and AWS's libraries find only dummy keys. Workers inherit these variables."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", AmazonMsk.ACCESS_KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", AmazonMsk.SECRET_ACCESS_KEY)
    enable_strict_verification(monkeypatch)


class _TokenEndpointHandler(BaseHTTPRequestHandler):
    """POST serves an OAuth token endpoint, and CONNECT an HTTP proxy to a port on loopback."""

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        header = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        credentials = {
            "header": [*map(unquote_plus, header.split(":"))],
            "form": [form.get("client_id"), form.get("client_secret")],
        }
        self.server.requests.append(form)
        self.send_response(200 if credentials[self.server.credentials_location] == ["writer", CLIENT_SECRET] else 401)
        self.end_headers()
        self.wfile.write(
            json.dumps({"access_token": make_unsecured_token(), "expires_in": self.server.expires_in}).encode()
        )

    def do_CONNECT(self):
        self.server.requests.append(self.path)
        address = ("127.0.0.1", self.path.partition(":")[2])
        with socket.create_connection(address) as endpoint, selectors.DefaultSelector() as selector:
            self.send_response(200)
            self.end_headers()
            selector.register(endpoint, selectors.EVENT_READ, self.connection)
            selector.register(self.connection, selectors.EVENT_READ, endpoint)
            while True:
                ready, _ = selector.select()[0]
                data = ready.fileobj.recv(2**16)
                if not data:
                    return
                ready.data.sendall(data)  # The selector key's `data` is the opposite socket.

    def log_message(self, *arguments):
        pass


@contextmanager
def run_token_endpoint(ssl_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _TokenEndpointHandler) as server:
        server.requests = []
        server.credentials_location = "header"
        server.expires_in = 3600
        server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}"
        server.socket = ssl_context.wrap_socket(server.socket, server_side=True) if ssl_context else server.socket
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def endpoint(certificates):
    ca_file, ssl_context = certificates
    with run_token_endpoint(ssl_context) as server:
        sasl_settings = {"sasl_mechanism": "OAUTHBEARER", "sasl_username": "writer", "sasl_token_scope": "kafka"}
        server.settings = sasl_settings | {"sasl_token_url": server.url, "ssl_cafile": ca_file}
        yield server


@pytest.mark.parametrize("service", [ConfluentCloud, AmazonMsk, EventHubs])
def test_a_worker_reads_and_writes_with_only_the_services_settings(cloud, endpoint, tmp_path, service):
    def new_topic(prefix, partitions=1, config=None):
        name = f"{prefix}-{service.__name__}"
        cloud.kafka.create_topic(name, partitions, config)
        return name

    settings, secret = {
        ConfluentCloud: (endpoint.settings | CONFLUENT_SETTINGS, CLIENT_SECRET),
        AmazonMsk: (AMAZON_SETTINGS, ""),
        EventHubs: (AZURE_SETTINGS, CONNECTION_STRING),
    }[service]
    cloud.service = service()
    events = generate_events(100)
    scores_topic = new_topic("scores", 2)
    with closing(KafkaTestHarness(cloud.kafka, new_topic, tmp_path)) as harness:
        harness.create_topics().send_events(events)
        environment = {"STREAMER_SASL_PASSWORD": secret}
        worker = harness.create_worker(
            environment=environment, scores_topic=scores_topic, **cloud.settings | settings
        ).start()
        harness.drain_and_verify(events, worker)
        worker.stop()
    assert len({message.key() for message in cloud.kafka.read_messages(scores_topic)}) == 25
    assert len(endpoint.requests) == (service is ConfluentCloud)


def test_no_request_exceeds_the_size_limit_of_event_hubs(cloud):
    cloud.service = EventHubs()
    messages = [Message(b"%d" % index, os.urandom(1000)) for index in range(4000)]
    cloud.kafka.create_topic("wide", 16)
    settings = Settings.parse(**cloud.settings, **AZURE_SETTINGS, sasl_password=CONNECTION_STRING)
    with KafkaLoop(settings) as kafka, KafkaSink(kafka) as sink:
        sink.send("wide", MessageObjects(messages))
        sink.pending_deliveries[0].result(TIMEOUT_SECONDS)
    assert len(cloud.kafka.read_messages("wide")) == len(messages)


def test_topics_for_simulated_traffic_get_the_clusters_default_replication_factor(cloud, endpoint):
    cloud.service = ConfluentCloud()
    with KafkaLoop(
        Settings.parse(**cloud.settings | endpoint.settings | CONFLUENT_SETTINGS, sasl_password=CLIENT_SECRET)
    ) as kafka:
        kafka.submit(create_missing_topics(kafka, ["simulated"])).result(TIMEOUT_SECONDS)
        assert kafka.wait_for_topics({"simulated": "interactions_topic"})["simulated"].partition_count == 1


def test_each_connection_error_names_its_cause(cloud, endpoint, monkeypatch):
    def get_connection_error(service, settings):
        cloud.service = service()
        with (
            pytest.raises(StreamerError) as raised,
            KafkaLoop(Settings.parse(**cloud.settings | settings, connect_timeout="1ms")) as kafka,
        ):
            kafka.wait_for_topics({})
        return str(raised.value)

    oauth_settings = endpoint.settings | {"sasl_password": CLIENT_SECRET}
    assert "or a valid token" in get_connection_error(ConfluentCloud, oauth_settings)
    assert "expected pairs such as" in get_connection_error(
        ConfluentCloud, oauth_settings | {"sasl_extensions": "auth=x"}
    )
    assert "would ignore sasl_extensions" in get_connection_error(EventHubs, AZURE_SETTINGS | CONFLUENT_SETTINGS)
    assert "or a valid token" in get_connection_error(AmazonMsk, AMAZON_SETTINGS | {"sasl_aws_region": "us-east-1"})
    assert "needs sasl_aws_region" in get_connection_error(AmazonMsk, AMAZON_SETTINGS | {"sasl_aws_region": "auto"})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no AWS credentials were found" in get_connection_error(AmazonMsk, AMAZON_SETTINGS)


def make_token_getter(**settings):
    """Returns a function that calls the token provider for `settings`. No broker is contacted."""
    provider = build_connection_options(Settings.parse(**settings))["sasl_oauth_token_provider"]
    return lambda: asyncio.run(provider.token())


@pytest.mark.parametrize("host", ["b-1.shop.abc.c2.kafka", "boot-abc.c1.kafka-serverless"])
def test_the_aws_region_is_inferred_from_the_brokers_host_name(host):
    token = make_token_getter(sasl_mechanism="AWS_MSK_IAM", brokers=f"{host}.ap-south-1.amazonaws.com:9098")()
    assert b"%2Fap-south-1%2Fkafka-cluster" in base64.urlsafe_b64decode(token + "==")


@pytest.mark.parametrize(("credentials_location", "first_request_count"), [("header", 1), ("form", 2)])
def test_a_token_is_cached_for_half_its_lifetime_wherever_the_endpoint_expects_the_credentials(
    endpoint, credentials_location, first_request_count, monkeypatch
):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("streamer.kafka.auth.time", clock)
    endpoint.credentials_location = credentials_location
    endpoint.expires_in = "2"
    get_token = make_token_getter(**endpoint.settings, sasl_password=CLIENT_SECRET)
    first_token = get_token()
    clock.now = 0.99
    assert get_token() == first_token and len(endpoint.requests) == first_request_count
    clock.now = 1
    get_token()
    assert len(endpoint.requests) == first_request_count + 1
    assert endpoint.requests[0] == {"grant_type": "client_credentials", "scope": "kafka"}


def test_the_token_endpoints_certificate_is_verified_and_proxy_variables_are_honoured(endpoint, monkeypatch):
    with pytest.raises(TokenError, match="certificate verify failed"):
        make_token_getter(**endpoint.settings | {"ssl_cafile": "none"}, sasl_password=CLIENT_SECRET)()
    with run_token_endpoint() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert make_token_getter(**endpoint.settings, sasl_password=CLIENT_SECRET)()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert make_token_getter(**endpoint.settings, sasl_password=CLIENT_SECRET)()
    assert proxy.requests == [endpoint.url.removeprefix("https://")]
