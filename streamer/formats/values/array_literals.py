"""Parses an array literal that Python, NumPy, PyTorch, Spark or a database has printed into a cell.

Python's parser cannot do this: NumPy prints no commas, and most of these programs do not quote strings. Scalars are
returned as strings, so that ids such as 007 keep every digit.
"""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

import orjson

from streamer.formats.errors import WRONG_TYPE, InvalidValueError

NULL_LITERALS = ("None", "null", "NULL", "nan", "NaN", "<NA>")

# `opening` includes the name of a call, as in `array(`. `unquoted` may have spaces and parentheses, as a title does.
_TOKEN_TEMPLATE = r"""(?P<quoted>[bu]?(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'))(?:\s*(?P<is_key>:))?
    |(?P<keyword>KEYWORD)=
    |(?P<number_key>-?[\d.]++):\s
    |(?P<opening>[\[{]|[\w.]*+\()
    |(?P<closing>[\])}])
    |(?P<unquoted>[^\s,;|\[\](){}]++(?:[ ]++(?:(?![\w.]++[(=]|["'])[^\s,;|\[\](){}]++|\([^,;|\[\](){}]*+\)))*+)"""
_TOKEN = re.compile(_TOKEN_TEMPLATE.replace("KEYWORD", r"\w++"), re.VERBOSE | re.DOTALL)
# Square brackets contain no keyword arguments, so `sku=12` is one value there.
_LIST_TOKEN = re.compile(_TOKEN_TEMPLATE.replace("KEYWORD", "(?!)"), re.VERBOSE | re.DOTALL)
_SPACE_SEPARATED_NUMBERS = re.compile(r"(?:(?:[-+]?\d[\d.]*(?:e[-+]?\d+)?|nan|\.\.\.)(?: +|$))+")
_NUMPY_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.")
_CLOSING_BRACKETS = {"[": "]", "{": "}", "(": ")"}
_MAX_STACK_DEPTH = 8
_TRUNCATED_ARRAY = "an array that is truncated or has unbalanced brackets"
_AMBIGUOUS_KEY = "an object with a duplicate key or a missing value: if = is part of the ids, save them as JSON"


class ArrayLiteralError(InvalidValueError):
    """A cell is not a complete array literal. `description` is a noun phrase for what it contains instead."""

    def __init__(self, description: str) -> None:
        super().__init__(WRONG_TYPE, f"is in {description}")


class _Container:
    """Collects the values between a pair of brackets."""

    def __init__(self, opening_token: str) -> None:
        self.opening_token = opening_token
        self.positional_values: list[Any] = []
        self.keyed_values: dict[str, Any] = {}
        self.pending_key: str | None = None  # The key of the next value.

    def add_value(self, value: Any) -> None:
        if self.pending_key is None:
            self.positional_values.append(value)
        elif self.pending_key in self.keyed_values:
            raise ArrayLiteralError(_AMBIGUOUS_KEY)
        else:
            self.keyed_values[self.pending_key] = value
            self.pending_key = None

    def build_value(self) -> Any:
        """Returns a list or a dict, or the only positional argument of a call such as `array([7], dtype=int32)`."""
        if self.pending_key is not None and self.opening_token == "{":
            raise ArrayLiteralError(_AMBIGUOUS_KEY)
        is_call = len(self.opening_token) > 1
        if is_call and len(self.positional_values) == 1:
            return self.positional_values[0]
        if self.keyed_values and self.positional_values:
            raise ArrayLiteralError("an object in which only some values have keys")
        return self.keyed_values or self.positional_values


def parse_array_literal(cell: str, splits_on_spaces: bool) -> list[Any]:
    """Returns the top-level values of `cell`, as lists, dicts, strings and None, or raises ArrayLiteralError.

    A space always ends a number. With `splits_on_spaces`, it also ends an unquoted string.
    """
    stack = [_Container("")]
    offset = 0
    while token := (_LIST_TOKEN if stack[-1].opening_token == "[" else _TOKEN).search(cell, offset):
        offset = token.end()
        container = stack[-1]
        text = token[0]
        if token["unquoted"]:
            words = text.split() if splits_on_spaces or _SPACE_SEPARATED_NUMBERS.fullmatch(text) else [text]
            for word in words:
                container.add_value(_parse_unquoted(word))
        elif token["opening"] and len(stack) < _MAX_STACK_DEPTH:
            stack.append(_Container(text))
        elif token["closing"] and text == _CLOSING_BRACKETS.get(container.opening_token[-1:]):
            stack.pop()
            stack[-1].add_value(container.build_value())
        elif token["quoted"] and not token["is_key"]:
            container.add_value(_parse_quoted(text))
        elif key := token["quoted"] or token["keyword"] or token["number_key"]:
            container.pending_key = _parse_quoted(key) if token["quoted"] else key
        else:
            raise ArrayLiteralError(_TRUNCATED_ARRAY)
    if len(stack) > 1:
        raise ArrayLiteralError(_TRUNCATED_ARRAY)
    return stack[0].positional_values


def _parse_unquoted(word: str) -> str | None:
    if word == "...":
        raise ArrayLiteralError("an array that was shortened with ... when it was printed: save it as JSON or Parquet")
    if word[0] in "'\"":
        raise ArrayLiteralError("an array with a quote that is never closed")
    if word in NULL_LITERALS:
        return None
    integral_float = _NUMPY_INTEGRAL_FLOAT.fullmatch(word)
    return integral_float[1] if integral_float else word


def _parse_quoted(literal: str) -> str:
    """Returns the value of a JSON string, or of a Python string or bytes literal."""
    if "\\" not in literal:
        return literal.lstrip("bu")[1:-1]
    with suppress(orjson.JSONDecodeError):
        return str(orjson.loads(literal))
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns about unknown escape sequences.
            value = ast.literal_eval(literal)
        return str(value.decode() if isinstance(value, bytes) else value)
    except SyntaxError, ValueError:
        raise ArrayLiteralError("a string with an invalid backslash escape") from None
