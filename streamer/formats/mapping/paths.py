"""Field paths, which locate a value in a message, and the filter conditions that use them.

The syntax is `a.b`, `a[].b`, `a[0]`, `a[key=value].b`, `"odd.name"`, `$key`, `$headers.name` or `'constant'`.
`+` combines the values of several paths. `|` separates alternative paths, which are tried in order.
"""

import functools
import re
from typing import Any, NamedTuple

# A path is a root followed by steps. A step is a member name, an array index, a KeySelector, or ALL_ELEMENTS.
# CONSTANT_ROOT is followed by the constant instead, and COMBINED_ROOT by the paths that it combines.
type FieldPath = tuple[Any, ...]
ALL_ELEMENTS = ...
VALUE_ROOT = "$value"
KEY_ROOT = "$key"
HEADERS_ROOT = "$headers"
CONSTANT_ROOT = "$constant"
COMBINED_ROOT = "$combined"

_NO_PATH = "none"  # A field that is mapped to this is not read.
_STEP = re.compile(
    r"\[(?P<index>\d*|\*)\]|\[(?P<selector_key>[^\]=]+)=(?P<selector_value>[^\]]*)\]"
    r'|(?:^|\.)(?:"(?P<quoted_name>[^"]+)"|(?P<name>[^."\[\]]+))'
)
_QUOTED_OR_BRACKETED = r""""[^"]*"|'[^']*'|\[[^\]]*\]"""


class KeySelector(NamedTuple):
    """The step `[key=value]`, which keeps the array elements whose member `key` equals `value`.

    A trailing `*` in `value` matches any suffix.
    """

    key: str
    value: str

    def matches(self, text: str) -> bool:
        return text.startswith(self.value[:-1]) if self.value.endswith("*") else text == self.value


def parse_paths(expression: str) -> tuple[FieldPath, ...]:
    """Returns the alternative paths in `expression`, which are none for `none`. Raises ValueError if it is invalid."""
    if expression.strip() == _NO_PATH:
        return ()
    alternatives = [
        tuple(map(_parse_path, _split_at_operator(alternative, "+")))
        for alternative in _split_at_operator(expression, "|")
    ]
    if not alternatives or not all(alternatives):
        raise ValueError("a path is missing")
    return tuple(operands[0] if len(operands) == 1 else (COMBINED_ROOT, *operands) for operands in alternatives)


def _split_at_operator(expression: str, operator: str) -> list[str]:
    """Splits `expression` at the character `operator`, except inside quotes and brackets."""
    return [operand.strip() for operand in re.findall(f"(?:{_QUOTED_OR_BRACKETED}|[^{operator}])+", expression)]


def _parse_path(expression: str) -> FieldPath:
    if constant := re.fullmatch(r"'(.*)'", expression):
        return (CONSTANT_ROOT, constant[1])
    matches = list(_STEP.finditer(expression))
    if not matches or "".join(match[0] for match in matches) != expression:
        raise ValueError(f"{expression!r} is not a path such as context.user.id or results[].id")
    steps: list[Any] = []
    for match in matches:
        if match["selector_key"]:
            steps.append(KeySelector(match["selector_key"].strip(), match["selector_value"].strip()))
            if not expression.startswith("[", match.end()):
                steps.append(0)  # Without an index after it, a selector chooses the first matching element.
        elif name := match["quoted_name"] or match["name"]:
            steps.append(name)
        else:
            steps.append(int(match["index"]) if match["index"].isdigit() else ALL_ELEMENTS)
    has_explicit_root = matches[0]["name"] in (VALUE_ROOT, KEY_ROOT, HEADERS_ROOT)
    return tuple(steps) if has_explicit_root else (VALUE_ROOT, *steps)


@functools.lru_cache(1024)
def format_paths(*paths: FieldPath) -> str:
    """The inverse of `parse_paths`."""
    return "|".join(map(_format_path, paths)) or _NO_PATH


def _format_path(path: FieldPath) -> str:
    root, *steps = path
    if root == CONSTANT_ROOT:
        return f"'{steps[0]}'"
    if root == COMBINED_ROOT:
        return "+".join(map(_format_path, steps))
    omits_root = root == VALUE_ROOT and steps
    return "".join(map(_format_step, steps if omits_root else path)).removeprefix(".")


def _format_step(step: Any) -> str:
    if isinstance(step, str):
        needs_quotes = step == _NO_PATH or re.search(r"[.\[\]|+=']", step)
        return f'."{step}"' if needs_quotes else f".{step}"
    if isinstance(step, KeySelector):
        return f"[{step.key}={step.value}]"
    return "[]" if step is ALL_ELEMENTS else f"[{step}]"


def list_source_paths(path: FieldPath) -> list[FieldPath]:
    """Returns every path that evaluating `path` reads: itself or the paths it combines, and its selectors' keys."""
    if path[0] == COMBINED_ROOT:
        return [source for operand in path[1:] for source in list_source_paths(operand)]
    selector_keys = [(*path[:index], step.key) for index, step in enumerate(path) if isinstance(step, KeySelector)]
    return [path, *selector_keys]


def get_array_prefix(path: FieldPath) -> FieldPath:
    """Returns `path` up to and including its last ALL_ELEMENTS, or () if it has none."""
    return path[: len(path) - path[::-1].index(ALL_ELEMENTS)] if ALL_ELEMENTS in path else ()


class Condition(NamedTuple):
    """One condition of a filter: `path=a|b`, `path!=a|b`, `path` (a value is present) or `!path`."""

    paths: tuple[FieldPath, ...]
    values: frozenset[str] | None  # None if the condition only tests for presence.
    is_negated: bool

    @classmethod
    def parse(cls, expression: str) -> Condition:
        comparison = re.fullmatch(f"((?:{_QUOTED_OR_BRACKETED}|[^=])*+)==?(.*)", expression)
        if not comparison:
            return cls(parse_paths(expression.removeprefix("!")), None, expression.startswith("!"))
        left_side, right_side = comparison.groups()
        values = frozenset(value.strip() for value in right_side.split("|"))
        return cls(parse_paths(left_side.removesuffix("!")), values, left_side.endswith("!"))
