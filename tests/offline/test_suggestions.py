"""Applying the setting that a message suggests gives the correct scores."""

import json
import shlex
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from streamer.cli import cli
from streamer.errors import StreamerError
from streamer.formats.decoding.decoder import Decoder
from streamer.messages import Suggestion
from streamer.offline.check.mapping import search_suggestions
from streamer.offline.check.sample import sample_records
from streamer.settings import Settings
from tests.formats.messages import (
    BOTH_STREAMS,
    NOW_MS,
    START_MS,
    get_interaction_tuples,
    get_list_tuples,
    make_click,
    make_recommendation,
    make_record,
)
from tests.offline.commands import read_json_lines, run_cli

# User 1 is served the items 40, 30 and 20, and clicks 30. Item 40 has no interactions.
HISTORY = [(1, 10), (2, 10), (2, 20), (4, 30), *((user, 10) for user in range(5, 30))]
SERVED_AT = "2026-03-01 12:00"
CLICKS_CSV = (
    "user_id,item_id,timestamp\n"
    + "".join(f"{user},{item},2026-02-28 09:00\n" for user, item in HISTORY)
    + f"1,30,{SERVED_AT}:30\n"
)
LISTS_CSV = f"user_id,items,timestamp\n1,40|30|20,{SERVED_AT}\n"
EXPECTED_SCORES = {"cold_item_share": 1 / 3, "precision": 1 / 3, "reciprocal_rank": 1 / 2}


def make_csv_lists(header, *lines):
    return "\n".join([f"user_id,timestamp,{header}", *(f"1,{SERVED_AT},{line}" for line in lines)])


def make_json_list(**fields):
    return json.dumps({"user_id": 1, "timestamp": SERVED_AT} | fields)


@pytest.fixture
def write_inputs(tmp_path):
    def write_inputs(clicks, lists):
        (tmp_path / "clicks").write_text(clicks)
        (tmp_path / "lists").write_text(lists)
        return ["--interactions", tmp_path / "clicks", "--recommendations", tmp_path / "lists"]

    return write_inputs


@pytest.fixture
def replay_scores(tmp_path):
    def replay_scores(*flags):
        run_cli("replay", *flags, "--scores", tmp_path / "scores", "--enabled-metrics", ",".join(EXPECTED_SCORES))
        return [{name: row[name] for name in EXPECTED_SCORES} for row in read_json_lines(tmp_path / "scores")]

    return replay_scores


# Each case has the contents of the two files, and the index of the correct suggestion. A suggestion has the placeholder
# COLUMN or FIELD for a name that only the user knows, so the files use those words as names.
AMBIGUOUS_INPUTS = {
    "no time": (CLICKS_CSV, "user,item,rank\n1,40,1\n1,30,2\n1,20,3", 1),
    "no time in JSON": (CLICKS_CSV, '{"user_id": 1, "items": [40, 30, 20]}', 0),
    "no user": (CLICKS_CSV, LISTS_CSV.replace("user_id", "COLUMN"), 0),
    "a compact date": (CLICKS_CSV, LISTS_CSV.replace(SERVED_AT, "202603011200"), 0),
    "objects": (
        CLICKS_CSV,
        make_json_list(recommendations=[{"rating": 1, "item_id": item} for item in (40, 30, 20)]),
        0,
    ),
    "objects with another name": (CLICKS_CSV, make_json_list(items=[{"FIELD": item} for item in (40, 30, 20)]), 0),
    "printed objects": (
        CLICKS_CSV,
        make_csv_lists("items", f'"{[{"FIELD": item, "x": 1} for item in (40, 30, 20)]}"'),
        0,
    ),
    "pairs": (CLICKS_CSV, make_json_list(items=[[40, 0.9], [30, 0.8], [20, 0.7]]), 0),
    "scores first": (CLICKS_CSV, make_csv_lists("items", '"[(0.9, 40), (0.8, 30), (0.7, 20)]"'), 0),
    "labels": (CLICKS_CSV, make_csv_lists("items", "40-0 30-1 20-0"), 0),
    "a score": (CLICKS_CSV, make_csv_lists("item_id,rating", "30,0.8", "20,0.7", "40,0.9"), 0),
    "a distance": (CLICKS_CSV, make_csv_lists("item_id,distance", "30,0.8", "20,0.9", "40,0.7"), 1),
    "a price": (CLICKS_CSV, make_csv_lists("item_id,price", "40,5", "30,9", "20,7"), 2),
    "ascending scores": (CLICKS_CSV, make_csv_lists("item_id,relevance", "20,0.7", "30,0.8", "40,0.9"), 0),
    "descending ranks": (CLICKS_CSV, make_csv_lists("item_id,place", "20,#3", "30,#2", "40,#1"), 1),
    "a missing score": (CLICKS_CSV, make_csv_lists("item_id,chance", "30,80%", "20,", "40,90%", "30,70%"), 0),
    "a rank that is a score": (CLICKS_CSV, make_csv_lists("item_id,ranking", "20,0.7", "30,0.8", "40,0.9"), 0),
    "ranks first": (CLICKS_CSV, make_csv_lists("items", '"[(1, 40), (2, 30), (3, 20)]"'), 1),
    "integer scores": (CLICKS_CSV, make_csv_lists("items", "40:5 30:4 20:1"), 0),
    "printed arrays by name": (
        CLICKS_CSV,
        make_csv_lists("items", f'"{ {"FIELD": [40, 30, 20], "scores": [3, 2, 1]} }"'),
        0,
    ),
    "padding": (CLICKS_CSV, make_csv_lists("items", "40|30|20|0|0"), 0),
    "padding in rows": (CLICKS_CSV, make_csv_lists("item_id,rank", "40,1", "30,2", "20,3", "-99,4", "-99,5"), 0),
    "an id for each row": (
        CLICKS_CSV,
        make_csv_lists("item_id,rank,recommendation_id", "40,1,7", "30,2,8", "20,3,9"),
        0,
    ),
    "a time for each row": (
        CLICKS_CSV,
        f"user,item,ts\n1,40,{SERVED_AT}:00.1\n1,30,{SERVED_AT}:00.2\n1,20,{SERVED_AT}:00.3",
        0,
    ),
    "two methods": (CLICKS_CSV, make_csv_lists("item_id,method", "40,a", "30,a", "20,a", "7,b"), 0),
    "a method for each item": (CLICKS_CSV, make_csv_lists("item_id,method", "40,a", "30,b", "20,a"), 2),
    "the same list twice": (
        CLICKS_CSV,
        make_csv_lists("item_id,rank,seed", *(f"{50 - 10 * n},{n},{s}" for s in "ab" for n in (1, 2, 3))),
        0,
    ),
    "wide": (CLICKS_CSV, make_csv_lists("slot1,slot2,slot3", "40,30,20"), 1),
    "a list as an item": (CLICKS_CSV, make_csv_lists("item_id", "40 30 20") + f"\n2,{SERVED_AT},10", 0),
    "two lists": (CLICKS_CSV, make_csv_lists("item_id,rank,fold", "40,1,a", "7,1,b", "30,2,a", "8,2,b", "20,3,a"), 0),
    "two lists with no ranks": (CLICKS_CSV, make_csv_lists("item_id,fold", "40,a", "30,a", "20,a", "20,b", "7,b"), 1),
    "items as floats in text": (CLICKS_CSV, make_json_list(items=["40.0", "30.0", "20.0"]), 0),
    "a user as a float in text": (CLICKS_CSV, make_json_list(user_id="1.0", items=[40, 30, 20]), 0),
    "histories of two": (f"user_id,timestamp,item_id\n2,2026-02-28,20 30\n1,{SERVED_AT}:30,30 10", LISTS_CSV, 0),
    "old interactions": (CLICKS_CSV.replace("2026-02", "2025-02"), LISTS_CSV, 0),
    "other request ids": (
        CLICKS_CSV.replace("\n", ",x\n").replace("timestamp,x", "timestamp,request_id"),
        make_csv_lists("items,request_id", "40|30|20,r1"),
        0,
    ),
    "histories": (f"user_id,timestamp,item_id\n2,2026-02-28,10 20 30\n1,{SERVED_AT}:30,30", LISTS_CSV, 0),
    "no header": ("2::20::5::2026-02-28\n2::30::5::2026-02-28\n" + f"1::30::5::{SERVED_AT}:30", LISTS_CSV, 1),
}


@pytest.mark.parametrize("case", AMBIGUOUS_INPUTS)
@pytest.mark.slow
def test_the_suggestion_of_an_error_gives_the_correct_scores(write_inputs, replay_scores, case):
    clicks, lists, suggestion_index = AMBIGUOUS_INPUTS[case]
    with pytest.raises(StreamerError) as error:
        replay_scores(*write_inputs(clicks, lists))
    suggestion = error.value.suggestions[suggestion_index]
    assert suggestion.format_as_flag() in str(error.value)
    assert replay_scores(*write_inputs(clicks, lists), *shlex.split(suggestion.format_as_flag()))[0] == EXPECTED_SCORES


def test_mappings_in_several_flags_are_merged(write_inputs, replay_scores):
    flags = write_inputs(CLICKS_CSV, "who,what\n1,40|30|20")
    assert replay_scores(
        *flags, "--list-fields", "user_id=who,items=what", "--list-fields", f"timestamp='{SERVED_AT}'"
    ) == [EXPECTED_SCORES]


def test_each_input_can_have_separate_column_names(write_inputs, replay_scores):
    flags = write_inputs(CLICKS_CSV.partition("\n")[2], "1 Q0 40 1\n1 Q0 30 2\n1 Q0 20 3")
    flags += ["--list-fields", f"timestamp='{SERVED_AT}'", "--columns", "user_id,q,item_id,rank"]
    with pytest.raises(StreamerError, match="--interaction-columns"):
        replay_scores(*flags)
    assert replay_scores(*flags, "--interaction-columns", "user_id,item_id,timestamp") == [EXPECTED_SCORES]


HISTORY_TIME = "2026-02-28 09:00"
COMBINED_LOGS = {
    "a cell of clicks": (
        f"user_id,shown,clicked,timestamp\n2,20|30,20|30,{HISTORY_TIME}\n3,40,,{HISTORY_TIME}\n1,40|30|20,30,{SERVED_AT}",
        "--list-fields items=shown --interaction-fields item_id=clicked[]",
    ),
    "arrays": (
        "\n".join(
            [
                make_json_list(user_id=2, timestamp=HISTORY_TIME, inview=[20, 30], clicked=[20, 30]),
                make_json_list(user_id=3, timestamp=HISTORY_TIME, inview=[40], clicked=[]),
                make_json_list(inview=[40, 30, 20], clicked=[30]),
            ]
        ),
        "--list-fields items=inview --interaction-fields item_id=clicked",
    ),
    "labels": (
        f"1\t2\t{HISTORY_TIME}\t\t20-1 30-1 40-0\n2\t1\t{SERVED_AT}\t10\t40-0 30-1 20-0",
        "--columns request_id,user_id,timestamp,history,impressions --list-fields items=impressions[][0] "
        "--interaction-fields item_id=impressions[][0] --interaction-filter impressions[][1]=1",
    ),
    "a row for each item": (
        f"timestamp,item_id,position,click,user_id\n{HISTORY_TIME},20,1,1,2\n{HISTORY_TIME},30,2,1,2\n{SERVED_AT},40,1,0,1\n{SERVED_AT},30,2,1,1\n{SERVED_AT},20,3,0,1",
        "--interaction-filter click=1 --list-filter item_id",
    ),
}


@pytest.mark.parametrize("layout", COMBINED_LOGS)
def test_a_row_can_be_both_a_list_and_its_clicks(write_inputs, replay_scores, layout):
    content, flags = COMBINED_LOGS[layout]
    log = write_inputs(content, "")[1]
    assert replay_scores("--interactions", log, "--recommendations", log, *flags.split())[-1] == EXPECTED_SCORES


def test_a_stream_that_gets_none_of_its_files_rows_stops_the_replay(write_inputs, replay_scores):
    log = write_inputs(COMBINED_LOGS["a row for each item"][0], "")[1]
    flags = ["--interactions", log, "--recommendations", log, "--interaction-filter", "click=1"]
    with pytest.raises(StreamerError, match="was read as recommendations") as error:
        replay_scores(*flags)
    [suggestion] = error.value.suggestions
    assert replay_scores(*flags, *shlex.split(suggestion.format_as_flag()))[-1] == EXPECTED_SCORES


def test_scores_precede_the_summary_when_stdout_is_a_file(write_inputs, tmp_path):
    command = [sys.executable, "-m", "streamer", "replay", *write_inputs(CLICKS_CSV, LISTS_CSV), "--scores", "-"]
    with (tmp_path / "output").open("w") as output:
        subprocess.run([*command, "--enabled-metrics", "precision"], stdout=output, stderr=output, check=True)
    first, second, *_ = (tmp_path / "output").read_text().splitlines()
    assert (json.loads(first)["precision"], second[:13]) == (1 / 3, "interactions:")


def test_check_saves_a_mapping_that_replay_and_the_worker_can_use(write_inputs, replay_scores, tmp_path):
    lists = {"userId": 1, "ts": f"{SERVED_AT}Z", "algorithm": "als", "recs": [{"sku": item} for item in (40, 30, 20)]}
    clicks = CLICKS_CSV.replace("user_id,item_id", "Customer.ID,movieId").replace("2026-02-28", "28/02/2026")
    config = tmp_path / "streamer.toml"
    flags = write_inputs(clicks.replace("2026-03-01", "01/03/2026"), json.dumps(lists))
    config.write_text("# Ours.\ntop_k = 5\n\n[fields]\nsurface = \"'home'\"\n")
    run_cli("check", *flags, "--config", config, "--write", config)
    saved_settings = tomllib.loads(config.read_text())
    assert (config.read_text()[:7], saved_settings["top_k"], saved_settings["time_format"]) == (
        "# Ours.",
        5,
        "day-first",
    )
    assert replay_scores(*flags, "--config", config) == [EXPECTED_SCORES]
    messages = [lists, {"Customer.ID": 1, "movieId": 30, "timestamp": START_MS}]
    decoded = Decoder(Settings.parse(**saved_settings)).decode(list(map(make_record, messages)), BOTH_STREAMS, NOW_MS)
    assert [(row[0], row[1], row[4]) for row in get_list_tuples(decoded)] == [("1", ["40", "30", "20"], "als/home")]
    assert get_interaction_tuples(decoded) == [("1", "30", START_MS, "")]


def test_check_saves_nothing_if_a_stream_cannot_be_read(write_inputs, tmp_path):
    result = CliRunner().invoke(
        cli, ["check", *map(str, write_inputs(CLICKS_CSV, "{}")), "--write", str(tmp_path / "new.toml")]
    )
    assert (result.exit_code, (tmp_path / "new.toml").exists()) == (1, False)


def test_check_finds_field_aliases_in_topics():
    clicks = [make_record({"userId": "u", "sku": "a", "ts": START_MS})]
    records = {
        ("clicks", 0): clicks,
        ("lists", 0): [make_record(make_recommendation(items=[{"id": "a"}])), make_record(make_click(items=[]))],
    }
    settings = Settings.parse(interactions_topic="clicks", recommendations_topic="lists")
    assert search_suggestions(lambda trial_settings, _: sample_records(trial_settings, records), settings) == [
        Suggestion("interaction_fields", "user_id=userId,item_id=sku,timestamp=ts"),
        Suggestion("list_fields", "items=items[].id"),
    ]
