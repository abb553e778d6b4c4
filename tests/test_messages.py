"""Messages carry suggestions as data, and render them as flags or as keyword arguments."""

import ast
import pickle
import shlex
from pathlib import Path

import pytest

import streamer
from streamer.errors import AmbiguousInputError, NoValidRowsError
from streamer.messages import Suggestion, UserMessage, join_messages
from streamer.settings import SETTING_DECLARATIONS

PADDING = Suggestion("padding", "0")
NO_RANK = Suggestion("list_fields", "rank=none")


@pytest.mark.parametrize(
    "value", ["timestamp='2026-03-01 12:00'", "items=a[].b", "%Y%m%d", 'items="a.b"|c', "rank=none", "a='$b'", "x=y."]
)
def test_a_suggestion_can_be_pasted_into_a_shell_and_into_python(value):
    suggestion = Suggestion("list_fields", value)
    message = UserMessage(t"give {suggestion}, or not.")
    assert shlex.split(suggestion.format_as_flag()) == ["--list-fields", value]
    assert message == f"give {suggestion.format_as_flag()}, or not."
    assert message.format_with_keywords() == f"give list_fields={value!r}, or not."


def test_nested_messages_keep_their_suggestions():
    cause = UserMessage(t"give {join_messages(' or ', [PADDING, NO_RANK])}")
    error = AmbiguousInputError(t"{1234:,} rows of {'a.csv'!r}: {cause}")
    assert str(error) == "1,234 rows of 'a.csv': give --padding 0 or --list-fields rank=none"
    assert error.suggestions == (PADDING, NO_RANK)


def test_input_that_looks_like_a_flag_is_not_a_suggestion():
    message = UserMessage(t"the column {'--top-k 5'} is not read")
    assert message.suggestions == ()
    assert message.format_with_keywords() == "the column --top-k 5 is not read"


def test_an_error_keeps_its_data_when_pickled():
    error = pickle.loads(pickle.dumps(NoValidRowsError(t"give {PADDING}", frozenset(["timestamp"]))))
    assert (str(error), error.suggestions, error.invalid_fields) == ("give --padding 0", (PADDING,), {"timestamp"})


def test_the_python_api_renders_the_suggestion_of_a_rejected_row_as_a_keyword():
    invalid_row = {"user_id": 1, "item_id": 2, "timestamp": "20260301"}
    valid_row = invalid_row | {"timestamp": "2026-03-01"}
    expected = (Suggestion("time_format", "%Y%m%d"),)
    evaluator = streamer.Evaluator()
    with pytest.raises(NoValidRowsError, match="give time_format='%Y%m%d'") as error:
        evaluator.add_interactions([invalid_row])
    assert error.value.suggestions == expected
    with pytest.warns(streamer.InputWarning, match="give time_format='%Y%m%d'") as warnings:
        evaluator.add_interactions([invalid_row, valid_row])
    assert warnings[0].message.suggestions == expected


def test_every_suggestion_in_the_source_names_a_setting():
    suggested_settings = {
        node.args[0].value
        for path in Path(streamer.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "Suggestion"
        and isinstance(node.args[0], ast.Constant)
    }
    assert "list_fields" in suggested_settings
    assert suggested_settings <= SETTING_DECLARATIONS.keys()
