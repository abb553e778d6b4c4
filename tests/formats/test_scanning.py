"""The compiled scanners must give the same results as the parser, also for unusual and corrupt messages."""

import contextlib
import json
import random

import numpy as np
import orjson
import pyarrow as pa
import pytest

from streamer.formats.decoding import decoder
from streamer.formats.decoding.decoder import Decoder
from streamer.formats.decoding.reader import concat_decoded_batches
from streamer.formats.errors import RowErrors
from streamer.formats.files import json_text
from streamer.formats.files.event_files import EventFiles
from streamer.formats.mapping.layout import load_presets
from streamer.formats.mapping.paths import ALL_ELEMENTS, COMBINED_ROOT, VALUE_ROOT, KeySelector
from streamer.formats.scanning.json_scanner import JsonScanner
from streamer.formats.scanning.tape import ScannedColumn
from streamer.formats.values.ids import read_ids
from streamer.settings import Settings
from tests.formats.messages import (
    BOTH_STREAMS,
    INTERACTION_STREAM,
    LIST_STREAM,
    NOW_MS,
    START_MS,
    make_click,
    make_recommendation,
    pack_records,
    to_comparable,
)

TIMESTAMPS = [
    START_MS,
    START_MS // 1000,
    START_MS * 10**6,
    START_MS / 1000,
    str(START_MS),
    "2026-01-01T00:00:00.5Z",
    "2026-01-01 02:00:00",
    "1 Jan 2026",
]
IDS = ["a", "click", "-1", " b ", "é", "x" * 32, "0b5c9a0e-5d0c-4a53-9a4e-3f1f0d7c2b61", 0, 7, -12, 2**62, 10**18]
ODD_VALUES = [
    *[None, True, False, "", [], {}, [None], [[1, 2.5]], 7.0, 0.5, -0.0, 1e30, 2**63, -(2**63), 2**64, 10**30],
    *[
        'q"\\/\n\0',
        "😀",
        "y" * 3000,
        "40:0.9",
        '["a", 2]',
        '{"id": "z"}',
        {"seconds": START_MS // 1000},
        "ranking",
        "erase",
    ],
]
SNIPPETS = [
    *(bytes([byte]) for byte in b'{}[]",:\\ \t\r\n\0\x1f\x7f-+.0eE9utn\x80\xc3\xff'),
    *b"\\ud83d \\ude00 \\ud83d\\ude00 \\u00e9 \\u005f \\u12 \\x -0 01 1. 1e5 1e999 1e-999 1E+2 null true NaN".split(),
    *b"\xc0\x80 \xe0\x9f\xbf \xed\xa0\x80 \xed\x9f\xbf \xf0\x8f\xbf\xbf \xf4\x90\x80\x80 \xf4\x8f\xbf\xbf".split(),
    *[b"\xef\xbb\xbf", b"9" * 400, b"[" * 70 + b"]" * 70, b'"user_id":"again",', b'"items":null,'],
]
MAPPINGS = [
    *({"format": name} for name in load_presets() if name != "snowplow"),
    {"min_value": 1, "item_labels": "source", "labels": "model,surface", "erasure_events": "erase"},
    {"fields": "user_id=a.b+c|$key,item_id=p[1]|'x',timestamp=t|$headers.t,items=r[][0]|s[].t[].u|v+w"},
    {"item_separator": "-", "time_format": "%d %b %Y"},
]


def corrupt_message(rng, message):
    offset = rng.randrange(len(message) + 1)
    suffix = b"" if rng.random() < 0.1 else message[offset + rng.choice([0, 0, 1, 3]) :]
    return message[:offset] + rng.choice([b"", *SNIPPETS]) + suffix


def encode_message(rng, message):
    if rng.random() < 0.3:
        return json.dumps(message, indent=rng.choice([None, 1])).encode()
    return json.dumps(message, ensure_ascii=False, separators=",:").encode()


def make_random_message(rng, layouts, odd_probability):
    """Returns a message that has values at most of the paths of one of the layouts."""

    def insert_value(container, steps, values):
        if not steps:
            return rng.choice(ODD_VALUES if rng.random() < odd_probability else values)
        if rng.random() < odd_probability / 3:
            return rng.choice(ODD_VALUES)
        step, *later_steps = steps
        if isinstance(step, str):
            container = container if isinstance(container, dict) else {}
            return container | {step: insert_value(container.get(step), later_steps, values)}
        if isinstance(step, KeySelector):
            return [
                element | {step.key: step.value}
                for element in insert_value([], later_steps, values)
                if isinstance(element, dict)
            ]
        elements = container if isinstance(container, list) else [None] * rng.choice([0, 1, 2, 2, 20])
        return [insert_value(element, later_steps, values) for element in elements]

    layout = rng.choice(layouts)
    message = {"other": rng.choice(ODD_VALUES), "more": [{"user_id": "inner"}]}
    paths_and_values = [(condition.paths, sorted(condition.values or IDS, key=str)) for condition in layout.conditions]
    for field, paths in (layout.fields | layout.labels | layout.item_labels).items():
        arrays = [path if ALL_ELEMENTS in path or path[0] == COMBINED_ROOT else (*path, ALL_ELEMENTS) for path in paths]
        is_array = field in ("items", "scores", "baseline_scores", "source")
        paths_and_values.insert(0, (arrays if is_array else paths, TIMESTAMPS if field == "timestamp" else IDS))
    for paths, values in paths_and_values:
        chosen_path = rng.choice(paths) if paths and rng.random() < 0.9 else (COMBINED_ROOT,)
        for path in chosen_path[1:] if chosen_path[0] == COMBINED_ROOT else [chosen_path]:
            with contextlib.suppress(TypeError):  # The path passes through an odd value.
                message = insert_value(message, path[1:], values) if path[0] == VALUE_ROOT else message
    return message


def test_the_integer_kernel_formats_ids_like_str():
    numbers = [sign * (10**digits + step) for sign in (1, -1) for digits in range(19) for step in (-1, 0)] * 20
    numbers += [2**63 - 1, -(2**63)]
    assert read_ids(pa.array(numbers), len(numbers), "id", RowErrors()).tolist() == list(map(str, numbers))


def test_the_scanner_accepts_only_what_orjson_accepts_and_finds_the_same_values():
    rng = random.Random(0)
    valid_values = [*TIMESTAMPS, *IDS, *ODD_VALUES]
    messages = [
        encode_message(
            rng,
            {"user_id": rng.choice(valid_values), "x": rng.choice(valid_values), "items": rng.sample(valid_values, 2)},
        )
        for _ in range(3000)
    ]
    messages += [corrupt_message(rng, message) for message in messages * 15]
    scanned = JsonScanner(["user_id", "items"]).scan(pack_records(messages).values)
    assert scanned.node_indices[:3000].all()
    scanned_rows = np.flatnonzero(scanned.node_indices)
    expected = [orjson.loads(messages[row]) for row in scanned_rows]
    actual = scanned.take(scanned_rows)
    assert 10_000 < len(expected) < 40_000 and repr(actual.values) == repr(expected)
    for name in ("user_id", "items"):
        members = [message.get(name) if isinstance(message, dict) else None for message in expected]
        assert repr(actual.get_child(name).values) == repr(members)


@pytest.mark.parametrize("mapping", MAPPINGS, ids=lambda mapping: mapping.get("format") or next(iter(mapping)))
@pytest.mark.slow
def test_packed_records_decode_like_record_objects(mapping, monkeypatch):
    rng = random.Random(str(mapping))
    confirmations = []
    event_count = 0
    confirmed = decoder.confirm_scan
    monkeypatch.setattr(
        decoder, confirmed.__name__, lambda *args: confirmations.append(confirmed(*args)) or confirmations[-1]
    )
    scanning_decoder, parsing_decoder = (Decoder(Settings.parse(**mapping)) for _ in range(2))
    for _ in range(150):
        streams = rng.choice([INTERACTION_STREAM, LIST_STREAM, BOTH_STREAMS])
        odd_probability = rng.choice([0, 0.01, 0.2])
        layouts = list(parsing_decoder.readers[streams].layouts.values())
        messages = [
            encode_message(rng, make_random_message(rng, layouts, odd_probability)) for _ in range(rng.randrange(1, 15))
        ]
        messages = [
            corrupt_message(rng, message) if rng.random() < odd_probability else message for message in messages
        ]
        if rng.random() < 0.2:
            messages.insert(rng.randrange(len(messages)), rng.choice([None, b"", b"null", b"7", b"[]", b"\0\0"]))
        records = pack_records(messages, key=b"key")
        actual, expected = (
            scanning_decoder.decode(records, streams, NOW_MS),
            parsing_decoder.decode(list(records), streams, NOW_MS),
        )
        assert to_comparable(actual) == to_comparable(expected), messages
        event_count += len(actual.interactions) + len(actual.lists)
    assert event_count > 100 and sum(confirmations) > 135


@pytest.mark.parametrize("streams", [INTERACTION_STREAM, LIST_STREAM, BOTH_STREAMS], ids=["clicks", "lists", "both"])
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.slow
def test_a_scanned_file_gives_the_same_events_as_a_parsed_file(streams, encoding, tmp_path, monkeypatch):
    rng = random.Random(0)
    settings = Settings.parse(encoding=encoding)
    path = tmp_path / "log.jsonl"
    lines = [orjson.dumps(make_click() if streams == INTERACTION_STREAM else make_recommendation())] * 200
    for _ in range(3000):
        message = make_click(
            user_id=rng.choice(IDS), request_id=rng.choice([None] * 200 + ODD_VALUES), x=rng.choice(ODD_VALUES)
        )
        message |= make_recommendation(items=rng.sample(IDS, 3)) if streams == LIST_STREAM or rng.random() < 0.3 else {}
        line = json.dumps(message | {"timestamp": rng.choice(TIMESTAMPS)}, ensure_ascii=False).encode()
        lines.append(corrupt_message(rng, line) if rng.random() < 0.03 else line)
    path.write_text(b"\r\n".join(lines).decode(encoding, errors="replace"), encoding, newline="")
    monkeypatch.setattr(json_text, "_SCAN_BLOCK_CHARACTERS", 5000)

    def read_file(lines_before_scanning):
        monkeypatch.setattr(json_text, "_LINES_BEFORE_SCANNING", lines_before_scanning)
        chunks = list(EventFiles([path], settings, streams, NOW_MS).read(path))
        scan_count = sum(isinstance(chunk.rows.read_column([(VALUE_ROOT,)]), ScannedColumn) for chunk in chunks)
        return to_comparable(concat_decoded_batches([chunk.decoded for chunk in chunks], [0] * len(chunks))), scan_count

    (actual, scan_count), (expected, unexpected_scan_count) = read_file(0), read_file(10**9)
    assert actual == expected and scan_count > 50 and not unexpected_scan_count
