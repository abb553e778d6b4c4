"""Decides from the settings which metrics are computed, and which optional engine components they require."""

import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics import LIST_METRICS, METRICS, STATE_COLUMNS
from streamer.engine.metrics.declaration import Formula, Metric, StateColumn
from streamer.engine.metrics.exposure import EXPOSURE_METRICS
from streamer.engine.metrics.facts import CONTENT, FACTS, FEEDBACK, LAST_LISTS, PAIRS, RECENT
from streamer.engine.metrics.outcomes import OutcomeRate, declare_outcome_rates, list_outcome_columns
from streamer.engine.metrics.references import REFERENCE_NOVELTY
from streamer.engine.metrics.traffic import SERVED_TRAFFIC_COLUMNS, SETTLING_TRAFFIC_COLUMNS
from streamer.errors import SettingsError
from streamer.model.drift import TRAFFIC_METRIC
from streamer.model.metrics import MetricDefinition
from streamer.settings import Settings
from streamer.settings.drift import DEFAULT_DRIFT_METRICS, DEFAULT_METRICS_KEYWORD

# The settings that a metric's values depend on, by the component that the metric requires. None applies to all metrics.
_SETTINGS_BY_COMPONENT = {
    None: ("history", "top_k", "ignore_events"),
    RECENT: ("recent",),
    PAIRS: ("profile_size",),
    CONTENT: ("profile_size",),
    LAST_LISTS: (),
    FEEDBACK: ("feedback_window", "relevant_events", "min_value"),
}
# A change to one of these settings only shifts a metric's level, so the saved sums are kept.
_ADJUSTABLE_SETTINGS = {"history", "recent", "profile_size"}
# A change to one of these settings would change what the saved sums mean.
FIXED_SETTINGS = (
    "labels",
    *(name for names in _SETTINGS_BY_COMPONENT.values() for name in names if name not in _ADJUSTABLE_SETTINGS),
)

# A row of the item scores has these columns, then the list's labels, the item's labels and the item's metrics.
ITEM_COLUMNS = ("request_id", "user_id", "timestamp", "rank", "item_id", "popularity", "seen", "relevant")


def _expand_derived_columns(column_names: Iterable[str]) -> set[str]:
    """Returns `column_names`, and every name that the derived columns among them read, transitively."""
    expanded = set(column_names)
    while additions := {name for column in expanded & FACTS.keys() for name in FACTS[column].reads} - expanded:
        expanded |= additions
    return expanded


def find_required_components(metric: Metric) -> frozenset[str]:
    """Returns the optional engine components that `metric` requires."""
    return _find_components_for_columns(frozenset(metric.reads))


@functools.lru_cache
def _find_components_for_columns(column_names: frozenset[str]) -> frozenset[str]:
    components = (FACTS[name].required_component for name in _expand_derived_columns(column_names) & FACTS.keys())
    return frozenset(component for component in components if component)


class Stage[Definition: (Metric, OutcomeRate)]:
    """The values that become known at one point in a list's lifetime: first the traffic columns, then the metrics."""

    def __init__(self, traffic_columns: tuple[str, ...], formulas: Sequence[Definition]) -> None:
        self.formulas: Sequence[Definition] = formulas
        self.columns = [*traffic_columns, *(metric.name for metric in formulas)]
        self.saved_columns = [*traffic_columns, *(metric.saved_name for metric in formulas)]
        self.metric_indices = {metric.name: index for index, metric in enumerate(formulas, len(traffic_columns))}

    def align_columns(self, saved: Array, saved_columns: Sequence[str], fill_value: float) -> Array:
        """Reorders the last axis of `saved` from `saved_columns` to this stage's. New columns get `fill_value`."""
        if list(saved_columns) == self.saved_columns:
            return saved
        aligned = np.full((*saved.shape[:-1], len(self.columns)), fill_value)
        for index, name in enumerate(self.saved_columns):
            if name in saved_columns:
                aligned[..., index] = saved[..., saved_columns.index(name)]
        return aligned


class MetricPlan:
    """The enabled metrics by stage, and the components and state columns that they require."""

    def __init__(self, settings: Settings, custom_formulas: Sequence[Formula] = ()) -> None:
        """`custom_formulas` holds the user's metrics and state columns. Raises SettingsError for invalid settings."""
        self._settings = settings
        all_metrics = [*LIST_METRICS, *(formula for formula in custom_formulas if isinstance(formula, Metric))]
        declared = METRICS | {metric.name: metric for metric in all_metrics}
        self.enabled_metrics = _select_enabled_metrics(settings, declared)
        metrics = [metric for metric in all_metrics if metric.name in self.enabled_metrics]

        # `served` is computed when a list is served, and `settling` when its feedback window has closed.
        self.served = Stage(
            SERVED_TRAFFIC_COLUMNS, [metric for metric in metrics if FEEDBACK not in find_required_components(metric)]
        )
        self.settling = Stage(
            SETTLING_TRAFFIC_COLUMNS, [metric for metric in metrics if FEEDBACK in find_required_components(metric)]
        )
        self.list_metrics = [*self.served.metric_indices, *self.settling.metric_indices]
        self.exposure_metrics = [metric.name for metric in EXPOSURE_METRICS if metric.name in self.enabled_metrics]
        monitorable = [*self.list_metrics, *{"personalization"}.intersection(self.exposure_metrics)]
        monitored = _select_monitored_metrics(settings, monitorable)
        self.monitored_metrics = [name for name in monitored if name in monitorable]
        self.monitors_traffic = TRAFFIC_METRIC in monitored and TRAFFIC_METRIC not in monitorable
        self.outcomes = Stage[OutcomeRate](tuple(list_outcome_columns(settings.outcomes)), ())
        self.outcome_rates = Stage(SERVED_TRAFFIC_COLUMNS[:1], declare_outcome_rates(settings.outcomes))
        self.item_metrics = [metric.name for metric in metrics if metric.reduce in ("mean", "sum")]
        _validate_labels(settings, declared)

        components = {component for metric in metrics for component in find_required_components(metric)}
        self.needs_pairs = PAIRS in components
        self.needs_content = CONTENT in components
        self.needs_last_lists = LAST_LISTS in components
        self.needs_recent = RECENT in components or REFERENCE_NOVELTY.name in self.enabled_metrics

        referenced_names = {name for metric in metrics for name in metric.reads}
        all_columns = [*STATE_COLUMNS, *(formula for formula in custom_formulas if isinstance(formula, StateColumn))]
        self.state_columns = [column for column in all_columns if column.name in referenced_names]
        self.list_columns = {name for name, fact in FACTS.items() if fact.per_list}
        self.list_columns |= {column.name for column in self.state_columns if column.per_user}
        self._time_varying_columns = {name for name, fact in FACTS.items() if not fact.is_recomputable}
        self._time_varying_columns |= {column.name for column in self.state_columns}
        self.custom_formulas = [formula for formula in (*metrics, *self.state_columns) if not formula.is_built_in]
        # Any other name that a custom metric references may be a column of the catalogue.
        custom_names = {name for metric in metrics if not metric.is_built_in for name in metric.reads}
        self.catalogue_columns = custom_names - FACTS.keys() - self._time_varying_columns

    def get_retained_columns(self, metric: Metric) -> set[str]:
        """Returns the columns that an open list must retain from serving time, to compute `metric` when it settles."""
        return self._time_varying_columns & metric.reads

    def is_pair_metric(self, name: str) -> bool:
        metric = self.enabled_metrics[name]
        return isinstance(metric, Metric) and PAIRS in find_required_components(metric)

    def describe_definition(self, name: str) -> str:
        """Returns a string that changes with any setting or code revision that would change the metric's values."""
        metric = self.enabled_metrics[name]
        if not isinstance(metric, Metric):
            return repr([getattr(self._settings, setting) for setting in _SETTINGS_BY_COMPONENT[None]])
        setting_names = {
            setting
            for component in (None, *find_required_components(metric))
            for setting in _SETTINGS_BY_COMPONENT[component]
        }
        if "settings" in metric.reads:
            setting_names |= metric.reads & vars(self._settings).keys() - {"columns", "labels"}
        return repr([metric.revision, *(getattr(self._settings, setting) for setting in sorted(setting_names))])


def _validate_labels(settings: Settings, declared: Mapping[str, MetricDefinition]) -> None:
    """Raises SettingsError if a label has the name of another column or Prometheus label of the same output."""
    reserved = dict.fromkeys(declared, "a metric")
    if settings.outcomes:
        reserved |= dict.fromkeys(("outcome", "kind"), "a label of outcomes")
    if settings.item_labels:
        reserved |= dict.fromkeys(("item_label", "group"), "a label of groups")
    _reject_reserved_names("labels", settings.labels, reserved)

    reserved = dict.fromkeys(declared, "a metric")
    reserved |= dict.fromkeys((*settings.labels, *ITEM_COLUMNS), "a column of the item scores")
    _reject_reserved_names("item_labels", settings.item_labels, reserved)


def _reject_reserved_names(setting: str, names: Sequence[str], reserved: Mapping[str, str]) -> None:
    for name in names:
        if name in reserved:
            raise SettingsError(f"{setting} holds {name}, which is {reserved[name]}: map the field to another name")


def _select_enabled_metrics(
    settings: Settings, declared: Mapping[str, MetricDefinition]
) -> dict[str, MetricDefinition]:
    """Returns the enabled metrics in declaration order. The default omits built-in ones whose input is not set up."""
    has_catalogue = settings.catalogue or settings.catalogue_topic
    content_metrics = {
        name
        for name, metric in declared.items()
        if isinstance(metric, Metric) and CONTENT in find_required_components(metric)
    }
    unavailable = set() if has_catalogue else content_metrics & METRICS.keys()
    if not settings.shadow_models:
        unavailable.add("shadow_overlap")
    requested = settings.enabled_metrics or [name for name in declared if name not in unavailable]
    for name in requested:
        if name not in declared:
            close_matches = difflib.get_close_matches(name, declared, n=1)
            hint = f"did you mean {close_matches[0]}?" if close_matches else f"choose from {', '.join(declared)}"
            raise SettingsError(f"enabled_metrics holds {name!r}, which is not a metric: {hint}")
        if name in content_metrics and not has_catalogue:
            raise SettingsError(f"the metric {name} needs catalogue or catalogue_topic")
        if name in unavailable:
            raise SettingsError(f"the metric {name} needs shadow_models")
    return {name: metric for name, metric in declared.items() if name in requested}


def _select_monitored_metrics(settings: Settings, monitorable: list[str]) -> list[str]:
    """Returns the names to monitor for drift: those in `drift_metrics`, and those in any other drift setting."""
    available = [*monitorable, TRAFFIC_METRIC]
    defaults = [name for name in DEFAULT_DRIFT_METRICS if name in available]
    requested = [DEFAULT_METRICS_KEYWORD] if settings.drift_metrics is None else settings.drift_metrics
    expanded = [metric for name in requested for metric in (defaults if name == DEFAULT_METRICS_KEYWORD else [name])]
    floors = settings.drift_floor or {}
    ceilings = settings.drift_ceiling or {}
    page_metrics = settings.drift_page_metrics or ()

    _require_monitorable("drift_floor", floors, monitorable)
    _require_monitorable("drift_ceiling", ceilings, monitorable)
    _require_monitorable("drift_page_metrics", page_metrics, available)
    _require_monitorable("drift_metrics", expanded, available)
    for name, ceiling in ceilings.items():
        if name in floors and floors[name] > ceiling:
            raise SettingsError(f"the drift_floor of {name}, {floors[name]:g}, is above its drift_ceiling, {ceiling:g}")
    return list(dict.fromkeys([*expanded, *floors, *ceilings, *page_metrics]))


def _require_monitorable(setting: str, names: Iterable[str], monitorable: list[str]) -> None:
    for name in names:
        if name not in monitorable:
            raise SettingsError(
                f"{setting} names {name}, which enabled_metrics leaves out or which cannot be monitored: "
                f"choose from {', '.join(monitorable) or 'none'}"
            )
