"""Builders for the dashboard's panel types and for the parts of their PromQL queries."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
    xychart,
)
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as models

from streamer.model.metrics import MetricDefinition

DATA_SOURCE = common_models.DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB_MATCHER = 'job="$job"'

type Query = tuple[str, str]  # the PromQL expression and its legend format
type Panel = timeseries.Panel | stat.Panel | statetimeline.Panel | table.Panel | bargauge.Panel | xychart.Panel


def build_job_selector(name: str) -> str:
    return f"streamer_{name}{{{JOB_MATCHER}}}"


def build_rate_query(name: str) -> str:
    return f"rate({build_job_selector(name)}[$__rate_interval])"


def deduplicate_replicas(expression: str) -> str:
    """Reduces `expression` to one series for all replicas, ignoring those that are unhealthy or catching up."""
    is_current = f"({build_job_selector('catching_up')} == 0 and {build_job_selector('healthy')} == 1)"
    return f"max without (instance, pod) ({expression} and on (job, instance) {is_current})"


def format_title(name: str) -> str:
    return name.replace("_", " ").capitalize().replace("Ndcg", "NDCG")


def describe_metric(metric: MetricDefinition) -> str:
    return f"{metric.description} Higher means {metric.higher_means}."


def configure_panel(panel: Panel, title: str, queries: Sequence[Query], unit: str = "none") -> Panel:
    """Sets the title, queries and unit of `panel`.

    A panel with no time axis gets instant queries, because a range query would show its last point for hours.
    """
    for ref_id, (expression, legend) in zip(ascii_uppercase, queries, strict=False):
        query = prometheus.Dataquery().ref_id(ref_id).expr(expression).legend_format(legend)
        if isinstance(panel, table.Panel | xychart.Panel):
            query.format("table")
        panel.with_target(
            query.range() if isinstance(panel, timeseries.Panel | statetimeline.Panel) else query.instant()
        )
    return panel.title(title).datasource(DATA_SOURCE).unit(unit)


def make_bottom_legend() -> common.VizLegendOptions:
    return common.VizLegendOptions().show_legend(True).placement(common_models.LegendPlacement.BOTTOM)


def make_time_series_panel(title: str, *queries: Query, unit: str = "none", span: int = 8) -> timeseries.Panel:
    panel = (
        timeseries.Panel()
        .legend(make_bottom_legend())
        .show_points(common_models.VisibilityMode.NEVER)
        .span(span)
        .height(8)
    )
    return configure_panel(panel, title, queries, unit)


def make_stat_panel(
    title: str, expression: str, unit: str = "short", colors: Mapping[float, str] | None = None
) -> stat.Panel:
    """`colors` maps a threshold to the color from that value up. The base step, used with no data, is uncolored."""
    steps = [models.Threshold(color="text")]
    steps += [models.Threshold(value=value, color=color) for value, color in (colors or {}).items()]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
    panel = stat.Panel().thresholds(thresholds).reduce_options(common.ReduceDataOptions().calcs(["last"]))
    return configure_panel(panel.span(3).height(4), title, [(expression, title)], unit)


def make_bar_gauge_panel(title: str, query: Query, unit: str = "none") -> bargauge.Panel:
    panel = bargauge.Panel().orientation(common_models.VizOrientation.HORIZONTAL).min(0).span(6).height(10)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("blue"))
    return configure_panel(panel.reduce_options(common.ReduceDataOptions().calcs(["last"])), title, [query], unit)


def add_transformation(panel: Panel, name: str, **options: object) -> Panel:
    return panel.with_transformation(models.DataTransformerConfig(id_val=name, options=options))


def add_joined_queries(panel: Panel, title: str, keys: Sequence[str], columns: Mapping[str, str]) -> Panel:
    """Gives `panel` one table, with a row for each combination of the labels `keys`.

    `columns` maps the name of each column to its PromQL expression.
    """
    configure_panel(panel, title, [(f"max by ({', '.join(keys)}) ({query})", name) for name, query in columns.items()])
    column_names = {f"Value #{ref_id}": name for ref_id, name in zip(ascii_uppercase, columns, strict=False)}
    return add_transformation(
        add_transformation(panel, "merge"), "organize", excludeByName={"Time": True}, renameByName=column_names
    )


def make_table_panel(title: str, keys: Sequence[str], columns: Mapping[str, str]) -> table.Panel:
    return add_joined_queries(table.Panel().decimals(3).span(24).height(7), title, keys, columns)


def make_style_overrides(**properties: object) -> list[models.DynamicConfigValue]:
    return [models.DynamicConfigValue(f"custom.{name}", value) for name, value in properties.items()]
