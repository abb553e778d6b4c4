"""The decorators that declare metrics and state columns.

Prometheus series, score columns, the tables in the docs and the dashboard's panels are all generated from declarations.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args, overload

from streamer.columnar.columns import Array
from streamer.engine.metrics.code_names import find_referenced_names
from streamer.model.metrics import SCORE, SHARE, MetricDefinition

Reduction = Literal["mean", "sum", "min", "max"]
Combination = Literal["sum", "min", "max", "last"]
type Function = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Formula:
    """A declared function, either a metric or a state column. Its results are saved under `saved_name`."""

    name: str
    description: str
    function: Function = field(repr=False)
    revision: str = ""  # When it changes, the previously saved values are discarded.

    def __call__(self, rows: Any) -> Any:
        return self.function(rows)

    @property
    def saved_name(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def is_built_in(self) -> bool:
        return (self.function.__module__ or "").startswith(f"{__package__}.")


@dataclass(frozen=True, kw_only=True)
class Metric(MetricDefinition, Formula):
    """A metric that has one value for each list."""

    reduce: Reduction | None
    include_empty: bool = False  # whether an empty list has a value
    reads: frozenset[str] = field(repr=False)  # every name that its code references, such as columns and settings


@dataclass(frozen=True, kw_only=True)
class StateColumn(Formula):
    """One number for each item or user, which `combine` accumulates over their interactions."""

    per_user: bool
    combine: Combination


class InteractionRows(NamedTuple):
    """The argument of a state column's function, with one row for each interaction that has a user."""

    time: Array
    relevant: Array
    first: Array  # The user had not seen the item before.


@overload
def metric(function: Function, /) -> Metric: ...
@overload
def metric(
    *,
    name: str | None = ...,
    unit: str = ...,
    higher_means: str = ...,
    reduce: Reduction | None = ...,
    include_empty: bool = ...,
    low: float | None = ...,
    high: float | None = ...,
    reads: Iterable[str] = ...,
    revision: str = ...,
) -> Callable[[Function], Metric]: ...
def metric(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    unit: str = SCORE,
    higher_means: str = "a greater value",
    reduce: Reduction | None = "mean",
    include_empty: bool = False,
    low: float | None = None,
    high: float | None = None,
    reads: Iterable[str] = (),
    revision: str = "",
) -> Any:
    """Declares a metric. The function takes `items`, and returns a number for each item of each list.

    A list's value is the `reduce` of its items' numbers, with NaN left out. With `reduce=None`, the function returns
    a number for each list instead. `low` and `high` are 0 and 1 for the unit `share`, and else unlimited. The columns
    that the function reads are found in its code, and `reads` names any that cannot be found there.

    An empty list has no value, unless `include_empty` is set. Its value is then 0, or with `reduce=None` the number
    that the function returns for it.
    """
    if reduce is not None and reduce not in get_args(Reduction):
        raise ValueError(f"reduce is {reduce!r}: expected one of {', '.join(get_args(Reduction))}, or None")
    default_low, default_high = (0, 1) if unit == SHARE and reduce != "sum" else (-math.inf, math.inf)

    def declare(function: Function) -> Metric:
        _require_function(function)
        return Metric(
            name=name or function.__name__,
            description=extract_description(function),
            higher_means=higher_means,
            unit=unit,
            low=default_low if low is None else low,
            high=default_high if high is None else high,
            function=function,
            reduce=reduce,
            include_empty=include_empty,
            reads=find_referenced_names(function) | frozenset([reads] if isinstance(reads, str) else reads),
            revision=str(revision),
        )

    return declare(function) if function else declare


def item_column(combine: Combination, *, revision: str = "") -> Callable[[Function], StateColumn]:
    """Declares a number that is kept for each item, and that metrics read as `items.<name>`.

    The function takes `interactions`, and returns a number for each. An item's value is the `combine` of its numbers
    since it last stopped being cold, with NaN left out.
    """
    return functools.partial(_declare_state_column, per_user=False, combine=combine, revision=revision)


def user_column(combine: Combination, *, revision: str = "") -> Callable[[Function], StateColumn]:
    """Declares a number that is kept for each user, as `item_column` does for each item."""
    return functools.partial(_declare_state_column, per_user=True, combine=combine, revision=revision)


def _declare_state_column(function: Function, per_user: bool, combine: Combination, revision: str) -> StateColumn:
    if combine not in get_args(Combination):
        raise ValueError(f"combine is {combine!r}: expected one of {', '.join(get_args(Combination))}")
    _require_function(function)
    return StateColumn(
        name=function.__name__,
        description=extract_description(function),
        function=function,
        per_user=per_user,
        combine=combine,
        revision=str(revision),
    )


def _require_function(function: object) -> None:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise TypeError(f"expected a function that is written with def, not a {type(function).__name__}")


def extract_description(function: Function) -> str:
    """Returns the first paragraph of the docstring on one line, or the function's name as a sentence."""
    text = inspect.getdoc(function) or f"{function.__name__.replace('_', ' ').capitalize()}."
    return " ".join(text.partition("\n\n")[0].split())


def find_declarations[Declared](module: ModuleType, declaration_type: type[Declared]) -> list[Declared]:
    """Returns the instances of `declaration_type` in `module`, in definition order and without duplicates."""
    return list({id(value): value for value in vars(module).values() if isinstance(value, declaration_type)}.values())
