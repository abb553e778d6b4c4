"""Prints the Grafana dashboard, whose metric panels come from the metrics' declarations."""

from collections.abc import Iterator, Sequence

import click
from grafana_foundation_sdk.builders import dashboard, statetimeline, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models

from deploy.grafana.launch_panels import LaunchPanels
from deploy.grafana.panels import (
    DATA_SOURCE,
    JOB_MATCHER,
    Panel,
    Query,
    build_job_selector,
    build_rate_query,
    configure_panel,
    deduplicate_replicas,
    describe_metric,
    format_title,
    make_stat_panel,
    make_style_overrides,
    make_table_panel,
    make_time_series_panel,
)
from streamer.engine.metrics import HEADLINE_METRICS, METRIC_FAMILIES, METRICS
from streamer.engine.metrics.exposure import EXPOSURE_METRICS
from streamer.model.metrics import SHARE
from streamer.settings import SETTING_DECLARATIONS

_BAND_SUFFIXES = ("value", "expected", "low", "high")
_VERDICT_STYLES = {"-1": ("below", "red"), "0": ("normal", "green"), "1": ("above", "orange")}


class DashboardGenerator:
    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._segment_matchers = ", ".join([JOB_MATCHER, *(f'{label}=~"${{{label}}}"' for label in labels)])
        self._legend = " ".join(f"{{{{{label}}}}}" for label in labels) or "all lists"

    def build_dashboard(self) -> models.Dashboard:
        builder = dashboard.Dashboard("streamer").uid("streamer").tags(["recommenders"]).time("now-6h", "now")
        builder.refresh("30s").tooltip(models.DashboardCursorSync.CROSSHAIR).variables(list(self._build_variables()))
        builder.annotation(self._build_deploy_annotation())
        launch = LaunchPanels(self._labels, self._segment_matchers, self._legend)
        rows = {
            "Overview": self._build_overview_panels(),
            "Serving health": self._build_serving_panels(),
            "Drift band": self._build_band_panels(),
            "Model comparison": self._build_comparison_panels(),
            "Serendipity and relevance": [
                self._build_metric_panel(name) for name in ("serendipity", "hit_rate", "precision")
            ],
            "Launch decisions": launch.build_panels(),
            "Exposure": [self._build_metric_panel(metric.name, span=6) for metric in EXPOSURE_METRICS],
            "Custom metrics": [self._build_custom_metric_panel()],
            "Pipeline health": _build_health_panels(),
        }
        for title, panels in rows.items():
            builder.with_row(dashboard.Row(title))
            for panel in panels:
                builder.with_panel(panel)
        for title, metrics in METRIC_FAMILIES.items():
            row = dashboard.Row(f"All metrics: {title}" + " (with a catalogue)" * (title == "Content")).collapsed(True)
            for metric in metrics:
                row.with_panel(self._build_metric_panel(metric.name))
            builder.with_row(row)
        model = builder.build()
        nested_panels = [panel for row in model.panels if isinstance(row, models.RowPanel) for panel in row.panels]
        for panel_id, panel in enumerate([*model.panels, *nested_panels], 1):
            panel.id_val = panel_id
            if panel.type_val == "xychart":  # Without a version, Grafana parses the options in an older format.
                panel.plugin_version = "11.3.0"
        return model

    def _build_deploy_annotation(self) -> dashboard.AnnotationQuery:
        """Marks each deploy on every time series panel. The value is the event time, which Grafana needs in ms."""
        deploy_times = f"max without (instance, pod) (streamer_deploy_timestamp_seconds{{{self._segment_matchers}}})"
        annotation = dashboard.AnnotationQuery().name("Deploys").datasource(DATA_SOURCE).enable(True).icon_color("blue")
        annotation.expr(f"{deploy_times} * 1000").use_value_for_time(True)
        return annotation.title_format("Deploy of {{version}}").text_format(self._legend)

    def _build_variables(
        self,
    ) -> Iterator[dashboard.DatasourceVariable | dashboard.QueryVariable | dashboard.CustomVariable]:
        def make_label_variable(name: str, series: str, label: str) -> dashboard.QueryVariable:
            variable = dashboard.QueryVariable(name).label(format_title(name)).query(f"label_values({series}, {label})")
            return variable.datasource(DATA_SOURCE).refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)

        def make_default_option(value: str, text: str | None = None) -> models.VariableOption:
            return models.VariableOption(selected=True, text=text or value, value=value)

        yield dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        yield make_label_variable("job", "streamer_healthy", "job")
        for label in self._labels:
            variable = (
                make_label_variable(label, build_job_selector("lists_total"), label)
                .multi(True)
                .include_all(True)
                .all_value(".*")
            )
            yield variable.current(make_default_option("$__all", "All"))
        yield make_label_variable("window", build_job_selector("window_lists"), "window").current(
            make_default_option("5m")
        )
        for label in self._labels:
            yield make_label_variable(f"band_{label}", build_job_selector("drift_value"), label)
        yield make_label_variable("compared", build_job_selector("difference"), "metric").current(
            make_default_option("novelty")
        )
        yield make_label_variable("relevance", build_job_selector("difference"), "metric").current(
            make_default_option("hit_rate")
        )
        for name, series in (("watched_metric", "drift_value"), ("own_metric", "own_metric_info")):
            hidden_variable = (
                make_label_variable(name, build_job_selector(series), "metric").multi(True).include_all(True)
            )
            yield hidden_variable.current(make_default_option("$__all", "All")).hide(models.VariableHide.HIDE_VARIABLE)

    def _build_query(self, name: str, *matchers: str) -> str:
        return deduplicate_replicas(f"streamer_{name}{{{', '.join([self._segment_matchers, *matchers])}}}")

    def _build_metric_panel(self, name: str, *extra_queries: Query, span: int = 8) -> timeseries.Panel:
        metric = METRICS[name]
        query = (self._build_query(name, 'window="$window"'), self._legend)
        panel = make_time_series_panel(
            format_title(name), query, *extra_queries, unit="percentunit" if metric.unit == SHARE else "none", span=span
        )
        return panel.description(describe_metric(metric)).axis_label(metric.unit)

    def _build_custom_metric_panel(self) -> timeseries.Panel:
        """Grafana repeats this panel for each metric that the worker has loaded from `metric_modules`."""
        series = f'{{__name__="streamer_$own_metric", {self._segment_matchers}, window="$window"}}'
        panel = (
            make_time_series_panel("$own_metric", (deduplicate_replicas(series), self._legend))
            .repeat("own_metric")
            .max_per_row(3)
        )
        return panel.description("A custom metric, declared in metric_modules.").no_value("none")

    def _build_overview_panels(self) -> Iterator[Panel]:
        is_critical = self._build_query("drift_paging", 'model!="*"')
        list_counter = f"streamer_lists_total{{{self._segment_matchers}}}"
        # Only the group of all models has a traffic verdict.
        is_traffic_stopped = self._build_query("drift_paging", 'metric="traffic"')
        critical_count = f"sum(max without (metric) ({is_critical} or {is_traffic_stopped} == 1))"
        healthy_count = f"sum({build_job_selector('healthy')}) or vector(0)"
        yield make_stat_panel("Healthy workers", healthy_count, colors={0: "red", 1: "green"})
        yield make_stat_panel("Critical segments", critical_count, colors={0: "green", 1: "red"}).no_value(
            "undetermined"
        )
        drifting = self._build_query("drift", 'model!="*"')
        warning_count = f"sum(max without (metric) (abs({drifting}) - {is_critical}))"
        yield make_stat_panel("Segments with a warning", warning_count, colors={0: "green", 1: "orange"}).no_value(
            "undetermined"
        )
        yield make_stat_panel(
            "Lists per second", f"sum({deduplicate_replicas(f'rate({list_counter}[$__rate_interval])')})"
        )
        yield make_stat_panel("Interactions per second", deduplicate_replicas(build_rate_query("interactions_total")))
        yield make_stat_panel("Users", deduplicate_replicas(build_job_selector("users")))
        yield make_stat_panel(
            "History filled", deduplicate_replicas(build_job_selector("history_filled_ratio")), "percentunit"
        )
        yield make_stat_panel(
            "Watermark delay", f"min({build_job_selector('clock_delay_seconds')})", "s", colors={0: "green", 600: "red"}
        )
        references = (deduplicate_replicas(build_job_selector("reference_novelty")), "{{reference}} items")
        dashed_style = make_style_overrides(lineStyle={"fill": "dash", "dash": [6, 6]})
        yield self._build_metric_panel("novelty", references, span=12).override_by_query("B", dashed_style)
        value_mappings = {
            value: models.ValueMappingResult(text=text, color=color) for value, (text, color) in _VERDICT_STYLES.items()
        }
        timeline = statetimeline.Panel().mappings([models.ValueMap(options=value_mappings)]).span(12).height(8)
        timeline.description("A gap is an undetermined verdict. The model * is the group of all models.")
        yield configure_panel(timeline, "Drift", [(self._build_query("drift"), f"{self._legend} {{{{metric}}}}")])
        names = [name for name in HEADLINE_METRICS if name != "shadow_overlap"]
        columns = {format_title(name): self._build_query(name, 'window="$window"') for name in names}
        descriptions = [
            f"- {format_title(name)} ({METRICS[name].unit}): {describe_metric(METRICS[name])}" for name in names
        ]
        yield make_table_panel("Headline metrics within $window", self._labels, columns).description(
            "\n".join(descriptions)
        )

    def _build_serving_panels(self) -> Iterator[Panel]:
        list_counter = f"streamer_lists_total{{{self._segment_matchers}}}"
        silent_count = f"sum({deduplicate_replicas(f'increase({list_counter}[30m])')} == bool 0)"
        silent_panel = make_stat_panel("Silent segments", silent_count, colors={1: "orange"}).height(8)
        yield silent_panel.description("Segments with no list in the last 30 minutes, including replaced models.")
        yield self._build_metric_panel("empty_share", span=7)
        yield self._build_metric_panel("list_length", span=7)
        list_rate = f"60 * {deduplicate_replicas(f'rate({list_counter}[$__rate_interval])')}"
        yield make_time_series_panel("Lists per minute", (list_rate, self._legend), span=7)

    def _build_band_panels(self) -> Iterator[Panel]:
        def make_band_panel(title: str, name: str, matchers: list[str]) -> timeseries.Panel:
            queries = [
                (deduplicate_replicas(f"streamer_{name}_{suffix}{{{', '.join([JOB_MATCHER, *matchers])}}}"), suffix)
                for suffix in _BAND_SUFFIXES
            ]
            return (
                make_time_series_panel(title, *queries, span=6)
                .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("blue"))
                .override_by_name("value", make_style_overrides(lineWidth=2))
                .override_by_name("expected", make_style_overrides(lineStyle={"fill": "dash", "dash": [6, 6]}))
                .override_by_name("low", make_style_overrides(lineWidth=0))
                .override_by_name("high", make_style_overrides(lineWidth=0, fillBelowTo="low", fillOpacity=15))
            )

        segment_matchers = [f'{label}="${{band_{label}}}"' for label in self._labels]
        segment_name = " ".join(f"${{band_{label}}}" for label in self._labels) or "all lists"
        repeated_panel = make_band_panel(
            f"$watched_metric of {segment_name}", "drift", [*segment_matchers, 'metric="$watched_metric"']
        )
        yield repeated_panel.repeat("watched_metric").repeat_direction("h").max_per_row(4)
        yield make_band_panel("Population", "population_drift", [])

    def _build_comparison_panels(self) -> Iterator[Panel]:
        yield self._build_metric_panel("unexpectedness")
        yield self._build_metric_panel("diversity")
        queries = [
            (self._build_query(f"difference{suffix}", 'metric="$compared"'), f"{self._legend} {suffix[1:]}".strip())
            for suffix in ("", "_low", "_high")
        ]
        dotted_style = make_style_overrides(lineStyle={"fill": "dot", "dash": [0, 6]})
        panel = make_time_series_panel("Difference from the control in $compared", *queries).axis_centered_zero(True)
        panel.description("The dotted lines are the 95% confidence interval. Requires the setting control.")
        yield panel.override_by_query("B", dotted_style).override_by_query("C", dotted_style)


def _build_health_panels() -> Iterator[Panel]:
    rejected = f"max by (stream) (sum without (reason) ({build_rate_query('rejected_total')}))"
    feedback_rate = build_rate_query("feedback_total")
    feedback = f"{build_rate_query('feedback_outcomes_total')} / ignoring (outcome) group_left () ({feedback_rate} > 0)"
    yield make_time_series_panel(
        "Consumer lag", (build_job_selector("lag_messages"), "{{instance}} {{stream}}"), unit="short", span=6
    )
    yield make_time_series_panel(
        "Watermark delay", (build_job_selector("clock_delay_seconds"), "{{instance}}"), unit="s", span=6
    )
    yield make_time_series_panel("Rejected per second", (rejected, "{{stream}}"), span=6)
    yield make_time_series_panel(
        "Late per second", (f"max by (stream) ({build_rate_query('late_total')})", "{{stream}}"), span=6
    )
    yield make_time_series_panel(
        "Feedback", (deduplicate_replicas(feedback), "{{outcome}}"), unit="percentunit", span=6
    )
    yield make_time_series_panel(
        "Snapshot age", (build_job_selector("snapshot_age_seconds"), "{{instance}}"), unit="s", span=6
    )
    yield make_time_series_panel(
        "Memory",
        (build_job_selector("memory_bytes"), "{{instance}}"),
        (build_job_selector("memory_limit_bytes"), "{{instance}} limit"),
        (f"sum without (part) ({build_job_selector('state_bytes')})", "{{instance}} state"),
        unit="bytes",
        span=6,
    )
    yield make_time_series_panel(
        "Pair sample", (build_job_selector("pair_sample_ratio"), "{{instance}}"), unit="percentunit", span=6
    )


@click.command()
@click.option(
    "--labels",
    default=SETTING_DECLARATIONS["labels"]["default"],
    show_default=True,
    help="The worker's labels setting.",
)
def main(labels: str) -> None:
    """Print the dashboard as JSON."""
    click.echo(
        JSONEncoder(sort_keys=True, indent=1).encode(
            DashboardGenerator(SETTING_DECLARATIONS["labels"]["parse"](labels)).build_dashboard()
        )
    )


if __name__ == "__main__":
    main()
