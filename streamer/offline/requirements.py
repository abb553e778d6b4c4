"""`replay --require`: bounds on the confidence interval of each variant's difference from the control."""

import difflib
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from streamer.engine.metrics.plan import MetricPlan
from streamer.errors import RequirementNotMetError, SettingsError
from streamer.model.report import Difference, Report
from streamer.offline.printer import Printer
from streamer.runtime.plugins import load_custom_formulas
from streamer.settings import Settings

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_REQUIREMENT_PATTERN = re.compile(
    r"\s*(?P<metric>\w+)"
    r"\s*(?P<comparison>[<>]=?)"
    r"\s*(?P<bound>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
    r"\s*(?P<percent>%?)\s*"
)


class Requirement(NamedTuple):
    text: str  # as the user typed it
    metric: str
    comparison: str  # a key of _COMPARISONS
    bound: float
    is_relative: bool  # `bound` is a percentage of the control's value.

    def is_met(self, difference: Difference) -> bool:
        """Returns whether both ends of the confidence interval satisfy the comparison."""
        bound = self.bound * abs(difference.control_value) / 100 if self.is_relative else self.bound
        compare = _COMPARISONS[self.comparison]
        return all(compare(endpoint, bound) for endpoint in (difference.low, difference.high))

    def format_interval(self, difference: Difference) -> str:
        if self.is_relative and difference.control_value:
            scale = abs(difference.control_value)
            return f"{difference.low / scale:+z.2%} to {difference.high / scale:+z.2%}"
        return f"{difference.low:+z.4f} to {difference.high:+z.4f}"


def parse_requirements(flag_values: Sequence[str], settings: Settings) -> list[Requirement]:
    """Parses the comma-separated bounds in `flag_values`. Raises StreamerError for one that cannot be checked."""
    if not flag_values:
        return []
    if not settings.control:
        raise SettingsError("--require compares each variant with a control: name that with --control")
    plan = MetricPlan(settings, load_custom_formulas(settings))
    metric_names = [*plan.list_metrics, *plan.outcome_rates.metric_indices]
    return [_parse_requirement(text, metric_names) for value in flag_values for text in value.split(",")]


def _parse_requirement(text: str, metric_names: Sequence[str]) -> Requirement:
    match = _REQUIREMENT_PATTERN.fullmatch(text.replace("−", "-"))
    if not match:
        raise SettingsError(f"--require is {text!r}: expected a bound such as 'novelty>=-5%' or 'repeat_share<=0.1'")
    metric = match["metric"]
    if metric not in metric_names:
        hint = "".join(f": did you mean {name}?" for name in difflib.get_close_matches(metric, metric_names, n=1))
        raise SettingsError(f"--require names {metric}, which is not a metric that is compared{hint}")
    return Requirement(text.strip(), metric, match["comparison"], float(match["bound"]), bool(match["percent"]))


def enforce_requirements(
    requirements: Sequence[Requirement], report: Report, settings: Settings, printer: Printer
) -> None:
    """Prints each verdict, and raises StreamerError unless all are met. A variant without an interval meets none."""
    if not requirements:
        return
    variants = [
        segment.labels for segment in report.segments if segment.labels[settings.variant_label] != settings.control
    ]
    if not variants:
        raise RequirementNotMetError(f"--require is not met: the input has no variant but {settings.control}")
    differences = {(*difference.labels.values(), difference.metric): difference for difference in report.differences}
    rows, failures = [], []
    for labels in variants:
        variant = " ".join(labels.values())
        for requirement in requirements:
            difference = differences.get((*labels.values(), requirement.metric))
            is_met = difference is not None and requirement.is_met(difference)
            interval = (
                requirement.format_interval(difference) if difference else "none: too few lists beside the control"
            )
            rows.append([variant, requirement.text, interval, "met" if is_met else "NOT MET"])
            if not is_met:
                failures.append(f"{requirement.text} for {variant}")
    printer.print_table(["variant", "requirement", "interval", "verdict"], rows, 2)
    if failures:
        raise RequirementNotMetError(f"--require is not met: {'; '.join(failures)}")
