"""Formats results as Markdown tables and as an SVG bar chart."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import print_row
from benchmarks.speed.processes import Cost

_MAX_BAR_WIDTH_PX = 400
_ROW_HEIGHT_PX = 30


class Result(NamedTuple):
    name: str
    message_count: int
    cost: Cost

    @property
    def messages_per_second(self) -> float:
        return self.message_count / self.cost.wall_seconds


def print_results(results: list[Result]) -> None:
    print("| | Messages/s | Seconds | CPU seconds | Peak memory |\n|---|--:|--:|--:|--:|")
    for result in results:
        print_row(
            result.name,
            f"{round(result.messages_per_second, -3):,.0f}",
            f"{result.cost.wall_seconds:.1f}",
            f"{result.cost.cpu_seconds:.1f}",
            f"{result.cost.peak_bytes / 1e9:.2f} GB",
        )


def print_measurements(values_by_name: dict[str, str]) -> None:
    print("| | |\n|---|--:|")
    for name, value in values_by_name.items():
        print_row(name, value)


def write_plot(path: str, results: list[Result]) -> None:
    """Writes a bar chart of throughput, fastest first. `results[0]` is streamer's and is highlighted."""
    sorted_results = sorted(results, key=lambda result: result.messages_per_second, reverse=True)
    max_rate = sorted_results[0].messages_per_second
    size = f'width="700" height="{54 + _ROW_HEIGHT_PX * len(results)}"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14" fill="#1f2328">',
        f'<rect {size} fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Messages per second from Kafka; all but streamer only parse</text>',
    ]
    for row_index, result in enumerate(sorted_results):
        top = 44 + _ROW_HEIGHT_PX * row_index
        width = _MAX_BAR_WIDTH_PX * result.messages_per_second / max_rate
        colour = "#1f6feb" if result is results[0] else "#a8b1bb"
        elements += [
            f'<text x="190" y="{top + 16}" text-anchor="end">{result.name}</text>',
            f'<rect x="200" y="{top}" width="{width:.0f}" height="22" fill="{colour}"/>',
            f'<text x="{208 + width:.0f}" y="{top + 16}">{round(result.messages_per_second, -3):,.0f}</text>',
        ]
    Path(path).write_text("\n".join([*elements, "</svg>\n"]))
