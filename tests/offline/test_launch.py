"""Tests outcomes, item groups, shadow models, `--require`, `explain` and item turnover through the CLI."""

import json
import math
import random
from collections import defaultdict
from statistics import mean

import pyarrow.parquet
import pytest

from streamer.errors import StreamerError
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.snapshots.directory import SnapshotDirectory
from tests.formats.messages import START_MS
from tests.offline.commands import make_small_log, read_json_lines, run_cli, write_json_lines
from tests.worker.harness import parse_scrape


@pytest.fixture
def run_replay(tmp_path):
    """A function that replays two lists of messages, and returns the printed output and the parsed `--metrics`."""

    def run_replay(interactions, lists, *extra_flags):
        file_flags = ["--interactions", write_json_lines(tmp_path / "clicks", interactions)]
        file_flags += [
            "--recommendations",
            write_json_lines(tmp_path / "lists", lists),
            "--metrics",
            tmp_path / "metrics",
        ]
        return run_cli("replay", *file_flags, *extra_flags), parse_scrape((tmp_path / "metrics").read_text())

    return run_replay


def make_interaction(user_id, item_id, offset_ms, **fields):
    return {"user_id": user_id, "item_id": item_id, "timestamp": START_MS + offset_ms, **fields}


def make_recommendation(user_id, items, offset_ms, **fields):
    return {"user_id": user_id, "items": items, "timestamp": START_MS + offset_ms, **fields}


# All three users know the item "hit". Only u0 knows the items i0 to i4.
HISTORY = [make_interaction(f"u{user}", "hit", 0) for user in range(3)] + [
    make_interaction("u0", f"i{item}", 0) for item in range(5)
]


def test_a_purchase_is_credited_once_to_the_last_list_within_its_window(run_replay, tmp_path):
    (tmp_path / "settings.toml").write_text('[outcomes.purchase]\nevents = ["buy"]\nwindow = "7d"')
    lists = [
        make_recommendation("ann", ["hit", "rare", "old"], HOUR_MS, model="a"),
        make_recommendation("ann", ["rare"], DAY_MS, model="b"),
    ]
    lists += [make_recommendation("u1", ["hit"], HOUR_MS, model="a")]
    interactions = [
        *HISTORY,
        make_interaction("ann", "rare", 2 * HOUR_MS, event="click"),  # Still a discovery when model b shows it.
        make_interaction("ann", "rare", 3 * DAY_MS, event="buy", value=20),
        make_interaction("ann", "hit", HOUR_MS + 7 * DAY_MS, event="buy", value=2.5),
        make_interaction("ann", "old", HOUR_MS + 7 * DAY_MS + 1, event="buy", value=1000),
        make_interaction("u1", "hit", DAY_MS, event="buy"),
        make_interaction("u2", "hit", DAY_MS, event="buy", value=1000),
    ]
    output, series = run_replay(interactions, lists, "--config", tmp_path / "settings.toml")
    sums_by_key = {
        (model, kind): [
            series.sum_series(name, model=model, kind=kind) for name in ("outcomes_total", "outcome_value_total")
        ]
        for model in "ab"
        for kind in ("familiar", "discovery", "popular")
    }
    expected = {("a", "popular"): [1, 2.5], ("a", "familiar"): [1, 0], ("b", "discovery"): [1, 20]}
    assert {key: sums for key, sums in sums_by_key.items() if sums[0]} == expected
    assert "b unknown purchase 1 0 1 0 20.00 20.0000" in " ".join(output.split())


def test_shown_records_are_bounded_and_evictions_are_reported(run_replay):
    lists = [make_recommendation(f"u{user}", ["a", "b"], user * MINUTE_MS) for user in range(3000)]
    purchases = [make_interaction(f"u{user}", "a", 3 * DAY_MS, event="buy") for user in (0, 2999)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streamer.event_time.reorder_buffer.STEP_EVENTS", 100)
        output, series = run_replay(
            HISTORY + purchases, lists, "--outcomes", "sale=buy:7d", "--max-shown-records", 1000
        )
    assert series.sum_series("shown_records") <= 1200
    assert series.sum_series("dropped_shown_records_total") >= 4800
    assert series.sum_series("outcomes_total") == 1
    assert "raise max_shown_records" in output


@pytest.mark.parametrize(
    ("list_fields", "items_path"),
    [
        ({"items": ["hit", "i0", "x"], "source": ["top", "knn", "knn"]}, "items"),
        (
            {"items": [{"id": "hit", "source": "top"}, *({"id": item_id, "source": "knn"} for item_id in ("i0", "x"))]},
            "items[].id",
        ),
    ],
)
def test_groups_come_from_the_list_or_the_catalogue(run_replay, tmp_path, list_fields, items_path):
    (tmp_path / "items.csv").write_text("item_id,brand\nhit,acme\ni0,small\ni1,small\n")
    lists = [make_recommendation(user, None, HOUR_MS) | list_fields for user in ("a", "b")]
    clicks = [make_interaction("a", "i0", HOUR_MS + 1), make_interaction("a", "hit", HOUR_MS + 1)]
    flags = (
        "--item-labels",
        "source,brand",
        "--catalogue",
        tmp_path / "items.csv",
        "--list-fields",
        f"items={items_path}",
    )
    _, series = run_replay(HISTORY + clicks, lists, *flags)

    def get_group_metrics(group):
        names = "exposure_share", "interaction_share", "novelty", "precision"
        return [series.sum_series(f"group_{name}", group=group, window="all") for name in names]

    assert get_group_metrics("acme") == pytest.approx([1 / 3, 4 / 10, 0, 1 / 2])
    assert get_group_metrics("small") == pytest.approx([1 / 3, 3 / 10, math.log(3), 1 / 2])
    assert get_group_metrics("knn") == pytest.approx([2 / 3, None, math.log(3), 1 / 4])


def test_the_number_of_groups_is_bounded(run_replay):
    lists = [make_recommendation("u", ["a", "b"], index, source=["common", f"s{index}"]) for index in range(500)]
    _, series = run_replay(HISTORY, lists, "--item-labels", "source", "--max-groups", 3)
    shares = series.select_series("group_exposure_share")
    assert len(shares) == 2 * 4
    assert series.sum_series("group_exposure_share", group="other", window="all") == pytest.approx(498 / 1000)


@pytest.mark.parametrize(
    ("flag", "value", "warning"),
    [
        ("--labels", "model,contry", "no list has the label contry"),
        ("--item-labels", "sorce", "no listed item has the item label sorce"),
        ("--shadow-models", "nxt", "shadow_models names nxt, but no list has that model"),
    ],
)
def test_a_configured_name_that_no_list_has_causes_a_warning(run_replay, flag, value, warning):
    assert f"warning: {warning}" in run_replay(*make_small_log(20), flag, value)[0]


def test_a_shadow_with_the_same_items_shows_no_difference(run_replay):
    interactions, lists = make_small_log(600)
    live_lists = [message | {"model": "live"} for message in lists]
    shadow_lists = [
        message | {"model": "next", "request_id": f"s{message['request_id']}", "timestamp": message["timestamp"] + 40}
        for message in lists
    ]
    assert " lower" in run_replay(interactions, live_lists + shadow_lists, "--control", "live")[0]

    output, series = run_replay(interactions, live_lists + shadow_lists, "--control", "live", "--shadow-models", "next")
    for metric in ("precision", "hit_rate", "ndcg", "recall", "serendipity"):
        assert series.sum_series("difference", metric=metric) == pytest.approx(0, abs=1e-3)
        assert (
            series.sum_series("difference_low", metric=metric) < 0 < series.sum_series("difference_high", metric=metric)
        )
    assert series.sum_series("shadow_overlap", window="1h") == 1
    assert "feedback favours what was shown" in output


def test_a_requirement_is_met_only_if_the_entire_interval_satisfies_it(run_replay):
    log = make_small_log(1000)
    _, series = run_replay(*log, "--control", "als")
    low, high = (series.sum_series(f"difference_{end}", metric="novelty") for end in ("low", "high"))
    for bound in (f"novelty>={low - 1e-6}", f"novelty<={high + 1e-6}", "novelty>=-50%,hit_rate<=+50%"):
        assert " met" in run_replay(*log, "--control", "als", "--require", bound)[0]
    for bound in (f"novelty>={low + 1e-6}", f"novelty<={high - 1e-6}", "novelty>=0%"):
        with pytest.raises(StreamerError, match=r"not met: novelty.* for popular"):
            run_replay(*log, "--control", "als", "--require", bound)


@pytest.mark.parametrize(("strict_bound", "inclusive_bound"), [(">0", ">=0"), ("<0", "<=0"), (">0%", ">=0%")])
def test_a_strict_bound_is_not_met_by_an_interval_of_zero_to_zero(run_replay, strict_bound, inclusive_bound):
    interactions, lists = make_small_log(1000)
    # No item is cold, so cold_item_share is 0 for every list.
    interactions += [{"user_id": "u0", "item_id": f"i{item}", "timestamp": START_MS - 1} for item in range(60)]
    arguments = interactions, lists, "--control", "als", "--require"
    assert "+0.0000 to +0.0000" in run_replay(*arguments, f"cold_item_share{inclusive_bound}")[0]
    with pytest.raises(StreamerError, match=f"not met: cold_item_share{strict_bound} for popular"):
        run_replay(*arguments, f"cold_item_share{strict_bound}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--require", "novelty>=-5%"], "name that with --control"),
        (["--control", "als", "--require", "novelty"], "expected a bound"),
        (["--control", "als", "--require", "noveltty>=0"], "did you mean novelty"),
        (["--control", "als", "--require", "novelty>=-99%"], "not met"),  # There are too few lists for an interval.
        (["--control", "typo", "--require", "novelty>=-99%"], "not met"),
    ],
)
def test_a_requirement_that_cannot_be_checked_fails(run_replay, flags, message):
    with pytest.raises(StreamerError, match=message):
        run_replay(*make_small_log(20), *flags)


def test_item_scores_aggregate_to_the_list_scores(run_replay, tmp_path):
    interactions, lists = make_small_log(100)
    run_replay(interactions, lists, "--scores", tmp_path / "lists.jsonl", "--item-scores", tmp_path / "items.parquet")
    rows_by_request_id = defaultdict(list)
    for row in pyarrow.parquet.read_table(tmp_path / "items.parquet").to_pylist():
        rows_by_request_id[row["request_id"]].append(row)
    for message in lists:
        ranked_items = [(row["rank"], row["item_id"]) for row in rows_by_request_id[message["request_id"]]]
        assert ranked_items == list(enumerate(message["items"], 1))
    for scores in read_json_lines(tmp_path / "lists.jsonl")[1:]:
        rows = rows_by_request_id[scores["request_id"]]
        assert rows[2]["relevant"] is True
        assert mean(row["novelty"] for row in rows) == pytest.approx(scores["novelty"])
        assert mean(row["relevant"] for row in rows) == pytest.approx(scores["precision"])
        assert mean(not row["seen"] for row in rows) == pytest.approx(scores["unseen_share"])
        assert sum(row["serendipity"] for row in rows) == pytest.approx(scores["serendipity"])


def test_explain_reads_a_locked_state_directory_without_modifying_it(tmp_path):
    clicks = write_json_lines(tmp_path / "clicks", [*HISTORY, make_interaction("u0", "later", HOUR_MS)])
    run_cli("backfill", "--interactions", clicks, "--state-dir", tmp_path / "state", "--labels", "model")
    flags = "explain", "--state-dir", tmp_path / "state", "--user", "u1", "--items", "hit,i0,new"
    with SnapshotDirectory(tmp_path / "state"):
        original_contents = {path: path.read_bytes() for path in (tmp_path / "state").iterdir()}
        explanation = json.loads(run_cli(*flags, "--json"))
        table = run_cli(*flags)
        assert {path: path.read_bytes() for path in (tmp_path / "state").iterdir()} == original_contents
    assert [(item["popularity"], item["last_seen"]) for item in explanation["items"]] == [
        (3, START_MS),
        (1, None),
        (0, None),
    ]
    assert explanation["scores"]["novelty"] == pytest.approx(2 * math.log(3) / 3)
    assert "3 users and 6 items" in table
    with pytest.raises(StreamerError, match="there is no snapshot"):
        run_cli("explain", "--state-dir", tmp_path / "absent", "hit")


def make_news_log(half_life_ms, day_count=12):
    """An article appears every 20 minutes, and interest in it decays exponentially. Only the last day has lists."""
    rng = random.Random(1)
    interactions = []
    lists = []
    for offset_ms in range(0, day_count * DAY_MS, MINUTE_MS):
        article_ages_ms = [round(rng.expovariate(math.log(2) / half_life_ms)) for _ in range(7)]
        article_ids = [f"a{(offset_ms - age_ms) // (20 * MINUTE_MS)}" for age_ms in article_ages_ms]
        user_id = f"u{rng.randrange(5000)}"
        interactions += [make_interaction(user_id, article_id, offset_ms) for article_id in article_ids[:2]]
        if offset_ms > (day_count - 1) * DAY_MS:
            lists.append(make_recommendation(user_id, article_ids[2:], offset_ms + 1))
    return interactions, lists


def test_on_a_news_log_the_suggested_history_puts_novelty_below_the_random_reference(run_replay, tmp_path):
    def compute_gap_to_random(series):
        return series.sum_series("reference_novelty", reference="random") - series.sum_series("novelty", window="1h")

    log = make_news_log(half_life_ms=5 * HOUR_MS)
    output, series = run_replay(*log)
    suggestion = "set history to 1d and fresh_for to 12h"
    assert "half-life of about 6h" in output
    assert suggestion in output
    assert compute_gap_to_random(series) < 0
    assert suggestion in run_cli(
        "check", "--interactions", tmp_path / "clicks", "--recommendations", tmp_path / "lists"
    )

    output, series = run_replay(*log, "--history", "1d", "--fresh-for", "12h")
    assert "warning" not in output
    assert compute_gap_to_random(series) > 0


def test_items_with_constant_popularity_get_no_half_life(run_replay):
    assert "half-life" not in run_replay(*make_small_log(5000))[0]
