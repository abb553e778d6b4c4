"""Apache Kafka brokers in KRaft mode on loopback, from the Maven artifacts, for tests and benchmarks.

with KafkaBroker(directory) as kafka:
    kafka.create_topic("interactions", partitions=3)
    kafka.produce("interactions", [b"..."])
"""

import fcntl
import itertools
import os
import signal
import socket
import subprocess
import time
import zlib
from contextlib import suppress
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from tests.tools import find_unusable_reason

KAFKA_VERSION = "4.3.1"
TIMEOUT_SECONDS = 120
# Each process has its own block of ports. All are below Linux's ephemeral range, from which any client could take one.
_PORTS_PER_PROCESS = 400
_FIRST_PORT = 12_000 + os.getpid() % 50 * _PORTS_PER_PROCESS
_candidate_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + _PORTS_PER_PROCESS))
_POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>streamer</groupId><artifactId>test-broker</artifactId><version>1</version><dependencies>
<dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
</dependency>
<dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
</dependencies></project>"""
_DEFAULT_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "log.retention.ms": -1,
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "broker.session.timeout.ms": 3000,
    "broker.heartbeat.interval.ms": 500,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 2**23,
}


def check_broker_prerequisites():
    """Returns why no broker can be started here, or None if one can."""
    if reason := find_unusable_reason(
        "java", "-version", output_pattern=r'version "(1[7-9]|[2-9]\d)', requirement="Java 17 or later"
    ):
        return f"Apache Kafka cannot run: {reason}"
    try:
        _ensure_jars()
    except RuntimeError as error:
        return str(error)
    return None


def find_free_port():
    """Returns a port that stays free while its server is stopped, even if other test processes are running."""
    for port in itertools.islice(_candidate_ports, _PORTS_PER_PROCESS):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"none of the {_PORTS_PER_PROCESS} ports from {_FIRST_PORT} is free")


def wait_until(condition, description, timeout_seconds=TIMEOUT_SECONDS, poll_seconds=0.05):
    """Polls `condition`, and returns its first truthy result.

    `description` names the condition in the TimeoutError. It is a string, or a function that returns one.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"waited {timeout_seconds} s for {description() if callable(description) else description}"
            )
        time.sleep(poll_seconds)
    return value


def _ensure_jars():
    """Returns the directory of Kafka's jar files. Maven downloads them the first time."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamer" / f"kafka-{KAFKA_VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "libs").is_dir():
            (cache / "pom.xml").write_text(_POM)
            goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
            if reason := find_unusable_reason("mvn", "--version"):
                raise RuntimeError(f"Apache Kafka cannot be downloaded: {reason}")
            command = ["mvn", "-q", "-B", goal, "-DoutputDirectory=partial"]
            result = subprocess.run(command, cwd=cache, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise RuntimeError(f"Maven could not download Apache Kafka: {(result.stdout + result.stderr)[:1000]}")
            (cache / "partial").rename(cache / "libs")
    return cache / "libs"


class KafkaBroker:
    def __init__(self, directory, properties=None, listeners=None, quick_start=True, seed_broker=None):
        """`listeners` adds listeners, as {name: protocol}. `self.addresses` holds their addresses.

        `quick_start` disables the JVM's optimising compiler. A benchmark should set it to False.
        `seed_broker` is a broker whose cluster this one joins. `properties` must then give it another `node.id`.
        """
        self.directory = Path(directory)
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.addresses = {name: f"127.0.0.1:{find_free_port()}" for name in self._protocols}
        self.address = self.addresses["PLAINTEXT"]
        self._controller_address = (seed_broker or self).addresses["CONTROLLER"]
        self._properties = {"process.roles": "broker"} | properties if seed_broker else properties or {}
        if seed_broker:
            del self.addresses["CONTROLLER"]
        self.advertised_addresses = {}  # A listener behind a proxy gets the proxy's address here.
        self._jvm_options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"] * quick_start
        self._client_config = {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 200}
        self.process = self.admin = None

    def __enter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        properties = _DEFAULT_PROPERTIES | {
            "controller.quorum.voters": f"1@{self._controller_address}",
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "advertised.listeners": ",".join(map("://".join, (self.addresses | self.advertised_addresses).items())),
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            "log.dirs": self.directory / "data",
        }
        lines = [f"{name}={value}\n" for name, value in (properties | self._properties).items()]
        (self.directory / "server.properties").write_text("".join(lines))
        format_process = self._start_java("kafka.tools.StorageTool", "format", "-t", "c3RyZWFtZXItdGVzdHMtMA", "-c")
        if format_process.wait():
            raise RuntimeError(self._read_log_tail())
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        """Starts the broker. After `stop` or `kill`, it restarts with the same data and ports."""
        self.process = self._start_java("kafka.Kafka")
        self.admin = AdminClient(self._client_config)
        wait_until(self._is_up, lambda: f"Kafka to start:\n{self._read_log_tail()}")

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(TIMEOUT_SECONDS)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def create_topic(self, topic, partitions=1, config=None, replicas=(1,)):
        """`replicas` has the ids of the brokers that hold each partition. The first is its leader."""
        topic_spec = NewTopic(topic, partitions, replica_assignment=[list(replicas)] * partitions, config=config or {})
        self.admin.create_topics([topic_spec])[topic].result(TIMEOUT_SECONDS)
        wait_until(lambda: self.count_partitions(topic) == partitions, f"topic {topic}")

    def add_partitions(self, topic, total_count):
        self.admin.create_partitions([NewPartitions(topic, total_count)])[topic].result(TIMEOUT_SECONDS)
        wait_until(lambda: self.count_partitions(topic) == total_count, f"partitions of {topic}")

    def delete_topic(self, topic):
        self.admin.delete_topics([topic])[topic].result(TIMEOUT_SECONDS)
        wait_until(lambda: not self.count_partitions(topic), f"the deletion of {topic}")

    def delete_records_before(self, offsets):
        """Deletes old messages, as retention would. `offsets` is {(topic, partition): offset}."""
        start_offsets = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
        for deletion in self.admin.delete_records(start_offsets).values():
            deletion.result(TIMEOUT_SECONDS)

    def count_partitions(self, topic):
        """Returns the number of partitions of `topic` that have a leader."""
        metadata = self.admin.list_topics(timeout=TIMEOUT_SECONDS).topics.get(topic)
        return sum(partition.leader >= 0 for partition in metadata.partitions.values()) if metadata else 0

    def create_producer(self, **config):
        """Returns a confluent-kafka producer. Write the dots in a setting's name as underscores."""
        dotted_config = {name.replace("_", "."): value for name, value in config.items()}
        return Producer(self._client_config | {"enable.idempotence": True, "retry.backoff.ms": 20} | dotted_config)

    def produce(self, topic, values, keys=None, **config):
        """Sends `values` round-robin, or partitioned by `keys`, and returns once all are acknowledged."""
        producer = self.create_producer(**config)
        partition_count = self.count_partitions(topic)
        failures = []
        for index, value in enumerate(values):
            if index % 10_000 == 0:
                while len(producer) > 50_000:
                    producer.poll(0.01)
            producer.produce(
                topic,
                value,
                partition=(zlib.crc32(str(keys[index]).encode()) if keys else index) % partition_count,
                on_delivery=lambda error, _: error and failures.append(error),
            )
        if producer.flush(TIMEOUT_SECONDS) or failures:
            raise RuntimeError(f"not all messages were delivered to {topic}: {failures[:1]}")

    def read_messages(self, topic):
        """Returns all current messages of `topic`, as confluent-kafka objects."""
        consumer = Consumer(
            self._client_config | {"group.id": "unused", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        )
        pending_partitions = set(range(self.count_partitions(topic)))
        messages = []
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in pending_partitions])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while pending_partitions and time.monotonic() < deadline:
            for message in consumer.consume(10_000, 0.05):
                if not message.error():
                    messages.append(message)
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    pending_partitions.discard(message.partition())
        consumer.close()
        if pending_partitions:
            raise TimeoutError(f"could not read {topic} to its end")
        return messages

    def _start_java(self, *arguments):
        command = ["java", "-Xmx1g", *self._jvm_options, "-cp", f"{_ensure_jars()}/*", *arguments, "server.properties"]
        with (self.directory / "kafka.log").open("ab") as log:
            return subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log, stdin=subprocess.DEVNULL)

    def _is_up(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"Kafka exited:\n{self._read_log_tail()}")
        try:
            metadata = self.admin.list_topics(timeout=0.5)
        except KafkaException:
            return False
        partitions = [partition for topic in metadata.topics.values() for partition in topic.partitions.values()]
        node_id = self._properties.get("node.id", 1)
        return node_id in metadata.brokers and all(partition.leader >= 0 for partition in partitions)

    def _read_log_tail(self):
        return (self.directory / "kafka.log").read_text(errors="replace")[-4000:]
