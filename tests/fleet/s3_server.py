"""SeaweedFS on loopback, as a real S3 server."""

import json
import os
import signal
import subprocess

import fsspec
import pytest

from tests.kafka_broker import find_free_port, wait_until
from tests.tools import find_unusable_reason


class S3Server:
    def __init__(self, folder):
        if reason := find_unusable_reason("weed", "version"):
            pytest.skip(reason)
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._folder, self._ports, self._process = folder, {name: find_free_port() for name in names}, None
        keys = {"accessKey": "dummy", "secretKey": "dummy"}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        options = {"config_kwargs": {"proxies": {}, "retries": {"max_attempts": 0}}, "use_listings_cache": False}
        self.files = fsspec.filesystem("s3", key="dummy", secret="dummy", endpoint_url=endpoint, **options)

    def __enter__(self):
        self.start()
        self.files.mkdir("bucket")
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        flags = {
            "dir": self._folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64, "volume.max": 100, "volume.minFreeSpace": "0",
            "master.electionTimeout": "1s", "master.telemetry": "false",
        } | self._ports  # fmt: skip
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        with (self._folder / "weed.log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder, start_new_session=True)
        wait_until(self._answers, lambda: f"the S3 server:\n{(self._folder / 'weed.log').read_text()[-3000:]}")

    def kill(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _answers(self):
        try:
            return self.files.ls("") is not None
        except Exception:
            return False
