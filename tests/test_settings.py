import pytest

from streamer.errors import StreamerError
from streamer.settings import Settings, load_overrides
from streamer.settings.values import parse_timestamp


def test_a_flag_overrides_a_variable_which_overrides_the_file(tmp_path):
    config = tmp_path / "streamer.toml"
    config.write_text('\ufeffhistory = "all"\r\ntop_k = 5\r\nlabels = ["a"]\r\nwindows = ["90s"]\r\n', encoding="utf-8")
    variables = {"STREAMER_TOP_K": "6", "STREAMER_LABELS": "b"}
    parsed = load_overrides(config, variables, {"labels": "c, d", "top_k": None})
    assert parsed == {"history": None, "top_k": 6, "labels": ("c", "d"), "windows": {"90s": 90_000}}


@pytest.mark.parametrize(
    ("raw_values", "message"),
    [
        ({"histroy": "1d"}, "did you mean history"),
        ({"history": 30}, "with its unit"),
        ({"profile_size": 0}, "from 1"),
        ({"min_value": "nan"}, "a number"),
        ({"labels": "a-b"}, "label name"),
        ({"labels": "window"}, "reserved"),
        ({"windows": ""}, "one or more"),
        ({"pair_sample": 2}, "at most 1"),
        ({"encoding": "ansi-ish"}, "known encoding"),
        ({"encoding": "base64"}, "known encoding"),
    ],
)
def test_an_invalid_value_is_explained(raw_values, message):
    with pytest.raises(StreamerError, match=message):
        Settings.parse(**raw_values)


def test_an_error_says_where_the_value_came_from(tmp_path):
    with pytest.raises(StreamerError, match="STREAMER_LATENESS is 'soon'"):
        load_overrides(None, {"STREAMER_LATENESS": "soon"}, {})
    with pytest.raises(StreamerError, match=r"missing\.toml"):
        load_overrides(tmp_path / "missing.toml", {}, {})


@pytest.mark.parametrize(
    "raw_value", ["2023-11-27T16:06:40Z", "2023-11-27 17:06:40+01:00", 1701101200, "1701101200000"]
)
def test_a_time_is_iso_or_an_epoch(raw_value):
    assert parse_timestamp(raw_value) == 1701101200000
