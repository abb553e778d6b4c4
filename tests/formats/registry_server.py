"""The part of the Schema Registry's REST API that Confluent's serializers and streamer use, on loopback."""

import base64
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_SHUTDOWN_POLL_SECONDS = 0.01
_SCHEMA_PATHS = ("/schemas/ids/{id}", "/schemas/guids/{guid}", "/subjects/{subject}/versions/{version}")


class FakeSchemaRegistry(ThreadingHTTPServer):
    """Serves while it is entered as a context manager. Tests change its behaviour through its attributes."""

    def __init__(self, ssl_context=None):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.server_port}"
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)
        self.supports_guids = True  # False for an older Confluent server.
        self.returns_source_text = False  # True for Redpanda before 25.2, which ignores `format=serialized`.
        self.outage = None  # An HTTP status for every GET, or "hang" to block each until `unblock_event` is set.
        self.unblock_event = threading.Event()
        self.required_credentials = None  # user:password
        self.schemas = []
        self.get_request_count = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.unblock_event.set()
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        """Registers a schema under a subject, unless it is already registered."""
        schemas = self.server.schemas
        subject = unquote(urlsplit(self.path).path.split("/")[2])
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"]))) | {"subject": subject}
        registered = next((existing for existing in schemas if schema.items() <= existing.items()), None)
        if registered is None:
            schema_id = len(schemas) + 1
            version = 1 + sum(existing["subject"] == subject for existing in schemas)
            registered = schema | {"id": schema_id, "guid": str(uuid.UUID(int=schema_id)), "version": version}
            schemas.append(registered)
        self._send_json(200, registered)

    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        server.get_request_count += 1
        if server.outage == "hang":
            server.unblock_event.wait()
        elif server.outage:
            return self._send_json(server.outage, {"error_code": server.outage, "message": "Unavailable"})
        if not self._is_authorized():
            return self._send_json(401, {"error_code": 401, "message": "Unauthorized"})
        endpoint, _, schema_id = url.path.removeprefix("/schemas/").partition("/")
        if (endpoint == "guids" and not server.supports_guids) or (endpoint == "ids" and int(schema_id) >= 2**31):
            return self._send_json(404, {"error_code": 404, "message": "HTTP 404 Not Found"})
        for schema in server.schemas:
            if unquote(url.path) in [path.format(**schema) for path in _SCHEMA_PATHS]:
                is_protobuf = schema.get("schemaType") == "PROTOBUF"
                if is_protobuf and "format=serialized" not in url.query and not server.returns_source_text:
                    schema = schema | {"schema": 'syntax = "proto3";'}  # A real registry returns the source text.
                return self._send_json(200, schema)
        return self._send_json(404, {"error_code": 40403, "message": "Schema not found"})

    def _is_authorized(self):
        credentials = self.server.required_credentials
        if not credentials:
            return True
        return self.headers["Authorization"] == f"Basic {base64.b64encode(credentials.encode()).decode()}"

    def _send_json(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
