import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient

from streamer.event_time.list_assembly import assemble_all_lists
from streamer.formats.decoding.reader import concat_decoded_batches
from streamer.formats.files.event_files import EventFiles
from streamer.settings import Settings
from tests.formats.messages import INTERACTION_STREAM, LIST_STREAM, NOW_MS
from tests.formats.registry_server import FakeSchemaRegistry


@pytest.fixture
def registry():
    """A local Schema Registry server. Its `client` attribute is a Confluent client that is connected to it."""
    with FakeSchemaRegistry() as server:
        server.client = SchemaRegistryClient({"url": server.url})
        yield server


@pytest.fixture
def read_file(tmp_path):
    """A function that writes `content` to a file, and returns its decoded events."""

    def read_file(content, streams=INTERACTION_STREAM, name="events", **settings):
        return _decode_file(tmp_path / name, content, streams, settings)

    return read_file


@pytest.fixture(scope="module")
def read_lists(tmp_path_factory):
    """Like `read_file` for recommendation lists, whose fragments it assembles. Its scope lets Hypothesis reuse it."""
    path = tmp_path_factory.mktemp("lists") / "lists"

    def read_lists(content, **settings):
        decoded = _decode_file(path, content, LIST_STREAM, settings)
        return decoded._replace(lists=assemble_all_lists(decoded.lists))

    return read_lists


def _decode_file(path, content, streams, settings):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    chunks = [chunk.decoded for chunk in EventFiles([path], Settings.parse(**settings), streams, NOW_MS).read(path)]
    return concat_decoded_batches(chunks, [0] * len(chunks))
