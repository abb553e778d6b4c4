"""Compiles the kernels of a worker that reads JSON, so that an image can be built with them in its cache.

This includes the kernels for backlogs. A worker compiles those lazily, since it does not need them to become ready.
"""

import orjson

from streamer.formats.decoding.decoder import Decoder
from streamer.kafka.protocol.records import build_sample_buffer
from streamer.model.events import STREAMS
from streamer.runtime.warmup import warm_up
from streamer.settings import Settings
from streamer.wall_time import get_wall_time_ms
from streamer.worker.outputs import warm_up_score_encoding


def precompile() -> None:
    warm_up(Settings())
    warm_up_score_encoding()
    records = build_sample_buffer(orjson.dumps({"items": ["i"], "model": "m", "timestamp": get_wall_time_ms()}))
    Decoder(Settings()).decode(records, frozenset(STREAMS), get_wall_time_ms())


if __name__ == "__main__":
    precompile()
