"""Emulates managed Kafka services with a TLS proxy on loopback, which enforces their rules in front of Apache Kafka."""

import base64
import hashlib
import hmac
import json
import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress
from io import BytesIO
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from aiokafka.protocol import admin, produce

# Kafka's API keys
PRODUCE = 0
API_VERSIONS = 18
CREATE_TOPICS = 19
SASL_AUTHENTICATE = 36
# Kafka's error codes
UNSUPPORTED_FOR_MESSAGE_FORMAT = 43
POLICY_VIOLATION = 44

_REQUEST_HEADER = struct.Struct(">hh4sh")  # API key, version, correlation id, and the length of the client id after it
_CODEC_OFFSET = 22  # A record batch has its compression codec in the low bits of this byte.
_CODEC_MASK = 7
_EVENT_HUBS_MAX_REQUEST_BYTES = 1_046_528
_EVENT_HUBS_MAX_VERSIONS = {0: 5, 1: 6, 2: 2, 3: 5, 8: 3, 9: 3, 10: 1, 11: 2, 12: 1, 13: 1, 14: 1, 19: 2, 23: 0}


def make_unsecured_token(subject="writer", lifetime_seconds=3600):
    """Returns an unsigned JWT, which a broker's default OAUTHBEARER validator accepts."""
    claims = {"sub": subject, "iat": int(time.time()) - 7200, "exp": int(time.time()) + lifetime_seconds}
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in ({"alg": "none"}, claims))
    return b".".join(parts).decode() + "."


class Service:
    """The rules of a service. This base class forwards everything unchanged."""

    def filter_request(self, api_key, version, body):
        """Returns the body to forward to the broker. Raises ConnectionError to close the connection."""
        return body

    def build_error_response(self, api_key, version, body):
        """Returns a response to send instead of forwarding the request, or None."""

    def filter_response(self, api_key, version, body):
        """Returns the body to forward to the client."""
        return body


class ConfluentCloud(Service):
    """Requires two SASL extensions, and a replication factor of 3 or the default for new topics."""

    def filter_request(self, api_key, version, body):
        required_extensions = {b"logicalCluster=lkc-1", b"identityPoolId=pool-1"}
        if api_key == SASL_AUTHENTICATE and not required_extensions <= set(body.split(b"\1")):
            raise ConnectionError
        return body

    def build_error_response(self, api_key, version, body):
        if api_key == CREATE_TOPICS:
            request_type = getattr(admin, f"CreateTopicsRequest_v{version}")
            topics = request_type.decode(body).create_topic_requests
            if any(replication_factor not in (-1, 3) for _, _, replication_factor, *_ in topics):
                errors = [(name, POLICY_VIOLATION, "Topic replication factor must be 3") for name, *_ in topics]
                return request_type.RESPONSE_TYPE(0, errors)
        return None


class AmazonMsk(Service):
    """Verifies the token's AWS Signature Version 4, and replaces the token with one that the broker accepts."""

    ACCESS_KEY_ID = "AKIDDUMMY"
    SECRET_ACCESS_KEY = "dummy-secret"
    REGION = "eu-west-1"

    def filter_request(self, api_key, version, body):
        if api_key != SASL_AUTHENTICATE:
            return body
        token = body.split(b"Bearer ")[1].split(b"\1")[0]
        url = urlsplit(base64.urlsafe_b64decode(token + b"==").decode())
        query = dict(parse_qsl(url.query))
        signature = query.pop("X-Amz-Signature")
        del query["User-Agent"]  # It is added after signing.
        if signature != self._compute_signature(url.netloc, query) or query["Action"] != "kafka-cluster:Connect":
            raise ConnectionError
        auth_bytes = f"n,,\1auth=Bearer {make_unsecured_token()}\1\1".encode()
        return struct.pack(">i", len(auth_bytes)) + auth_bytes

    def _compute_signature(self, host, query):
        timestamp = query["X-Amz-Date"]
        scope = [timestamp[:8], self.REGION, "kafka-cluster", "aws4_request"]
        canonical_query = urlencode(sorted(query.items()), quote_via=quote)
        empty_payload_hash = hashlib.sha256().hexdigest()
        canonical_request = "\n".join(["GET", "/", canonical_query, f"host:{host}\n", "host", empty_payload_hash])
        request_hash = hashlib.sha256(canonical_request.encode()).hexdigest()
        string_to_sign = "\n".join(["AWS4-HMAC-SHA256", timestamp, "/".join(scope), request_hash])
        signing_key = f"AWS4{self.SECRET_ACCESS_KEY}".encode()
        for part in scope:
            signing_key = hmac.digest(signing_key, part.encode(), "sha256")
        return hmac.digest(signing_key, string_to_sign.encode(), "sha256").hex()


class EventHubs(Service):
    """Has the Standard tier's size limit and lack of compression, and the API versions that it offered in 2019."""

    def filter_request(self, api_key, version, body):
        if len(body) > _EVENT_HUBS_MAX_REQUEST_BYTES:
            raise ConnectionError
        return body

    def build_error_response(self, api_key, version, body):
        if api_key == PRODUCE:
            request_type = getattr(produce, f"ProduceRequest_v{version}")
            topics = request_type.decode(body).topics
            if any(batch[_CODEC_OFFSET] & _CODEC_MASK for _, partitions in topics for _, batch in partitions):
                errors = [
                    (name, [(index, UNSUPPORTED_FOR_MESSAGE_FORMAT, -1, -1, -1) for index, _ in partitions])
                    for name, partitions in topics
                ]
                return request_type.RESPONSE_TYPE(errors, 0)
        return None

    def filter_response(self, api_key, version, body):
        if api_key != API_VERSIONS:
            return body
        response = getattr(admin, f"ApiVersionResponse_v{version}").decode(body)
        response.api_versions = [
            (key, *(min(bound, _EVENT_HUBS_MAX_VERSIONS.get(key, bound)) for bound in version_range))
            for key, *version_range in response.api_versions
        ]
        return response.encode()


class Gateway(socketserver.ThreadingTCPServer):
    """The proxy. Set `broker_address` to a listener that advertises `address`, and `service` to a Service."""

    daemon_threads = True

    def __init__(self, ssl_context):
        super().__init__(("127.0.0.1", 0), _ConnectionHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.broker_address = None
        self.service = Service()
        self.ssl_context = ssl_context
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _ConnectionHandler(socketserver.BaseRequestHandler):
    def handle(self):
        host, port = self.server.broker_address.split(":")
        with (
            suppress(OSError),
            self.server.ssl_context.wrap_socket(self.request, server_side=True) as client,
            socket.create_connection((host, port)) as broker,
            client.makefile("rb") as requests,
            broker.makefile("rb") as responses,
        ):
            service = self.server.service
            while True:
                request = _read_frame(requests)
                api_key, version, correlation_id, client_id_length = _REQUEST_HEADER.unpack_from(request)
                header_length = _REQUEST_HEADER.size + client_id_length
                body = service.filter_request(api_key, version, request[header_length:])
                if error_response := service.build_error_response(api_key, version, BytesIO(body)):
                    _send_frame(client, correlation_id + error_response.encode())
                else:
                    _send_frame(broker, request[:header_length] + body)
                    response_body = _read_frame(responses)[len(correlation_id) :]
                    _send_frame(client, correlation_id + service.filter_response(api_key, version, response_body))


def _read_frame(stream):
    length_prefix = stream.read(4)
    if not length_prefix:
        raise ConnectionError
    return stream.read(int.from_bytes(length_prefix))


def _send_frame(connection, message):
    connection.sendall(struct.pack(">i", len(message)) + message)
