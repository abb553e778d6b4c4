"""Calls custom metrics and state columns so that an error in one of them cannot stop the engine."""

import traceback
from collections.abc import Iterable
from typing import Any

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.declaration import Formula, Metric, StateColumn
from streamer.model.metrics import MetricFailure


class FormulaGuard:
    """Collects the failures of custom functions during one step."""

    def __init__(self, previous_failures: Iterable[MetricFailure] = ()) -> None:
        self.failures = list(previous_failures)

    def call(self, formula: Formula, rows: Any, expected_length: int) -> Array | None:
        """Returns `formula(rows)` as floats, or None if a custom formula fails. A built-in one's error propagates."""
        try:
            with np.errstate(all="ignore"):
                return _validate_result(formula(rows), expected_length, formula)
        except (Exception, SystemExit) as error:
            if formula.is_built_in:
                raise
            self.failures.append(MetricFailure(formula.name, _describe_error(error, formula)))
            return None


def _describe_error(error: BaseException, formula: Formula) -> str:
    """Returns the error's type and message, and the innermost line of the traceback that is in the formula's file."""
    filename = formula.function.__code__.co_filename
    frames = traceback.walk_tb(error.__traceback__)
    line_numbers = [line_number for frame, line_number in frames if frame.f_code.co_filename == filename]
    location = f" ({filename}, line {line_numbers[-1]})" if line_numbers else ""
    return f"{type(error).__name__}: {error}{location}"


def _validate_result(result: Any, expected_length: int, formula: Formula) -> Array:
    """Converts `result` to a float array of `expected_length`, or raises ValueError."""
    if hasattr(result, "sort_index"):  # The index of a pandas Series gives the row that each value belongs to.
        result = result.sort_index().to_numpy(np.float64, na_value=np.nan)
    values = np.asanyarray(result)
    if not values.ndim and isinstance(formula, StateColumn):
        values = np.full(expected_length, values)
    if values.shape != (expected_length,):
        actual = f"an array of shape {values.shape}" if values.ndim else f"a single {type(result).__name__}"
        element, hint = "row", ""
        if isinstance(formula, Metric) and formula.reduce is None:
            element = "list"
        elif isinstance(formula, Metric):
            hint = ": for one number for each list, declare it with reduce=None"
        raise ValueError(
            f"expected an array of {expected_length} numbers, one for each {element}, but it returned {actual}{hint}"
        )
    if values.dtype.kind not in "biufO":
        raise ValueError(f"expected numbers, but it returned values of type {values.dtype}")
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    return to_kernel_array(values)


def to_kernel_array(values: Array) -> Array:
    """Returns `values` as a writable, contiguous float64 array. Any other array type would recompile a kernel."""
    values = np.ascontiguousarray(values, np.float64)
    return values if values.flags.writeable else values.copy()
