"""Content metrics, which read the catalogue's tags and embeddings, and the catalogue's behaviour under updates."""

import math
import random
from collections import Counter
from itertools import combinations
from statistics import mean
from types import SimpleNamespace

import orjson
import pytest

import streamer
from streamer.columnar.columns import StringArray
from streamer.engine.engine import Engine
from streamer.engine.stores.items.catalogue import Catalogue
from streamer.formats.catalogue import read_records
from streamer.settings import Settings
from streamer.settings.values import DAY_MS
from tests import naive
from tests.events import collect_score_rows, make_step

START_MS = 20_000 * DAY_MS
CONTENT_METRICS = ("content_distance_min", "content_distance_mean", "content_diversity", "miscalibration")
TOPIC_SETTINGS = {"catalogue_topic": "items"}


def decode_updates(updates, settings):
    """Decodes (item id, attributes) pairs as Kafka records. Attributes of None make a tombstone."""
    records = [
        SimpleNamespace(key=item.encode(), value=None if attributes is None else orjson.dumps(attributes))
        for item, attributes in updates
    ]
    return read_records(records, settings)


def compute_naive_content_metrics(items, profile, catalogue, feature):
    """`feature` is "tags" or "embedding": the attribute from which distances are computed."""

    def get_vector(item):
        values = catalogue.get(item, {}).get(feature) or []
        return dict.fromkeys(values, 1) if feature == "tags" else dict(enumerate(values))

    def compute_cosine_distance(first_item, second_item):
        first, second = get_vector(first_item), get_vector(second_item)
        dot_product = sum(value * second.get(key, 0) for key, value in first.items())
        return 1 - dot_product / math.hypot(*first.values()) / math.hypot(*second.values())

    def compute_tag_distribution(items):
        weights = Counter()
        for item in items:
            tags = set(catalogue.get(item, {}).get("tags", ()))
            weights.update({tag: 1 / len(tags) for tag in tags})
        return {tag: weight / weights.total() for tag, weight in weights.items()}

    list_items = list(filter(get_vector, items))
    profile_items = list(filter(get_vector, profile))
    values = dict.fromkeys(CONTENT_METRICS)
    values["catalogue_missing_share"] = 1 - len(list_items) / len(items) if items else None
    if list_items and profile_items:
        distances = [[compute_cosine_distance(item, other) for other in profile_items] for item in list_items]
        values["content_distance_min"] = mean(map(min, distances))
        values["content_distance_mean"] = mean(distance for row in distances for distance in row)
    if len(list_items) > 1:
        values["content_diversity"] = mean(compute_cosine_distance(*pair) for pair in combinations(list_items, 2))
    list_tags = compute_tag_distribution(items)
    profile_tags = compute_tag_distribution(profile)
    if list_tags and profile_tags:  # the Jensen-Shannon divergence
        mixture = {tag: (list_tags.get(tag, 0) + profile_tags.get(tag, 0)) / 2 for tag in {*list_tags, *profile_tags}}
        values["miscalibration"] = mean(
            sum(share * math.log2(share / mixture[tag]) for tag, share in distribution.items())
            for distribution in (list_tags, profile_tags)
        )
    return values


def generate_attributes(rng, feature):
    attributes = {"tags": rng.choices("abcdefg", k=rng.randrange(4))}
    if feature == "embedding" and rng.random() < 0.9:
        attributes["embedding"] = [rng.gauss(0, 3) for _ in range(19)]
    return attributes


@pytest.mark.parametrize("feature", ["tags", "embedding"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_scores_equal_naive_reference_while_catalogue_changes_and_codes_are_reused(seed, feature):
    rng = random.Random(seed)
    engine = Engine(Settings.parse(**TOPIC_SETTINGS, history="150ms", profile_size=4, top_k=5))
    catalogue = {}
    interactions = []
    expected_by_request = {}
    rows = []
    for step in range(12):
        start_ms = START_MS + 100 * step
        item_ids = [f"item number {4 * step + index}" for index in range(16)]
        updates = [
            (rng.choice(item_ids), generate_attributes(rng, feature) if rng.random() < 0.9 else None) for _ in range(20)
        ]
        engine.update_catalogue(decode_updates(updates, engine.settings))
        catalogue |= {item: attributes or {} for item, attributes in updates}
        events = [{"timestamp": start_ms + rng.randrange(100), "user_id": rng.choice("uvwxyz")} for _ in range(45)]
        for interaction in events[:30]:
            interaction["item_id"] = rng.choice(item_ids)
            interactions.append(interaction)
        for index, recommendation in enumerate(events[30:]):
            recommendation |= {"items": rng.choices(item_ids, k=rng.randrange(8)), "request_id": f"{step} {index}"}
            seen_by_user = naive.compute_seen_items(recommendation["timestamp"], interactions, 150)
            profile = naive.compute_profile(seen_by_user.get(recommendation["user_id"], {}), 4)
            expected_by_request[recommendation["request_id"]] = compute_naive_content_metrics(
                naive.get_listed_items(recommendation, 5), profile, catalogue, feature
            )
        rows += collect_score_rows(
            engine.plan, engine.apply_step(make_step(events, start_ms + 100, is_final=True)).scores
        )
        engine.free_unused_ids()
    assert len(rows) == len(expected_by_request)
    for metric in CONTENT_METRICS:
        assert sum(values[metric] is not None for values in expected_by_request.values()) > 50
    tolerance = 1e-12 if feature == "tags" else 1e-6
    for row in rows:
        expected = expected_by_request[row["request_id"]]
        assert {metric: row[metric] for metric in expected} == pytest.approx(expected, abs=tolerance)


def test_cold_item_has_a_content_distance():
    catalogue = [{"item_id": "old", "tags": ["crime", "drama"]}, {"item_id": "new", "tags": ["crime"]}]
    interaction = {"user_id": "u", "item_id": "old", "timestamp": START_MS}
    recommendation = {"user_id": "u", "items": ["new", "?"], "timestamp": START_MS + 1}
    [row] = streamer.score(interaction, recommendation, catalogue=catalogue)
    assert row["distance_min"] == 1
    assert row["content_distance_min"] == pytest.approx(1 - 1 / math.sqrt(2))
    assert row["miscalibration"] == pytest.approx(0.311278, abs=1e-6)
    assert row["catalogue_missing_share"] == 0.5
    assert row["content_diversity"] is None


def test_empty_catalogue_counts_every_item_as_missing():
    engine = Engine(Settings.parse(**TOPIC_SETTINGS))
    step = make_step([{"timestamp": START_MS, "items": ["a", "b"]}], START_MS + 1)
    [row] = collect_score_rows(engine.plan, engine.apply_step(step._replace(is_final=True)).scores)
    assert [row[metric] for metric in (*CONTENT_METRICS, "catalogue_missing_share")] == [None] * 4 + [1]


def test_most_common_embedding_dimension_is_used():
    catalogue = Catalogue()
    settings = Settings.parse(**TOPIC_SETTINGS)
    used_dimensions = []
    for items, dimension in (("abcde", 0), ("a", 2), ("abcde", 2), ("ab", 3), ("c", 3)):
        updates = [(item, {"tags": ["t"], "embedding": [1] * dimension}) for item in items]
        catalogue.update(decode_updates(updates, settings))
        used_dimensions.append(catalogue.embedding_dimension)
    assert used_dimensions == [0, 0, 2, 2, 3]


def test_memory_is_bounded_while_items_and_tags_are_added_and_deleted():
    catalogue = Catalogue()
    settings = Settings.parse(**TOPIC_SETTINGS)
    for generation in range(60):
        item_ids = [f"{generation} {index}" for index in range(300)]
        additions = [
            (item, {"title": f"é {item}", "tags": [item, "all"], "embedding": [generation, 1]}) for item in item_ids
        ]
        tombstones = [(f"{generation - 2} {index}", None) for index in range(300)]
        catalogue.update(decode_updates(additions + tombstones, settings))
        titles = catalogue.get_titles([item_ids[7], f"{generation - 1} 7", f"{generation - 2} 7"])
        assert titles == [f"é {item_ids[7]}", f"é {generation - 1} 7" if generation else None, None]
    assert len(catalogue) == 600
    assert max(catalogue.item_ids.code_limit, catalogue.tag_names.code_limit) < 6000
    assert max(catalogue.tags.used_length, catalogue.embeddings.used_length) < 6000
    [item_code] = catalogue.item_ids.find_codes(StringArray.from_strings(["58 9"]))
    offset = catalogue.tags.starts[item_code]
    assert set(catalogue.tag_names.get_ids(catalogue.tags.values[offset : offset + 2]).tolist()) == {"58 9", "all"}
