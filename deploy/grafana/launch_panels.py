"""The panels that support a launch decision: novelty against relevance, outcomes by kind, and exposure by group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grafana_foundation_sdk.builders import xychart
from grafana_foundation_sdk.models.xychart import SeriesMapping, XYShowMode

from deploy.grafana.panels import (
    Panel,
    add_joined_queries,
    add_transformation,
    deduplicate_replicas,
    format_title,
    make_bar_gauge_panel,
    make_bottom_legend,
    make_table_panel,
)

# Grafana has no error bars. A line through these five points draws a cross, whose arms are the two intervals.
_CROSS_SUFFIXES = {"novelty": ("_low", "_high", "", "", ""), "$relevance": ("", "", "", "_low", "_high")}
_GROUP_METRICS = ("exposure_share", "interaction_share", "relevant_share", "novelty", "precision")


@dataclass(frozen=True)
class LaunchPanels:
    labels: Sequence[str]
    segment_matchers: str  # the PromQL label matchers of the selected segments
    legend: str

    def build_panels(self) -> Iterator[Panel]:
        yield self._build_trade_off_panel()
        for title, series in (("Outcomes", "outcomes_total"), ("Value of outcomes", "outcome_value_total")):
            outcome_increase, list_increase = (
                deduplicate_replicas(f"increase(streamer_{name}{{{self.segment_matchers}}}[$__range])")
                for name in (series, "lists_total")
            )
            per_list = f"{outcome_increase} / ignoring (outcome, kind) group_left () ({list_increase} > 0)"
            panel = make_bar_gauge_panel(
                f"{title} per list, by kind", (per_list, f"{self.legend} {{{{outcome}}}} {{{{kind}}}}")
            )
            yield panel.description("Over the dashboard's time range. Requires the setting outcomes.")
        columns = {format_title(name): self._build_query(f"group_{name}", 'window!="all"') for name in _GROUP_METRICS}
        yield (
            make_table_panel("Exposure by group", [*self.labels, "item_label", "group"], columns)
            .height(10)
            .description(
                "Over the longest window. A group is overexposed if its exposure share far exceeds its interaction "
                "share, and underexposed in the opposite case. Requires the setting item_labels."
            )
        )

    def _build_query(self, name: str, matcher: str) -> str:
        return deduplicate_replicas(f"streamer_{name}{{{self.segment_matchers}, {matcher}}}")

    def _build_trade_off_panel(self) -> xychart.Panel:
        def build_cross_query(metric: str) -> str:
            """Returns a query for the coordinates, in `metric`, of the five points of each variant's cross."""
            series = [
                self._build_query(f"difference{suffix}", f'metric="{metric}"') for suffix in _CROSS_SUFFIXES[metric]
            ]
            steps = " or ".join(
                f'label_replace({query}, "step", "{step}", "", "")' for step, query in enumerate(series)
            )
            labels = ", ".join(f'"{label}"' for label in self.labels or ["job"])
            return f'label_join({steps}, "variant", " ", {labels})'

        panel = xychart.Panel().mapping(SeriesMapping.AUTO).show(XYShowMode.POINTS_AND_LINES).axis_centered_zero(True)
        panel.legend(make_bottom_legend()).span(12).height(10).description(
            "Each variant's difference from the control, which is at zero: novelty on the x axis, and the Relevance "
            "metric on the y axis. The arms of a cross are the 95% confidence intervals. Requires the setting control."
        )
        columns = {"novelty": build_cross_query("novelty"), "relevance": build_cross_query("$relevance")}
        add_joined_queries(panel, "Novelty against $relevance", ["variant", "step"], columns)
        add_transformation(panel, "sortBy", sort=[{"field": "step"}])
        return add_transformation(panel, "partitionByValues", fields=["variant"], keepFields=False)
